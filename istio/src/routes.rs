//! Finds the rules of HTTPRoutes that lead from a Gateway to InferencePools.

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::runtime::reflector::{Store, store};
use kube::runtime::{WatchStreamExt, watcher};
use podpick_controller::kube::{custom_api, resource};
use serde_json::Value;

use super::{HTTP_ROUTE, ObjectName, items};

/// The HTTPRoutes of some namespaces, kept current.
#[derive(Default)]
pub struct Routes(Vec<Store<DynamicObject>>);

impl Routes {
    /// `None` stands for all namespaces. The stream must be polled, and has an item whenever a route changes.
    pub fn watch(&mut self, client: &kube::Client, namespace: Option<&str>) -> BoxStream<'static, ()> {
        let writer = store::Writer::new(resource(HTTP_ROUTE));
        self.0.push(writer.as_reader());
        let routes = watcher(custom_api(client, HTTP_ROUTE, namespace), Default::default());
        let routes = routes.default_backoff().modify(|route| route.managed_fields_mut().clear());
        routes.reflect(writer).map(drop).boxed()
    }

    pub fn are_listed(&self) -> bool {
        self.0.iter().all(|store| matches!(store.wait_until_ready().now_or_never(), Some(Ok(()))))
    }

    pub fn rules_of(&self, gateway: &ObjectName) -> Vec<PoolRule> {
        let rules = self.0.iter().flat_map(Store::state).flat_map(|route| pool_rules(&route));
        rules.filter(|rule| rule.gateway == *gateway).collect()
    }
}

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
