//! A Service's endpoints, from its EndpointSlices.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::SocketAddr;
use std::str::FromStr;

use anyhow::{Context, ensure};
use podpick_wire::state::{Endpoint, Pool};

use super::index::{Index, Key};
use super::objects::{Condition, PORT_ANNOTATION, Service, ServicePort, Slice, SliceEndpoint};
use crate::model::PoolSpec;

/// `[NAMESPACE/]NAME[:PORT]`
#[derive(Clone)]
pub struct ServiceFlag {
    namespace: Option<String>,
    name: String,
    port: Option<String>,
}

impl FromStr for ServiceFlag {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (rest, port) = text.split_once(':').map_or((text, None), |(rest, port)| (rest, Some(port)));
        let (namespace, name) =
            rest.split_once('/').map_or((None, rest), |(namespace, name)| (Some(namespace), name));
        let is_name =
            |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        if ![namespace, Some(name), port].into_iter().flatten().all(is_name) {
            return Err("expected [NAMESPACE/]NAME[:PORT]");
        }
        Ok(Self { namespace: namespace.map(Into::into), name: name.into(), port: port.map(Into::into) })
    }
}

impl ServiceFlag {
    /// The Service's key and port, given the `--namespace` flag.
    pub fn within(self, watched: &BTreeSet<String>) -> anyhow::Result<(Key, Option<String>)> {
        let name = self.name;
        let namespace = self.namespace.or(watched.first().filter(|_| watched.len() == 1).cloned());
        let namespace =
            namespace.with_context(|| format!("write --service NAMESPACE/{name}, or add --namespace"))?;
        ensure!(
            watched.is_empty() || watched.contains(&namespace),
            "--service {namespace}/{name} is outside --namespace"
        );
        Ok(((namespace, name), self.port))
    }
}

pub fn spec(index: &Index, key: &Key) -> PoolSpec {
    let (namespace, name) = key;
    let Some(service) = index.services.items.get(key) else {
        let pool = Pool { name: name.clone(), namespace: namespace.clone(), ..Pool::default() };
        return PoolSpec {
            pool,
            warnings: vec!["there is no such Service".to_owned()],
            ..PoolSpec::default()
        };
    };
    let mut spec = PoolSpec::clone(&service.outline);
    spec.is_annotated = !index.service_flags.contains_key(key);
    let flagged = index.service_flags.get(key).and_then(Option::as_deref);
    let port = match choose_port(service, flagged.or(service.port_choice.as_deref())) {
        Ok(port) => port,
        Err(problem) => return PoolSpec { warnings: vec![problem], ..spec },
    };
    spec.pool.app_protocol.clone_from(&port.app_protocol);
    let slices =
        index.slices.within(namespace).map(|(_, slice)| slice).filter(|slice| slice.service == *name);
    let (endpoints, condition) = resolve(slices, &port.name, service.prefers_ipv6);
    spec.pool.endpoints = endpoints;
    match condition {
        Condition::Ready => {}
        Condition::Draining => spec
            .warnings
            .push("no endpoint is ready, so terminating ones that still serve are used".to_owned()),
        Condition::Unusable => spec
            .warnings
            .push("the Service has no ready endpoint: does its selector match any pod?".to_owned()),
    }
    spec
}

fn choose_port<'a>(service: &'a Service, choice: Option<&str>) -> Result<&'a ServicePort, String> {
    let named = |wanted: &str| {
        service.ports.iter().find(|port| port.name == wanted || port.number.to_string() == wanted)
    };
    match (choice, service.ports.as_slice()) {
        (Some(choice), _) => named(choice).ok_or_else(|| format!("the Service has no TCP port {choice:?}")),
        (None, [only]) => Ok(only),
        (None, []) => Err("the Service has no TCP port".to_owned()),
        (None, _) => named("http").ok_or_else(|| {
            format!("the Service has several ports: name one with the {PORT_ANNOTATION} annotation")
        }),
    }
}

