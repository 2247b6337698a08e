//! The configuration of the Envoys of `run`: one rendered bootstrap, with the parts that can change cut out of it.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::xds::{self, Kind, Xds};
use crate::document;
use crate::render::envoy::Bootstrap;

const MANAGER: &str = "/static_resources/listeners/0/filter_chains/0/filters/0/typed_config";

pub struct Setup {
    template: Bootstrap,
    xds: Arc<Xds>,
    /// Has the module and the bootstraps. Envoy reads those only when it starts or reloads the filter.
    folder: Option<TempDir>,
}

/// A bootstrap, and the resources that were cut out of it.
struct Parts {
    bootstrap: Value,
    resources: [(Kind, Vec<Value>); 3],
}

impl Setup {
    pub fn new(template: Bootstrap, xds: Arc<Xds>) -> Self {
        Self { template, xds, folder: None }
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
        }
        for (kind, resources) in cut(&template)?.resources {
            self.xds.set(kind, resources);
        }
        self.template = template;
        Ok(())
    }

    /// Returns the path of a bootstrap for an Envoy that is about to start.
    pub fn prepare(&mut self, index: usize, node: &str, listen: SocketAddr) -> anyhow::Result<PathBuf> {
        let module = self.write_module()?;
        self.change(|template| template.module_path = module.display().to_string())?;
        self.xds.forget(node);
        let parts = cut(&Bootstrap { node: node.to_owned(), listen, ..self.template.clone() })?;
        let path = module.with_file_name(format!("envoy-{index}.json"));
        fs::write(&path, parts.bootstrap.to_string()).with_context(|| path.display().to_string())?;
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
        fs::write(&path, module.bytes()?).with_context(|| path.display().to_string())?;
        self.folder = Some(folder);
        Ok(path)
    }
}

fn cut(bootstrap: &Bootstrap) -> anyhow::Result<Parts> {
    let source = xds::config_source(&bootstrap.config.controller.cluster);
    let mut bootstrap: Value = document::parse_generated(&bootstrap.to_yaml())?;

    let manager =
        bootstrap.pointer_mut(MANAGER).and_then(Value::as_object_mut).context("no connection manager")?;
    let routes = manager.remove("route_config").context("no routes")?;
    manager.insert("rds".into(), json!({"route_config_name": routes["name"], "config_source": source}));
    let filter = manager["http_filters"][0].take();
    let discovery = json!({"config_source": source, "type_urls": [filter["typed_config"]["@type"]]});
    manager["http_filters"][0] = json!({"name": filter["name"], "config_discovery": discovery});

    let clusters = bootstrap["static_resources"]["clusters"].as_array_mut().context("no clusters")?;
    let pools = clusters.extract_if(.., |cluster| cluster["type"] == "EDS").collect();
    bootstrap["dynamic_resources"] = json!({"cds_config": source});
    bootstrap["admin"] = json!({"address": {"socket_address": {"address": "127.0.0.1", "port_value": 0}}});
    Ok(Parts {
        bootstrap,
        resources: [(Kind::Clusters, pools), (Kind::Routes, vec![routes]), (Kind::Filter, vec![filter])],
    })
}
