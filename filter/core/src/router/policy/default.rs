//! What it costs, in seconds, to send a request to a pod. docs/routing.md has the reason for each term.

use super::{Candidate, Policy};
use crate::router::adapters::Fit;
use crate::router::speed::nominal_seconds;

/// Recomputing a prefix also delays other requests and evicts their cache.
const PREFILL_WEIGHT: f64 = 5.0;
const PREFILL_WEIGHT_PER_REQUEST: f64 = 0.05;
const EVICTION_WEIGHT: f64 = 0.5;
/// Enough to agree on a home, and too little to overload it.
const HOME_DISCOUNT: f64 = 1.25;
const HOME_SECONDS: f64 = 0.05;
const SECONDS_PER_RESIDENT_TOKEN: f64 = 0.3 / 100_000.0;
/// A request that does not fit waits for others to end. All of them do in about this time.
const SECONDS_TO_FREE_KV: f64 = 30.0;
/// A slow pod shows mostly in its backlog. Shunning it any more would overload the fast ones.
const SLOWNESS_WEIGHT: f64 = 1.0 / 3.0;
const LOAD_ADAPTER_SECONDS: f64 = 0.5;
const AWAIT_ADAPTER_SLOT_SECONDS: f64 = 3.0;
/// A session leaves its pod only when that costs this much more than another.
const SESSION_SECONDS: f64 = 5.0;

pub(super) struct Seconds;

impl Policy for Seconds {
    fn price(&self, candidates: &mut [Candidate]) {
        let only_if = |condition: bool, value: f64| if condition { value } else { 0.0 };
        let fastest = candidates.iter().map(|candidate| candidate.pod.slowdown).fold(f64::MAX, f64::min);
        for candidate in candidates {
            let weight = PREFILL_WEIGHT
                + PREFILL_WEIGHT_PER_REQUEST * f64::from(candidate.pod.requests())
                + EVICTION_WEIGHT * candidate.eviction_loss
                - only_if(candidate.is_home, HOME_DISCOUNT);
            let prefill = nominal_seconds(candidate.tokens, candidate.uncached, candidate.batch);
            let slowness = prefill * (candidate.pod.slowdown - fastest) * SLOWNESS_WEIGHT;
            let work = prefill * weight
                + candidate.overflow * SECONDS_TO_FREE_KV
                + candidate.resident_tokens * SECONDS_PER_RESIDENT_TOKEN;
            let adapter = match candidate.fit {
                Fit::Ready => 0.0,
                Fit::Room => LOAD_ADAPTER_SECONDS,
                Fit::Full => AWAIT_ADAPTER_SLOT_SECONDS,
            };
            let session = only_if(candidate.has_session, SESSION_SECONDS * fastest.max(1.0));
            candidate.cost = candidate.backlog + work * fastest + slowness + adapter
                - session
                - only_if(candidate.is_home, HOME_SECONDS);
        }
    }
}
