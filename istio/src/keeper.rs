//! Keeps the pods of Istio's Gateways on the current module.
//!
//! Helm owns each EnvoyFilter, so removing the release removes it. The leader fills in its patches, which name the
//! module that this very binary serves. Istio's agent gives up on a fetch after a few seconds, so the leader also
//! touches an EnvoyFilter whose pods lack the module. That makes Istio send it again.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use kube::ResourceExt;
use kube::api::{DynamicObject, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use podpick_admin::Admin;
use podpick_admin::status::{MissingGateway, Status};
use podpick_controller::kube::custom_api;
use podpick_wire::names::TOKEN_VARIABLE;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::pods::{self, GatewayPod};
use super::routes::Routes;
use super::{ENVOY_FILTER, ObjectName, patches_of};
use crate::filter::{REFERENCED_SERVICES, filter_name};
use crate::patches::{self, Code, Patches};
use podpick_render::envoy::retries::Retries;
use podpick_render::gateway_flags::{RemoteModule, Service};
use podpick_render::module::wasm_sha256;
use podpick_render::plugin_config;

/// On an EnvoyFilter: the plugin_config to fill it in with. Without this annotation, its patches are left alone.
const CONFIG_ANNOTATION: &str = "podpick/plugin-config";
const TOUCHED_ANNOTATION: &str = "podpick/sent-again-at";
const FIELD_MANAGER: &str = "podpick";

/// Gateway pods are listed this often. Changes to EnvoyFilters and HTTPRoutes do not wait for it.
const REVIEW: Duration = Duration::from_secs(2);
/// A burst of changes makes one review.
const SETTLE: Duration = Duration::from_millis(20);
/// A pod is named only after this long, since the agent's own attempts take up to 8 s.
const GRACE: Duration = Duration::from_secs(8);
/// Each touch makes istiod push to the namespace's proxies, so they are spaced.
const TOUCH_EVERY: Duration = Duration::from_secs(20);

pub struct Keeper {
    pub client: kube::Client,
    /// The Gateways whose EnvoyFilter we may write. Others are only reported on, once one of their pods has connected.
    pub gateways: Vec<ObjectName>,
    /// The Gateways whose EnvoyFilter somebody else writes.
    pub pinned_gateways: Vec<ObjectName>,
    /// Where to look for HTTPRoutes. Empty for everywhere.
    pub route_namespaces: Vec<String>,
    pub admin: Arc<Admin>,
}

/// What lasts from one review to the next.
struct History {
    routes: Routes,
    started: Instant,
    /// Since when each pod has had its fault.
    faulty_since: BTreeMap<ObjectName, Instant>,
    touched_at: BTreeMap<ObjectName, Instant>,
}

impl Keeper {
    pub async fn run(self) -> Infallible {
        let (routes, mut changes) = self.watch();
        let mut history = History {
            routes,
            started: Instant::now(),
            faulty_since: BTreeMap::new(),
            touched_at: BTreeMap::new(),
        };
        loop {
            let _ = timeout(REVIEW, changes.next()).await;
            let _ = timeout(SETTLE, (&mut changes).count()).await;
            let status = self.admin.status().await;
            // A replica that is not ready is not in the Service yet, so no gateway could fetch its module.
            if status.leader && status.version.is_some() {
                self.review(&status, &mut history).await;
            } else {
                history.faulty_since.clear();
                self.admin.missing_gateways.send_replace(Vec::new());
            }
        }
    }

    /// The HTTPRoutes, and a stream that has an item whenever one of those or of our EnvoyFilters changes.
    fn watch(&self) -> (Routes, BoxStream<'static, ()>) {
        let (mut routes, mut streams) = (Routes::default(), vec![stream::pending().boxed()]);
        if !self.gateways.is_empty() || !self.pinned_gateways.is_empty() {
            let everywhere = self.route_namespaces.is_empty().then_some(None);
            for namespace in self.route_namespaces.iter().map(|name| Some(name.as_str())).chain(everywhere) {
                streams.push(routes.watch(&self.client, namespace));
            }
        }
        for gateway in &self.gateways {
            let only_ours =
                watcher::Config::default().fields(&format!("metadata.name={}", filter_name(&gateway.name)));
            let filters = custom_api(&self.client, ENVOY_FILTER, Some(&gateway.namespace));
            streams.push(watcher(filters, only_ours).default_backoff().map(drop).boxed());
        }
        (routes, stream::select_all(streams).boxed())
    }

    async fn review(&self, status: &Status, history: &mut History) {
        let pods = self.pods_by_gateway(status).await;
        let mut faulty_since = BTreeMap::new();
        let (mut missing, mut on_podpick) = (Vec::new(), Vec::from_iter(&self.pinned_gateways));
        for (gateway, pods) in &pods {
            let part = format!("the EnvoyFilter of {gateway}");
            let mut filter = None;
            if self.gateways.contains(gateway) {
                let kept = self.keep_filter(gateway, pods, history).await;
                self.admin
                    .controller
                    .diagnostics
                    .set_error(&part, kept.as_ref().err().map(|error| format!("{part}: {error:#}")));
                filter = kept.ok();
            }
            // Istio puts no filter on a Gateway that has no route to a pool.
            let is_in_force = filter.as_ref().is_some_and(|filter| !patches_of(filter).is_empty())
                && history.pool_rules(gateway).is_none_or(|rules| !rules.is_empty());
            on_podpick.extend(is_in_force.then_some(gateway));
            if !is_in_force && pods.iter().all(|pod| pod.connection(status).is_none()) {
                continue;
            }
            let missing_before = missing.len();
            for pod in pods.iter().filter(|pod| pod.is_ready) {
                let Some(cause) = pod.fault(status, filter.as_ref().and_then(pods::module_of)) else {
                    continue;
                };
                let key = ObjectName { namespace: gateway.namespace.clone(), name: pod.name.clone() };
                let since = history.faulty_since.get(&key).copied().unwrap_or_else(Instant::now);
                faulty_since.insert(key.clone(), since);
                if since.elapsed() >= GRACE {
                    let (gateway, cause) = (gateway.name.clone(), cause.to_owned());
                    missing.push(MissingGateway { namespace: key.namespace, gateway, pod: key.name, cause });
                }
            }
            if is_in_force && missing.len() > missing_before {
                self.touch(gateway, history).await;
            }
        }
        history.faulty_since = faulty_since;
        let rules = on_podpick.into_iter().flat_map(|gateway| history.routes.rules_of(gateway));
        self.admin
            .gateway_pools
            .send_replace(rules.flat_map(|rule| rule.pools).map(|pool| pool.to_string()).collect());
        self.admin.missing_gateways.send_replace(missing);
    }

    /// The pods of our own Gateways, and of all others in the namespaces that gateways have connected from.
    async fn pods_by_gateway(&self, status: &Status) -> BTreeMap<ObjectName, Vec<GatewayPod>> {
        let connected = status.gateways.iter().filter_map(pods::pod_of);
        let namespaces: BTreeSet<_> =
            connected.chain(self.gateways.clone()).map(|object| object.namespace).collect();
        let mut by_gateway = BTreeMap::<_, Vec<_>>::new();
        let mut warning = None;
        for namespace in namespaces {
            match pods::list(&self.client, &namespace).await {
                Ok(pods) => {
                    let ours = self.gateways.iter().filter(|gateway| gateway.namespace == namespace);
                    by_gateway.extend(ours.map(|gateway| (gateway.clone(), Vec::new())));
                    for pod in pods {
                        by_gateway.entry(pod.gateway.clone()).or_default().push(pod);
                    }
                }
                Err(error) if self.gateways.iter().any(|gateway| gateway.namespace == namespace) => {
                    warning = Some(format!("cannot list the gateway pods of {namespace}: {error}"));
                }
                // Under --namespace, other namespaces are none of our business.
                Err(_) => {}
            }
        }
        self.admin.controller.diagnostics.set_warning("gateway pods", warning);
        by_gateway
    }

    /// Fills in the Gateway's EnvoyFilter if that asks for it, and returns it as it is now.
    async fn keep_filter(
        &self,
        gateway: &ObjectName,
        pods: &[GatewayPod],
        history: &History,
    ) -> anyhow::Result<DynamicObject> {
        let filters = custom_api(&self.client, ENVOY_FILTER, Some(&gateway.namespace));
        let filter = filters.get(&filter_name(&gateway.name)).await?;
        self.disown(gateway, &filter).await;
        let Some(config) = filter.annotations().get(CONFIG_ANNOTATION) else { return Ok(filter) };
        let pool_rules = history.pool_rules(gateway);
        if pool_rules.is_none() && history.started.elapsed() < GRACE {
            return Ok(filter);
        }
        if self.admin.controller.access.token.is_some()
            && patches_of(&filter).is_empty()
            && let Some(pod) = pods.iter().find(|pod| !pod.may_have_token())
        {
            bail!(
                "the Gateway stays on the EPP, since its pod {} has no {TOKEN_VARIABLE}. `podpick doctor` says how to set it",
                pod.name
            );
        }
        let host = filter.annotations().get(REFERENCED_SERVICES);
        let controller =
            Service::of_chart(host.with_context(|| format!("it has no annotation {REFERENCED_SERVICES}"))?);
        let defaults = patches::config_defaults(Retries::default(), &controller);
        let config = plugin_config::parse(config, &defaults)
            .context("its plugin_config is refused, and the last good one stays")?;
        let sha256 = wasm_sha256();
        let code = Code::Wasm(RemoteModule { url: controller.module_url(&sha256), sha256 });
        let wanted = Patches { controller, code, config, pool_rules }.to_values();
        if patches_of(&filter) == wanted {
            return Ok(filter);
        }
        tracing::info!("writing the EnvoyFilter of {gateway}");
        Ok(self.patch(gateway, json!({"spec": {"configPatches": wanted}})).await?)
    }

    async fn touch(&self, gateway: &ObjectName, history: &mut History) {
        if history.touched_at.get(gateway).is_some_and(|at| at.elapsed() < TOUCH_EVERY) {
            return;
        }
        history.touched_at.insert(gateway.clone(), Instant::now());
        tracing::info!("having Istio send the EnvoyFilter of {gateway} again");
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        if let Err(error) =
            self.patch(gateway, json!({"metadata": {"annotations": {TOUCHED_ANNOTATION: now}}})).await
        {
            tracing::warn!("cannot annotate the EnvoyFilter of {gateway}: {error}");
        }
    }

    /// Helm 4 refuses to change a field that another writer owns, so it could neither pin nor roll back what we have written.
    /// Each write of ours brings another review, and so does whatever makes this one fail.
    async fn disown(&self, gateway: &ObjectName, filter: &DynamicObject) {
        let (ours, others): (Vec<_>, Vec<_>) =
            filter.managed_fields().iter().partition(|entry| entry.manager.as_deref() == Some(FIELD_MANAGER));
        if !ours.is_empty() && !others.is_empty() {
            let metadata = json!({"resourceVersion": filter.resource_version(), "managedFields": others});
            let _ = self.patch(gateway, json!({"metadata": metadata})).await;
        }
    }

    async fn patch(&self, gateway: &ObjectName, change: Value) -> kube::Result<DynamicObject> {
        let filters = custom_api(&self.client, ENVOY_FILTER, Some(&gateway.namespace));
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PatchParams::default() };
        filters.patch(&filter_name(&gateway.name), &params, &Patch::Merge(change)).await
    }
}

impl History {
    /// Istio's names for the Gateway's rules that lead to pools. `None` while the HTTPRoutes cannot be listed.
    fn pool_rules(&self, gateway: &ObjectName) -> Option<Vec<String>> {
        let names: BTreeSet<_> = self.routes.rules_of(gateway).into_iter().map(|rule| rule.name).collect();
        self.routes.are_listed().then(|| names.into_iter().collect())
    }
}
