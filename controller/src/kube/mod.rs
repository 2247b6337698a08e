//! Kubernetes as a source. It only ever lists and watches.
//!
//! `objects` cuts API objects down to what we need, `watch` keeps an [`Index`] of them, and `pools` and
//! `services` turn the index into pools. `namespaces` has one index for each namespace that is followed.

mod index;
mod namespaces;
mod objects;
mod pools;
mod services;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::NamespaceResourceScope;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Resource};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::Instant;

use self::index::{Index, MISSING_TO_BELIEVE, Store};
pub use self::namespaces::Namespaces;
pub use self::services::ServiceFlag;
use self::watch::{Requirement, Watch};
use crate::Controller;
use crate::model::{PoolSpec, Sink, Specs};
use podpick_common::reach::Tls;

/// The group, version and kind of a custom resource.
pub type CustomKind = (&'static str, &'static str, &'static str);

pub const INFERENCE_POOL: CustomKind = ("inference.networking.k8s.io", "v1", "InferencePool");
/// Objectives and rewrites have moved from the first API group to the second.
const GROUPS: [&str; 2] = ["inference.networking.x-k8s.io", "llm-d.ai"];
/// Under endpoint churn, pools are rebuilt at most this often. A lone change does not wait.
const COALESCE: Duration = Duration::from_millis(20);
/// An API server that takes longer is treated as away, so that status says so.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Options {
    /// Empty for all.
    pub namespaces: BTreeSet<String>,
    /// Only annotated InferencePools count.
    pub is_opt_in: bool,
    pub services: Vec<ServiceFlag>,
    /// `None` if there is no metrics token. Otherwise the namespaces that the operator has allowed it in, if any.
    pub token_namespaces: Option<Vec<String>>,
    /// How to reach the pods. `None` for plain text.
    pub tls: Option<Tls>,
}

pub async fn client() -> anyhow::Result<kube::Client> {
    let mut config = kube::Config::infer().await.context(
        "reaching Kubernetes needs a kubeconfig (KUBECONFIG or ~/.kube/config) or a pod's service account",
    )?;
    config.read_timeout = Some(watch::READ_TIMEOUT);
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    Ok(config.try_into()?)
}

pub fn resource((group, version, kind): CustomKind) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

/// Without a namespace, it covers all.
pub fn custom_api(client: &kube::Client, kind: CustomKind, namespace: Option<&str>) -> Api<DynamicObject> {
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource(kind)),
        None => Api::all_with(client.clone(), &resource(kind)),
    }
}

/// Follows one namespace, or all at once.
struct Cluster {
    controller: Arc<Controller>,
    client: kube::Client,
    options: Arc<Options>,
    namespace: Option<String>,
    index: Mutex<Index>,
    /// Two queues, each of which coalesces, so that churn among endpoints never holds up a pool change.
    pools_changed: Notify,
    endpoints_changed: Notify,
}

impl Cluster {
    async fn follow(self: Arc<Self>, sink: Sink) -> anyhow::Result<()> {
        let mut watches = self.watch_what_makes_pools();
        // Pods and slices are the bulk of a cluster, so each is watched only once some pool needs it.
        let pods = self.built_in(objects::pod, |index| &mut index.pods);
        let mut pods = Some(Watch { selects: Some(pools::selects_pod), ..pods });
        let slices = self.built_in(objects::slice, |index| &mut index.slices);
        let mut slices = Some(Watch { selects: Some(Index::selects_slice), ..slices });
        let (mut next_rebuild, mut first_picture) = (Instant::now(), None);
        loop {
            tokio::select! {
                () = self.pools_changed.notified() => {}
                () = async {
                    tokio::time::sleep_until(next_rebuild).await;
                    self.endpoints_changed.notified().await;
                } => {}
                Some(ended) = watches.join_next() => return Ok(ended?),
            }
            let index = self.index.lock();
            if let Some(pods) = pods.take_if(|_| index.needs_pods()) {
                watches.spawn(pods.run());
            }
            if let Some(slices) = slices.take_if(|_| index.needs_slices()) {
                watches.spawn(slices.run());
            }
            // The first picture must be whole, or gateways that outlived the last controller would lose what it lacked.
            if first_picture.is_some() || index.is_whole() {
                // Each try at a missing kind brings us here, so this is seen to end within a few seconds.
                let is_new = first_picture.get_or_insert_with(Instant::now).elapsed() < MISSING_TO_BELIEVE;
                let unlisted = if is_new { index.missing() } else { Vec::new() };
                sink(Specs { pools: self.specs(&index), unlisted, client_keys: None });
            }
            next_rebuild = Instant::now() + COALESCE;
        }
    }