/// One endpoint for each pod, from those in the best condition that any is in.
fn resolve<'a>(
    slices: impl Iterator<Item = &'a Slice>,
    port: &str,
    prefers_ipv6: bool,
) -> (Vec<Endpoint>, Condition) {
    let with_port = slices.filter_map(|slice| Some((slice, *slice.ports.get(port)?)));
    let mut all: Vec<(&SliceEndpoint, SocketAddr)> = with_port
        .flat_map(|(slice, port)| {
            slice.endpoints.iter().map(move |endpoint| (endpoint, SocketAddr::new(endpoint.ip, port)))
        })
        .collect();
    let best = all.iter().map(|(endpoint, _)| endpoint.condition).min().unwrap_or(Condition::Unusable);
    all.retain(|(endpoint, _)| endpoint.condition == best && best != Condition::Unusable);
    let is_preferred = |address: &SocketAddr| address.is_ipv6() == prefers_ipv6;
    all.sort_by_key(|&(endpoint, address)| (!is_preferred(&address), address, endpoint.pod.is_none()));
    // Without a pod's name, the two addresses of a dual-stack server cannot be paired.
    let any_preferred = all.first().is_some_and(|(_, address)| is_preferred(address));
    all.retain(|(endpoint, address)| endpoint.pod.is_some() || is_preferred(address) || !any_preferred);

    let (mut by_name, mut seen) = (BTreeMap::new(), HashSet::new());
    for (endpoint, address) in all.into_iter().filter(|&(_, address)| seen.insert(address)) {
        let (name, address) =
            (endpoint.pod.clone().unwrap_or_else(|| address.to_string()), address.to_string());
        by_name.entry(name.clone()).or_insert(Endpoint {
            address,
            name,
            instance: endpoint.instance,
            ..Endpoint::default()
        });
    }
    (by_name.into_values().collect(), best)
}

#[cfg(test)]
mod tests {
    use super::Condition::*;
    use super::*;

    fn slice(port: u16, endpoints: &[(&str, Option<&str>, Condition)]) -> Slice {
        let endpoint = |&(ip, pod, condition): &(&str, Option<&str>, _)| SliceEndpoint {
            ip: ip.parse().unwrap(),
            pod: pod.map(Into::into),
            instance: 0,
            condition,
        };
        Slice {
            service: "s".into(),
            ports: [("http".into(), port)].into(),
            endpoints: endpoints.iter().map(endpoint).collect(),
        }
    }

    fn addresses(slices: &[Slice], prefers_ipv6: bool) -> Vec<String> {
        resolve(slices.iter(), "http", prefers_ipv6).0.into_iter().map(|endpoint| endpoint.address).collect()
    }

    #[test]
    fn a_dual_stack_pod_is_one_endpoint_in_the_services_first_family() {
        let slices = [
            slice(
                80,
                &[("fd00::1", Some("a"), Ready), ("fd00::2", Some("b"), Ready), ("fd00::9", None, Ready)],
            ),
            slice(80, &[("10.0.0.1", Some("a"), Ready), ("10.0.0.9", None, Ready)]),
        ];
        assert_eq!(addresses(&slices, false), ["10.0.0.9:80", "10.0.0.1:80", "[fd00::2]:80"]);
        assert_eq!(addresses(&slices, true), ["[fd00::9]:80", "[fd00::1]:80", "[fd00::2]:80"]);
    }

    #[test]
    fn a_pod_that_is_moving_between_slices_counts_once_and_each_slice_has_its_own_port() {
        let slices = [
            slice(80, &[("10.0.0.1", Some("a"), Unusable), ("10.0.0.2", Some("b"), Ready)]),
            slice(80, &[("10.0.0.1", Some("a"), Ready), ("10.0.0.2", Some("b"), Ready)]),
            slice(81, &[("10.0.0.3", Some("c"), Ready), ("10.0.0.4", Some("d"), Draining)]),
        ];
        assert_eq!(addresses(&slices, false), ["10.0.0.1:80", "10.0.0.2:80", "10.0.0.3:81"]);
    }

    #[test]
    fn with_several_ports_the_choice_or_http_is_used_and_nothing_is_guessed() {
        let port = |name: &str, number| ServicePort { name: name.into(), number, ..ServicePort::default() };
        let mut service =
            Service { ports: vec![port("metrics", 9090), port("http", 80)], ..Service::default() };
        let numbers = [None, Some("metrics"), Some("9090"), Some("x")]
            .map(|choice| choose_port(&service, choice).ok().map(|port| port.number));
        assert_eq!(numbers, [Some(80), Some(9090), Some(9090), None]);
        service.ports[1].name = "api".into();
        assert!(choose_port(&service, None).unwrap_err().contains("several ports"));
    }
}
