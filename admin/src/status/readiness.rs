//! Whether podpick can route, and if not, why. No reasons means ready.

use super::document::{GatewayStatus, Status};

/// Whether gateways can get state here. This is the Pod's probe, so no pool can fail it: that would cut
/// the gateways off from the state of all the others.
pub fn of_controller(status: &Status) -> Vec<String> {
    if status.version.is_some() {
        return Vec::new();
    }
    ["the pools are not known yet".to_owned()].into_iter().chain(status.errors.clone()).collect()
}

/// For the pool with this id, or the pools with this name. `None` if there is no such pool.
pub fn of_pool(status: &Status, name: &str) -> Option<Vec<String>> {
    let mut pools = status.pools.iter().filter(|pool| pool.id() == name || pool.name == name).peekable();
    pools.peek()?;
    Some(pools.flat_map(|pool| pool.errors.clone()).collect())
}

/// A pool without pods is no reason: it answers 503 itself, and says why.
pub fn of_everything(status: &Status) -> Vec<String> {
    let mut reasons = of_controller(status);
    reasons.extend(status.pools.iter().flat_map(|pool| pool.errors.clone()));
    reasons.extend(of_envoys(status));
    reasons
}

/// Whether a request for some model could be served now.
pub fn of_servers(status: &Status) -> Vec<String> {
    let mut reasons = of_envoys(status);
    if status.pools.iter().all(|pool| pool.usable == 0) {
        reasons.push("no server is usable".to_owned());
    }
    reasons
}

pub fn of_envoys(status: &Status) -> Vec<String> {
    let mut reasons = Vec::new();
    for envoy in &status.envoys {
        // A gateway keeps its state while it changes streams, as on a reload. That of an earlier process does not count.
        let is_its_own = |gateway: &&GatewayStatus| {
            gateway.id.starts_with(&envoy.node) && gateway.last_connected >= envoy.started
        };
        let mut gateways = status.gateways.iter().filter(is_its_own);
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
