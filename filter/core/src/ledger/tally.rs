//! The counters of a pool, its models and its teams. Some servers accept any name, so clients can make names up.

use podpick_wire::counters::Counters;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::series::Series;
use crate::catalog::Catalogs;
use crate::client::{Client, largest_client};
use crate::event::Pick;
use crate::request::prompt::mix;

/// Further models are counted together, under [`OTHER_MODELS`], to bound the number of metrics.
const MAX_MODELS: usize = 100;
const OTHER_MODELS: &str = "other";

struct Model {
    series: Series,
    /// The client that first asked for it, if no pod lists it.
    made_up_by: Option<Client>,
}

#[derive(Default)]
pub struct Tally {
    pub of_pool: Series,
    by_name: FxHashMap<String, Model>,
    /// Only the operator names teams, so these need no limit.
    pub teams: FxHashMap<String, Series>,
    last_series_id: u64,
}

impl Tally {
    pub fn new(seed: u64) -> Self {
        Self { of_pool: Series::new(seed), last_series_id: seed, ..Self::default() }
    }

    /// Those of the pool as a whole.
    pub fn counters(&mut self) -> &mut Counters {
        self.of_pool.counters()
    }

    pub fn of_model(&mut self, name: &str) -> Option<&mut Series> {
        self.by_name.get_mut(name).map(|model| &mut model.series)
    }

    pub fn of_team(&mut self, pick: &Pick) -> Option<&mut Series> {
        pick.has_team.then(|| self.team(&pick.tenant_name))
    }

    pub fn team(&mut self, name: &str) -> &mut Series {
        let id = mix(self.last_series_id, xxh3_64(name.as_bytes()));
        self.teams.entry(name.to_owned()).or_insert_with(|| Series::new(id))
    }

    pub fn models(&mut self) -> impl Iterator<Item = (&String, &mut Series)> {
        self.by_name.iter_mut().map(|(name, model)| (name, &mut model.series))
    }

    /// Gives a model counters of its own. Call it only once a pod has accepted `client`'s request for that model.
    pub fn register(&mut self, name: &str, client: Client, catalogs: &Catalogs) -> Option<&mut Series> {
        if name.is_empty() || self.by_name.contains_key(name) {
            return self.of_model(name);
        }
        Some(self.add(name, (!catalogs.lists(name)).then_some(client)))
    }

    /// What metrics call a model.
    pub fn label<'a>(&self, name: &'a str, catalogs: &Catalogs) -> &'a str {
        if self.by_name.contains_key(name) || catalogs.lists(name) { name } else { OTHER_MODELS }
    }

    /// The series for a name that has none yet. `made_up_by` is its client, unless some pod lists it.
    fn add(&mut self, name: &str, made_up_by: Option<Client>) -> &mut Series {
        let has_room = self.by_name.len() < MAX_MODELS || self.make_room(made_up_by);
        let (name, made_up_by) = if has_room { (name, made_up_by) } else { (OTHER_MODELS, None) };
        self.last_series_id = mix(self.last_series_id, xxh3_64(name.as_bytes()));
        let new = || Model { series: Series::new(self.last_series_id), made_up_by };
        &mut self.by_name.entry(name.to_owned()).or_insert_with(new).series
    }

    /// Drops the least used name of the client that has made up the most, unless that client is the one that asks.
    fn make_room(&mut self, asker: Option<Client>) -> bool {
        let makers = self.by_name.values().filter_map(|model| model.made_up_by).chain(asker);
        let loser = largest_client(makers.map(|client| (client, 1)));
        if loser.is_none() || loser == asker {
            return false;
        }
        let theirs = self.by_name.iter().filter(|(_, model)| model.made_up_by == loser);
        let name = theirs.min_by_key(|(_, model)| model.series.served()).map(|(name, _)| name.clone());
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
        let mut models = Tally::new(1);
        let flood = |models: &mut Tally, round: usize| {
            for number in 0..2 * MAX_MODELS {
                models.add(&format!("{round} {number}"), Some(greedy));
            }
        };
        flood(&mut models, 0);
        models.add("listed", None);
        models.add("alias", Some(modest));
        flood(&mut models, 1);
        assert!(
            models.by_name.contains_key("listed")
                && models.by_name.contains_key("alias")
                && models.by_name.contains_key(OTHER_MODELS)
        );
        assert_eq!(models.by_name.len(), MAX_MODELS + 1);
    }
}
