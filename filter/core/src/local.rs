//! How a worker picks when it cannot wait for the Router: a home pod for each conversation, within a
//! bound on load. Workers and gateways that pick this way agree without talking.

use fastrand::Rng;
use podpick_wire::config::{FailureMode, PluginConfig};
use podpick_wire::routing::PoolSettings;
use podpick_wire::state::Endpoint;
use xxhash_rust::xxh3::xxh3_64;

use crate::directory::Directory;
use crate::eligibility::Role;
use crate::event::{Choice, Decision, Pick, Reason, Rejection};
use crate::request::prompt::mix;
use crate::shared::{LoadSummary, PoolLoadSummary};

impl LoadSummary {
    /// This summary, as the one that replaces `last`.
    pub fn after(self, last: &Self) -> Self {
        let (earlier_version, earlier_pools) = if last.version == self.version {
            (last.earlier_version, &last.earlier_pools)
        } else {
            (last.version, &last.pools)
        };
        Self { earlier_version, earlier_pools: earlier_pools.clone(), ..self }
    }

    fn pools_at(&self, version: u64) -> &[PoolLoadSummary] {
        if version == self.version {
            &self.pools
        } else if version == self.earlier_version {
            &self.earlier_pools
        } else {
            &[]
        }
    }
}

/// In a [`PoolLoadSummary`], in place of the requests on a pod that is to be avoided.
pub const UNHEALTHY: u32 = u32::MAX;
/// A conversation stays at home until that pod has a quarter more requests than the mean, as in consistent hashing
/// with bounded loads.
const IMBALANCE_DIVISOR: u64 = 4;
/// In a nearly idle pool a quarter of the mean is nothing, so a pod may have this many more besides.
const IMBALANCE_REQUESTS: u64 = 2;

/// The lower, the more `address` is the home of the conversation or session with this hash.
pub fn distance(key: u64, address: &str) -> u64 {
    mix(key, xxh3_64(address.as_bytes()))
}

