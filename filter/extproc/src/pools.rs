//! Which pools a call can be about. The Service that the gateway has called narrows that down, and then the model does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use podpick_core::directory::Directory;
use podpick_wire::state::{Pool, State};

/// The Kubernetes Service through which a gateway has called.
#[derive(Debug, PartialEq)]
pub struct Service {
    /// `NAME.NAMESPACE:PORT`
    pub id: String,
    namespace: String,
}

impl Service {
    /// From a call's authority, which is a host name with a port, or Istio's name for a cluster.
    pub fn of(authority: &str) -> Option<Self> {
        let (host, port) = match authority.strip_prefix("outbound+") {
            Some(cluster) => (cluster.rsplit('+').next()?, cluster.split('+').next()?),
            None => authority.rsplit_once(':')?,
        };
        match host.split('.').collect::<Vec<_>>()[..] {
            [name, namespace] | [name, namespace, "svc", ..] => {
                Some(Self { id: format!("{name}.{namespace}:{port}"), namespace: namespace.to_owned() })
            }
            _ => None,
        }
    }
}

pub struct Pools {
    pub all: Arc<Candidates>,
    /// The pools whose `endpointPickerRef` is each `SERVICE.NAMESPACE:PORT`.
    by_picker: BTreeMap<String, Arc<Candidates>>,
    by_namespace: BTreeMap<String, Arc<Candidates>>,
    /// The pools of a file. In Kubernetes there are none.
    without_namespace: Arc<Candidates>,
    /// All pools, for a call that names no Service. It cannot reach a model that several namespaces claim.
    unambiguous: Arc<Candidates>,
}

/// The pools among which a request's model decides.
pub struct Candidates {
    pub directory: Arc<Directory>,
    /// What to warn of, if the model cannot always do that.
    pub ambiguity: Option<String>,
}

impl Candidates {
    fn new(directory: Arc<Directory>) -> Arc<Self> {
        Arc::new(Self { ambiguity: ambiguity(&directory), directory })
    }
}

impl Pools {
    pub fn new(all: Arc<Directory>) -> Self {
        let mut by_namespace = grouped(&all, |pool| &pool.namespace);
        let no_pools = || {
            let state = State { client_keys: all.state().client_keys.clone(), ..State::default() };
            Candidates::new(Arc::new(Directory::new(state).unwrap_or_default()))
        };
        let without_namespace = by_namespace.remove("").unwrap_or_else(no_pools);
        let unambiguous = Directory::clone(&all).refusing_contested_models();
        Self {
            by_picker: grouped(&all, |pool| &pool.picker),
            by_namespace,
            without_namespace,
            unambiguous: Candidates::new(Arc::new(unambiguous)),
            all: Candidates::new(all),
        }
    }

    /// No pool names a Service for a moment whenever one moves to it or back. The call still stays in its namespace.
    pub fn behind(&self, service: Option<&Service>) -> &Arc<Candidates> {
        let Some(Service { id, namespace }) = service else { return &self.unambiguous };
        self.by_picker.get(id).or(self.by_namespace.get(namespace)).unwrap_or(&self.without_namespace)
    }
}

fn grouped(all: &Directory, key: fn(&Pool) -> &String) -> BTreeMap<String, Arc<Candidates>> {
    let State { version, hash_key, pools, client_keys, .. } = all.state();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for pool in pools {
        groups.entry(key(pool).clone()).or_default().push(pool.clone());
    }
    let candidates = |(key, pools)| {
        let (version, hash_key, client_keys) = (*version, *hash_key, client_keys.clone());
        let directory =
            Directory::new(State { version, hash_key, pools, client_keys, ..State::default() }).ok()?;
        Some((key, Candidates::new(Arc::new(directory))))
    };
    groups.into_iter().filter_map(candidates).collect()
}

/// Names two pools of `directory` that no request's model can tell apart.
fn ambiguity(directory: &Directory) -> Option<String> {
    let mut claimed = BTreeMap::new();
    for (id, pool) in directory.pools() {
        let mut models: BTreeSet<_> = pool.models.iter().map(String::as_str).collect();
        if models.is_empty() {
            models.extend(pool.catalogs.iter().flat_map(|catalog| &catalog.models).map(String::as_str));
        }
        if models.is_empty() {
            models.insert("any model");
        }
        for model in models {
            if let Some(first) = claimed.insert(model, id) {
                return Some(format!(
                    "requests for {model} are ambiguous: the pools {first} and {id} both serve it, and the call does not say \
                     which is meant. Give each a Service of its own as its endpointPickerRef"
                ));
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_is_found_in_a_host_name_and_in_istios_name_for_its_cluster() {
        for authority in
            ["picker.a:9002", "picker.a.svc.cluster.local:9002", "outbound+9002++picker.a.svc.cluster.local"]
        {
            assert_eq!(Service::of(authority).unwrap().id, "picker.a:9002");
        }
        for authority in ["podpick", "10.0.0.1:9002", "picker.example.com:9002", "[::1]:9002"] {
            assert_eq!(Service::of(authority), None);
        }
    }

    #[test]
    fn a_call_never_reaches_a_pool_of_another_namespace() {
        let pool = |namespace: &str, picker: &str, models: &[&str]| Pool {
            name: "llama".into(),
            namespace: namespace.into(),
            picker: picker.into(),
            models: models.iter().map(|&model| model.into()).collect(),
            ..Pool::default()
        };
        let pools = vec![pool("a", "picker.a:9002", &["m"]), pool("b", "epp.b:9002", &["m", "only-b"])];
        let pools = Pools::new(Arc::new(Directory::new(State { pools, ..State::default() }).unwrap()));
        for (authority, model, expected) in [
            ("picker.a:9002", "m", Ok("a/llama")),
            ("picker.b:9002", "m", Ok("b/llama")),
            ("picker.c:9002", "m", Err("model_not_found")),
            ("10.0.0.1:9002", "m", Err("ambiguous_model")),
            ("10.0.0.1:9002", "only-b", Ok("b/llama")),
        ] {
            let found = pools.behind(Service::of(authority).as_ref()).directory.serving(Some(model));
            assert_eq!(found.map_err(|refusal| refusal.code()), expected, "{authority}");
        }
    }
}
