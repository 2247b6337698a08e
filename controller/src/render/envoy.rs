//! The bootstrap for a plain Envoy. The checked-in envoy.yaml and `podpick run` both come from it.

use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use podpick_wire::config::PluginConfig;
use podpick_wire::names::{ALL_POOLS, ANY_POOL_CLUSTER, POOL_CLUSTER_PREFIX, POOL_HEADER, UNBUFFERED_HEADER};
use serde_json::json;

use super::memory::{
    BACK_PRESSURE_BYTES, HeapArgs, buffer_limit, connection_buffer_limit, retry_buffer_limit,
};
use super::tls::{self, ListenerTls};
use super::{compact_config, fill, flow, quoted, read_config};
use crate::document;
use crate::module::{EnvoyVersion, Module, parse_envoy_version};
use crate::net::{DEFAULT_GRPC, DEFAULT_LISTEN, listen_address};
use crate::source::address::Address;
use crate::source::file;
use crate::transport::{Tls, Transport};

const TEMPLATE: &str = include_str!("envoy.yaml.in");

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
    /// plugin_config, as JSON or YAML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Add a route and a cluster for each pool of this file. Needed for several pools, and for h2c
    #[arg(long, value_name = "FILE")]
    pools: Option<PathBuf>,
    /// Also retry a request that a pod took and then dropped. A prompt that crashes one pod then crashes the whole list
    #[arg(long)]
    retry_taken: bool,
    /// Use an ORIGINAL_DST cluster, which needs no endpoints from xDS but takes one pod and has no fallback
    #[arg(long, conflicts_with = "pools")]
    original_dst: bool,
    /// The oldest Envoy that will run it. From 1.37, a slow client costs less memory [default: the oldest that the module allows]
    #[arg(long, value_name = "VERSION", value_parser = parse_envoy_version)]
    envoy_version: Option<EnvoyVersion>,
    #[command(flatten)]
    heap: HeapArgs,
    #[command(flatten)]
    listener_tls: ListenerTls,
    #[command(flatten)]
    endpoint_tls: Tls,
}

impl Args {
    pub fn into_bootstrap(self) -> anyhow::Result<Bootstrap> {
        let (mut pools, endpoint_tls) = (Vec::new(), self.endpoint_tls.if_set());
        if let Some(path) = &self.pools {
            let entries = file::parse(&document::read(path)?).with_context(|| path.display().to_string())?;
            for pool in entries {
                pools.push(PoolCluster { transport: pool.transport(endpoint_tls.as_ref()), id: pool.name });
            }
        }
        let defaults =
            if self.original_dst { json!({"maxEndpoints": 1}) } else { config_defaults(self.retry_taken) };
        let config = read_config(self.config.as_deref(), &defaults)?;
        ensure!(
            !self.original_dst || retries(&config) == 0,
            "an ORIGINAL_DST cluster cannot read a list: maxEndpoints must be 1"
        );
        Ok(Bootstrap {
            node: "podpick".to_owned(),
            listen: self.listen,
            controller: self.controller,
            module: self.module,
            // The dynamic loader would look for a bare name among the system's libraries.
            module_path: match (
                self.module,
                self.module_path.unwrap_or_else(|| self.module.file_name().to_owned()),
            ) {
                (Module::Native, name) if !name.contains('/') => format!("./{name}"),
                (_, path) => path,
            },
            envoy_version: self.envoy_version.unwrap_or_default().max(self.module.oldest_envoy()),
            heap_limit: self.heap.bytes(&config),
            listener_tls: self.listener_tls,
            endpoint_tls,
            config,
            pools,
            retry_taken: self.retry_taken,
            original_dst: self.original_dst,
        })
    }
}

#[derive(Clone, PartialEq)]
pub struct PoolCluster {
    pub id: String,
    pub transport: Transport,
}

#[derive(Clone)]
pub struct Bootstrap {
    pub node: String,
    pub listen: SocketAddr,
    pub controller: Address,
    pub module: Module,
    pub module_path: String,
    pub envoy_version: EnvoyVersion,
    pub heap_limit: u64,
    pub listener_tls: ListenerTls,
    /// For a pool that is not among `pools`.
    pub endpoint_tls: Option<Tls>,
    pub config: PluginConfig,
    pub pools: Vec<PoolCluster>,
    pub retry_taken: bool,
    pub original_dst: bool,
}

/// Enough retries to reach the end of the longest list.
pub fn retries(config: &PluginConfig) -> u32 {
    let lengths = config.pools.values().filter_map(|pool| pool.max_endpoints);
    lengths.fold(config.max_endpoints, u32::max) - 1
}

/// What every command that makes a retry policy adds to plugin_config. When several pods die together, a whole list
/// can be dead. But a prompt that crashes its pod must not be taken any further.
pub fn config_defaults(retry_taken: bool) -> serde_json::Value {
    json!({"spareAttempts": if retry_taken { 0 } else { 5 }})
}

/// The conditions for HTTP. Those for gRPC are named apart.
pub fn retry_on(retry_taken: bool) -> String {
    let reset = if retry_taken { "reset" } else { "reset-before-request" };
    format!("connect-failure,refused-stream,{reset},retriable-status-codes")
}

