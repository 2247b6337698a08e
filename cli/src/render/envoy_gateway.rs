//! The policies that put podpick on an HTTPRoute of Envoy Gateway.

use podpick_controller::source::address::Address;
use podpick_wire::config::PluginConfig;
use podpick_wire::names::{DESTINATION_HEADER, OWNED_HEADERS};
use serde_json::{Value, json};

use super::envoy::clusters::{self, NO_BREAKER};
use super::gateway_flags::{GATEWAY_API, GatewayFlags, RemoteModule, name};
use super::yaml::{self, Comment};
use crate::plugin_config;

const HEADING: &str = "\
# podpick on an HTTPRoute of Envoy Gateway 1.5 or later. Made by `podpick render envoy-gateway`.
# The EnvoyPatchPolicy needs extensionApis.enableEnvoyPatchPolicy in Envoy Gateway's own configuration.
";
const COMMENTS: &[Comment] = &[
    Comment { on: "requestTimeout", text: "The default is 15 s, which would cut a long generation." },
    Comment {
        on: "bufferLimit",
        text: "Envoy retries only a body that fits its buffer, and by default that is 32 KiB.",
    },
    Comment {
        on: "podpick.token",
        text: "The token comes from Envoy's environment, so that no configuration holds it.",
    },
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: GatewayFlags,
    /// The HTTPRoute, in the Gateway's namespace, whose backend is the pool
    #[arg(long, value_name = "NAME", default_value = "inference-route", value_parser = name)]
    route: String,
    /// The pool, as NAME or NAMESPACE/NAME [default: the route's name]
    #[arg(long, value_name = "POOL")]
    pool: Option<String>,
}

impl Args {
    pub fn to_yaml(&self) -> anyhow::Result<String> {
        let config = self.config()?;
        let policies =
            [self.extension(&config)?, self.backend_traffic(), self.client_traffic(), self.patch(&config)];
        let documents = policies.iter().map(|policy| yaml::document(policy, COMMENTS));
        Ok(HEADING.to_owned() + &documents.collect::<anyhow::Result<Vec<_>>>()?.join("---\n"))
    }

    fn config(&self) -> anyhow::Result<PluginConfig> {
        let mut defaults = self.flags.config_defaults();
        // Envoy Gateway cannot set allow_on_headers_stop_iteration.
        defaults["headersOnly"] = json!(true);
        let mut config = self.flags.read_config(&defaults)?;
        let pool = config.pools.entry(self.pool.clone().unwrap_or_else(|| self.route.clone())).or_default();
        pool.clusters.push(format!("httproute/{}/{}/rule/*", self.flags.namespace, self.route));
        Ok(config)
    }

    fn extension(&self, config: &PluginConfig) -> anyhow::Result<Value> {
        let RemoteModule { url, sha256 } = self.flags.remote_module()?;
        let code = match url.strip_prefix("oci://") {
            Some(image) => json!({"type": "Image", "image": {"url": image, "sha256": sha256}}),
            None => json!({"type": "HTTP", "http": {"url": url, "sha256": sha256}}),
        };
        let wasm = json!({"name": "podpick", "failOpen": true, "code": code, "config": plugin_config::compact(config)});
        let spec = json!({"targetRefs": [self.route_target()], "wasm": [wasm]});
        Ok(self.policy("EnvoyExtensionPolicy", &self.route, spec))
    }

    fn backend_traffic(&self) -> Value {
        let spec = json!({
            "targetRefs": [self.route_target()],
            "loadBalancer": {"type": "LeastRequest", "endpointOverride": {"extractFrom": [{"header": DESTINATION_HEADER}]}},
            "timeout": {"http": {"requestTimeout": "0s"}},
            "circuitBreaker": {
                "maxConnections": NO_BREAKER,
                "maxPendingRequests": NO_BREAKER,
                "maxParallelRequests": NO_BREAKER,
                "maxParallelRetries": NO_BREAKER,
            },
        });
        self.policy("BackendTrafficPolicy", &self.route, spec)
    }

    fn client_traffic(&self) -> Value {
        let spec = json!({
            "targetRefs": [self.flags.target()],
            "connection": {"bufferLimit": "4Mi"},
            "http2": {"initialStreamWindowSize": "4Mi", "initialConnectionWindowSize": "16Mi"},
            // Keeps clients from choosing a pod, even while the filter is bypassed.
            "headers": {"earlyRequestHeaders": {"remove": OWNED_HEADERS}},
        });
        self.policy("ClientTrafficPolicy", &self.flags.gateway, spec)
    }

    /// Adds the cluster through which the filter reaches the controller.
    fn patch(&self, config: &PluginConfig) -> Value {
        let name = &config.controller.cluster;
        let cluster =
            clusters::controller(name, &Address::Name(self.flags.controller.clone(), self.flags.grpc_port));
        let spec = json!({
            "targetRef": self.flags.target(),
            "type": "JSONPatch",
            "jsonPatches": [{
                "type": "type.googleapis.com/envoy.config.cluster.v3.Cluster",
                "name": name,
                "operation": {"op": "add", "path": "", "value": cluster},
            }],
        });
        self.policy("EnvoyPatchPolicy", &self.flags.gateway, spec)
    }

    fn route_target(&self) -> Value {
        json!({"group": GATEWAY_API, "kind": "HTTPRoute", "name": self.route})
    }

    /// A policy is named after the object that it targets.
    fn policy(&self, kind: &str, target: &str, spec: Value) -> Value {
        json!({
            "apiVersion": "gateway.envoyproxy.io/v1alpha1",
            "kind": kind,
            "metadata": {"name": format!("podpick-{target}"), "namespace": self.flags.namespace},
            "spec": spec,
        })
    }
}
