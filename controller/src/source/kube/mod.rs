//! Kubernetes as a source. It only ever lists and watches.
//!
//! `objects` cuts API objects down to what we need, `watch` keeps an [`Index`] of them, and `pools` and
//! `services` turn the index into pools.

mod index;
mod objects;
mod pools;
mod services;
mod watch;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use futures::future::BoxFuture;
use k8s_openapi::NamespaceResourceScope;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Resource};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::Instant;

use self::index::{Index, Store};
pub use self::services::ServiceFlag;
use self::watch::{Requirement, Watch};
use crate::diagnostics::Diagnostics;
use crate::lock::lock;
use crate::model::{PoolSpec, SpecSender, Tls};

const INFERENCE_POOL: (&str, &str, &str) = ("inference.networking.k8s.io", "v1", "InferencePool");
const FORMER_GROUP: &str = "inference.networking.x-k8s.io";
const CURRENT_GROUP: &str = "llm-d.ai";
/// Under endpoint churn, pools are rebuilt at most this often. A lone change does not wait.
const COALESCE: Duration = Duration::from_millis(20);
/// An API server that takes longer is treated as away, so that status says so.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Options {
    /// `None` for all.
    pub namespace: Option<String>,
    pub services: Vec<ServiceFlag>,
    /// `None` if there is no metrics token. Otherwise the namespaces that the operator has allowed it in, if any.
    pub token_namespaces: Option<Vec<String>>,
}

struct Cluster {
    client: kube::Client,
    namespace: Option<String>,
    token_namespaces: Option<Vec<String>>,
    tls: Option<Tls>,
    specs: SpecSender,
    diagnostics: Diagnostics,
    index: Mutex<Index>,
    /// Two queues, each of which coalesces, so that churn among endpoints never holds up a pool change.
    pools_changed: Notify,
    endpoints_changed: Notify,
}

pub async fn client() -> anyhow::Result<kube::Client> {
    let mut config = kube::Config::infer().await.context(
        "reaching Kubernetes needs a kubeconfig (KUBECONFIG or ~/.kube/config) or a pod's service account",
    )?;
    config.read_timeout = Some(watch::READ_TIMEOUT);
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    Ok(config.try_into()?)
}

pub(super) fn open(
    client: kube::Client,
    options: Options,
    tls: Option<Tls>,
    specs: SpecSender,
    diagnostics: Diagnostics,
) -> anyhow::Result<BoxFuture<'static, anyhow::Result<()>>> {
    let flags = options.services.into_iter().map(|flag| flag.within(options.namespace.as_deref()));
    let index = Mutex::new(Index::new(flags.collect::<anyhow::Result<_>>()?));
    let (pools_changed, endpoints_changed) = (Notify::new(), Notify::new());
    Ok(Box::pin(follow(Arc::new(Cluster {
        client,
        namespace: options.namespace,
        token_namespaces: options.token_namespaces,
        tls,
        specs,
        diagnostics,
        index,
        pools_changed,
        endpoints_changed,
    }))))
}

impl Cluster {
    /// Whoever can annotate a Service can aim it at any address, so its pool gets the token only on the operator's word.
    fn apply_flags(&self, spec: &mut PoolSpec) {
        spec.tls.clone_from(&self.tls);
        let Some(allowed) = &self.token_namespaces else { return };
        spec.is_denied_token =
            if allowed.is_empty() { spec.is_annotated } else { !allowed.contains(&spec.pool.namespace) };
        if spec.is_denied_token {
            let namespace = &spec.pool.namespace;
            spec.warnings.push(format!(
                "it is scraped without the token. --metrics-token-namespace {namespace} allows that"
            ));
        }
    }

    fn built_in<K, T>(
        &self,
        convert: fn(K) -> Option<T>,
        store: fn(&mut Index) -> &mut Store<T>,
    ) -> Watch<K, T>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        let client = self.client.clone();
        let api = match &self.namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        };
        Watch {
            api,
            name: K::plural(&()).into_owned(),
            requirement: Requirement::Always,
            convert,
            store,
            selects: None,
        }
    }

    fn custom<T>(
        &self,
        (group, version, kind): (&str, &str, &str),
        convert: fn(DynamicObject) -> Option<T>,
        store: fn(&mut Index) -> &mut Store<T>,
    ) -> Watch<DynamicObject, T> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        let api = match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &resource),
            None => Api::all_with(self.client.clone(), &resource),
        };
        Watch {
            api,
            name: format!("{}.{group}", resource.plural),
            requirement: Requirement::IfInstalled,
            convert,
            store,
            selects: None,
        }
    }
}

