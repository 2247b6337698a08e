//! The EnvoyFilter that puts podpick on an Istio Gateway. A test keeps the Helm chart's template equal to it.

use podpick_wire::config::PluginConfig;
use podpick_wire::names::{DESTINATION_HEADER, OWNED_HEADERS, UNBUFFERED_HEADER};
use serde_json::{Value, json};

use super::envoy::filter::{self, OnTrap};
use super::envoy::listener::{MANAGER_NAME, MANAGER_TYPE};
use super::envoy::{clusters, memory};
use super::gateway_flags::GatewayFlags;
use super::yaml::{self, Comment};
use crate::module::Module;

const HEADING: &str =
    "# Puts podpick in place of the EPP for every InferencePool on one Gateway. Delete it to go back.\n";
const REFERENCED_SERVICES: &str = "envoyfilter.istio.io/referenced-services";
const COMMENTS: &[Comment] = &[
    Comment {
        on: REFERENCED_SERVICES,
        text: "Keeps the controller's cluster on the gateway under PILOT_FILTER_GATEWAY_CLUSTER_CONFIG.",
    },
    Comment {
        on: "failure_policy",
        text: "With any other policy, Istio denies every route when it cannot fetch the module.",
    },
    Comment {
        on: "podpick.destination",
        text: "Istio's clusters read the list from metadata, which wasm cannot write.",
    },
    Comment {
        on: "per_connection_buffer_limit_bytes",
        text: "A body is held while it is read, so this limit and the HTTP/2 windows must be above maxBodyBytes.",
    },
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: GatewayFlags,
    /// The build of the filter. Istio does not fetch the native one: mount it in the gateway's pods
    #[arg(long, default_value = "wasm")]
    module: Module,
    /// Where the native module is in those pods
    #[arg(long, value_name = "FILE", default_value = "/opt/podpick/libpodpick.so", conflicts_with_all = ["module_url", "sha256"])]
    module_path: String,
}

impl Args {
    pub fn to_yaml(&self) -> anyhow::Result<String> {
        Ok(HEADING.to_owned() + &yaml::document(&self.envoy_filter()?, COMMENTS)?)
    }

    fn envoy_filter(&self) -> anyhow::Result<Value> {
        let flags = &self.flags;
        let mut defaults = flags.config_defaults();
        defaults["controller"] = json!({"cluster": self.controller_cluster(flags.grpc_port)});
        let config = flags.read_config(&defaults)?;

        let mut patches = Vec::new();
        if self.module == Module::Wasm {
            patches.push(self.fetch_module(&config)?);
        }
        // A client must not choose its pod, even while the filter is bypassed.
        patches.push(before_ext_proc(filter::header_removal("podpick.strip", &OWNED_HEADERS)));
        patches.extend(self.filters(&config).map(before_ext_proc));
        // The EPP is no longer asked.
        patches
            .push(json!({"applyTo": "HTTP_FILTER", "match": ext_proc(), "patch": {"operation": "REMOVE"}}));
        patches.extend(raise_buffers(memory::buffer_limit(&config)));
        patches.push(merge(
            "CLUSTER",
            json!({"context": "GATEWAY", "cluster": {"service": flags.controller, "portNumber": flags.grpc_port}}),
            json!({"typed_extension_protocol_options": clusters::controller_protocol()}),
        ));
        Ok(json!({
            "apiVersion": "networking.istio.io/v1alpha3",
            "kind": "EnvoyFilter",
            "metadata": {
                "name": format!("podpick-{}", flags.gateway),
                "namespace": flags.namespace,
                "annotations": {REFERENCED_SERVICES: flags.controller},
            },
            "spec": {"targetRefs": [flags.target()], "configPatches": patches},
        }))
    }

    /// Istio's name for the cluster of one of the controller's ports.
    fn controller_cluster(&self, port: u16) -> String {
        format!("outbound|{port}||{}", self.flags.controller)
    }

    /// The wasm filter as an extension config, whose module Istio's agent fetches.
    fn fetch_module(&self, config: &PluginConfig) -> anyhow::Result<Value> {
        let module = self.flags.remote_module()?;
        let uri = json!({"uri": module.url, "cluster": self.controller_cluster(self.flags.admin_port), "timeout": "10s"});
        let code = json!({"remote": {"http_uri": uri, "sha256": module.sha256}});
        let filter = filter::wasm(code, config, OnTrap::Bypass);
        Ok(json!({"applyTo": "EXTENSION_CONFIG", "patch": {"operation": "ADD", "value": filter}}))
    }

    /// podpick, and a filter after it that keeps its headers from the pods.
    fn filters(&self, config: &PluginConfig) -> [Value; 2] {
        match self.module {
            Module::Wasm => [discovered_filter(), headers_to_metadata()],
            // The native module writes the metadata itself.
            Module::Native => [
                filter::from_file(Module::Native, &self.module_path, config),
                filter::header_removal("podpick.tidy", &[DESTINATION_HEADER, UNBUFFERED_HEADER]),
            ],
        }
    }
}

fn discovered_filter() -> Value {
    // Istio's agent sends an RBAC filter that allows everything when it cannot fetch the module.
    let stand_in = "type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC";
    json!({"name": "podpick", "config_discovery": {
        "config_source": {"ads": {}, "initial_fetch_timeout": "0s"},
        "type_urls": [filter::type_url(Module::Wasm), stand_in],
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

fn raise_buffers(limit: usize) -> [Value; 2] {
    let manager =
        json!({"context": "GATEWAY", "listener": {"filterChain": {"filter": {"name": MANAGER_NAME}}}});
    let windows = json!({"initial_stream_window_size": limit, "initial_connection_window_size": limit});
    [
        merge("LISTENER", json!({"context": "GATEWAY"}), json!({"per_connection_buffer_limit_bytes": limit})),
        merge(
            "NETWORK_FILTER",
            manager,
            json!({"typed_config": {"@type": MANAGER_TYPE, "http2_protocol_options": windows}}),
        ),
    ]
}

/// Matches the filter through which Istio asks the EPP.
fn ext_proc() -> Value {
    let filter = json!({"name": MANAGER_NAME, "subFilter": {"name": "envoy.filters.http.ext_proc"}});
    json!({"context": "GATEWAY", "listener": {"filterChain": {"filter": filter}}})
}

fn before_ext_proc(filter: Value) -> Value {
    json!({"applyTo": "HTTP_FILTER", "match": ext_proc(), "patch": {"operation": "INSERT_BEFORE", "value": filter}})
}

fn merge(apply_to: &str, condition: Value, value: Value) -> Value {
    json!({"applyTo": apply_to, "match": condition, "patch": {"operation": "MERGE", "value": value}})
}
