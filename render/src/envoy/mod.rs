//! The bootstrap for a plain Envoy. The checked-in envoy.yaml and `podpick run` both come from it.

pub mod clusters;
mod comments;
pub mod filter;
pub mod listener;
pub mod memory;
pub mod retries;
mod routes;
pub mod telemetry;
pub mod tls;

use std::net::SocketAddr;

use crate::address::Address;
use crate::transport::Transport;
use podpick_common::reach::Tls;
use podpick_wire::config::PluginConfig;
use podpick_wire::names::{ALL_POOLS, POOL_CLUSTER_PREFIX};
use serde_json::{Value, json};

use self::listener::Routes;
use self::retries::Retries;
use self::telemetry::Telemetry;
use self::tls::ListenerTls;
use super::yaml;
use crate::module::{Module, Version};

/// The name of the listener, the route configuration and the filter.
const NAME: &str = "podpick";
const KEEPS_LENGTH_SINCE: Version = Version { major: 1, minor: 40 };
const PICKER_CLUSTER: &str = "podpick_picker";

#[derive(Clone, PartialEq)]
pub struct PoolCluster {
    pub id: String,
    pub transport: Transport,
}

impl PoolCluster {
    pub fn cluster_name(&self) -> String {
        format!("{POOL_CLUSTER_PREFIX}{}", self.id)
    }
}

#[derive(Clone)]
pub struct Bootstrap {
    pub node: String,
    pub listen: SocketAddr,
    pub controller: Address,
    pub module: Module,
    pub module_path: String,
    /// Where the picker is, for ext_proc.
    pub picker: Address,
    pub envoy_version: Version,
    pub heap_limit: u64,
    pub listener_tls: ListenerTls,
    /// For a pool that is not among `pools`.
    pub endpoint_tls: Option<Tls>,
    pub config: PluginConfig,
    pub pools: Vec<PoolCluster>,
    pub retries: Retries,
    pub telemetry: Telemetry,
    pub original_dst: bool,
}

impl Bootstrap {
    /// A file that has everything in it.
    pub fn to_yaml(&self) -> anyhow::Result<String> {
        let listener = listener::listener(self, Routes::Inline(self.routes()), self.filter());
        let bootstrap = self.with_resources(listener, self.clusters());
        Ok(comments::heading(self.module) + &yaml::document(&bootstrap, comments::ON_KEYS)?)
    }

    /// A bootstrap that gets [`Self::clusters`], [`Self::routes`] and [`Self::filter`] from an xDS `source`.
    pub fn with_discovery(&self, source: &Value) -> Value {
        let discovery = json!({"config_source": source, "type_urls": [filter::type_url(self.module)]});
        let filter = json!({"name": NAME, "config_discovery": discovery});
        let listener = listener::listener(self, Routes::Discovered(source.clone()), filter);
        let mut bootstrap = self.with_resources(listener, Vec::new());
        bootstrap["dynamic_resources"] = json!({"cds_config": source});
        bootstrap
    }

    fn with_resources(&self, listener: Value, mut clusters: Vec<Value>) -> Value {
        if self.module == Module::ExtProc {
            clusters.push(clusters::picker(&self.picker));
        }
        clusters.extend(self.telemetry.otlp.as_ref().map(clusters::collector));
        clusters.push(clusters::controller(&self.config.controller.cluster, &self.controller));
        json!({
            "node": {"id": self.node, "cluster": NAME},
            "overload_manager": memory::overload_manager(self.heap_limit),
            "static_resources": {"listeners": [listener], "clusters": clusters},
        })
    }

    /// The clusters of pods.
    pub fn clusters(&self) -> Vec<Value> {
        clusters::of_pods(self)
    }

    pub fn routes(&self) -> Value {
        routes::configuration(self)
    }

    pub fn filter(&self) -> Value {
        let mut filter = filter::from_file(self.module, &self.module_path, &self.config);
        if self.module == Module::ExtProc && self.envoy_version >= KEEPS_LENGTH_SINCE {
            // Otherwise every body goes on in chunks. The picker corrects the length of one that it changes.
            filter["typed_config"]["allow_content_length_header"] = json!(true);
        }
        filter
    }

    /// One for each pool, and with several pools one more, in which a stored response is looked for.
    pub fn pool_clusters(&self) -> Vec<PoolCluster> {
        let mut clusters = self.pools.clone();
        if let [first, _, ..] = self.pools.as_slice() {
            let mut transport = first.transport.clone();
            let alike = self.pools.iter().filter(|pool| pool.transport.tls == first.transport.tls);
            transport.names.extend(alike.flat_map(|pool| pool.transport.names.clone()));
            clusters.push(PoolCluster { id: ALL_POOLS.to_owned(), transport });
        }
        clusters
    }
}

fn socket_address(host: impl ToString, port: u16) -> Value {
    json!({"socket_address": {"address": host.to_string(), "port_value": port}})
}
