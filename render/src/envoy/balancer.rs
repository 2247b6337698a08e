//! Envoy's own balancers, which `podpick compare` sets against podpick.

use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub enum Balancer {
    RoundRobin,
    LeastRequest,
}

impl Balancer {
    /// A cluster's `load_balancing_policy`.
    pub(super) fn policy(self) -> Value {
        let (name, message, mut config) = match self {
            Self::RoundRobin => ("round_robin", "RoundRobin", json!({})),
            // By default it would look at only two pods, which makes it a weaker rival.
            Self::LeastRequest => ("least_request", "LeastRequest", json!({"selection_method": "FULL_SCAN"})),
        };
        config["@type"] = json!(format!(
            "type.googleapis.com/envoy.extensions.load_balancing_policies.{name}.v3.{message}"
        ));
        let name = format!("envoy.load_balancing_policies.{name}");
        json!({"policies": [{"typed_extension_config": {"name": name, "typed_config": config}}]})
    }
}
