//! The policies that put podpick on an HTTPRoute of Envoy Gateway.

use crate::address::Address;
use podpick_wire::config::PluginConfig;
use podpick_wire::names::{DESTINATION_HEADER, OWNED_HEADERS};
use serde_json::{Value, json};

use super::envoy::clusters::{self, NO_BREAKER};
use super::envoy::filter::{self, OnTrap, ROUTER, Role};
use super::envoy::listener::MANAGER_NAME;
use super::envoy::memory;
use super::gateway_flags::{self, GATEWAY_API, GatewayFlags, RemoteModule, Service, name};
use super::yaml::{self, Comment};
use crate::module::{Version, wasm_sha256};
use crate::plugin_config;

/// From this release on, its Envoy applies a route's buffer limit early enough for a filter to hold a body.
const HOLDS_BODIES_SINCE: Version = Version { major: 1, minor: 7 };
/// From this release on, a route's extension policy can be merged with the Gateway's.
const MERGES_EXTENSIONS_SINCE: Version = Version { major: 1, minor: 9 };
/// The cluster from which the gate fetches the module. Where Envoy Gateway serves its own copy cannot be foreseen.
const MODULE_CLUSTER: &str = "podpick_module";
const LISTENER: &str = "type.googleapis.com/envoy.config.listener.v3.Listener";

const HEADING: &str = "\
# podpick on an HTTPRoute of Envoy Gateway. Made by `podpick render envoy-gateway`.
# EnvoyPatchPolicies need extensionApis.enableEnvoyPatchPolicy in Envoy Gateway's own configuration.
";
const COMMENTS: &[Comment] = &[
    Comment { on: "mergeType", text: "The Gateway's own policy of this kind still applies to the route." },
    Comment { on: "requestTimeout", text: "The default is 15 s, which would cut a long generation." },
    Comment { on: "connectionIdleTimeout", text: "vLLM and SGLang close idle connections after 5s." },
    Comment {
        on: "podpick.token",
        text: "The token comes from Envoy's environment, so that no configuration holds it.",
    },
    Comment {
        on: "podpick.strip",
        text: "Keeps clients from choosing a pod, even while the filter is bypassed.",
    },
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: GatewayFlags,
    /// The HTTPRoute, in the Gateway's namespace, whose backend is the pool
    #[arg(long, value_name = "NAME", default_value = "inference-route", value_parser = name)]
    route: String,
    /// A rule of that route that leads to the pool, counted from 0 [default: all]
    #[arg(long, value_name = "INDEX")]
    rule: Vec<u32>,
    /// The pool, as NAME or NAMESPACE/NAME [default: the route's name]
    #[arg(long, value_name = "POOL")]
    pool: Option<String>,
    /// A listener of the Gateway that the route is on. Of several on one port, name the first
    #[arg(long, value_name = "NAME", default_value = "http", value_parser = name)]
    listener: Vec<String>,
    /// The release of Envoy Gateway. Before 1.7, pods are picked by load and session only
    #[arg(long, value_name = "VERSION", default_value = "1.9")]
    release: Version,
}

impl Args {
    pub fn to_yaml(&self) -> anyhow::Result<String> {
        let config = self.config()?;
        let mut gateway_policy = self.patch_policy(&self.flags.gateway, self.gateway_patches(&config));
        // It makes the list that each route's policy adds a gate to.
        gateway_policy["spec"]["priority"] = json!(-1);
        let policies = [
            self.extension(&config)?,
            self.backend_traffic(),
            gateway_policy,
            self.patch_policy(&format!("route-{}", self.route), self.route_patches(&config)),
        ];
        let documents = policies.iter().map(|policy| yaml::document(policy, COMMENTS));
        Ok(HEADING.to_owned() + &documents.collect::<anyhow::Result<Vec<_>>>()?.join("---\n"))
    }

    fn config(&self) -> anyhow::Result<PluginConfig> {
        let mut config = self.flags.read_config(&gateway_flags::config_defaults(self.flags.retries))?;
        let pool = config.pools.entry(self.pool.clone().unwrap_or_else(|| self.route.clone())).or_default();
        pool.clusters.extend(self.clusters("*"));
        Ok(config)
    }

    /// The names of the clusters of the rules that lead to the pool. `any` stands for the index of any rule.
    fn clusters(&self, any: &str) -> Vec<String> {
        let cluster = |rule: &str| format!("httproute/{}/{}/rule/{rule}", self.flags.namespace, self.route);
        if self.rule.is_empty() {
            vec![cluster(any)]
        } else {
            self.rule.iter().map(|rule| cluster(&rule.to_string())).collect()
        }
    }

    /// The policy cannot let the filter hold headers, so it reads no body until [`Self::route_patches`] allow that.
    fn extension(&self, config: &PluginConfig) -> anyhow::Result<Value> {
        let RemoteModule { url, sha256 } = self.flags.remote_module()?;
        let code = match url.strip_prefix("oci://") {
            Some(image) => json!({"type": "Image", "image": {"url": image, "sha256": sha256}}),
            None => json!({"type": "HTTP", "http": {"url": url, "sha256": sha256}}),
        };
        let config = plugin_config::compact(&PluginConfig { headers_only: true, ..config.clone() });
        let wasm = json!({"name": "podpick", "failOpen": true, "code": code, "config": config});
        let mut spec = json!({"targetRefs": [self.route_target()], "wasm": [wasm]});
        if self.release >= MERGES_EXTENSIONS_SINCE {
            spec["mergeType"] = json!("StrategicMerge");
        }
        Ok(self.policy("EnvoyExtensionPolicy", &self.route, spec))
    }

