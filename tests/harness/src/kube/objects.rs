//! Kubernetes objects for tests. `place` is `namespace/name`.

use std::net::IpAddr;

use serde_json::{Value, json};

pub fn object(api_version: &str, kind: &str, place: &str) -> Value {
    let (namespace, name) = place.split_once('/').unwrap();
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": namespace, "name": name}})
}

/// Selects the pods labelled `app`. It has no `endpointPickerRef`.
pub fn pool(place: &str, app: &str, ports: &[u16]) -> Value {
    let mut pool = object("inference.networking.k8s.io/v1", "InferencePool", place);
    let ports: Vec<_> = ports.iter().map(|port| json!({"number": port})).collect();
    pool["spec"] = json!({"selector": {"matchLabels": {"app": app}}, "targetPorts": ports});
    pool
}

/// Selects the pods that are labelled with its own name, and names this Service as its picker.
pub fn pool_behind(place: &str, picker: &str) -> Value {
    let mut pool = pool(place, place.split_once('/').unwrap().1, &[8000]);
    pool["spec"]["endpointPickerRef"] = json!({"name": picker, "port": {"number": 9002}});
    pool
}

/// A Ready pod, with its status.
pub fn pod(place: &str, app: &str, ip: IpAddr) -> Value {
    let mut pod = object("v1", "Pod", place);
    pod["metadata"]["labels"] = json!({"app": app});
    pod["spec"] =
        json!({"containers": [{"name": "vllm", "image": "vllm", "ports": [{"containerPort": 8000}]}]});
    pod["status"] = json!({"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": readiness(true)["conditions"]});
    pod
}

/// A patch to a pod's status.
pub fn readiness(ready: bool) -> Value {
    json!({"conditions": [{"type": "Ready", "status": if ready { "True" } else { "False" }}]})
}

/// With the ports `metrics` and `http`, whose target port is a name.
pub fn service(place: &str) -> Value {
    let mut service = object("v1", "Service", place);
    service["spec"] = json!({"ports": [{"name": "metrics", "port": 9090}, {"name": "http", "port": 80, "targetPort": "api"}]});
    service
}

/// Each endpoint is a pod's name, its address and its conditions.
pub fn slice(place: &str, service: &str, port: u16, endpoints: &[(&str, IpAddr, Value)]) -> Value {
    let mut slice = object("discovery.k8s.io/v1", "EndpointSlice", place);
    slice["metadata"]["labels"] = json!({"kubernetes.io/service-name": service});
    slice["addressType"] =
        json!(if endpoints.iter().any(|(_, ip, _)| ip.is_ipv6()) { "IPv6" } else { "IPv4" });
    slice["ports"] = json!([{"name": "metrics", "port": 9090}, {"name": "http", "port": port}]);
    let endpoint = |(pod, ip, conditions): &(&str, IpAddr, Value)| json!({"addresses": [ip], "conditions": conditions, "targetRef": {"kind": "Pod", "name": pod}});
    slice["endpoints"] = endpoints.iter().map(endpoint).collect();
    slice
}

pub fn plural(kind: &str) -> String {
    let kind = kind.to_lowercase();
    match kind.strip_suffix("cy") {
        Some(stem) => format!("{stem}cies"),
        None if kind.ends_with('s') => kind + "es",
        None => kind + "s",
    }
}

/// Just enough for the API server to store a `GROUP/VERSION/KIND`. It validates nothing.
pub fn crd(kind: &str) -> Value {
    let [group, version, kind] = kind.split('/').collect::<Vec<_>>()[..] else {
        panic!("not GROUP/VERSION/KIND: {kind}")
    };
    let annotations = json!({"api-approved.kubernetes.io": "unapproved, a test fixture", "gateway.networking.k8s.io/bundle-version": "v1.6.0"});
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{group}", plural(kind)), "annotations": annotations},
        "spec": {
            "group": group, "names": {"kind": kind, "plural": plural(kind)},
            "scope": if kind.ends_with("Class") { "Cluster" } else { "Namespaced" },
            "versions": [{"name": version, "served": true, "storage": true, "subresources": {"status": {}}, "schema": schema}],
        },
    })
}

/// A Service that is a pool by its annotation.
pub fn annotated_service(place: &str) -> Value {
    let mut object = service(place);
    object["metadata"]["annotations"] = json!({"podpick/pool": "true"});
    object
}
