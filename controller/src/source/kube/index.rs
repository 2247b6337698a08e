//! What we know of the cluster.

use std::collections::BTreeMap;

use super::objects::{Attached, InferencePool, Pod, Service, Slice};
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

    pub fn selects_slice(&self, (namespace, _): &Key, slice: &Slice) -> bool {
        let key = (namespace.clone(), slice.service.clone());
        self.service_flags.contains_key(&key)
            || self.services.items.get(&key).is_some_and(|service| service.annotated)
    }

    /// Whether the pods that InferencePools need have been listed.
    pub fn has_pods(&self) -> bool {
        self.pods.synced || !self.needs_pods()
    }

    /// Whether the EndpointSlices that Service pools need have been listed.
    pub fn has_slices(&self) -> bool {
        self.slices.synced || !self.needs_slices()
    }

    /// Whether everything that bears on the pools has been listed.
    pub fn is_whole(&self) -> bool {
        let has_attached = self.objectives.iter().all(|store| store.synced)
            && self.rewrites.iter().all(|store| store.synced);
        has_attached && self.pools.synced && self.services.synced && self.has_pods() && self.has_slices()
    }

    pub fn service_pools(&self) -> impl Iterator<Item = &Key> {
        let annotated =
            self.services.items.iter().filter(|(_, service)| service.annotated).map(|(key, _)| key);
        self.service_flags.keys().chain(annotated)
    }
}
