//! Checks the InferencePools that a Gateway routes to.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Namespace, Pod, Service};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use podpick_admin::status::PoolStatus;
use podpick_controller::kube::{INFERENCE_POOL, custom_api};
use serde::Deserialize;

use super::Cluster;
use super::report::Report;
use crate::ObjectName;

const DATAPLANE_MODE: &str = "istio.io/dataplane-mode";
/// The chart puts this on the Services of pickers.
const PICKER_LABEL: (&str, &str) = ("app.kubernetes.io/name", "podpick-picker");

pub struct Pool {
    name: ObjectName,
    selector: BTreeMap<String, String>,
    /// The name in its `endpointPickerRef`.
    picker: String,
    has_picker_service: bool,
    /// That Service is one of the chart's.
    pub is_on_picker: bool,
}

pub(super) async fn of(cluster: &Cluster, gateway: &ObjectName) -> anyhow::Result<Vec<Pool>> {
    let rules = cluster.rules.iter().filter(|rule| rule.gateway == *gateway);
    let mut pools = Vec::new();
    for name in rules.flat_map(|rule| &rule.pools).collect::<BTreeSet<_>>() {
        let object =
            custom_api(&cluster.client, INFERENCE_POOL, Some(&name.namespace)).get_opt(&name.name).await?;
        let spec = object.map(|mut object| object.data["spec"].take()).unwrap_or_default();
        let picker = spec["endpointPickerRef"]["name"].as_str().unwrap_or_default().to_owned();
        let mut service = None;
        if !picker.is_empty() {
            service =
                Api::<Service>::namespaced(cluster.client.clone(), &name.namespace).get_opt(&picker).await?;
        }
        let (label, value) = PICKER_LABEL;
        pools.push(Pool {
            name: name.clone(),
            selector: BTreeMap::deserialize(&spec["selector"]["matchLabels"]).unwrap_or_default(),
            picker,
            has_picker_service: service.is_some(),
            is_on_picker: service
                .is_some_and(|service| service.labels().get(label).is_some_and(|own| own == value)),
        });
    }
    Ok(pools)
}

/// `has_filter` says that the Gateway has podpick's EnvoyFilter, which is for all of its pools.
pub(super) async fn check(
    cluster: &Cluster,
    pools: &[Pool],
    has_filter: bool,
    report: &mut Report,
) -> anyhow::Result<()> {
    if pools.is_empty() {
        report.warning(
            "no HTTPRoute leads from it to an InferencePool",
            "Add one. Until then, podpick has nothing to do on it.",
        );
    }
    for pool in pools {
        if let Some(pod) = ambient_pod(cluster, pool).await? {
            report.problem(
                format!("the pod {pod} of its pool {} is in ambient mode, where Envoy cannot be told which pod to take", pool.name),
                format!("Label the model servers' pods {DATAPLANE_MODE}=none."),
            );
        }
        if !pool.picker.is_empty() && !pool.has_picker_service {
            report.warning(
                format!(
                    "its pool {} names the picker {}, and there is no such Service",
                    pool.name, pool.picker
                ),
                "Name a Service that exists in endpointPickerRef. Gateways need that even with the module.",
            );
        }
        if let Some(status) = &cluster.status {
            check_known(
                pool,
                status.pools.iter().find(|known| known.id() == pool.name.to_string()),
                has_filter,
                report,
            );
        } else if pool.is_on_picker && !cluster.is_installed {
            report.problem(
                format!(
                    "its pool {} is on podpick's picker, and there is no controller {}",
                    pool.name, cluster.release
                ),
                "Install the chart, or name your release with --release.",
            );
        }
    }
    Ok(())
}

fn check_known(pool: &Pool, known: Option<&PoolStatus>, has_filter: bool, report: &mut Report) {
    let Pool { name, picker, .. } = pool;
    match known {
        None if has_filter || pool.is_on_picker => report.problem(
            format!("it routes to the pool {name}, which the controller does not know"),
            "Create that InferencePool. If it exists, look at the chart's watchNamespaces and optIn.",
        ),
        Some(known) if known.picker_lost => report.problem(
            format!("its pool {name} is on the picker {picker}, and none of that one's pods is connected"),
            format!(
                "Look at `kubectl -n {} get pods -l {}={}`, and at their logs.",
                name.namespace, PICKER_LABEL.0, PICKER_LABEL.1
            ),
        ),
        Some(_) if has_filter => report.ok(format!("the controller knows its pool {name}")),
        Some(known) if !known.on_epp && !picker.is_empty() => {
            report.ok(format!("its pool {name} is on podpick, by the picker {picker}"))
        }
        _ => report.ok(format!("its pool {name} is not on podpick")),
    }
}

/// A pod's own label goes before its namespace's, and a pod with a sidecar is never in ambient mode.
async fn ambient_pod(cluster: &Cluster, pool: &Pool) -> anyhow::Result<Option<String>> {
    if pool.selector.is_empty() {
        return Ok(None);
    }
    let namespace = Api::<Namespace>::all(cluster.client.clone()).get(&pool.name.namespace).await?;
    let selector: Vec<_> = pool.selector.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), &pool.name.namespace);
    let pods = pods.list_metadata(&ListParams::default().labels(&selector.join(","))).await?;
    let ambient = pods.iter().find(|pod| {
        let mode = pod.labels().get(DATAPLANE_MODE).or(namespace.labels().get(DATAPLANE_MODE));
        mode.is_some_and(|mode| mode == "ambient")
            && !pod.annotations().contains_key("sidecar.istio.io/status")
    });
    Ok(ambient.map(ResourceExt::name_any))
}