    fn watch_what_makes_pools(self: &Arc<Self>) -> JoinSet<()> {
        let mut watches = JoinSet::new();
        let convert = if self.options.is_opt_in { objects::annotated_pool } else { objects::pool };
        let pools = self.custom(INFERENCE_POOL, convert, |index| &mut index.pools);
        watches.spawn(Watch { requirement: Requirement::IfInstalled, ..pools }.run());
        let [former, current] = GROUPS.map(|group| (group, "v1alpha2", "InferenceObjective"));
        watches.spawn(self.custom(former, objects::objective, |index| &mut index.objectives[0]).run());
        watches.spawn(self.custom(current, objects::objective, |index| &mut index.objectives[1]).run());
        let [former, current] = GROUPS.map(|group| (group, "v1alpha2", "InferenceModelRewrite"));
        watches.spawn(self.custom(former, objects::rewrite, |index| &mut index.rewrites[0]).run());
        watches.spawn(self.custom(current, objects::rewrite, |index| &mut index.rewrites[1]).run());
        let mut services = self.built_in(objects::service, |index| &mut index.services);
        if self.index.lock().service_flags.is_empty() {
            services.requirement = Requirement::IfAllowed;
        }
        watches.spawn(services.run());
        watches
    }

    /// Every pool whose endpoints are known.
    fn specs(&self, index: &Index) -> Vec<PoolSpec> {
        let mut specs = BTreeMap::new();
        if index.has_slices() {
            specs.extend(index.service_pools().map(|key| (key, services::spec(index, key))));
        }
        for (key, pool) in index.pools.items.iter().filter(|_| index.has_pods()) {
            let mut spec = pools::spec(index, key, pool);
            if specs.contains_key(key) {
                spec.warnings.push("a Service of the same name is a pool too, and is ignored".to_owned());
            }
            specs.insert(key, spec);
        }
        let place = self.namespace.as_ref().map_or("the cluster".into(), |name| format!("namespace {name}"));
        let kinds =
            if self.options.is_opt_in { "InferencePool or Service" } else { "InferencePool, and no Service" };
        let none = format!("{place} has no {kinds} annotated {}: \"true\"", objects::POOL_ANNOTATION);
        self.controller.diagnostics.set_warning(&self.name_of("pools"), specs.is_empty().then_some(none));
        specs.into_values().map(|spec| self.with_flags(spec)).collect()
    }

    /// Whoever can annotate a Service can aim it at any address, so its pool gets the token only on the operator's word.
    fn with_flags(&self, mut spec: PoolSpec) -> PoolSpec {
        spec.tls.clone_from(&self.options.tls);
        let namespace = &spec.pool.namespace;
        spec.is_denied_token = match self.options.token_namespaces.as_deref() {
            None => false,
            Some([]) => spec.is_annotated,
            Some(allowed) => !allowed.contains(namespace),
        };
        if spec.is_denied_token {
            spec.warnings.push(format!(
                "it is scraped without the token. --metrics-token-namespace {namespace} allows that"
            ));
        }
        spec
    }

    /// What status calls a kind of object.
    fn name_of(&self, kind: &str) -> String {
        match &self.namespace {
            Some(namespace) if self.options.namespaces.len() > 1 => format!("{kind} in {namespace}"),
            _ => kind.to_owned(),
        }
    }

    fn built_in<K, T>(
        self: &Arc<Self>,
        convert: fn(K) -> Option<T>,
        store: fn(&mut Index) -> &mut Store<T>,
    ) -> Watch<K, T>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        let api = match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        };
        let (name, requirement) = (self.name_of(&K::plural(&())), Requirement::Always);
        Watch { cluster: self.clone(), api, name, requirement, convert, store, selects: None }
    }

    fn custom<T>(
        self: &Arc<Self>,
        kind @ (group, ..): CustomKind,
        convert: fn(DynamicObject) -> Option<T>,
        store: fn(&mut Index) -> &mut Store<T>,
    ) -> Watch<DynamicObject, T> {
        let api = custom_api(&self.client, kind, self.namespace.as_deref());
        let (name, requirement) =
            (self.name_of(&format!("{}.{group}", resource(kind).plural)), Requirement::IfAllowed);
        Watch { cluster: self.clone(), api, name, requirement, convert, store, selects: None }
    }
}
