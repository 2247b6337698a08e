//! Finds the rules of HTTPRoutes that lead from a Gateway to InferencePools.

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;

use super::{ObjectName, items};

#[derive(Clone, PartialEq)]
pub struct PoolRule {
    pub gateway: ObjectName,
    /// What Istio calls the rule in Envoy's route table.
    pub name: String,
    pub pools: Vec<ObjectName>,
}

/// One entry for each such rule of the route, and each of the route's Gateways.
pub fn pool_rules(route: &DynamicObject) -> Vec<PoolRule> {
    let namespace = route.namespace().unwrap_or_default();
    let object = |reference: &Value| ObjectName {
        namespace: reference["namespace"].as_str().unwrap_or(&namespace).to_owned(),
        name: reference["name"].as_str().unwrap_or_default().to_owned(),
    };
    let spec = &route.data["spec"];
    let mut found = Vec::new();
    for (index, rule) in items(&spec["rules"]).iter().enumerate() {
        let backends = items(&rule["backendRefs"]).iter();
        let pools: Vec<_> =
            backends.filter(|backend| backend["kind"] == "InferencePool").map(object).collect();
        if pools.is_empty() {
            continue;
        }
        let name = rule["name"]
            .as_str()
            .map_or_else(|| format!("{namespace}.{}.{index}", route.name_any()), str::to_owned);
        for parent in items(&spec["parentRefs"]) {
            if parent["kind"].as_str().is_none_or(|kind| kind == "Gateway") {
                found.push(PoolRule { gateway: object(parent), name: name.clone(), pools: pools.clone() });
            }
        }
    }
    found
}
