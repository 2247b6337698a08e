//! The pods of Gateways, and how they stand with the controller.

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::api::{DynamicObject, ListParams, VersionMatch};
use kube::{Api, ResourceExt};
use podpick_admin::status::{GatewayStatus, Status};
use podpick_wire::names::TOKEN_VARIABLE;

use super::{ObjectName, patches_of};
use crate::patches::MODULE_HASH;

const GATEWAY_LABEL: &str = "gateway.networking.k8s.io/gateway-name";

pub struct GatewayPod {
    pub gateway: ObjectName,
    pub name: String,
    pub is_ready: bool,
    /// The container that runs Envoy.
    pub proxy: Container,
}

/// The pods of all Gateways in a namespace, apart from those that are on their way out.
pub async fn list(client: &kube::Client, namespace: &str) -> kube::Result<Vec<GatewayPod>> {
    // Any version will do, so that the API server can answer from its cache.
    let query = ListParams::default().labels(GATEWAY_LABEL).at("0").matching(VersionMatch::NotOlderThan);
    let pods = Api::<Pod>::namespaced(client.clone(), namespace).list(&query).await?;
    Ok(pods.into_iter().filter_map(GatewayPod::of).collect())
}

impl GatewayPod {
    fn of(pod: Pod) -> Option<Self> {
        let status = pod.status.clone().unwrap_or_default();
        let has_ended = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        if has_ended || pod.metadata.deletion_timestamp.is_some() {
            return None;
        }
        Some(Self {
            gateway: ObjectName {
                namespace: pod.namespace()?,
                name: pod.labels().get(GATEWAY_LABEL)?.clone(),
            },
            name: pod.name_any(),
            is_ready: status.conditions.iter().flatten().any(|is| is.type_ == "Ready" && is.status == "True"),
            proxy: pod.spec?.containers.into_iter().find(|container| container.name == "istio-proxy")?,
        })
    }

    /// Whether its environment has the token, as far as its spec shows.
    pub fn may_have_token(&self) -> bool {
        self.proxy.env.iter().flatten().any(|variable| variable.name == TOKEN_VARIABLE)
            || self.proxy.env_from.as_ref().is_some_and(|sources| !sources.is_empty())
    }

    pub fn connection<'a>(&self, status: &'a Status) -> Option<&'a GatewayStatus> {
        let is_this_pod = |pod: ObjectName| pod.namespace == self.gateway.namespace && pod.name == self.name;
        status.gateways.iter().find(|gateway| gateway.connected && pod_of(gateway).is_some_and(is_this_pod))
    }

    /// What is wrong with it, as the end of a sentence. `module` is the hash of the module that it should have.
    pub fn fault(&self, status: &Status, module: Option<&str>) -> Option<&'static str> {
        match self.connection(status) {
            None => Some(
                "is not connected, so its requests go by round robin. It lacks the module, the token, or a way to the controller",
            ),
            Some(gateway) if module.is_some() && gateway.module.as_deref() != module => {
                Some("runs another module than its EnvoyFilter names. It has not been able to fetch that one")
            }
            Some(_) => None,
        }
    }
}

/// From Istio's node id, which is `router~IP~POD.NAMESPACE~DOMAIN`.
pub fn pod_of(gateway: &GatewayStatus) -> Option<ObjectName> {
    let (name, namespace) = gateway.id.strip_prefix("router~")?.split('~').nth(1)?.rsplit_once('.')?;
    format!("{namespace}/{name}").parse().ok()
}

/// The hash that pods report once they run the module of this EnvoyFilter.
pub fn module_of(filter: &DynamicObject) -> Option<&str> {
    patches_of(filter).first()?.pointer(MODULE_HASH)?.as_str()
}
