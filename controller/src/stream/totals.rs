//! The sum of what gateways have counted. It outlives any one of them.

use std::collections::{BTreeMap, HashSet};

use podpick_wire::counters::{Count, Counters};
use podpick_wire::report::{Class, Subject, WHOLE_GATEWAY};
use podpick_wire::state::State;

/// A gateway counts about 100 models and 32 classes of requests for a pool, but gateways can differ in which.
const MAX_NAMES: usize = 320;
/// About how many of a pool's latest requests [`Totals::unexpected_share`] covers.
const RECENT: f64 = 50.0;
/// With fewer requests than this, a share says nothing.
const FEWEST_RECENT: f64 = 10.0;
/// Predictions of fewer cached tokens than this for each request are lost in the size of blocks.
const FEWEST_PREDICTED_TOKENS: f64 = 128.0;

/// A pool's id, and an endpoint, model or team of it.
pub type Key = (String, Subject);

#[derive(Default)]
struct PoolTotals {
    counters: BTreeMap<Subject, Counters>,
    /// How many models and classes it has.
    names: usize,
    /// The models and adapters that its pods list.
    listed: HashSet<String>,
    /// Decaying counts of requests served, and of those that an unexpected pod served.
    recent_served: f64,
    recent_unexpected: f64,
    /// Decaying counts of cached tokens, as predicted and as reported.
    recent_predicted: f64,
    recent_cached: f64,
}

/// It has the gateways' own counters, and those of the pools, endpoints and teams of the current state.
#[derive(Default)]
pub struct Totals {
    pools: BTreeMap<String, PoolTotals>,
    /// Each is the sum over all pools.
    pub teams: BTreeMap<String, Counters>,
}

impl Totals {
    pub fn handle_state(&mut self, state: &State) {
        let teams = state.client_keys.iter().flat_map(|listed| &listed.keys).map(|key| &key.team);
        self.teams =
            teams.map(|team| (team.clone(), self.teams.get(team).cloned().unwrap_or_default())).collect();
        let mut before = std::mem::take(&mut self.pools);
        let mut of_gateways = before.remove(WHOLE_GATEWAY).unwrap_or_default();
        of_gateways.counters.entry(Subject::Pool).or_default();
        self.pools.insert(WHOLE_GATEWAY.to_owned(), of_gateways);
        for pool in &state.pools {
            let mut totals = before.remove(&pool.id()).unwrap_or_default();
            let mut known = std::mem::take(&mut totals.counters);
            let endpoints = pool.endpoints.iter().map(|endpoint| Subject::Endpoint(endpoint.address.clone()));
            totals.counters = endpoints
                .chain([Subject::Pool])
                .map(|subject| (subject.clone(), known.remove(&subject).unwrap_or_default()))
                .collect();
            totals.counters.extend(
                known
                    .into_iter()
                    .filter(|(subject, _)| matches!(subject, Subject::Model(_) | Subject::Class(_))),
            );
            let listed =
                pool.catalogs.iter().flat_map(|catalog| catalog.models.iter().chain(&catalog.adapters));
            totals.listed = listed.cloned().collect();
            self.pools.insert(pool.id(), totals);
        }
    }

    pub fn has(&self, (pool, subject): &Key) -> bool {
        self.pools.get(pool).is_some_and(|pool| match subject {
            Subject::Team(team) => self.teams.contains_key(team),
            _ => pool.counters.contains_key(subject),
        })
    }

    pub fn get(&self, (pool, subject): &Key) -> Counters {
        self.pools.get(pool).and_then(|pool| pool.counters.get(subject)).cloned().unwrap_or_default()
    }

    /// Gives a model or a class a place, if it has none. Returns the one that has lost its place for that: of the names that no
    /// pod lists, the least used. Clients can make such names up.
    pub fn make_place(&mut self, (id, subject): &Key) -> Option<Key> {
        let pool = self.pools.get_mut(id)?;
        if pool.counters.contains_key(subject) {
            return None;
        }
        let mut loser = None;
        if pool.names < MAX_NAMES {
            pool.names += 1;
        } else {
            let is_unlisted = |other: &Subject| match other {
                Subject::Model(name) => !pool.listed.contains(name),
                other => matches!(other, Subject::Class(_)),
            };
            let unlisted = pool.counters.iter().filter(|(other, _)| is_unlisted(other));
            let least_used = unlisted.min_by_key(|(_, counters)| counters.uses())?.0.clone();
            pool.counters.remove(&least_used);
            loser = Some((id.clone(), least_used));
        }
        pool.counters.insert(subject.clone(), Counters::default());
        loser
    }

