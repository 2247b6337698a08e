//! Whether podpick can route, and if not, why. No reasons means ready.

use std::collections::BTreeSet;

use podpick_core::parser::protocols;

use super::status::Status;
use crate::gateways::Gateways;
use crate::hub::{Hub, PoolSpec};

/// Whether gateways can get state here. This is the Pod's probe, so no pool can fail it: that would cut
/// the gateways off from the state of all the others.
pub fn of_controller(hub: &Hub) -> Vec<String> {
    if hub.published().is_some() { Vec::new() } else { without_pools(hub.problems()) }
}

fn without_pools(errors: Vec<String>) -> Vec<String> {
    ["the pools are not known yet".to_owned()].into_iter().chain(errors).collect()
}

/// For the pool with this id, or the pools with this name. `None` if there is no such pool.
pub fn of_pool(status: &Status, name: &str) -> Option<Vec<String>> {
    let mut pools = status.pools.iter().filter(|pool| pool.id() == name || pool.name == name).peekable();
    pools.peek()?;
    Some(pools.flat_map(|pool| pool.errors.clone()).collect())
}

/// A pool without pods is no reason: it answers 503 itself, and says why.
pub fn of_everything(status: &Status) -> Vec<String> {
    let mut reasons =
        if status.version.is_some() { Vec::new() } else { without_pools(status.errors.clone()) };
    reasons.extend(status.pools.iter().flat_map(|pool| pool.errors.clone()));
    for envoy in &status.envoys {
        let mut gateways =
            status.gateways.iter().filter(|gateway| gateway.connected && gateway.id.starts_with(&envoy.node));
        if envoy.draining {
            reasons.push(format!("the Envoy for {} is finishing its requests, and will stop", envoy.listen));
        } else if !envoy.listening {
            reasons.push(format!("the Envoy for {} is starting", envoy.listen));
        } else if !gateways.any(|gateway| gateway.version.is_some()) {
            reasons.push(format!("the Envoy for {} has no pool state yet", envoy.listen));
        }
    }
    reasons
}

/// The parsers that some gateway has for the pool, and that cannot work with its protocol.
pub fn mismatches(spec: &PoolSpec, gateways: &Gateways) -> Vec<String> {
    let (id, protocol) = (spec.pool.id(), spec.app_protocol());
    let configs = gateways.configs();
    let parsers =
        configs.flat_map(|config| config.parsers_of(&id)).map(|&parser| (parser, protocols(parser)));
    let unfit = parsers.filter(|(_, supported)| !supported.is_empty() && !supported.contains(&protocol));
    let describe = |(parser, supported): (_, &[&str])| {
        format!(
            "pool {id}: the parser {parser} does not support appProtocol {protocol}, only {}",
            supported.join(" and ")
        )
    };
    unfit.map(describe).collect::<BTreeSet<_>>().into_iter().collect()
}