/// It names no prefill pod, and has to search for a stored response: both take the Router's knowledge.
pub fn decide(
    config: &PluginConfig,
    directory: &Directory,
    summary: &LoadSummary,
    pick: &Pick,
    rng: &mut Rng,
) -> Decision {
    if pick.pool.is_empty() {
        // Only the Router knows which pools the client's key may be shown to.
        return Decision::Refuse(Rejection::NoPoolToSearch);
    }
    // The pool has gone since the request was routed to it. Envoy keeps its pods for a while.
    let Some((id, pool)) = directory.pool(&pick.pool) else { return Decision::LeftToEnvoy };
    if pool.endpoints.is_empty() {
        let fails_open = config.failure_mode == FailureMode::FailOpen;
        if fails_open && summary.is_cut_off {
            return Decision::LeftToEnvoy;
        }
        return Decision::Refuse(Rejection::NoEndpoints);
    }
    let known = directory.position(id).and_then(|at| summary.pools_at(directory.state().version).get(at));
    let requests = known.iter().flat_map(|pool| &pool.requests).copied().chain(std::iter::repeat(0));
    let PoolSettings { selector, spare_attempts, .. } = config.settings_of(id, directory.owners_settings(id));
    let catalogs = directory.catalogs(id).cloned().unwrap_or_default();
    let servers = catalogs.servers(&pick.model);
    let is_eligible = |place: usize, endpoint: &Endpoint| {
        Role::of(&endpoint.labels, &selector).decode
            && servers.include(catalogs.of_endpoint(place))
            && pick.subset.as_ref().is_none_or(|subset| subset.allows(&endpoint.address))
    };
    let mut candidates = Vec::new();
    for (place, (endpoint, requests)) in pool.endpoints.iter().zip(requests).enumerate() {
        if is_eligible(place, endpoint) {
            candidates.push((endpoint, requests));
        }
    }
    if pick.continues.is_none() && candidates.iter().any(|(endpoint, _)| !endpoint.cordoned) {
        candidates.retain(|(endpoint, _)| !endpoint.cordoned);
    }
    let is_down = candidates.iter().all(|&(_, requests)| requests == UNHEALTHY);
    if candidates.is_empty() || (is_down && pick.falls_back_on(Rejection::NoneEligible)) {
        return Decision::Refuse(Rejection::NoneEligible);
    }
    if pick.priority < 0 && known.is_some_and(|pool| pool.saturated) {
        return Decision::Refuse(Rejection::Saturated);
    }
    let is_restricted = candidates.len() < pool.endpoints.len();
    let healthy =
        candidates.iter().map(|&(_, requests)| u64::from(requests)).filter(|&n| n != u64::from(UNHEALTHY));
    let mean = healthy.clone().sum::<u64>() / (healthy.count() as u64).max(1);
    // A conversation is worth some imbalance. Any other request only avoids the busier half of the pool,
    // at random, since every worker sees the same slightly old numbers.
    let (key, bound) = match pick.session.or(pick.prompt.conversation) {
        None => (rng.u64(..), mean),
        Some(key) => (key, mean + mean / IMBALANCE_DIVISOR + IMBALANCE_REQUESTS),
    };
    let mut ranked: Vec<_> = candidates
        .into_iter()
        .map(|(endpoint, requests)| {
            let excess = u64::from(requests).saturating_sub(bound);
            (excess, distance(key, &endpoint.address), &endpoint.address)
        })
        .collect();
    ranked.sort_unstable();
    let is_search = pick.may_search();
    let endpoints =
        ranked.into_iter().take(pick.list_length(is_search)).map(|entry| entry.2.clone()).collect();
    let mut choice =
        Choice { endpoints, reason: Reason::Local.into(), is_restricted, is_search, ..Choice::default() };
    choice.allow_spare_attempts(spare_attempts, pool.endpoints.len());
    Decision::Send(choice)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::directory::test_state;
    use crate::portable_test;
    use crate::request::prompt::Prompt;

    const PODS: [&str; 3] = ["10.0.0.1:80", "10.0.0.2:80", "10.0.0.3:80"];

    fn list(conversation: u64, requests: [u32; 3], seed: u64) -> Vec<String> {
        let directory = Directory::new(test_state(&[("p", &PODS)])).unwrap();
        let summary = LoadSummary {
            version: 1,
            pools: vec![PoolLoadSummary { requests: requests.into(), saturated: false }],
            ..LoadSummary::default()
        };
        let prompt =
            Prompt { conversation: (conversation != 0).then_some(conversation), ..Prompt::default() };
        let pick = Pick { pool: "p".into(), prompt, max_endpoints: 3, ..Pick::default() };
        decide(&PluginConfig::default(), &directory, &summary, &pick, &mut Rng::with_seed(seed))
            .into_choice()
            .unwrap()
            .endpoints
    }

    #[portable_test]
    fn workers_agree_on_a_conversations_home_and_homes_cover_the_pool() {
        let homes: BTreeSet<_> =
            (1..30).map(|conversation| list(conversation, [0; 3], 1).remove(0)).collect();
        assert_eq!(homes.len(), 3);
        assert!(
            (1..30).all(|conversation| list(conversation, [0; 3], 1) == list(conversation, [1, 0, 2], 2))
        );
    }

    #[portable_test]
    fn a_stored_response_is_searched_for_on_every_pod_of_its_pool_and_in_no_other() {
        let directory = Directory::new(test_state(&[("p", &PODS), ("q", &["10.0.1.1:80"])])).unwrap();
        let [in_pool, anywhere] = ["p", ""].map(|pool| {
            let pick = Pick { pool: pool.into(), continues: Some(7), max_endpoints: 2, ..Pick::default() };
            let rng = &mut Rng::with_seed(1);
            decide(&PluginConfig::default(), &directory, &LoadSummary::default(), &pick, rng)
        });
        let search = in_pool.into_choice().unwrap();
        assert_eq!((search.is_search, search.endpoints.len()), (true, 3));
        assert_eq!(anywhere, Decision::Refuse(Rejection::NoPoolToSearch));
    }

    #[portable_test]
    fn a_worker_that_is_one_state_behind_still_avoids_unhealthy_pods() {
        let directory = Directory::new(test_state(&[("p", &PODS)])).unwrap();
        let pools = vec![PoolLoadSummary { requests: vec![UNHEALTHY, 0, UNHEALTHY], saturated: false }];
        let first = LoadSummary { version: 1, pools, ..LoadSummary::default() };
        let next = || LoadSummary { version: 2, ..LoadSummary::default() };
        let summary = next().after(&next().after(&first));
        let pick = Pick { pool: "p".into(), max_endpoints: 1, ..Pick::default() };
        for seed in 0..10 {
            let rng = &mut Rng::with_seed(seed);
            let decision = decide(&PluginConfig::default(), &directory, &summary, &pick, rng);
            assert_eq!(decision.into_choice().unwrap().endpoints, [PODS[1]]);
        }
    }

    #[portable_test]
    fn overloaded_and_then_unhealthy_pods_come_last() {
        for conversation in 0..20 {
            assert_eq!(list(conversation, [UNHEALTHY, 50, 1], conversation), [PODS[2], PODS[1], PODS[0]]);
        }
    }
}