impl Bootstrap {
    pub fn to_yaml(&self) -> String {
        let (controller_type, controller_host, controller_port) = match &self.controller {
            Address::Ip(address) => ("STATIC", address.ip().to_string(), address.port()),
            Address::Name(host, port) => ("STRICT_DNS", host.clone(), *port),
        };
        let only_pool = match self.pools.as_slice() {
            [] => Transport::new(false, self.endpoint_tls.clone(), std::iter::empty()),
            // A second pool may have come after the first, which Envoy must reach for as long as it lingers.
            [first, ..] => first.transport.clone(),
        };
        let is_dual_stack = self.listen.ip() == Ipv6Addr::UNSPECIFIED;
        let discovery = if self.original_dst {
            include_str!("original_dst.yaml.in")
        } else {
            include_str!("eds.yaml.in")
        };
        let controller_cluster = ("controller_cluster", quoted(&self.config.controller.cluster));
        let (major, minor) = self.envoy_version;
        let values = [
            ("discovery", fill(discovery, std::slice::from_ref(&controller_cluster))),
            ("node", quoted(&self.node)),
            ("listen_ip", quoted(&self.listen.ip().to_string())),
            ("listen_port", self.listen.port().to_string()),
            ("buffer_limit", buffer_limit(&self.config).to_string()),
            (
                "connection_buffer_limit",
                connection_buffer_limit(&self.config, self.envoy_version).to_string(),
            ),
            ("heap_limit", self.heap_limit.to_string()),
            ("retry_on", retry_on(self.retry_taken) + ",unavailable"),
            ("retries", retries(&self.config).to_string()),
            (
                "access_log",
                if self.config.access_log { include_str!("access_log.yaml.in") } else { "" }.to_owned(),
            ),
            ("routes", self.routes()),
            (
                "filter",
                filter(self.module, &self.module_path, &self.config)
                    .trim_end()
                    .replace('\n', "\n              "),
            ),
            ("oldest_envoy", format!("{major}.{minor}")),
            ("module_flag", if self.module == Module::Native { " --module native" } else { "" }.to_owned()),
            ("module_file", self.module.file_name().to_owned()),
            ("protocol", protocol(only_pool.h2c)),
            ("transport_socket", transport_socket("    ", tls::towards_pods(&only_pool))),
            ("listener_tls", transport_socket("      ", self.listener_tls.transport_socket())),
            ("ipv4_compat", if is_dual_stack { ", ipv4_compat: true" } else { "" }.to_owned()),
            ("pool_clusters", self.clusters().iter().map(cluster).collect()),
            controller_cluster,
            ("controller_type", controller_type.to_owned()),
            ("controller_host", quoted(&controller_host)),
            ("controller_port", controller_port.to_string()),
        ];
        fill(TEMPLATE, &values)
    }

    /// One for each pool, and with several pools one more, in which a stored response is looked for.
    pub fn clusters(&self) -> Vec<PoolCluster> {
        let mut clusters = self.pools.clone();
        if let [first, _, ..] = self.pools.as_slice() {
            let mut transport = first.transport.clone();
            let alike = self.pools.iter().filter(|pool| pool.transport.tls == first.transport.tls);
            transport.names.extend(alike.flat_map(|pool| pool.transport.names.clone()));
            clusters.push(PoolCluster { id: ALL_POOLS.to_owned(), transport });
        }
        clusters
    }

    /// Two routes for each pool and two for the rest: first for unbuffered bodies, then for all others.
    fn routes(&self) -> String {
        let own = self.clusters().into_iter().map(|pool| {
            let header = format!("{{name: {POOL_HEADER}, string_match: {{exact: {}}}}}", quoted(&pool.id));
            (vec![header], quoted(&pool.cluster_name()))
        });
        let mut routes = Vec::new();
        for (headers, cluster) in own.chain([(Vec::new(), ANY_POOL_CLUSTER.to_owned())]) {
            let unbuffered =
                [headers.clone(), vec![format!("{{name: {UNBUFFERED_HEADER}, present_match: true}}")]]
                    .concat();
            for (headers, limit) in
                [(unbuffered, BACK_PRESSURE_BYTES), (headers, retry_buffer_limit(&self.config))]
            {
                let headers = if headers.is_empty() {
                    String::new()
                } else {
                    format!(", headers: [{}]", headers.join(", "))
                };
                routes.push(format!("- match: {{prefix: /{headers}}}"));
                routes.push(format!("  route: {{cluster: {cluster}, timeout: 0s}}"));
                routes.push(format!("  request_body_buffer_limit: {limit}"));
            }
        }
        routes.join("\n              ")
    }
}

/// The filter's `typed_config`, for a module in a local file.
pub fn filter(module: Module, path: &str, config: &PluginConfig) -> String {
    let template =
        if module == Module::Wasm { include_str!("wasm.yaml.in") } else { include_str!("native.yaml.in") };
    fill(template, &[("plugin_config", quoted(&compact_config(config))), ("module_path", quoted(path))])
}

fn protocol(h2c: bool) -> String {
    if h2c {
        format!("http2_protocol_options: {{initial_stream_window_size: {BACK_PRESSURE_BYTES}}}")
    } else {
        "http_protocol_options: {}".to_owned()
    }
}

/// A whole line, or nothing.
fn transport_socket(indent: &str, socket: Option<serde_json::Value>) -> String {
    socket.map(|socket| format!("{indent}transport_socket: {}\n", flow(&socket))).unwrap_or_default()
}

fn cluster(pool: &PoolCluster) -> String {
    let values = [
        ("name", quoted(&pool.cluster_name())),
        ("protocol", protocol(pool.transport.h2c)),
        ("transport_socket", transport_socket("    ", tls::towards_pods(&pool.transport))),
    ];
    fill(include_str!("pool_cluster.yaml.in"), &values)
}

impl PoolCluster {
    pub fn cluster_name(&self) -> String {
        format!("{POOL_CLUSTER_PREFIX}{}", self.id)
    }
}
