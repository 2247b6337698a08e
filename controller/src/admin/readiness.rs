//! Whether podpick can route, and if not, why.

use super::status::Status;

/// Empty when all is ready. A pool without pods is ready: it answers 503 itself, and says why.
pub fn reasons(status: &Status) -> Vec<String> {
    if status.version.is_none() {
        return ["the pools are not known yet".to_owned()].into_iter().chain(status.errors.clone()).collect();
    }
    let mut reasons = Vec::new();
    for envoy in &status.envoys {
        let has_state = status.gateways.iter().any(|gateway| {
            gateway.id.starts_with(&envoy.node) && gateway.connected && gateway.version.is_some()
        });
        if !envoy.listening {
            reasons.push(format!("the Envoy for {} is starting", envoy.listen));
        } else if !has_state {
            reasons.push(format!("the Envoy for {} has no pool state yet", envoy.listen));
        }
    }
    reasons
}
