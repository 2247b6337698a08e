//! What it costs, in seconds, to send a request to a pod. docs/routing.md has the reason for each term.

use super::{Candidate, Policy, Term};
use crate::pod::adapters::Fit;
use crate::pod::loaded::LOAD_MODEL_SECONDS;
use crate::pod::speed::Speed;
use crate::pool::Pool;
use crate::request::prompt::mix;

/// Recomputing a prefix also delays other requests that come meanwhile, so it costs more than its own length.
const PREFILL_WEIGHT: f64 = 1.25;
/// It also holds up the batch, and a fuller pod has less time to spare. The weight grows by one for this many tokens.
const RESIDENT_TOKENS_PER_WEIGHT: f64 = 300_000.0;
/// It also pauses each answer that the pod is giving. This share of those pauses counts against the first token.
const WEIGHT_PER_RUNNING_REQUEST: f64 = 0.03;
/// A prefill that evicts fresh blocks makes some other conversation pay for them again.
const EVICTION_WEIGHT: f64 = 4.0;
/// What a conversation's home is let off its prefill weight: enough to agree on a home, and too little to overload it.
const HOME_DISCOUNT: f64 = 0.75;
/// The same in seconds, for prompts that are too short for the discount to decide.
const HOME_SECONDS: f64 = 0.05;
/// Every token in a batch slows each step of it a little.
const SECONDS_PER_RESIDENT_TOKEN: f64 = 0.2 / 100_000.0;
/// Gateways that choose at the same time see the same loads, and would choose the same pod. So each also avoids the
/// pods that have its own requests, by this many usual prefills for each of those, and draws lots for one more.
const PREFILLS_PER_OWN_REQUEST: f64 = 3.0;
/// A request that does not fit waits for others to end. A larger cost would move prefixes about in a pool whose
/// caches are all full, and so fill them further.
const SECONDS_TO_FREE_KV: f64 = 10.0;
/// A slow pod shows mostly in its backlog. Shunning it any more would overload the fast ones.
const SLOWNESS_WEIGHT: f64 = 1.0 / 3.0;
/// About the time that it takes to copy an adapter to the GPU.
const LOAD_ADAPTER_SECONDS: f64 = 0.05;
/// A session stands in for a prompt that we could not read. That is taken to be as long as a coding agent's first.
const UNSEEN_PREFILL_SECONDS: f64 = 1.0;
/// Later requests gain by a model that has been loaded. So another pod loads it for free once each that has it has this
/// many requests. Ollama runs one at a time, unless it is told otherwise.
const REQUESTS_TO_SPREAD_MODEL: u32 = 2;

pub struct Seconds {
    /// The slowdown of the fastest candidate. It scales the weights to the pool's hardware.
    fastest: f64,
    /// The same by first tokens alone.
    fastest_prefill: f64,
    /// What each of this gateway's own requests adds to a pod's cost.
    per_own_request: f64,
    /// What it costs to have a pod load the model.
    model_load: f64,
}

impl Seconds {
    pub fn new(pool: &Pool, candidates: &[Candidate]) -> Self {
        let can_take_it_now =
            |one: &Candidate| one.fit != Fit::Unloaded && one.rank.requests() < REQUESTS_TO_SPREAD_MODEL;
        let least = |figure: fn(&Speed) -> f64| {
            candidates.iter().map(|one| figure(&one.pod.speed)).fold(f64::MAX, f64::min)
        };
        let fastest = least(Speed::slowdown);
        let chance = pool.contention.chance();
        let crowding = if chance > 0.0 && !has_favourite(candidates) { chance } else { 0.0 };
        Self {
            fastest,
            fastest_prefill: least(Speed::prefill_slowdown),
            per_own_request: PREFILLS_PER_OWN_REQUEST * crowding * pool.typical().prefill * fastest,
            model_load: if candidates.iter().any(can_take_it_now) { LOAD_MODEL_SECONDS } else { 0.0 },
        }
    }
}

impl Policy for Seconds {
    fn terms(&self, candidate: &Candidate) -> impl IntoIterator<Item = Term> {
        let Candidate { pod, rank, estimate, .. } = candidate;
        let prefill = estimate.nominal_prefill * self.fastest;
        let weight = PREFILL_WEIGHT
            + estimate.resident_tokens / RESIDENT_TOKENS_PER_WEIGHT
            + f64::from(rank.running()) * WEIGHT_PER_RUNNING_REQUEST;
        let slowness = estimate.nominal_prefill * (pod.speed.prefill_slowdown() - self.fastest_prefill);
        let adapter = match candidate.fit {
            Fit::Ready | Fit::Unloaded => 0.0,
            Fit::Room => LOAD_ADAPTER_SECONDS * self.fastest,
            // There is room only once every request for another adapter has ended.
            Fit::Full => LOAD_ADAPTER_SECONDS * self.fastest + estimate.hold,
        };
        let model = if candidate.fit == Fit::Unloaded { self.model_load } else { 0.0 };
        let session = if candidate.has_unseen_prefix { UNSEEN_PREFILL_SECONDS * self.fastest } else { 0.0 };
        let home = if candidate.is_home { prefill * HOME_DISCOUNT + HOME_SECONDS } else { 0.0 };
        [
            Term { name: "queue", value: estimate.slot_wait * pod.speed.slowdown() / self.fastest },
            Term { name: "backlog", value: estimate.backlog },
            Term { name: "prefill", value: prefill * weight },
            Term { name: "eviction", value: prefill * EVICTION_WEIGHT * candidate.eviction_loss },
            Term { name: "overflow", value: candidate.overflow * SECONDS_TO_FREE_KV * self.fastest },
            Term {
                name: "batch",
                value: estimate.resident_tokens * SECONDS_PER_RESIDENT_TOKEN * pod.speed.slowdown(),
            },
            Term {
                name: "spread",
                value: (f64::from(rank.own_in_flight()) + lot(candidate)) * self.per_own_request,
            },
            Term { name: "slowness", value: slowness * SLOWNESS_WEIGHT },
            Term { name: "adapter", value: adapter },
            Term { name: "model", value: model },
            Term { name: "session", value: -session },
            Term { name: "home", value: -home },
        ]
    }
}

/// Whether a few pods have more of the prompt than the rest. Other gateways' requests are not drawn to those.
fn has_favourite(candidates: &[Candidate]) -> bool {
    let most = candidates.iter().map(|candidate| candidate.cached).fold(0.0, f64::max);
    let holders = candidates.iter().filter(|candidate| candidate.cached == most).count();
    holders * 2 <= candidates.len() || candidates.iter().any(|candidate| candidate.has_unseen_prefix)
}

/// A number from 0 to 1 that differs from gateway to gateway, and changes each time that this one chooses the rank.
fn lot(candidate: &Candidate) -> f64 {
    mix(candidate.pod.serial(), candidate.rank.last_turn()) as f64 / u64::MAX as f64
}
