//! Checks one Gateway: its pods, its pools, and whether podpick runs on it.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, SecretKeySelector};
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use podpick_controller::kube::custom_api;
use podpick_wire::names::TOKEN_VARIABLE;

use super::report::Report;
use super::{Cluster, Token, filters, pools, read_secret};
use crate::filter::filter_name;
use crate::pods::{self, GatewayPod};
use crate::quantity;
use crate::{ENVOY_FILTER, GATEWAY, ObjectName, patches_of};
use podpick_render::module::Version;

const OLDEST_ISTIO: Version = Version { major: 1, minor: 28 };
/// The default body budget, a full prefix index and the VMs come on top of what Envoy needs by itself.
const LEAST_MEMORY_BYTES: u64 = 1536 << 20;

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
    let pools = pools::of(cluster, gateway).await?;
    let Some(pod) = pods.first() else {
        let class = object.data["spec"]["gatewayClassName"].as_str().unwrap_or_default();
        if class.starts_with("istio") {
            report.problem("it has no pod with a container istio-proxy", "Look at the Gateway's status.");
        } else {
            report.ok(format!("its class is {class}, so only its pools are checked"));
        }
        return pools::check(cluster, &pools, false, report).await;
    };
    report.ok(format!("it exists. Pods: {}", pods.len()));
    check_version(pod, report);

    let mut all_filters = Vec::new();
    for namespace in BTreeSet::from([gateway.namespace.as_str(), filters::ROOT_NAMESPACE]) {
        all_filters
            .extend(custom_api(client, ENVOY_FILTER, Some(namespace)).list(&ListParams::default()).await?);
    }
    let ours = all_filters.iter().find(|filter| filter.name_any() == filter_name(&gateway.name));
    pools::check(cluster, &pools, ours.is_some(), report).await?;
    // A gateway that only calls the picker needs nothing more.
    if ours.is_none() && pools.iter().any(|pool| pool.is_on_picker) {
        return Ok(());
    }
    check_memory(pod, report);
    filters::check(gateway, &all_filters, report);
    let Some(ours) = ours else {
        report.ok(format!("it is on the EPP. To move it, add {gateway} to the chart's envoyFilter.gateways"));
        return Ok(());
    };
    check_token(cluster, &pods, report).await?;
    if patches_of(ours).is_empty() {
        report.problem(
            "it is still on the EPP: the controller has not filled in its EnvoyFilter",
            "Solve the problems above. The controller does so within seconds then.",
        );
    } else if cluster.status.is_none() && !cluster.is_installed {
        report.problem(
            format!("it is on podpick, and there is no controller {}", cluster.release),
            "Install the chart, or name your release with --release.",
        );
    } else {
        check_modules(cluster, &pods, ours, report);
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
