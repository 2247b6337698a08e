//! API objects, cut down to what routing needs. Kubernetes types go no further than this file.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1 as discovery;
use kube::ResourceExt;
use kube::api::DynamicObject;
use podpick_wire::state::Pool;
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_64;

use crate::model::PoolSpec;
use crate::model::rewrite::Rule;
use podpick_common::reach::Metrics;

/// On a Service, or under `--opt-in` on an InferencePool: `"true"` makes it a pool.
pub const POOL_ANNOTATION: &str = "podpick/pool";
/// On a Service with several ports: the name or number of the one to use.
pub const PORT_ANNOTATION: &str = "podpick/port";
/// On either kind of pool: its models, separated by commas.
const MODELS_ANNOTATION: &str = "podpick/models";
/// On either kind of pool: its routing settings, as YAML or JSON.
const ROUTING_ANNOTATION: &str = "podpick/routing";
/// The first that is present counts.
const ACTIVE_PORTS_ANNOTATIONS: [&str; 2] =
    ["llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports"];

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub struct InferencePool {
    /// What its metadata says.
    pub outline: PoolSpec,
    /// The Service and port of its `endpointPickerRef`.
    pub picker: Option<(String, u64)>,
    /// A CRD without validation can let anything in. That is one pool's problem, not the watch's.
    pub spec: Result<InferencePoolSpec, String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct InferencePoolSpec {
    pub selector: Labels,
    pub ports: Vec<u16>,
    pub app_protocol: String,
}

/// An InferenceObjective or an InferenceModelRewrite.
#[derive(Clone, Debug, PartialEq)]
pub struct Attached<T> {
    pub pool: String,
    /// In seconds.
    pub created: i64,
    pub spec: Result<T, String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub labels: Labels,
    /// Set only while it is Ready and not being deleted.
    pub ready_ip: Option<IpAddr>,
    /// `None` means all.
    pub active_ports: Option<Vec<u16>>,
    pub container_ports: Vec<u16>,
    pub instance: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Service {
    /// What its metadata would say, if it were a pool.
    pub outline: Box<PoolSpec>,
    pub annotated: bool,
    pub port_choice: Option<String>,
    pub ports: Vec<ServicePort>,
    pub prefers_ipv6: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServicePort {
    pub name: String,
    pub number: u16,
    pub app_protocol: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Slice {
    pub service: String,
    /// The pods' port for each of the Service's port names.
    pub ports: BTreeMap<String, u16>,
    pub endpoints: Vec<SliceEndpoint>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SliceEndpoint {
    pub ip: IpAddr,
    pub pod: Option<String>,
    pub instance: u64,
    pub condition: Condition,
}

/// Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Ready,
    /// Terminating, but still serving.
    Draining,
    Unusable,
}

pub fn pool(object: DynamicObject) -> Option<InferencePool> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Spec {
        selector: Selector,
        target_ports: Vec<Port>,
        app_protocol: Option<String>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Selector {
        match_labels: Labels,
    }
    #[derive(Deserialize)]
    struct Port {
        number: std::num::NonZeroU16,
    }

    let spec = Spec::deserialize(&object.data["spec"]).map_err(|error| error.to_string()).and_then(|spec| {
        let ports: Vec<_> = spec.target_ports.iter().map(|port| port.number.get()).collect();
        if spec.selector.match_labels.is_empty() || !(1..=8).contains(&ports.len()) {
            return Err("it needs at least one label in its selector, and 1 to 8 target ports".to_owned());
        }
        Ok(InferencePoolSpec {
            selector: spec.selector.match_labels,
            ports,
            app_protocol: protocol(spec.app_protocol),
        })
    });
    let picker = &object.data["spec"]["endpointPickerRef"];
    let picker = picker["name"].as_str().map(str::to_owned).zip(picker["port"]["number"].as_u64());
    Some(InferencePool { outline: outline(&object), picker, spec })
}

pub fn annotated_pool(object: DynamicObject) -> Option<InferencePool> {
    if is_annotated(object.annotations()) { pool(object) } else { None }
}

fn is_annotated(annotations: &Labels) -> bool {
    annotations.get(POOL_ANNOTATION).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}

pub fn objective(object: DynamicObject) -> Option<Attached<i32>> {
    attached(&object, "priority")
}

pub fn rewrite(object: DynamicObject) -> Option<Attached<Vec<Rule>>> {
    attached(&object, "rules")
}

fn attached<T: serde::de::DeserializeOwned + Default>(
    object: &DynamicObject,
    field: &str,
) -> Option<Attached<T>> {
    let spec = &object.data["spec"];
    let is = |key: &str, default: &str| spec["poolRef"][key].as_str().is_none_or(|given| given == default);
    let (group, _, kind) = super::INFERENCE_POOL;
    if !is("group", group) || !is("kind", kind) {
        return None;
    }
    let pool = spec["poolRef"]["name"].as_str()?;
    Some(Attached {
        pool: pool.to_owned(),
        created: object.creation_timestamp()?.0.as_second(),
        spec: Option::<T>::deserialize(&spec[field])
            .map(Option::unwrap_or_default)
            .map_err(|error| error.to_string()),
    })
}

pub fn pod(pod: core::Pod) -> Option<Pod> {
    let active_ports = ACTIVE_PORTS_ANNOTATIONS.iter().find_map(|name| pod.annotations().get(*name));
    let active_ports =
        active_ports.map(|list| list.split(',').filter_map(|port| port.trim().parse().ok()).collect());
    let status = pod.status.unwrap_or_default();
    let is_ready = status.conditions.iter().flatten().any(|is| is.type_ == "Ready" && is.status == "True");
    let ip = if is_ready && pod.metadata.deletion_timestamp.is_none() { status.pod_ip } else { None };
    let containers = pod.spec.into_iter().flat_map(|spec| spec.containers);
    let ports = containers.flat_map(|container| container.ports.unwrap_or_default());
    Some(Pod {
        // No selector matches a pod without labels.
        labels: pod.metadata.labels?,
        ready_ip: ip.and_then(|ip| ip.parse().ok()),
        active_ports,
        container_ports: ports.filter_map(|port| port.container_port.try_into().ok()).collect(),
        instance: xxh3_64(pod.metadata.uid.unwrap_or_default().as_bytes()),
    })
}

pub fn service(service: core::Service) -> Option<Service> {
    let annotations = service.annotations();
    let spec = service.spec.as_ref()?;
    let ports =
        spec.ports.iter().flatten().filter(|port| is_tcp(port.protocol.as_deref())).filter_map(|port| {
            Some(ServicePort {
                name: port.name.clone().unwrap_or_default(),
                number: port.port.try_into().ok()?,
                app_protocol: protocol(port.app_protocol.clone()),
            })
        });
    Some(Service {
        outline: Box::new(outline(&service)),
        annotated: is_annotated(annotations),
        port_choice: annotations.get(PORT_ANNOTATION).map(|choice| choice.trim().to_owned()),
        ports: ports.collect(),
        prefers_ipv6: spec.ip_families.iter().flatten().next().is_some_and(|family| family == "IPv6"),
    })
}

pub fn slice(slice: discovery::EndpointSlice) -> Option<Slice> {
    let service = slice.labels().get("kubernetes.io/service-name")?.clone();
    let ports = slice.ports.into_iter().flatten().filter(|port| is_tcp(port.protocol.as_deref()));
    let ports = ports.filter_map(|port| Some((port.name.unwrap_or_default(), port.port?.try_into().ok()?)));
    let endpoints = slice.endpoints.into_iter().filter_map(|endpoint| {
        let target = endpoint.target_ref.unwrap_or_default();
        Some(SliceEndpoint {
            // Only the first address has a meaning. In an FQDN slice it is no IP, and is dropped here.
            ip: endpoint.addresses.first()?.parse().ok()?,
            instance: xxh3_64(target.uid.unwrap_or_default().as_bytes()),
            pod: target.name,
            condition: condition(endpoint.conditions.unwrap_or_default()),
        })
    });
    Some(Slice { service, ports: ports.collect(), endpoints: endpoints.collect() })
}

fn condition(conditions: discovery::EndpointConditions) -> Condition {
    let ready = conditions.ready.unwrap_or(true);
    // `ready` alone cannot be trusted: publishNotReadyAddresses forces it to true.
    match (ready, conditions.serving.unwrap_or(ready), conditions.terminating.unwrap_or(false)) {
        (true, true, false) => Condition::Ready,
        (_, true, true) => Condition::Draining,
        _ => Condition::Unusable,
    }
}

fn is_tcp(protocol: Option<&str>) -> bool {
    protocol.is_none_or(|protocol| protocol == "TCP")
}

/// A Service's appProtocol is free text, and meshes have names of their own for h2c.
fn protocol(written: Option<String>) -> String {
    match written.unwrap_or_default().to_ascii_lowercase().as_str() {
        "http" | "kubernetes.io/ws" => String::new(),
        "h2c" | "http2" | "grpc" => podpick_wire::names::H2C.to_owned(),
        other => other.to_owned(),
    }
}

/// A pool with what either kind of object has in its metadata.
fn outline(object: &impl ResourceExt) -> PoolSpec {
    let annotation = |name: &str| object.annotations().get(name);
    let models = annotation(MODELS_ANNOTATION).into_iter().flat_map(|list| list.split(',')).map(str::trim);
    let mut spec = PoolSpec {
        pool: Pool {
            name: object.name_any(),
            namespace: object.namespace().unwrap_or_default(),
            models: models.filter(|model| !model.is_empty()).map(str::to_owned).collect(),
            ..Pool::default()
        },
        created: object.creation_timestamp().map_or(0, |time| time.0.as_second()),
        resource_version: object.resource_version(),
        metrics: Metrics {
            path: annotation("podpick/metrics-path").map(|path| path.trim().to_owned()),
            port: annotation("podpick/metrics-port").and_then(|port| port.trim().parse().ok()),
            ..Metrics::default()
        },
        ..PoolSpec::default()
    };
    if let Some(text) = annotation(ROUTING_ANNOTATION) {
        spec.set_routing(text);
    }
    spec
}

#[cfg(test)]
mod tests {
    use super::Condition::*;
    use super::*;

    #[test]
    fn unset_conditions_mean_ready_serving_as_ready_and_not_terminating() {
        let (yes, no) = (Some(true), Some(false));
        for (ready, serving, terminating, expected) in [
            (None, None, None, Ready),
            (yes, None, no, Ready),
            (no, None, None, Unusable),
            (no, yes, no, Unusable),
            (yes, no, no, Unusable),
            (no, yes, yes, Draining),
            (None, None, yes, Draining),
            (yes, yes, yes, Draining),
            (no, None, yes, Unusable),
            (no, no, yes, Unusable),
        ] {
            let conditions = discovery::EndpointConditions { ready, serving, terminating };
            assert_eq!(condition(conditions.clone()), expected, "{conditions:?}");
        }
    }
}