    fn backend_traffic(&self) -> Value {
        let spec = json!({
            "targetRefs": [self.route_target()],
            "mergeType": "StrategicMerge",
            "loadBalancer": {"type": "LeastRequest", "endpointOverride": {"extractFrom": [{"header": DESTINATION_HEADER}]}},
            "timeout": {"http": {"requestTimeout": "0s", "connectionIdleTimeout": "4s"}},
            "tcpKeepalive": {
                "idleTime": format!("{}s", clusters::KEEPALIVE_IDLE_SECONDS),
                "interval": format!("{}s", clusters::KEEPALIVE_INTERVAL_SECONDS),
                "probes": clusters::KEEPALIVE_PROBES,
            },
            "circuitBreaker": {
                "maxConnections": NO_BREAKER,
                "maxPendingRequests": NO_BREAKER,
                "maxParallelRequests": NO_BREAKER,
                "maxParallelRetries": NO_BREAKER,
            },
        });
        self.policy("BackendTrafficPolicy", &self.route, spec)
    }

    /// What all pool routes of the Gateway share. A ClientTrafficPolicy would displace the user's own.
    fn gateway_patches(&self, config: &PluginConfig) -> Vec<Value> {
        let Service { host, grpc_port, admin_port } = self.flags.service();
        let clusters = [
            clusters::controller(&config.controller.cluster, &Address::Name(host.clone(), grpc_port)),
            clusters::at_address(MODULE_CLUSTER, &Address::Name(host, admin_port)),
        ];
        let add = |cluster: Value| {
            json!({
                "type": "type.googleapis.com/envoy.config.cluster.v3.Cluster",
                "name": cluster["name"],
                "operation": {"op": "add", "path": "", "value": cluster},
            })
        };
        let mut patches = Vec::from(clusters.map(add));
        let managers = format!("..filters[?(@.name=='{MANAGER_NAME}')].typed_config");
        let strip = filter::header_removal("podpick.strip", &OWNED_HEADERS);
        patches.extend(self.add_on_listeners(LISTENER, &managers, "/http_filters/0", &strip));
        let only_codec = json!([filter::upstream_codec()]);
        patches.extend(self.add_on_listeners(
            LISTENER,
            &router_path(),
            "/upstream_http_filters",
            &only_codec,
        ));
        patches
    }

    /// The route's filter and its gate both get this, since the id that Envoy Gateway gives depends on how that runs.
    fn vm_id(&self) -> String {
        format!("podpick/{}/{}", self.flags.namespace, self.route)
    }

    fn gate(&self) -> Value {
        // An image's digest is not its module's hash.
        let pinned = self.flags.remote_module().ok().filter(|module| !module.url.starts_with("oci://"));
        let (sha256, namespace) =
            (pinned.map_or_else(wasm_sha256, |module| module.sha256), &self.flags.namespace);
        let uri = json!({"uri": self.flags.service().module_url(&sha256), "cluster": MODULE_CLUSTER, "timeout": "10s"});
        let mut gate =
            filter::wasm(json!({"remote": {"http_uri": uri, "sha256": sha256}}), Role::Gate, OnTrap::Bypass);
        gate["name"] = json!(format!("{}/{namespace}/{}", Role::Gate.name(), self.route));
        gate["typed_config"]["config"]["vm_config"]["vm_id"] = json!(self.vm_id());
        gate
    }

    fn route_patches(&self, config: &PluginConfig) -> Vec<Value> {
        let mut patches = self.add_on_listeners(
            "type.googleapis.com/envoy.config.route.v3.RouteConfiguration",
            &format!("..routes[?(@.route.cluster=~'^({})$')]", self.clusters("[0-9]+").join("|")),
            "/request_body_buffer_limit",
            &json!(memory::retry_buffer_limit(config)),
        );
        if self.release < HOLDS_BODIES_SINCE {
            return patches;
        }
        let vm = format!("/{}/podpick-{}/wasm/", self.flags.namespace, self.route);
        let is_ours =
            format!("@.typed_config.config.name=='podpick' && @.typed_config.config.vm_config.vm_id=~'{vm}'");
        let plugin = |condition: &str| format!("..http_filters[?({condition})].typed_config.config");
        let flag = "allow_on_headers_stop_iteration";
        patches.extend(self.add_on_listeners(LISTENER, &plugin(&is_ours), &format!("/{flag}"), &json!(true)));
        // Without that flag, every request with a body would hang. So this applies only where that patch has.
        let with_flag = plugin(&format!("{is_ours} && @.typed_config.config.{flag}==true"));
        let config = json!(plugin_config::compact(config).to_string());
        patches.extend(self.add_on_listeners(LISTENER, &with_flag, "/configuration/value", &config));
        patches.extend(self.add_on_listeners(LISTENER, &with_flag, "/vm_config/vm_id", &json!(self.vm_id())));
        let upstream_filters = router_path() + ".upstream_http_filters";
        patches.extend(self.add_on_listeners(LISTENER, &upstream_filters, "/0", &self.gate()));
        patches
    }

    /// For each listener, a patch that sets `path` wherever `json_path` matches in its resource of this type.
    fn add_on_listeners(&self, type_url: &str, json_path: &str, path: &str, value: &Value) -> Vec<Value> {
        let patch = |listener| {
            json!({
                "type": type_url,
                "name": format!("{}/{}/{listener}", self.flags.namespace, self.flags.gateway),
                "operation": {"op": "add", "jsonPath": json_path, "path": path, "value": value},
            })
        };
        self.listener.iter().map(patch).collect()
    }

    fn patch_policy(&self, name: &str, patches: Vec<Value>) -> Value {
        let spec = json!({"targetRef": self.flags.target(), "type": "JSONPatch", "jsonPatches": patches});
        self.policy("EnvoyPatchPolicy", name, spec)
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

fn router_path() -> String {
    format!("..http_filters[?(@.name=='{ROUTER}')].typed_config")
}
