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

use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};

use podpick_render::gateway_flags::{GATEWAY_API, name};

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

/// A custom resource that we read.
#[derive(Clone, Copy)]
pub enum Kind {
    EnvoyFilter,
    Gateway,
    HttpRoute,
}

impl Kind {
    pub fn resource(self) -> ApiResource {
        let (kind, plural) = match self {
            Self::EnvoyFilter => {
                (GroupVersionKind::gvk("networking.istio.io", "v1alpha3", "EnvoyFilter"), "envoyfilters")
            }
            Self::Gateway => (GroupVersionKind::gvk(GATEWAY_API, "v1", "Gateway"), "gateways"),
            Self::HttpRoute => (GroupVersionKind::gvk(GATEWAY_API, "v1", "HTTPRoute"), "httproutes"),
        };
        ApiResource::from_gvk_with_plural(&kind, plural)
    }

    /// Without a namespace, it covers all.
    pub fn api(self, client: &kube::Client, namespace: Option<&str>) -> Api<DynamicObject> {
        match namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &self.resource()),
            None => Api::all_with(client.clone(), &self.resource()),
        }
    }
}

/// The items of a JSON list. Anything else has none.
pub fn items(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn patches_of(filter: &DynamicObject) -> &[serde_json::Value] {
    items(&filter.data["spec"]["configPatches"])
}
