//! The flags of `podpick render envoy`, and the bootstrap that they describe.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use podpick_common::document;
use podpick_render::address::Address;
use podpick_standalone::pools::file;
use podpick_standalone::settings::check_for_keys;
use serde_json::json;

use crate::flags::{DEFAULT_GRPC, DEFAULT_LISTEN, DEFAULT_PICKER, EndpointTls, listen_address};
use podpick_render::envoy::memory::HeapArgs;
use podpick_render::envoy::retries::{Retries, longest_list};
use podpick_render::envoy::telemetry::Telemetry;
use podpick_render::envoy::tls::ListenerTls;
use podpick_render::envoy::{Bootstrap, PoolCluster};
use podpick_render::module::{Module, Version};
use podpick_render::plugin_config;

#[derive(clap::Args)]
pub struct Args {
    /// Where Envoy takes requests
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_LISTEN, value_parser = listen_address)]
    listen: SocketAddr,
    /// The controller's --grpc address, as Envoy sees it
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_GRPC)]
    controller: Address,
    /// The build of the filter
    #[arg(long, default_value = "wasm")]
    module: Module,
    /// Where Envoy finds the output of `podpick render module` [default: ./podpick.wasm or ./libpodpick.so]
    #[arg(long, value_name = "FILE")]
    module_path: Option<String>,
    /// With --module ext-proc: the picker's --listen address, as Envoy sees it
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_PICKER)]
    picker: Address,
    /// plugin_config, as JSON or YAML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Add a route and a cluster for each pool of this file. Needed for several pools, for h2c and for servers' keys
    #[arg(long, value_name = "FILE")]
    pools: Option<PathBuf>,
    #[command(flatten)]
    retries: Retries,
    /// Use an ORIGINAL_DST cluster, which needs no endpoints from xDS but takes one pod and has no fallback
    #[arg(long, conflicts_with = "pools")]
    original_dst: bool,
    /// The oldest Envoy that will run it. From 1.37, a slow client costs less memory [default: the oldest that the module allows]
    #[arg(long, value_name = "VERSION")]
    envoy_version: Option<Version>,
    #[command(flatten)]
    heap: HeapArgs,
    #[command(flatten)]
    telemetry: Telemetry,
    #[command(flatten)]
    listener_tls: ListenerTls,
    #[command(flatten)]
    endpoint_tls: EndpointTls,
}

impl Args {
    pub fn into_bootstrap(self) -> anyhow::Result<Bootstrap> {
        let endpoint_tls = self.endpoint_tls.settings();
        let (mut pools, mut has_client_keys) = (Vec::new(), false);
        if let Some(path) = &self.pools {
            let file =
                file::parse(&document::read(path)?).and_then(|file| file.refuse_keys_of_run().map(|()| file));
            let file = file.with_context(|| path.display().to_string())?;
            has_client_keys = file.keys.is_some();
            for pool in &file.pools {
                pools.push(PoolCluster {
                    transport: pool.transport(endpoint_tls.as_ref()),
                    id: pool.name.clone(),
                    as_fallback: pool.as_fallback(&file.pools),
                    has_server_keys: pool.key_files().next().is_some(),
                });
            }
        }
        let mut defaults =
            if self.original_dst { json!({"maxEndpoints": 1}) } else { self.retries.config_defaults() };
        self.telemetry.add_config_defaults(&mut defaults);
        if let Some(version) = self.envoy_version {
            self.telemetry.check(version)?;
        }
        let config = plugin_config::read(self.config.as_deref(), &defaults)?;
        if has_client_keys {
            check_for_keys(&config)?;
        }
        ensure!(
            !self.original_dst || longest_list(&config) == 1,
            "an ORIGINAL_DST cluster cannot read a list: maxEndpoints must be 1"
        );
        ensure!(
            !self.original_dst || self.module != Module::ExtProc,
            "--original-dst is for the wasm and native modules"
        );
        let mut module_path = self.module_path.unwrap_or_else(|| self.module.file_name().to_owned());
        // The dynamic loader would look for a bare name among the system's libraries.
        if self.module == Module::Native && !module_path.contains('/') {
            module_path.insert_str(0, "./");
        }
        Ok(Bootstrap {
            node: "podpick".to_owned(),
            listen: self.listen,
            controller: self.controller,
            module: self.module,
            module_path,
            picker: self.picker,
            envoy_version: self.envoy_version.unwrap_or_default().max(self.module.oldest_envoy()),
            heap_limit: self.heap.bytes(&config),
            listener_tls: self.listener_tls,
            certificate: None,
            endpoint_tls,
            config,
            pools,
            retries: self.retries,
            telemetry: self.telemetry,
            original_dst: self.original_dst,
        })
    }
}
