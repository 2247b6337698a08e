//! The patches of the EnvoyFilter.

use podpick_wire::config::PluginConfig;
use podpick_wire::names::{DESTINATION_HEADER, FALLBACK_HEADER, OWNED_HEADERS, UNBUFFERED_HEADER};
use serde_json::{Value, json};

use podpick_render::envoy::filter::{self, HEADER_MUTATION, OnTrap, ROUTER, Role};
use podpick_render::envoy::listener::{MANAGER_NAME, MANAGER_TYPE};
use podpick_render::envoy::retries::Retries;
use podpick_render::envoy::{clusters, memory};
use podpick_render::gateway_flags::{self, RemoteModule, Service};
use podpick_render::module::Module;

/// The name of the filter through which Istio asks the EPP.
pub const EXT_PROC: &str = "envoy.filters.http.ext_proc";
/// Where the first patch has the hash of the wasm module.
pub const MODULE_HASH: &str = "/patch/value/typed_config/config/vm_config/configuration/value";
/// Istio gives the cluster of every InferencePool this port.
const POOL_PORT: u16 = 54321;
/// The proxies whose Envoy is 1.36, which applies a route's buffer limit too late for a filter.
const WITHOUT_ROUTE_LIMITS: &str = r"^1\.28.*";

pub enum Code {
    Wasm(RemoteModule),
    Native { path: String },
}

pub struct Patches {
    pub controller: Service,
    pub code: Code,
    pub config: PluginConfig,
    /// Istio's names for the rules that lead to pools. `None` if they are not known.
    pub pool_rules: Option<Vec<String>>,
}

/// What plugin_config has under Istio, unless the user says otherwise.
pub fn config_defaults(retries: Retries, controller: &Service) -> Value {
    let mut defaults = gateway_flags::config_defaults(retries);
    defaults["controller"] = json!({"cluster": cluster_name(&controller.host, controller.grpc_port)});
    defaults
}

fn cluster_name(host: &str, port: u16) -> String {
    format!("outbound|{port}||{host}")
}

impl Patches {
    pub fn to_values(&self) -> Vec<Value> {
        let mut patches = Vec::new();
        let roles = [Role::Filter(&self.config), Role::Gate];
        let ([podpick, gate], after) = match &self.code {
            Code::Wasm(module) => {
                patches.extend(roles.map(|role| self.fetch_module(module, role)));
                (roles.map(discovered_filter), headers_to_metadata())
            }
            // The native module writes the metadata itself.
            Code::Native { path } => (
                roles.map(|role| filter::native(path, role)),
                filter::header_removal("podpick.tidy", &[DESTINATION_HEADER, UNBUFFERED_HEADER]),
            ),
        };
        // A client must not choose its pod, even while the filter is bypassed.
        patches.push(at_filter(EXT_PROC, "REPLACE", filter::header_removal(EXT_PROC, &OWNED_HEADERS)));
        patches.push(at_filter(EXT_PROC, "INSERT_AFTER", podpick));
        patches.push(at_filter("podpick", "INSERT_AFTER", after));
        patches.push(at_filter(ROUTER, "MERGE", filter::router([gate])));
        let strip = [filter::early_header_removal(&[FALLBACK_HEADER])];
        patches.push(merge(
            "NETWORK_FILTER",
            json!({"context": "GATEWAY", "listener": {"filterChain": {"filter": {"name": MANAGER_NAME}}}}),
            json!({"typed_config": {"@type": MANAGER_TYPE, "early_header_mutation_extensions": strip}}),
        ));
        patches.extend(self.raise_route_buffers());
        patches.extend(self.raise_connection_buffers());
        let Service { host, grpc_port, .. } = &self.controller;
        patches.push(merge(
            "CLUSTER",
            json!({"context": "GATEWAY", "cluster": {"service": host, "portNumber": grpc_port}}),
            json!({"typed_extension_protocol_options": clusters::controller_protocol()}),
        ));
        patches.push(merge(
            "CLUSTER",
            json!({"context": "GATEWAY", "cluster": {"portNumber": POOL_PORT}}),
            json!({"upstream_connection_options": clusters::tcp_keepalive()}),
        ));
        patches
    }

