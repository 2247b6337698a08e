//! Checks one Gateway: its pods, its pools, and whether podpick runs on it.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, Namespace, SecretKeySelector};
use kube::api::{DynamicObject, ListParams};
use kube::{Api, ResourceExt};
use podpick_controller::kube::custom_api;
use podpick_wire::names::TOKEN_VARIABLE;

use super::report::Report;
use super::{Cluster, Token, filters, read_secret};
use crate::filter::filter_name;
use crate::pods::{self, GatewayPod};
use crate::quantity;
use crate::{ENVOY_FILTER, GATEWAY, ObjectName, patches_of};
use podpick_render::module::Version;

const OLDEST_ISTIO: Version = Version { major: 1, minor: 28 };
/// The default body budget, a full prefix index and the VMs come on top of what Envoy needs by itself.
const LEAST_MEMORY_BYTES: u64 = 1536 << 20;
const DATAPLANE_MODE: &str = "istio.io/dataplane-mode";

pub(super) async fn check(
    cluster: &Cluster,
    gateway: &ObjectName,
    report: &mut Report,
) -> anyhow::Result<()> {
    let client = &cluster.client;
    let Some(object) = custom_api(client, GATEWAY, Some(&gateway.namespace)).get_opt(&gateway.name).await?
    else {
        report.problem("it does not exist", "`kubectl get gateways -A` lists those that do.");
        return Ok(());
    };
    let mut pods = pods::list(client, &gateway.namespace).await?;
    pods.retain(|pod| pod.gateway == *gateway);
    let Some(pod) = pods.first() else {
        let class = &object.data["spec"]["gatewayClassName"];
        report.problem(
            format!("it has no pod with a container istio-proxy. Its class is {class}"),
            "If that is Istio's, look at the Gateway's status. For other gateways, see docs/gateways.md.",
        );
        return Ok(());
    };
    report.ok(format!("it exists. Pods: {}", pods.len()));
    check_version(pod, report);
    check_memory(pod, report);
    check_token(cluster, &pods, report).await?;
    check_pools(cluster, gateway, report).await?;

    let mut all_filters = Vec::new();
    for namespace in BTreeSet::from([gateway.namespace.as_str(), filters::ROOT_NAMESPACE]) {
        all_filters
            .extend(custom_api(client, ENVOY_FILTER, Some(namespace)).list(&ListParams::default()).await?);
    }
    filters::check(gateway, &all_filters, report);
    match all_filters.iter().find(|filter| filter.name_any() == filter_name(&gateway.name)) {
        Some(filter) if !patches_of(filter).is_empty() => check_modules(cluster, &pods, filter, report),
        Some(_) => report.warning(
            "it is still on the EPP: the controller has not filled in its EnvoyFilter",
            "Solve the problems above. The controller does so within seconds then.",
        ),
        None => report
            .ok(format!("it is on the EPP. To move it, add {gateway} to the chart's envoyFilter.gateways")),
    }
    Ok(())
}

fn check_version(pod: &GatewayPod, report: &mut Report) {
    let image = pod.proxy.image.as_deref().unwrap_or_default();
    let tag = image.split('@').next().and_then(|image| image.rsplit_once(':'));
    match tag.and_then(|(_, tag)| tag.parse::<Version>().ok()) {
        Some(version) if version < OLDEST_ISTIO => {
            report
                .problem(format!("it runs Istio {version}"), format!("Upgrade to {OLDEST_ISTIO} or later."));
        }
        Some(OLDEST_ISTIO) => report.warning(
            format!("it runs Istio {OLDEST_ISTIO}, where podpick must raise the buffers of all routes"),
            "Upgrade, or give the gateway 36 MiB for each slow client.",
        ),
        Some(version) => report.ok(format!("it runs Istio {version}")),
        None => report.warning(
            format!("the image {image} does not tell Istio's version"),
            format!("Check with `istioctl version` that it is {OLDEST_ISTIO} or later."),
        ),
    }
}

fn check_memory(pod: &GatewayPod, report: &mut Report) {
    let limit = pod.proxy.resources.as_ref().and_then(|resources| resources.limits.as_ref()?.get("memory"));
    match limit.map(|limit| &limit.0) {
        Some(limit) if quantity::parse(limit).is_some_and(|bytes| bytes < LEAST_MEMORY_BYTES) => report
            .warning(
                format!("its memory limit of {limit} is too low for many large bodies at once"),
                "Raise it to 2Gi, as the chart's ConfigMap does, or lower bodyBudgetBytes.",
            ),
        Some(limit) => report.ok(format!("its memory limit is {limit}")),
        None => report.ok("it has no memory limit"),
    }
}

