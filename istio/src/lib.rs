//! podpick on Istio's Gateways: the patches of the EnvoyFilter, the keeper that writes them, and `podpick doctor`.

pub mod chart;
pub mod doctor;
pub mod filter;
pub mod keeper;
mod patches;
mod pods;
pub mod quantity;
mod routes;

use std::fmt;
use std::str::FromStr;

use kube::api::DynamicObject;
use podpick_controller::kube::CustomKind;
use podpick_render::gateway_flags::{GATEWAY_API, name};

const ENVOY_FILTER: CustomKind = ("networking.istio.io", "v1alpha3", "EnvoyFilter");
const GATEWAY: CustomKind = (GATEWAY_API, "v1", "Gateway");
const HTTP_ROUTE: CustomKind = (GATEWAY_API, "v1", "HTTPRoute");

/// The namespace and name of a Kubernetes object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectName {
    pub namespace: String,
    pub name: String,
}

impl FromStr for ObjectName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (namespace, own) = text.split_once('/').ok_or("expected NAMESPACE/NAME")?;
        Ok(Self { namespace: name(namespace)?, name: name(own)? })
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

/// The items of a JSON list. Anything else has none.
pub fn items(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn patches_of(filter: &DynamicObject) -> &[serde_json::Value] {
    items(&filter.data["spec"]["configPatches"])
}
