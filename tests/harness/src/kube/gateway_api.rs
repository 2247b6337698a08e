//! The objects of a user of Istio and the Gateway API. `place` is `namespace/name`.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::objects::{object, pod};

pub const GROUP: &str = "gateway.networking.k8s.io";
pub const GATEWAY_LABEL: &str = "gateway.networking.k8s.io/gateway-name";
pub const CRDS: [&str; 4] = [
    "gateway.networking.k8s.io/v1/GatewayClass",
    "gateway.networking.k8s.io/v1/Gateway",
    "gateway.networking.k8s.io/v1/HTTPRoute",
    "networking.istio.io/v1alpha3/EnvoyFilter",
];

pub fn with_spec(api_version: &str, kind: &str, place: &str, spec: Value) -> Value {
    let mut object = object(api_version, kind, place);
    object["spec"] = spec;
    object
}

/// With the listener `http`, on port 8080.
pub fn gateway(place: &str, class: &str) -> Value {
    let spec =
        json!({"gatewayClassName": class, "listeners": [{"name": "http", "port": 8080, "protocol": "HTTP"}]});
    with_spec(&format!("{GROUP}/v1"), "Gateway", place, spec)
}

/// A Ready pod of the Gateway `gw`, which takes the token from the chart's Secret.
pub fn gateway_pod(place: &str, ip: IpAddr) -> Value {
    let mut pod = pod(place, "gw", ip);
    pod["metadata"]["labels"][GATEWAY_LABEL] = json!("gw");
    let token = json!({"name": "PODPICK_TOKEN", "valueFrom": {"secretKeyRef": {"name": "podpick-token", "key": "token"}}});
    pod["spec"]["containers"] =
        json!([{"name": "istio-proxy", "image": "istio/proxyv2:1.31.0-distroless", "env": [token]}]);
    pod
}

/// The id that Istio gives the Envoy of a gateway pod in the namespace `a`.
pub fn node_id(pod: &str, ip: IpAddr) -> String {
    format!("router~{ip}~{pod}.a~a.svc.cluster.local")
}

/// A route of the Gateway `gw`. Each rule is a path prefix and its backends.
pub fn route(place: &str, rules: &[(&str, &[Value])]) -> Value {
    let rule = |(prefix, backends): &(&str, &[Value])| json!({"matches": [{"path": {"type": "PathPrefix", "value": prefix}}], "backendRefs": backends});
    let rules: Vec<_> = rules.iter().map(rule).collect();
    let spec = json!({"parentRefs": [{"group": GROUP, "kind": "Gateway", "name": "gw"}], "rules": rules});
    with_spec(&format!("{GROUP}/v1"), "HTTPRoute", place, spec)
}

pub fn to_pool(name: &str) -> Value {
    json!({"group": "inference.networking.k8s.io", "kind": "InferencePool", "name": name, "weight": 1})
}

pub fn to_service(name: &str) -> Value {
    json!({"group": "", "kind": "Service", "name": name, "port": 80, "weight": 1})
}

/// A user's own EnvoyFilter, which puts one HTTP filter beside the one that is named `anchor`.
pub fn envoy_filter(place: &str, operation: &str, anchor: &str, name: &str) -> Value {
    let manager =
        json!({"name": "envoy.filters.network.http_connection_manager", "subFilter": {"name": anchor}});
    let (_, own_name) = place.split_once('/').unwrap();
    let mark = json!({"append": {"header": {"key": "x-passed", "value": own_name}}});
    let filter = json!({"name": name, "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation",
        "mutations": {"response_mutations": [mark]},
    }});
    let patch = json!({
        "applyTo": "HTTP_FILTER",
        "match": {"context": "GATEWAY", "listener": {"filterChain": {"filter": manager}}},
        "patch": {"operation": operation, "value": filter},
    });
    with_spec("networking.istio.io/v1alpha3", "EnvoyFilter", place, json!({"configPatches": [patch]}))
}
