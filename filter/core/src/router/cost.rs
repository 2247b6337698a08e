//! The picking rule: what it costs, in seconds, to send a request to a pod. docs/architecture.md has the
//! reasons for each term.

/// Prefill speed of an 8B model on one H100. Only the ratios between the terms below matter to a pick.
const SECONDS_PER_TOKEN: f64 = 28e-6;
/// Attention makes a token at this position twice as slow as the first.
const DOUBLING_POSITION: f64 = 30_000.0;
/// Recomputing a prefix also delays other requests and evicts their cache.
const PREFILL_WEIGHT: f64 = 5.0;
const PREFILL_WEIGHT_PER_REQUEST: f64 = 0.05;
const EVICTION_WEIGHT: f64 = 0.5;
const SECONDS_PER_RESIDENT_TOKEN: f64 = 0.3 / 100_000.0;

/// A pod as the rule sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Standing {
    /// Seconds of prefill ahead of a new request.
    pub backlog: f64,
    pub requests: f64,
    /// The prompt tokens of those requests.
    pub tokens: f64,
    /// From 0, if the pod has room or would evict the pool's stalest block, to 1 for a fresh one.
    pub eviction_loss: f64,
}

/// The seconds it takes to prefill the last `uncached` of `tokens` tokens.
pub(super) fn prefill(tokens: f64, uncached: f64) -> f64 {
    uncached * SECONDS_PER_TOKEN * (1.0 + (tokens - uncached / 2.0) / DOUBLING_POSITION)
}

pub(super) fn cost(pod: Standing, prefill: f64) -> f64 {
    let weight =
        PREFILL_WEIGHT + PREFILL_WEIGHT_PER_REQUEST * pod.requests + EVICTION_WEIGHT * pod.eviction_loss;
    pod.backlog + prefill * weight + pod.tokens * SECONDS_PER_RESIDENT_TOKEN
}
