//! What we know of the cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use podpick_wire::state::Kind;

use super::objects::{Attached, InferencePool, Pod, Service, Slice};
use crate::model::rewrite::Rule;

/// An API server that is starting can answer 403 or 404 for a while. Until this long has passed, that takes nothing away.
pub const MISSING_TO_BELIEVE: Duration = Duration::from_secs(30);

/// A namespace and a name.
pub type Key = (String, String);

#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    Waiting,
    /// The kind is not installed, or we may not read it and can do without.
    Missing,
    Listed,
}

pub struct Store<T> {
    pub items: BTreeMap<Key, T>,
    pub listing: Listing,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), listing: Listing::Waiting }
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
        self.pods.listing == Listing::Listed || !self.needs_pods()
    }

    /// Whether the EndpointSlices that Service pools need have been listed.
    pub fn has_slices(&self) -> bool {
        self.slices.listing == Listing::Listed || !self.needs_slices()
    }

    /// Whether the API server has answered for everything that bears on the pools.
    pub fn is_whole(&self) -> bool {
        let has_answers = self.listings().iter().all(|(_, listings)| !listings.contains(&Listing::Waiting));
        has_answers && self.has_pods() && self.has_slices()
    }

    /// The kinds that are missing from all of their API groups, or whose pools still lack their endpoints.
    pub fn missing(&self) -> Vec<Kind> {
        let has_endpoints = |kind| match kind {
            Kind::InferencePools => self.has_pods(),
            Kind::Services => self.has_slices(),
            _ => true,
        };
        let is_missing = |(kind, listings): &(Kind, Vec<Listing>)| {
            !listings.contains(&Listing::Listed) || !has_endpoints(*kind)
        };
        self.listings().into_iter().filter(is_missing).map(|(kind, _)| kind).collect()
    }

    fn listings(&self) -> [(Kind, Vec<Listing>); 4] {
        [
            (Kind::InferencePools, vec![self.pools.listing]),
            (Kind::Services, vec![self.services.listing]),
            (Kind::Objectives, self.objectives.iter().map(|store| store.listing).collect()),
            (Kind::Rewrites, self.rewrites.iter().map(|store| store.listing).collect()),
        ]
    }

    pub fn service_pools(&self) -> impl Iterator<Item = &Key> {
        let annotated =
            self.services.items.iter().filter(|(_, service)| service.annotated).map(|(key, _)| key);
        self.service_flags.keys().chain(annotated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_of_pool_is_missing_until_its_endpoints_are_listed_too() {
        let (key, mut index) = (("a".to_owned(), "llama".to_owned()), Index::default());
        let pool = InferencePool { outline: Default::default(), picker: None, spec: Ok(Default::default()) };
        index.pools = Store { items: [(key.clone(), pool)].into(), listing: Listing::Listed };
        index.services.listing = Listing::Listed;
        index.service_flags.insert(key, None);
        let missing = |index: &Index| {
            [Kind::InferencePools, Kind::Services].map(|kind| index.missing().contains(&kind))
        };
        assert_eq!(missing(&index), [true, true]);
        index.pods.listing = Listing::Listed;
        assert_eq!(missing(&index), [false, true]);
        index.slices.listing = Listing::Listed;
        assert_eq!(missing(&index), [false, false]);
    }
}
