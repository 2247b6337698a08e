//! Entries of `http_filters`: podpick itself, and the header mutations that go with it.

use podpick_wire::config::{FailureMode, PluginConfig};
use podpick_wire::names::SUBSET_NAMESPACE;
use serde_json::{Value, json};

use super::{NAME, PICKER_CLUSTER};
use crate::module::Module;
use crate::plugin_config;

pub const HEADER_MUTATION: &str =
    "type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation";

pub fn type_url(module: Module) -> &'static str {
    match module {
        Module::Wasm => "type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm",
        Module::ExtProc => "type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor",
        Module::Native => {
            "type.googleapis.com/envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilter"
        }
    }
}

/// The filter, with its module in a local file. For ext_proc, `path` means nothing.
pub fn from_file(module: Module, path: &str, config: &PluginConfig) -> Value {
    let file = json!({"local": {"filename": path}});
    match module {
        Module::Wasm => wasm(file, config, OnTrap::Reload),
        Module::ExtProc => ext_proc(config),
        Module::Native => json!({"name": NAME, "typed_config": {
            "@type": type_url(Module::Native),
            "dynamic_module_config": {"module": file},
            "filter_name": NAME,
            "filter_config": configuration(config),
        }}),
    }
}

/// The attributes tell the picker what a filter would know, and that this Envoy has our routes.
fn ext_proc(config: &PluginConfig) -> Value {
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

/// The wasm filter. `code` says where its module is.
pub fn wasm(code: Value, config: &PluginConfig, on_trap: OnTrap) -> Value {
    let mut plugin = json!({"name": NAME, "configuration": configuration(config), "allow_on_headers_stop_iteration": true});
    match on_trap {
        OnTrap::Reload => {
            plugin["failure_policy"] = json!("FAIL_RELOAD");
            plugin["reload_config"] = json!({"backoff": {"base_interval": "0.02s"}});
        }
        OnTrap::Bypass => plugin["failure_policy"] = json!("FAIL_OPEN"),
    }
    plugin["vm_config"] = json!({"vm_id": NAME, "runtime": "envoy.wasm.runtime.v8", "code": code});
    json!({"name": NAME, "typed_config": {"@type": type_url(Module::Wasm), "config": plugin}})
}

fn configuration(config: &PluginConfig) -> Value {
    string_value(&plugin_config::compact(config).to_string())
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
