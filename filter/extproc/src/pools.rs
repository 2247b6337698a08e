//! Which pools a call can be about. The Service that the gateway has called narrows that down, and then the model does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use podpick_core::directory::Directory;
use podpick_wire::state::State;

pub struct Pools {
    pub all: Arc<Candidates>,
    /// The pools whose `endpointPickerRef` is each `SERVICE.NAMESPACE:PORT`.
    by_picker: BTreeMap<String, Arc<Candidates>>,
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
        let State { version, hash_key, pools } = all.state();
        let mut grouped = BTreeMap::<_, Vec<_>>::new();
        for pool in pools.iter().filter(|pool| !pool.picker.is_empty()) {
            grouped.entry(pool.picker.clone()).or_default().push(pool.clone());
        }
        let directory = |(picker, pools)| {
            let directory = Directory::new(State { version: *version, hash_key: *hash_key, pools }).ok()?;
            Some((picker, Candidates::new(Arc::new(directory))))
        };
        Self { by_picker: grouped.into_iter().filter_map(directory).collect(), all: Candidates::new(all) }
    }

    /// All pools, if none names that Service.
    pub fn behind(&self, service: &str) -> &Arc<Candidates> {
        self.by_picker.get(service).unwrap_or(&self.all)
    }
}

/// `SERVICE.NAMESPACE:PORT`, from a call's authority. That is a host name with a port, or Istio's name for a cluster.
pub fn service_of(authority: &str) -> Option<String> {
    let (host, port) = match authority.strip_prefix("outbound+") {
        Some(cluster) => (cluster.rsplit('+').next()?, cluster.split('+').next()?),
        None => authority.rsplit_once(':')?,
    };
    let mut labels = host.split('.');
    Some(format!("{}.{}:{port}", labels.next()?, labels.next()?))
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
            assert_eq!(service_of(authority).as_deref(), Some("picker.a:9002"));
        }
        assert_eq!(service_of("podpick"), None);
    }
}
