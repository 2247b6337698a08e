//! One engine behind a pod's port, with a queue and a KV cache of its own. Most pods have just one.
//!
//! Its load is what the ledger has charged to it, and what scrapes show on top of that.

use podpick_wire::routing::Saturation;

use super::gauges::Gauges;
use crate::cache::CacheId;
use crate::{Micros, seconds};

/// The rest of the KV cache is for the running requests' output to grow into.
const USABLE_KV: f64 = 0.8;
/// With more of its KV cache in use than this, a pod may make a new request wait for memory.
const ROOMY_KV: f64 = 0.7;
/// A request that someone else queued on the pod is taken to need at least this much prefill.
const MIN_FOREIGN_SECONDS: f64 = 0.05;
/// A prefill that overruns its estimate is taken to have this fraction of it still to go.
const OVERRUN_DIVISOR: Micros = 4;
/// KV usage comes as an f32, in which 0.9 is a little less than 0.9.
const F32_ERROR: f64 = 1e-6;

/// The pool's usual request, which stands in for those that we see only in scrapes.
#[derive(Clone, Copy, Default)]
pub struct Typical {
    pub tokens: f64,
    pub uncached: f64,
    pub prefill: f64,
}

/// What one request adds to a rank's load.
#[derive(Clone, Copy)]
pub struct Work {
    pub tokens: u64,
    pub sequences: u32,
    /// It came through this gateway.
    pub is_own: bool,
}

/// The sum of the charges on a rank.
#[derive(Default)]
struct Charged {
    /// The requests of this gateway alone.
    own_in_flight: u32,
    in_flight: u32,
    tokens: u64,
    /// The requests that have no first token yet.
    unstarted: u32,
    /// The time that their prefills take.
    prefilling: Micros,
    /// When those prefills should be through, first come first served.
    busy_until: Micros,
}

pub struct Rank {
    number: u32,
    cache: CacheId,
    /// The size of its KV cache on the GPU.
    pub capacity_tokens: u64,
    pub gauges: Gauges,
    charged: Charged,
    /// The number of the pool's last dispatch to it.
    last_turn: u64,
    last_first_token: Micros,
}

impl Rank {
    pub fn new(number: u32, cache: CacheId, capacity_tokens: u64) -> Self {
        let (gauges, charged) = Default::default();
        Self { number, cache, capacity_tokens, gauges, charged, last_turn: 0, last_first_token: 0 }
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn cache(&self) -> CacheId {
        self.cache
    }

    pub fn last_turn(&self) -> u64 {
        self.last_turn
    }

    /// Seconds of prefill ahead of a new request.
    pub fn backlog(&self, now: Micros, typical: Typical) -> f64 {
        seconds(self.own_backlog(now))
            + f64::from(self.gauges.foreign_waiting()) * typical.prefill.max(MIN_FOREIGN_SECONDS)
    }

    /// The prompt tokens of its requests.
    pub fn resident_tokens(&self, typical: Typical) -> f64 {
        let by_usage = self.gauges.foreign_kv_usage() * self.capacity_tokens as f64;
        self.charged.tokens as f64 + by_usage.max(f64::from(self.gauges.foreign()) * typical.tokens)
    }

    pub fn requests(&self) -> u32 {
        self.charged.in_flight.saturating_add(self.gauges.foreign())
    }

    /// The requests of this gateway alone.
    pub fn own_in_flight(&self) -> u32 {
        self.charged.own_in_flight
    }

    /// A request sent now would start its prefill at once, and not wait for others or for KV memory.
    pub fn is_clear(&self) -> bool {
        self.charged.unstarted == 0 && self.gauges.waiting() == 0 && self.gauges.kv_usage() < ROOMY_KV
    }

    pub fn is_saturated(&self, limits: &Saturation) -> bool {
        self.gauges.waiting() >= limits.queue_depth || self.gauges.kv_usage() >= limits.kv_usage - F32_ERROR
    }

    /// Whether requests queue up on it. This counts what we have sent since the last scrape, or one good scrape would let the whole queue go.
    pub fn is_queueing(&self, limits: &Saturation) -> bool {
        let unstarted = self.charged.unstarted.saturating_add(self.gauges.foreign_waiting());
        self.gauges.waiting().max(unstarted) >= limits.queue_depth
    }

    /// By what share of its KV cache it would be over what is usable, with `uncached` more tokens and the requests that wait.
    pub fn overflow(&self, uncached: f64, typical: Typical) -> f64 {
        let coming = uncached + f64::from(self.gauges.waiting()) * typical.uncached;
        (self.gauges.kv_usage() + coming / self.capacity_tokens as f64 - USABLE_KV).clamp(0.0, 1.0)
    }

    /// Adds a request as the pool's dispatch number `turn`, and returns when its first token is expected.
    pub fn admit(&mut self, now: Micros, work: Work, prefill: Micros, turn: u64) -> Micros {
        self.last_turn = turn;
        self.charged.in_flight += 1;
        self.charged.own_in_flight += u32::from(work.is_own);
        self.gauges.add_to_ledger(work.sequences);
        self.charged.tokens += work.tokens;
        self.charged.unstarted += 1;
        self.charged.prefilling += prefill;
        self.charged.busy_until = self.charged.busy_until.max(now) + prefill;
        self.charged.busy_until
    }

    pub fn end_prefill(&mut self, now: Micros, prefill: Micros) {
        self.charged.unstarted = self.charged.unstarted.saturating_sub(1);
        self.charged.prefilling = self.charged.prefilling.saturating_sub(prefill);
        self.charged.busy_until = self.charged.busy_until.min(now + self.charged.prefilling);
    }

    pub fn dismiss(&mut self, work: Work) {
        self.charged.in_flight = self.charged.in_flight.saturating_sub(1);
        self.charged.own_in_flight = self.charged.own_in_flight.saturating_sub(work.is_own.into());
        self.gauges.remove_from_ledger(work.sequences);
        self.charged.tokens = self.charged.tokens.saturating_sub(work.tokens);
    }

    /// Takes a first token that came after `elapsed`, and returns the time that its own prefill took. Prefill is first
    /// come, first served, so that began when the one before it ended.
    pub fn handle_first_token(&mut self, now: Micros, elapsed: Micros) -> Micros {
        let before = std::mem::replace(&mut self.last_first_token, now);
        elapsed.min(now.saturating_sub(before))
    }

    pub fn own_backlog(&self, now: Micros) -> Micros {
        self.charged.busy_until.saturating_sub(now).max(self.charged.prefilling / OVERRUN_DIVISOR)
    }
}
