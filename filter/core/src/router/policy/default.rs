//! What it costs, in seconds, to send a request to a pod. docs/routing.md has the reason for each term.

use super::{Candidate, Policy};
use crate::router::pace::nominal_seconds;
use crate::router::pod::Fit;

/// Recomputing a prefix also delays other requests and evicts their cache.
const PREFILL_WEIGHT: f64 = 5.0;
const PREFILL_WEIGHT_PER_REQUEST: f64 = 0.05;
const EVICTION_WEIGHT: f64 = 0.5;
/// Enough to agree on a home, and too little to overload it.
const HOME_DISCOUNT: f64 = 1.25;
const SECONDS_PER_RESIDENT_TOKEN: f64 = 0.3 / 100_000.0;
const LOAD_ADAPTER_SECONDS: f64 = 0.5;
const AWAIT_ADAPTER_SLOT_SECONDS: f64 = 3.0;
/// A session leaves its pod only when that costs this much more than another.
const SESSION_SECONDS: f64 = 5.0;

pub(super) struct Seconds;

impl Policy for Seconds {
    fn price(&self, candidates: &mut [Candidate]) {
        let only_if = |condition: bool, value: f64| if condition { value } else { 0.0 };
        for candidate in candidates {
            let weight = PREFILL_WEIGHT
                + PREFILL_WEIGHT_PER_REQUEST * f64::from(candidate.pod.requests())
                + EVICTION_WEIGHT * candidate.eviction_loss
                - only_if(candidate.is_home, HOME_DISCOUNT);
            let work = nominal_seconds(candidate.tokens, candidate.uncached) * weight
                + candidate.resident_tokens * SECONDS_PER_RESIDENT_TOKEN;
            let adapter = match candidate.fit {
                Fit::Ready => 0.0,
                Fit::Room => LOAD_ADAPTER_SECONDS,
                Fit::Full => AWAIT_ADAPTER_SLOT_SECONDS,
            };
            let session = only_if(candidate.has_session, SESSION_SECONDS * candidate.pod.slowdown.max(1.0));
            candidate.cost = candidate.backlog + work * candidate.pod.slowdown + adapter - session;
        }
    }
}
