//! The configuration of the Envoys of `run`: a bootstrap in a file, and over xDS the parts that can change.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use podpick_extproc::Picker;
use podpick_render::address::Address;
use serde_json::json;
use tempfile::TempDir;

use crate::settings::HIDES_SERVER_KEYS_SINCE;
use crate::xds::rest::{self, Rest};
use podpick_render::envoy::tls::Certificate;
use podpick_render::envoy::{Bootstrap, clusters, routes};
use podpick_render::module::Module;

/// On the clients' port, for a load balancer ahead of podpick. It fails when no server is usable.
pub const READY_PATH: &str = "/podpick/ready";
/// Envoy's admin port answers every user of the machine. `/config_dump` would show them keys, and a finer log would have those.
const ADMIN_PATHS: &str = concat!(
    "/(stats|stats/prometheus|clusters|listeners|certs|memory|ready|server_info|healthcheck/fail|drain_listeners)",
    r"(\?.*)?|/logging\?level=error"
);

pub struct Setup {
    template: Bootstrap,
    xds: Arc<Rest>,
    pickers: Vec<(Arc<Picker>, SocketAddr)>,
    /// Has the module and the bootstraps. Envoy reads those only when it starts or reloads the filter.
    folder: Option<TempDir>,
}

impl Setup {
    pub fn new(template: Bootstrap, xds: Arc<Rest>, pickers: Vec<(Arc<Picker>, SocketAddr)>) -> Self {
        Self { template, xds, pickers, folder: None }
    }

    pub fn template(&self) -> &Bootstrap {
        &self.template
    }

    /// If it fails, Envoy is sent nothing, and the template stays as it was.
    pub fn change(&mut self, change: impl FnOnce(&mut Bootstrap)) -> anyhow::Result<()> {
        let mut template = self.template.clone();
        change(&mut template);
        if template.config != self.template.config {
            template.module_path = self.write_module()?.display().to_string();
            for (picker, _) in &self.pickers {
                picker.set_config(template.config.clone());
            }
        }
        self.xds.set(rest::CLUSTERS, clusters::of_pods(&template));
        let mut configuration = routes::configuration(&template);
        if let Some(all) = configuration["virtual_hosts"][0]["routes"].as_array_mut() {
            all.insert(0, routes::to_controller(&template, READY_PATH));
        }
        self.xds.set(rest::ROUTES, vec![configuration]);
        self.xds.set(rest::CERTIFICATE, template.certificate.iter().map(Certificate::as_secret).collect());
        self.xds.set(rest::FILTER, vec![template.filter()]);
        self.xds.set(rest::GATE, Vec::from_iter(template.gate()));
        self.template = template;
        Ok(())
    }

    /// Returns the path of a bootstrap for an Envoy that is about to start.
    pub fn prepare(&mut self, index: usize, node: &str, listen: SocketAddr) -> anyhow::Result<PathBuf> {
        let module = self.write_module()?;
        self.change(|template| template.module_path = module.display().to_string())?;
        self.xds.forget(node);
        let source = rest::config_source(&self.template.config.controller.cluster);
        let mut own = Bootstrap { node: node.to_owned(), listen, ..self.template.clone() };
        if let Some(&(_, address)) = self.pickers.get(index) {
            own.picker = Address::Ip(address);
        }
        let mut bootstrap = own.with_discovery(&source);
        bootstrap["admin"] =
            json!({"address": {"socket_address": {"address": "127.0.0.1", "port_value": 0}}});
        if self.template.envoy_version >= HIDES_SERVER_KEYS_SINCE {
            bootstrap["admin"]["allow_paths"] = json!([{"safe_regex": {"regex": ADMIN_PATHS}}]);
        }
        let path = module.with_file_name(format!("envoy-{index}.json"));
        fs::write(&path, bootstrap.to_string()).with_context(|| path.display().to_string())?;
        Ok(path)
    }

    /// Returns the module's path. Systems clean their temporary folders, so it may have to be written anew.
    fn write_module(&mut self) -> anyhow::Result<PathBuf> {
        let module = self.template.module;
        if let Some(path) = self.folder.as_ref().map(|folder| folder.path().join(module.file_name()))
            && path.exists()
        {
            return Ok(path);
        }
        fs::create_dir_all(std::env::temp_dir()).context("cannot make a temporary folder")?;
        let folder = tempfile::Builder::new().prefix("podpick-").tempdir()?;
        let path = folder.path().join(module.file_name());
        // Without a module, an empty file still shows whether the folder is there.
        let bytes = if module == Module::ExtProc { &[] } else { module.bytes()? };
        fs::write(&path, bytes).with_context(|| path.display().to_string())?;
        self.folder = Some(folder);
        Ok(path)
    }
}