    /// The filter or the gate as an extension config, whose module Istio's agent fetches.
    fn fetch_module(&self, module: &RemoteModule, role: Role) -> Value {
        let cluster = cluster_name(&self.controller.host, self.controller.admin_port);
        let uri = json!({"uri": module.url, "cluster": cluster, "timeout": "10s"});
        let code = json!({"remote": {"http_uri": uri, "sha256": module.sha256}});
        let mut filter = filter::wasm(code, role, OnTrap::Bypass);
        // The module reports this, so the controller can tell which one a gateway has.
        filter["typed_config"]["config"]["vm_config"]["configuration"] = filter::string_value(&module.sha256);
        json!({"applyTo": "EXTENSION_CONFIG", "patch": {"operation": "ADD", "value": filter}})
    }

    fn raise_route_buffers(&self) -> Vec<Value> {
        let raise = |route: Value| {
            let condition = json!({"context": "GATEWAY", "routeConfiguration": {"vhost": {"route": route}}});
            let limit = memory::retry_buffer_limit(&self.config);
            merge("HTTP_ROUTE", condition, json!({"request_body_buffer_limit": limit}))
        };
        match &self.pool_rules {
            Some(names) => names.iter().map(|name| raise(json!({"name": name}))).collect(),
            None => vec![raise(json!({"action": "ROUTE"}))],
        }
    }

    /// This lets every slow client of the gateway take as much memory, so it is only for proxies that need it.
    fn raise_connection_buffers(&self) -> [Value; 2] {
        let limit = memory::buffer_limit(&self.config);
        let listener = json!({"context": "GATEWAY", "proxy": {"proxyVersion": WITHOUT_ROUTE_LIMITS}});
        let mut manager = listener.clone();
        manager["listener"] = json!({"filterChain": {"filter": {"name": MANAGER_NAME}}});
        let windows = json!({"initial_stream_window_size": limit, "initial_connection_window_size": limit});
        [
            merge("LISTENER", listener, json!({"per_connection_buffer_limit_bytes": limit})),
            merge(
                "NETWORK_FILTER",
                manager,
                json!({"typed_config": {"@type": MANAGER_TYPE, "http2_protocol_options": windows}}),
            ),
        ]
    }
}

/// When Istio's agent cannot fetch the module, it sends an RBAC filter in its place. That type is not listed here, so
/// Envoy rejects it and keeps the module that it has. An Envoy that has none runs the default, which does nothing.
fn discovered_filter(role: Role) -> Value {
    json!({"name": role.name(), "config_discovery": {
        "config_source": {"ads": {}, "initial_fetch_timeout": "0s"},
        "default_config": {"@type": HEADER_MUTATION},
        "type_urls": [filter::type_url(Module::Wasm), HEADER_MUTATION],
    }})
}

fn headers_to_metadata() -> Value {
    let rule = |header: &str, namespace: &str, key: &str| {
        let metadata = json!({"metadata_namespace": namespace, "key": key, "type": "STRING"});
        json!({"header": header, "on_header_present": metadata, "remove": true})
    };
    json!({"name": "podpick.destination", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config",
        "request_rules": [
            rule(DESTINATION_HEADER, "envoy.lb", DESTINATION_HEADER),
            rule(UNBUFFERED_HEADER, "podpick", "unbuffered"),
        ],
    }})
}

fn at_filter(name: &str, operation: &str, filter: Value) -> Value {
    let manager = json!({"name": MANAGER_NAME, "subFilter": {"name": name}});
    json!({
        "applyTo": "HTTP_FILTER",
        "match": {"context": "GATEWAY", "listener": {"filterChain": {"filter": manager}}},
        "patch": {"operation": operation, "value": filter},
    })
}

fn merge(apply_to: &str, condition: Value, value: Value) -> Value {
    json!({"applyTo": apply_to, "match": condition, "patch": {"operation": "MERGE", "value": value}})
}