/// The Secret that a container takes the token from.
pub(super) fn token_source(container: &Container) -> Option<&SecretKeySelector> {
    let variable = container.env.as_ref()?.iter().find(|variable| variable.name == TOKEN_VARIABLE)?;
    variable.value_from.as_ref()?.secret_key_ref.as_ref()
}

async fn check_token(cluster: &Cluster, pods: &[GatewayPod], report: &mut Report) -> anyhow::Result<()> {
    let Token::Needed(token) = &cluster.token else {
        report.ok("it needs no token, since the mesh guards the controller");
        return Ok(());
    };
    if let Some(pod) = pods.iter().find(|pod| !pod.may_have_token()) {
        let finding = format!("the pod {} has no {TOKEN_VARIABLE}", pod.name);
        let advice = format!(
            "Once the chart is installed, name its ConfigMap {}-gateway-defaults in the Gateway's \
             spec.infrastructure.parametersRef. With auth.mode=mesh, no token is needed.",
            cluster.release.name
        );
        if token.is_some() {
            report.problem(finding, advice)
        } else {
            report.warning(finding, advice)
        }
        return Ok(());
    }
    let Some((pod, source)) = pods.iter().find_map(|pod| Some((pod, token_source(&pod.proxy)?))) else {
        report.ok("its pods get the token by other means than a Secret's key, so it was not compared");
        return Ok(());
    };
    let namespace = &pod.gateway.namespace;
    let secret = format!("the Secret {namespace}/{}", source.name);
    match (read_secret(&cluster.client, namespace, source).await?, token) {
        (None, Some(_)) => report.problem(
            format!("{secret} is missing, or has no key {}", source.key),
            format!("Add {namespace} to the chart's gatewayNamespaces, or copy your own Secret there. Then restart the pods."),
        ),
        (Some(own), Some(token)) if own != *token => report.problem(
            format!("{secret} has another token than the controller"),
            "Copy the controller's token there, and restart the pods.",
        ),
        _ => report.ok(format!("its pods take the token from {secret}")),
    }
    Ok(())
}

async fn check_pools(cluster: &Cluster, gateway: &ObjectName, report: &mut Report) -> anyhow::Result<()> {
    let rules = cluster.rules.iter().filter(|rule| rule.gateway == *gateway);
    let pools: BTreeSet<_> = rules.flat_map(|rule| &rule.pools).collect();
    if pools.is_empty() {
        report.warning(
            "no HTTPRoute leads from it to an InferencePool",
            "Add one. Until then, podpick has nothing to do on it.",
        );
    }
    for namespace in pools.iter().map(|pool| &pool.namespace).collect::<BTreeSet<_>>() {
        let object = Api::<Namespace>::all(cluster.client.clone()).get_opt(namespace).await?;
        if object
            .is_some_and(|object| object.labels().get(DATAPLANE_MODE).is_some_and(|mode| mode == "ambient"))
        {
            report.problem(
                format!("the namespace {namespace} is in ambient mode, where Envoy cannot be told which pod to take"),
                format!("Label the model servers' pods {DATAPLANE_MODE}=none. If they are, all is well."),
            );
        }
    }
    let Some(status) = &cluster.status else { return Ok(()) };
    for pool in pools {
        if status.pools.iter().any(|known| known.id() == pool.to_string()) {
            report.ok(format!("the controller knows its pool {pool}"));
        } else {
            report.problem(
                format!("it routes to the pool {pool}, which the controller does not know"),
                "Create that InferencePool, or leave the chart's watchNamespace empty.",
            );
        }
    }
    Ok(())
}

fn check_modules(cluster: &Cluster, pods: &[GatewayPod], filter: &DynamicObject, report: &mut Report) {
    let Some(status) = &cluster.status else { return };
    let ready: Vec<_> = pods.iter().filter(|pod| pod.is_ready).collect();
    let connected = ready.iter().filter(|pod| pod.connection(status).is_some()).count();
    report.ok(format!("it is on podpick. {connected} of its {} ready pods are connected", ready.len()));
    for pod in ready {
        match (pod.fault(status, pods::module_of(filter)), pod.connection(status)) {
            (Some(fault), _) => report.problem(
                format!("the pod {} {fault}", pod.name),
                format!(
                    "Look for `wasm` and `podpick:` in its log. To have it try again: kubectl -n {} annotate --overwrite \
                     envoyfilter {} podpick/sent-again-at=$(date +%s)",
                    pod.gateway.namespace,
                    filter.name_any()
                ),
            ),
            (None, connection) => {
                let module = connection.and_then(|gateway| gateway.module.as_deref()).unwrap_or("without a hash");
                report.ok(format!("the pod {} runs the module {module}", pod.name));
            }
        }
    }
}
