//! The bootstrap for a plain Envoy. The checked-in envoy.yaml and `podpick run` both come from it.

pub mod balancer;
pub mod clusters;
mod comments;
pub mod filter;
pub mod listener;
pub mod memory;
pub mod retries;
pub mod routes;
pub mod telemetry;
pub mod tls;

use std::net::SocketAddr;

use crate::address::Address;
use crate::transport::Transport;
use podpick_common::reach::{FallbackTarget, Tls};
use podpick_wire::config::PluginConfig;
use podpick_wire::names::{ALL_POOLS, POOL_CLUSTER_PREFIX};
use serde_json::{Value, json};

use self::balancer::Balancer;
use self::filter::{OnTrap, Role};
use self::listener::Routes;
use self::retries::Retries;
use self::telemetry::Telemetry;
use self::tls::{Certificate, ListenerTls};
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
    /// `None` unless the pool gets only the requests that other pools pass on to it.
    pub as_fallback: Option<FallbackTarget>,
    /// Some of its endpoints have an API key, which Envoy adds.
    pub has_server_keys: bool,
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
    /// A file names the listener's certificate by these paths.
    pub listener_tls: ListenerTls,
    /// Over xDS, Envoy gets the certificate itself.
    pub certificate: Option<Certificate>,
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
        let routes = Routes::Inline(routes::configuration(self));
        let server_keys = self.pools.iter().any(|pool| pool.has_server_keys).then(filter::server_keys);
        let filters = [self.filter(), filter::router(self.gate().into_iter().chain(server_keys))];
        let listener = listener::listener(self, routes, &filters, self.listener_tls.transport_socket());
        let bootstrap = self.with_resources(listener, clusters::of_pods(self));
        Ok(comments::heading(self.module) + &yaml::document(&bootstrap, comments::ON_KEYS)?)
    }

    /// A bootstrap that gets the clusters of pods, its routes, its certificate, [`Self::filter`] and [`Self::gate`] from an
    /// xDS `source`.
    pub fn with_discovery(&self, source: &Value) -> Value {
        let discovery = json!({"config_source": source, "type_urls": [filter::type_url(self.module)]});
        let filter = json!({"name": NAME, "config_discovery": discovery});
        let gate = self.gate().map(|gate| json!({"name": gate["name"], "config_discovery": discovery}));
        let filters = [filter, filter::router(gate.into_iter().chain([filter::server_keys()]))];
        let tls = self.certificate.as_ref().map(|_| tls::with_discovered_certificate(source));
        let listener = listener::listener(self, Routes::Discovered(source.clone()), &filters, tls);
        let mut bootstrap = self.with_resources(listener, Vec::new());
        bootstrap["dynamic_resources"] = json!({"cds_config": source});
        bootstrap
    }

    /// A bootstrap with the same pods, routes and retries, in which one of Envoy's own balancers picks the pod.
    pub fn with_balancer(&self, balancer: Balancer, closes_connections: bool) -> Value {
        let mut routes = routes::configuration(self);
        if closes_connections {
            routes["request_headers_to_add"] = json!([{"header": {"key": "connection", "value": "close"}}]);
        }
        let listener = listener::listener(self, Routes::Inline(routes), &[filter::router([])], None);
        let mut clusters = clusters::of_pods(self);
        for cluster in &mut clusters {
            cluster["load_balancing_policy"] = balancer.policy();
        }
        self.with_resources(listener, clusters)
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

    pub fn filter(&self) -> Value {
        self.module_as(Role::Filter(&self.config)).unwrap_or_else(|| {
            let mut filter = filter::ext_proc(&self.config);
            if self.envoy_version >= KEEPS_LENGTH_SINCE {
                // Otherwise every body goes on in chunks. The picker corrects the length of one that it changes.
                filter["typed_config"]["allow_content_length_header"] = json!(true);
            }
            filter
        })
    }

    /// The picker has none.
    pub fn gate(&self) -> Option<Value> {
        self.module_as(Role::Gate)
    }

    fn module_as(&self, role: Role) -> Option<Value> {
        let file = json!({"local": {"filename": self.module_path}});
        match self.module {
            Module::Wasm => Some(filter::wasm(file, role, OnTrap::Reload)),
            Module::Native => Some(filter::native(&self.module_path, role)),
            Module::ExtProc => None,
        }
    }

    /// One for each pool, and with several pools one more, in which a stored response is looked for.
    pub fn pool_clusters(&self) -> Vec<PoolCluster> {
        let mut clusters = self.pools.clone();
        if let [first, _, ..] = Vec::from_iter(self.open_pools())[..] {
            let mut transport = first.transport.clone();
            let alike = self.open_pools().filter(|pool| pool.transport.tls == first.transport.tls);
            transport.names.extend(alike.flat_map(|pool| pool.transport.names.clone()));
            let has_server_keys = self.open_pools().any(|pool| pool.has_server_keys);
            clusters.push(PoolCluster {
                id: ALL_POOLS.to_owned(),
                transport,
                as_fallback: None,
                has_server_keys,
            });
        }
        clusters
    }

    /// The pools that a client's request may go to at first.
    fn open_pools(&self) -> impl Iterator<Item = &PoolCluster> {
        self.pools.iter().filter(|pool| pool.as_fallback.is_none())
    }
}

fn socket_address(host: impl ToString, port: u16) -> Value {
    json!({"socket_address": {"address": host.to_string(), "port_value": port}})
}
