//! The sum of what gateways have counted. It outlives any one of them.

use std::collections::BTreeMap;

use podpick_wire::counters::{Count, Counters};
use podpick_wire::report::Subject;
use podpick_wire::state::State;

/// A gateway counts at most 101 models for a pool, but gateways can differ in which.
const MAX_MODELS: usize = 256;
/// About how many of a pool's latest requests [`Totals::unexpected_share`] covers.
const RECENT: f64 = 50.0;
/// With fewer requests than this, a share says nothing.
const FEWEST_RECENT: f64 = 10.0;
/// Predictions of fewer cached tokens than this for each request are lost in the size of blocks.
const FEWEST_PREDICTED_TOKENS: f64 = 128.0;

/// A pool's id, and an endpoint or model of it.
pub type Key = (String, Subject);

#[derive(Default)]
struct PoolTotals {
    counters: BTreeMap<Subject, Counters>,
    models: usize,
    /// Decaying counts of requests served, and of those that an unexpected pod served.
    recent_served: f64,
    recent_unexpected: f64,
    /// Decaying counts of cached tokens, as predicted and as reported.
    recent_predicted: f64,
    recent_cached: f64,
}

/// It has the pools and endpoints of the current state, and no others.
#[derive(Default)]
pub struct Totals(BTreeMap<String, PoolTotals>);

impl Totals {
    pub fn handle_state(&mut self, state: &State) {
        let mut before = std::mem::take(&mut self.0);
        for pool in &state.pools {
            let mut totals = before.remove(&pool.id()).unwrap_or_default();
            let mut known = std::mem::take(&mut totals.counters);
            let endpoints = pool.endpoints.iter().map(|endpoint| Subject::Endpoint(endpoint.address.clone()));
            totals.counters = endpoints
                .chain([Subject::Pool])
                .map(|subject| (subject.clone(), known.remove(&subject).unwrap_or_default()))
                .collect();
            totals
                .counters
                .extend(known.into_iter().filter(|(subject, _)| matches!(subject, Subject::Model(_))));
            self.0.insert(pool.id(), totals);
        }
    }

    pub fn get(&self, (pool, subject): &Key) -> Option<&Counters> {
        self.0.get(pool)?.counters.get(subject)
    }

    /// Returns false, and adds nothing, if there is no place for this key.
    pub fn add(&mut self, (pool, subject): &Key, more: &Counters) -> bool {
        let Some(pool) = self.0.get_mut(pool) else { return false };
        if matches!(subject, Subject::Model(_))
            && pool.models < MAX_MODELS
            && !pool.counters.contains_key(subject)
        {
            pool.models += 1;
            pool.counters.insert(subject.clone(), Counters::default());
        }
        if *subject == Subject::Pool {
            let [served, unexpected] = [Count::Served, Count::Unexpected].map(|count| more.get(count) as f64);
            let kept = (-served / RECENT).exp();
            pool.recent_served = pool.recent_served * kept + served;
            pool.recent_unexpected = pool.recent_unexpected * kept + unexpected;
            pool.recent_predicted =
                pool.recent_predicted * kept + more.get(Count::PredictedCachedTokens) as f64;
            pool.recent_cached = pool.recent_cached * kept + more.get(Count::CachedTokens) as f64;
        }
        pool.counters.get_mut(subject).map(|total| *total = total.zip(more, u64::saturating_add)).is_some()
    }

    pub fn models(&self, pool: &str) -> impl Iterator<Item = (&str, &Counters)> {
        let all = self.0.get(pool).into_iter().flat_map(|pool| &pool.counters);
        all.filter_map(|(subject, counters)| {
            if let Subject::Model(name) = subject { Some((name.as_str(), counters)) } else { None }
        })
    }

    /// The cached tokens that pods have reported of late, as a share of those predicted. `None` if those are few.
    pub fn share_of_predicted_hits(&self, pool: &str) -> Option<f64> {
        let pool = self.0.get(pool)?;
        let is_telling = pool.recent_served >= FEWEST_RECENT
            && pool.recent_predicted >= pool.recent_served * FEWEST_PREDICTED_TOKENS;
        is_telling.then(|| pool.recent_cached / pool.recent_predicted)
    }

    /// The share of recent requests that a pod served which Envoy should not have been at. 0 if there are few.
    pub fn unexpected_share(&self, pool: &str) -> f64 {
        self.0
            .get(pool)
            .filter(|pool| pool.recent_served >= FEWEST_RECENT)
            .map_or(0.0, |pool| pool.recent_unexpected / pool.recent_served)
    }
}