    /// Returns false, and adds nothing, if there is no place for this key.
    pub fn add(&mut self, (pool, subject): &Key, more: &Counters) -> bool {
        let Some(pool) = self.pools.get_mut(pool) else { return false };
        if *subject == Subject::Pool {
            let [served, unexpected] = [Count::Served, Count::Unexpected].map(|count| more.get(count) as f64);
            let kept = (-served / RECENT).exp();
            pool.recent_served = pool.recent_served * kept + served;
            pool.recent_unexpected = pool.recent_unexpected * kept + unexpected;
            pool.recent_predicted =
                pool.recent_predicted * kept + more.get(Count::PredictedCachedTokens) as f64;
            pool.recent_cached = pool.recent_cached * kept + more.get(Count::CachedTokens) as f64;
        }
        let total = match subject {
            Subject::Team(team) => self.teams.get_mut(team),
            _ => pool.counters.get_mut(subject),
        };
        total.map(|total| *total = total.zip(more, u64::saturating_add)).is_some()
    }

    pub fn models(&self, pool: &str) -> impl Iterator<Item = (&str, &Counters)> {
        let all = self.pools.get(pool).into_iter().flat_map(|pool| &pool.counters);
        all.filter_map(|(subject, counters)| {
            if let Subject::Model(name) = subject { Some((name.as_str(), counters)) } else { None }
        })
    }

    pub fn classes(&self, pool: &str) -> impl Iterator<Item = (&Class, &Counters)> {
        let all = self.pools.get(pool).into_iter().flat_map(|pool| &pool.counters);
        all.filter_map(
            |(subject, counters)| {
                if let Subject::Class(class) = subject { Some((class, counters)) } else { None }
            },
        )
    }

    /// The cached tokens that pods have reported of late, as a share of those predicted. `None` if those are few.
    pub fn share_of_predicted_hits(&self, pool: &str) -> Option<f64> {
        let pool = self.pools.get(pool)?;
        let is_telling = pool.recent_served >= FEWEST_RECENT
            && pool.recent_predicted >= pool.recent_served * FEWEST_PREDICTED_TOKENS;
        is_telling.then(|| pool.recent_cached / pool.recent_predicted)
    }

    /// The share of recent requests that a pod served which Envoy should not have been at. 0 if there are few.
    pub fn unexpected_share(&self, pool: &str) -> f64 {
        self.pools
            .get(pool)
            .filter(|pool| pool.recent_served >= FEWEST_RECENT)
            .map_or(0.0, |pool| pool.recent_unexpected / pool.recent_served)
    }
}

#[cfg(test)]
mod tests {
    use podpick_wire::state::{Catalog, Pool};

    use super::*;

    #[test]
    fn in_a_full_table_the_least_used_name_that_no_pod_lists_loses_its_place() {
        let catalogs = vec![Catalog { models: vec!["listed".into()], ..Catalog::default() }];
        let pools = vec![Pool { name: "p".into(), catalogs, ..Pool::default() }];
        let mut totals = Totals::default();
        totals.handle_state(&State { pools, ..State::default() });
        let key = |model: &str| ("p".to_owned(), Subject::Model(model.into()));
        let mut count = |model: &str, served: u64| {
            let mut counters = Counters::default();
            counters.add(Count::Served, served);
            let loser = totals.make_place(&key(model));
            assert!(totals.add(&key(model), &counters));
            loser
        };

        assert_eq!(count("listed", 1), None);
        assert_eq!(count("rare", 2), None);
        for number in 2..MAX_NAMES {
            assert_eq!(count(&format!("made-up-{number}"), 3), None);
        }
        assert_eq!(count("listed", 0), None);
        assert_eq!(count("new", 1), Some(key("rare")));
    }
}
