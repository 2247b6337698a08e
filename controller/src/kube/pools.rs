//! An InferencePool's endpoints: each ready pod that it selects, on each active target port.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::SocketAddr;

use podpick_wire::state::Endpoint;

use super::index::{Index, Key, Store};
use super::objects::{self, Attached, InferencePool, Pod};
use crate::model::{PoolSpec, istio_service};

/// Whether some InferencePool selects this pod.
pub fn selects_pod(index: &Index, (namespace, _): &Key, pod: &Pod) -> bool {
    index.pools.within(namespace).any(|(_, pool)| pool.spec.as_ref().is_ok_and(|spec| selects(spec, pod)))
}

fn selects(spec: &objects::InferencePoolSpec, pod: &Pod) -> bool {
    spec.selector.iter().all(|(name, value)| pod.labels.get(name) == Some(value))
}

pub fn spec(index: &Index, key @ (namespace, name): &Key, object: &InferencePool) -> PoolSpec {
    let mut result = object.outline.clone();
    let PoolSpec { pool, warnings, .. } = &mut result;
    let objectives = attached(&index.objectives, key, warnings);
    pool.objectives = objectives.map(|(name, &priority)| (name.to_owned(), priority)).collect();
    pool.rewrites =
        attached(&index.rewrites, key, warnings).flat_map(|(_, rules)| rules).map(Into::into).collect();
    pool.istio_service = format!("{}.{namespace}", istio_service(name));
    if let Some((service, port)) = &object.picker {
        pool.picker = format!("{service}.{namespace}:{port}");
    }
    let spec = match &object.spec {
        Ok(spec) => spec,
        Err(cause) => {
            return PoolSpec { warnings: vec![format!("its spec cannot be used: {cause}")], ..result };
        }
    };
    let pods: Vec<_> = index.pods.within(namespace).filter(|(_, pod)| selects(spec, pod)).collect();
    // Pods on the host network can share an address.
    let mut seen = HashSet::new();
    for &(name, pod) in &pods {
        let Some(ip) = pod.ready_ip else { continue };
        for (rank, port) in spec.ports.iter().enumerate() {
            let address = SocketAddr::new(ip, *port);
            if pod.active_ports.as_ref().is_none_or(|active| active.contains(port)) && seen.insert(address) {
                result.pool.endpoints.push(Endpoint {
                    authority: String::new(),
                    cordoned: false,
                    address: address.to_string(),
                    name: if spec.ports.len() == 1 { name.to_owned() } else { format!("{name}-rank-{rank}") },
                    instance: pod.instance,
                    labels: pod.labels.clone(),
                });
            }
        }
    }
    result.pool.app_protocol.clone_from(&spec.app_protocol);
    if result.pool.endpoints.is_empty() {
        result.warnings.push(why_empty(spec, namespace, &pods));
    }
    result.declared_ports =
        pods.iter().flat_map(|(_, pod)| &pod.container_ports).copied().collect::<BTreeSet<_>>();
    result
}

fn why_empty(spec: &objects::InferencePoolSpec, namespace: &str, pods: &[(&str, &Pod)]) -> String {
    let selector =
        spec.selector.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",");
    if pods.is_empty() {
        format!("the selector {selector} matches no pod in namespace {namespace}")
    } else if pods.iter().all(|(_, pod)| pod.ready_ip.is_none()) {
        format!("none of the pods that match {selector} is Ready")
    } else {
        format!("the active-ports annotation of every ready pod leaves out the target ports {:?}", spec.ports)
    }
}

/// The names and specs of the objects that refer to a pool, oldest first. Of two with one name, the one in the
/// current API group counts.
fn attached<'a, T>(
    stores: &'a [Store<Attached<T>>; 2],
    (namespace, pool): &'a Key,
    warnings: &mut Vec<String>,
) -> impl Iterator<Item = (&'a str, &'a T)> + use<'a, T> {
    let by_name: BTreeMap<_, _> = stores.iter().flat_map(|store| store.within(namespace)).collect();
    let mut objects: Vec<_> = by_name.into_iter().filter(|(_, object)| object.pool == *pool).collect();
    objects.sort_by_key(|(_, object)| object.created);
    warnings.extend(
        objects
            .iter()
            .filter_map(|(name, object)| Some(format!("{name} is ignored: {}", object.spec.as_ref().err()?))),
    );
    objects.into_iter().filter_map(|(name, object)| Some((name, object.spec.as_ref().ok()?)))
}
