//! Series whose names clients can make up. Their number is bounded, and whoever has made up the most loses first.

use std::borrow::Borrow;
use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::series::Series;
use crate::client::{Client, largest_client};
use crate::request::prompt::mix;

struct Entry {
    series: Series,
    /// The client that first used the name, unless it is one that pods or the operator have given.
    made_up_by: Option<Client>,
}

/// Past `MOST` names, further ones are counted together.
pub struct Named<K, const MOST: usize> {
    by_name: FxHashMap<K, Entry>,
    last_series_id: u64,
}

impl<K, const MOST: usize> Default for Named<K, MOST> {
    fn default() -> Self {
        Self::new(0)
    }
}

impl<K, const MOST: usize> Named<K, MOST> {
    pub fn new(seed: u64) -> Self {
        Self { by_name: FxHashMap::default(), last_series_id: seed }
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut Series)> {
        self.by_name.iter_mut().map(|(name, entry)| (name, &mut entry.series))
    }
}

impl<K: Clone + Eq + Hash, const MOST: usize> Named<K, MOST> {
    pub fn has<Q: Eq + Hash + ?Sized>(&self, name: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.by_name.contains_key(name)
    }

    pub fn get<Q: Eq + Hash + ?Sized>(&mut self, name: &Q) -> Option<&mut Series>
    where
        K: Borrow<Q>,
    {
        self.by_name.get_mut(name).map(|entry| &mut entry.series)
    }

    /// The series for a name that has none yet. Without room, that is the series of the name `shared`.
    pub fn add(&mut self, name: K, made_up_by: Option<Client>, shared: impl FnOnce() -> K) -> &mut Series {
        let has_room = self.by_name.len() < MOST || self.make_room(made_up_by);
        let (name, made_up_by) = if has_room { (name, made_up_by) } else { (shared(), None) };
        self.last_series_id = mix(self.last_series_id, 1);
        let new = || Entry { series: Series::new(self.last_series_id), made_up_by };
        &mut self.by_name.entry(name).or_insert_with(new).series
    }

    /// Drops the least used name of the client that has made up the most, unless that client is the one that asks.
    fn make_room(&mut self, asker: Option<Client>) -> bool {
        let makers = self.by_name.values().filter_map(|entry| entry.made_up_by).chain(asker);
        let loser = largest_client(makers.map(|client| (client, 1)));
        if loser.is_none() || loser == asker {
            return false;
        }
        let theirs = self.by_name.iter().filter(|(_, entry)| entry.made_up_by == loser);
        let name = theirs.min_by_key(|(_, entry)| entry.series.uses()).map(|(name, _)| name.clone());
        name.is_some_and(|name| self.by_name.remove(&name).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;

    #[portable_test]
    fn made_up_names_give_way_to_listed_models_and_to_other_clients_names() {
        let (greedy, modest) = (Client { address: 1, key: 1 }, Client { address: 1, key: 2 });
        let (mut models, other) = (Named::<String, 100>::new(1), || "other".to_owned());
        let flood = |models: &mut Named<String, 100>, round: usize| {
            for number in 0..200 {
                models.add(format!("{round} {number}"), Some(greedy), other);
            }
        };
        flood(&mut models, 0);
        models.add("listed".to_owned(), None, other);
        models.add("alias".to_owned(), Some(modest), other);
        flood(&mut models, 1);
        assert!(models.has("listed") && models.has("alias") && models.has("other"));
        assert_eq!(models.by_name.len(), 101);
    }
}
