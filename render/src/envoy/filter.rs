//! Entries of `http_filters`: podpick itself, the router with its gate, and the header mutations that go with it.

use podpick_wire::config::{FailureMode, PluginConfig};
use podpick_wire::names::{GATE_CONFIG, SUBSET_NAMESPACE};
use serde_json::{Value, json};

use super::{NAME, PICKER_CLUSTER};
use crate::module::Module;
use crate::plugin_config;
use crate::transport::{KEY_HEADERS, KEY_NAMESPACE};

pub const ROUTER: &str = "envoy.filters.http.router";
pub const HEADER_MUTATION: &str =
    "type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation";

pub const SERVER_KEYS: &str = "podpick.server_keys";

pub fn type_url(module: Module) -> &'static str {
    match module {
        Module::Wasm => "type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm",
        Module::ExtProc => "type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor",
        Module::Native => {
            "type.googleapis.com/envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilter"
        }
    }
}

/// What a module is loaded as.
#[derive(Clone, Copy)]
pub enum Role<'a> {
    Filter(&'a PluginConfig),
    Gate,
}

impl Role<'_> {
    pub fn name(self) -> &'static str {
        match self {
            Self::Filter(_) => NAME,
            Self::Gate => "podpick.gate",
        }
    }

    fn configuration(self) -> Value {
        match self {
            Self::Filter(config) => string_value(&plugin_config::compact(config).to_string()),
            Self::Gate => string_value(GATE_CONFIG),
        }
    }
}

pub fn native(path: &str, role: Role) -> Value {
    json!({"name": role.name(), "typed_config": {
        "@type": type_url(Module::Native),
        "dynamic_module_config": {"module": {"local": {"filename": path}}},
        "filter_name": role.name(),
        "filter_config": role.configuration(),
    }})
}

/// The last of any list of upstream filters.
pub fn upstream_codec() -> Value {
    json!({
        "name": "envoy.filters.http.upstream_codec",
        "typed_config": {"@type": "type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec"},
    })
}

/// `upstream_filters` run for each attempt.
pub fn router(upstream_filters: impl IntoIterator<Item = Value>) -> Value {
    let mut config = json!({"@type": "type.googleapis.com/envoy.extensions.filters.http.router.v3.Router"});
    let mut filters = Vec::from_iter(upstream_filters);
    if !filters.is_empty() {
        filters.push(upstream_codec());
        config["upstream_http_filters"] = filters.into();
    }
    json!({"name": ROUTER, "typed_config": config})
}

/// Gives each attempt its own server's key. It is off, and costs nothing, on routes that do not turn it on.
pub fn server_keys() -> Value {
    let mut mutations = Vec::new();
    for (name, _) in KEY_HEADERS {
        let value = format!("%UPSTREAM_METADATA({KEY_NAMESPACE}:{name})%");
        // The header may have the key of the server before.
        mutations
            .extend([json!({"remove": name}), json!({"append": {"header": {"key": name, "value": value}}})]);
    }
    let mut filter = header_mutation(SERVER_KEYS, mutations.into());
    filter["disabled"] = json!(true);
    filter
}

/// The attributes tell the picker what a filter would know, and that this Envoy has our routes.
pub fn ext_proc(config: &PluginConfig) -> Value {
    json!({"name": NAME, "typed_config": {
        "@type": type_url(Module::ExtProc),
        "grpc_service": {"envoy_grpc": {"cluster_name": PICKER_CLUSTER}},
        "failure_mode_allow": config.failure_mode == FailureMode::FailOpen,
        "message_timeout": "3600s",
        "processing_mode": {
            "request_body_mode": "FULL_DUPLEX_STREAMED",
            "request_trailer_mode": "SEND",
            "response_body_mode": "FULL_DUPLEX_STREAMED",
            "response_trailer_mode": "SEND",
        },
        "request_attributes": ["xds.cluster_name", "connection.id"],
        "response_attributes": ["upstream.address", "upstream.request_attempt_count", "response.code_details"],
        "mutation_rules": {"allow_envoy": true},
        "metadata_options": {
            "forwarding_namespaces": {"untyped": [SUBSET_NAMESPACE]},
            "receiving_namespaces": {"untyped": [NAME]},
        },
    }})
}

/// What Envoy does with a wasm VM that has failed.
pub enum OnTrap {
    Reload,
    Bypass,
}

/// `code` says where the module is. The filter and its gate share a VM only if their `vm_config` is the same.
pub fn wasm(code: Value, role: Role, on_trap: OnTrap) -> Value {
    let mut plugin = json!({"name": role.name(), "configuration": role.configuration(), "allow_on_headers_stop_iteration": true});
    match on_trap {
        OnTrap::Reload => {
            plugin["failure_policy"] = json!("FAIL_RELOAD");
            plugin["reload_config"] = json!({"backoff": {"base_interval": "0.02s"}});
        }
        OnTrap::Bypass => plugin["failure_policy"] = json!("FAIL_OPEN"),
    }
    plugin["vm_config"] = json!({"vm_id": NAME, "runtime": "envoy.wasm.runtime.v8", "code": code});
    json!({"name": role.name(), "typed_config": {"@type": type_url(Module::Wasm), "config": plugin}})
}

pub fn string_value(text: &str) -> Value {
    json!({"@type": "type.googleapis.com/google.protobuf.StringValue", "value": text})
}

pub fn header_mutation(name: &str, request_mutations: Value) -> Value {
    json!({"name": name, "typed_config": {
        "@type": HEADER_MUTATION,
        "mutations": {"request_mutations": request_mutations},
    }})
}

pub fn header_removal(name: &str, headers: &[&str]) -> Value {
    header_mutation(name, headers.iter().map(|header| json!({"remove": header})).collect())
}

/// An extension of the connection manager, which removes them before a route is chosen.
pub fn early_header_removal(headers: &[&str]) -> Value {
    json!({
        "name": "podpick.strip",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation",
            "mutations": Value::from_iter(headers.iter().map(|header| json!({"remove": header}))),
        },
    })
}