async fn follow(cluster: Arc<Cluster>) -> anyhow::Result<()> {
    let mut watches = JoinSet::new();
    watches
        .spawn(cluster.custom(INFERENCE_POOL, objects::pool, |index| &mut index.pools).run(cluster.clone()));
    let mut watch_objectives = |group, store| {
        let watch = cluster.custom((group, "v1alpha2", "InferenceObjective"), objects::objective, store);
        watches.spawn(Watch { requirement: Requirement::IfAllowed, ..watch }.run(cluster.clone()));
    };
    watch_objectives(FORMER_GROUP, |index| &mut index.objectives[0]);
    watch_objectives(CURRENT_GROUP, |index| &mut index.objectives[1]);
    let mut watch_rewrites = |group, store| {
        let watch = cluster.custom((group, "v1alpha2", "InferenceModelRewrite"), objects::rewrite, store);
        watches.spawn(Watch { requirement: Requirement::IfAllowed, ..watch }.run(cluster.clone()));
    };
    watch_rewrites(FORMER_GROUP, |index| &mut index.rewrites[0]);
    watch_rewrites(CURRENT_GROUP, |index| &mut index.rewrites[1]);
    let requirement = if lock(&cluster.index).service_flags.is_empty() {
        Requirement::IfAllowed
    } else {
        Requirement::Always
    };
    watches.spawn(
        Watch { requirement, ..cluster.built_in(objects::service, |index| &mut index.services) }
            .run(cluster.clone()),
    );

    // Pods and slices are the bulk of a cluster, so each is watched only once some pool needs it.
    let pods = cluster.built_in(objects::pod, |index| &mut index.pods);
    let mut pods = Some(Watch { selects: Some(pools::selects_pod), ..pods });
    let slices = cluster.built_in(objects::slice, |index| &mut index.slices);
    let mut slices = Some(Watch { selects: Some(Index::selects_slice), ..slices });
    let mut next_rebuild = Instant::now();
    let mut has_published = false;
    loop {
        tokio::select! {
            () = cluster.pools_changed.notified() => {}
            () = async {
                tokio::time::sleep_until(next_rebuild).await;
                cluster.endpoints_changed.notified().await;
            } => {}
            Some(ended) = watches.join_next() => return Ok(ended?),
        }
        let specs = {
            let index = lock(&cluster.index);
            if index.needs_pods()
                && let Some(pods) = pods.take()
            {
                watches.spawn(pods.run(cluster.clone()));
            }
            if index.needs_slices()
                && let Some(slices) = slices.take()
            {
                watches.spawn(slices.run(cluster.clone()));
            }
            // The first picture must be whole, or there is none: gateways that outlived the last controller would lose
            // the pools that it lacked.
            (has_published || index.is_whole()).then(|| specs_of(&index))
        };
        if let Some(mut specs) = specs {
            for spec in &mut specs {
                cluster.apply_flags(spec);
            }
            cluster
                .diagnostics
                .set_warning("pools", specs.is_empty().then(|| no_pools(cluster.namespace.as_deref())));
            cluster.specs.send_replace(specs);
            has_published = true;
        }
        next_rebuild = Instant::now() + COALESCE;
    }
}

/// Every pool whose endpoints are known.
fn specs_of(index: &Index) -> Vec<PoolSpec> {
    let mut specs = BTreeMap::new();
    if index.has_slices() {
        specs.extend(index.service_pools().map(|key| (key, services::spec(index, key))));
    }
    if index.has_pods() {
        for (key, pool) in &index.pools.items {
            let mut spec = pools::spec(index, key, pool);
            if specs.contains_key(key) {
                spec.warnings.push("a Service of the same name is a pool too, and is ignored".to_owned());
            }
            specs.insert(key, spec);
        }
    }
    specs.into_values().collect()
}

fn no_pools(namespace: Option<&str>) -> String {
    let place = namespace.map_or("the cluster".to_owned(), |namespace| format!("namespace {namespace}"));
    format!("{place} has no InferencePool, and no Service annotated {}: \"true\"", objects::POOL_ANNOTATION)
}
