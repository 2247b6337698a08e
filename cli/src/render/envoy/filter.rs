//! Entries of `http_filters`: podpick itself, and the header mutations that go with it.

use podpick_wire::config::PluginConfig;
use serde_json::{Value, json};

use super::NAME;
use crate::module::Module;
use crate::plugin_config;

pub fn type_url(module: Module) -> &'static str {
    match module {
        Module::Wasm => "type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm",
        Module::Native => {
            "type.googleapis.com/envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilter"
        }
    }
}

/// The filter, with its module in a local file.
pub fn from_file(module: Module, path: &str, config: &PluginConfig) -> Value {
    let file = json!({"local": {"filename": path}});
    match module {
        Module::Wasm => wasm(file, config, OnTrap::Reload),
        Module::Native => json!({"name": NAME, "typed_config": {
            "@type": type_url(Module::Native),
            "dynamic_module_config": {"module": file},
            "filter_name": NAME,
            "filter_config": configuration(config),
        }}),
    }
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
    json!({
        "@type": "type.googleapis.com/google.protobuf.StringValue",
        "value": plugin_config::compact(config).to_string(),
    })
}

pub fn header_mutation(name: &str, request_mutations: Value) -> Value {
    json!({"name": name, "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation",
        "mutations": {"request_mutations": request_mutations},
    }})
}

pub fn header_removal(name: &str, headers: &[&str]) -> Value {
    header_mutation(name, headers.iter().map(|header| json!({"remove": header})).collect())
}
