//! What a request would take on one rank of a pod. Policies go by this, and the ledger charges by it.

use crate::Micros;
use crate::event::Pick;
use crate::pod::model_engine;
use crate::pod::{Pod, Rank};
use crate::pool::Pool;

/// Even a request with no prompt keeps a pod a little busy.
const MIN_TOKENS: f64 = 8.0;
/// In a burst, other gateways see the same gap in a pod's load, and fill it too. So each request that we have just sent
/// stands for this many of theirs.
const UNHEARD_FOR_EACH_OWN: u32 = 2;

/// The prefix that an engine need not compute.
#[derive(Clone, Copy)]
pub struct Cached {
    pub bytes: u32,
    /// The part of that which it must load from an offload tier.
    pub offloaded_bytes: u32,
}

#[derive(Clone, Copy)]
pub struct Estimate {
    /// The tokens of the prompt.
    pub tokens: f64,
    /// The tokens that the pod would have to compute.
    pub uncached: f64,
    /// The seconds that this prefill takes on the model engine. The pod takes its slowdown times as long.
    pub nominal_prefill: f64,
    /// The seconds of prefill that are ahead of it.
    pub backlog: f64,
    /// The prompt tokens of the requests that it would share the pod with.
    pub resident_tokens: f64,
    /// The seconds for which a usual request holds a slot.
    pub hold: f64,
    /// The seconds that it would wait for a slot.
    pub slot_wait: f64,
}

impl Estimate {
    pub fn new(now: Micros, pool: &Pool, pod: &Pod, rank: &Rank, pick: &Pick, cached: Cached) -> Self {
        // The pod will turn down a prompt that it has no room for, not spend an hour on it.
        let most = rank.capacity_tokens as f64 * f64::from(pick.batch.max(1));
        let tokens = pool.calibration.tokens(pick.prompt.bytes).min(most).max(MIN_TOKENS);
        let uncached = (tokens - pool.calibration.tokens(cached.bytes)).max(0.0);
        let loading =
            model_engine::loading_seconds(pool.calibration.tokens(cached.offloaded_bytes.min(cached.bytes)));
        let (typical, slowdown) = (pool.typical(), pod.speed.slowdown());
        let unheard =
            if pool.contention.is_in_burst(now) { rank.unheard(now) * UNHEARD_FOR_EACH_OWN } else { 0 };
        Self {
            tokens,
            uncached,
            nominal_prefill: model_engine::nominal_seconds(tokens, uncached, pick.batch) + loading,
            backlog: rank.backlog(now, typical, slowdown) + f64::from(unheard) * typical.prefill * slowdown,
            hold: typical.hold,
            slot_wait: rank.slot_wait(now, typical.hold, unheard),
            resident_tokens: rank.resident_tokens(typical),
        }
    }
}
