//! What we know of the cluster, and the pools that follow from it.

use std::collections::BTreeMap;

use super::objects::{Attached, InferencePool, Pod, Service, Slice};
use super::{pools, services};
use crate::hub::PoolSpec;
use crate::source::rewrite::Rule;

/// A namespace and a name.
pub type Key = (String, String);

pub struct Store<T> {
    pub items: BTreeMap<Key, T>,
    /// It has had a complete list.
    pub synced: bool,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), synced: false }
    }
}

impl<T> Store<T> {
    /// The objects of one namespace, with their names.
    pub fn within<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = (&'a str, &'a T)> {
        let from = self.items.range((namespace.to_owned(), String::new())..);
        from.take_while(move |(key, _)| key.0 == namespace).map(|(key, item)| (key.1.as_str(), item))
    }
}

#[derive(Default)]
pub struct Index {
    pub pools: Store<InferencePool>,
    pub pods: Store<Pod>,
    pub services: Store<Service>,
    pub slices: Store<Slice>,
    /// Each in its former API group, and in its current one.
    pub objectives: [Store<Attached<i32>>; 2],
    pub rewrites: [Store<Attached<Vec<Rule>>>; 2],
    /// The Services named by `--service`, with the port if one was given.
    pub service_flags: BTreeMap<Key, Option<String>>,
}

impl Index {
    pub fn new(service_flags: BTreeMap<Key, Option<String>>) -> Self {
        Self { service_flags, ..Self::default() }
    }

    pub fn needs_pods(&self) -> bool {
        !self.pools.items.is_empty()
    }

    pub fn needs_slices(&self) -> bool {
        self.service_pools().next().is_some()
    }

    pub fn selects_pod(&self, (namespace, _): &Key, pod: &Pod) -> bool {
        self.pools
            .within(namespace)
            .any(|(_, pool)| pool.spec.as_ref().is_ok_and(|spec| pools::selects(spec, pod)))
    }

    pub fn selects_slice(&self, (namespace, _): &Key, slice: &Slice) -> bool {
        let key = (namespace.clone(), slice.service.clone());
        self.service_flags.contains_key(&key)
            || self.services.items.get(&key).is_some_and(|service| service.annotated)
    }

    /// Every pool whose endpoints are known. The `first` picture must be whole, or there is none: gateways
    /// that outlived the last controller would lose the pools that it lacked.
    pub fn specs(&self, first: bool) -> Option<Vec<PoolSpec>> {
        let (have_pods, have_slices) =
            (self.pods.synced || !self.needs_pods(), self.slices.synced || !self.needs_slices());
        let have_attached = self.objectives.iter().all(|store| store.synced)
            && self.rewrites.iter().all(|store| store.synced);
        if first && !(have_attached && self.pools.synced && self.services.synced && have_pods && have_slices)
        {
            return None;
        }
        let mut specs = BTreeMap::new();
        for key in self.service_pools().filter(|_| have_slices) {
            specs.insert(key, services::spec(self, key));
        }
        for (key, pool) in self.pools.items.iter().filter(|_| have_pods) {
            let mut spec = pools::spec(self, key, pool);
            if specs.contains_key(key) {
                spec.warnings.push("a Service of the same name is a pool too, and is ignored".to_owned());
            }
            specs.insert(key, spec);
        }
        Some(specs.into_values().collect())
    }

    fn service_pools(&self) -> impl Iterator<Item = &Key> {
        let annotated =
            self.services.items.iter().filter(|(_, service)| service.annotated).map(|(key, _)| key);
        self.service_flags.keys().chain(annotated)
    }
}
