//! A pod's load: what the ledger has charged to it, and what scrapes show on top of that.

use podpick_wire::routing::{Routing, Saturation};

use super::Pod;
use crate::{MILLISECOND, Micros, seconds};

/// Output needs some of the KV cache too.
const USABLE_KV: f64 = 0.95;
/// With more of its KV cache in use than this, a pod may make a new request wait for memory.
const ROOMY_KV: f64 = 0.7;
/// A request that someone else queued on the pod is taken to need at least this much prefill.
const MIN_FOREIGN_SECONDS: f64 = 0.05;
/// A prefill that overruns its estimate is taken to have this fraction of it still to go.
const OVERRUN_DIVISOR: Micros = 10;
/// KV usage comes as an f32, in which 0.9 is a little less than 0.9.
const F32_ERROR: f64 = 1e-6;

/// The pool's usual request, which stands in for those that we see only in scrapes.
#[derive(Clone, Copy, Default)]
pub(in crate::router) struct Typical {
    pub tokens: f64,
    pub prefill: f64,
}

/// What one request adds to a pod's load.
#[derive(Clone, Copy)]
pub(in crate::router) struct Work {
    pub tokens: u64,
    pub sequences: u32,
    /// It came through this gateway.
    pub is_own: bool,
}

/// The sum of the charges on a pod.
#[derive(Default)]
pub(super) struct Charged {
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

impl Pod {
    /// Seconds of prefill ahead of a new request.
    pub fn backlog(&self, now: Micros, typical: Typical) -> f64 {
        seconds(self.own_backlog(now))
            + f64::from(self.gauges.foreign_waiting()) * typical.prefill.max(MIN_FOREIGN_SECONDS)
    }

    /// The prompt tokens of its requests.
    pub fn resident_tokens(&self, typical: Typical) -> f64 {
        let by_usage = self.gauges.foreign_kv_usage() * self.cache.capacity_tokens as f64;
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

    pub fn is_full(&self, now: Micros, limits: &Saturation) -> bool {
        self.gauges.waiting() >= limits.queue_depth
            || self.gauges.kv_usage() >= limits.kv_usage - F32_ERROR
            || self.is_at_limit(now, limits)
    }

    /// Whether requests queue up on it. This counts what we have sent since the last scrape, or one good scrape would let the whole queue go.
    pub fn is_queueing(&self, now: Micros, limits: &Saturation) -> bool {
        let unstarted = self.charged.unstarted.saturating_add(self.gauges.foreign_waiting());
        self.gauges.waiting().max(unstarted) >= limits.queue_depth || self.is_at_limit(now, limits)
    }

    /// By what share of its KV cache it would be over, with `uncached` more tokens and the requests that wait.
    pub fn overflow(&self, uncached: f64, typical: Typical) -> f64 {
        let coming = uncached + f64::from(self.gauges.waiting()) * typical.tokens;
        (self.gauges.kv_usage() + coming / self.cache.capacity_tokens as f64 - USABLE_KV).clamp(0.0, 1.0)
    }

    /// Whether flow control may send it another request.
    pub fn has_room(&self, now: Micros, settings: &Routing) -> bool {
        let Some(flow) = &settings.flow_control else { return true };
        !self.is_full(now, &settings.saturation)
            && !self.is_queueing(now, &settings.saturation)
            && self.own_backlog(now) < flow.max_backlog_ms * MILLISECOND
    }

    /// Adds a request, and returns when its first token is expected.
    pub fn admit(&mut self, now: Micros, work: Work, prefill: Micros) -> Micros {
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

    fn is_at_limit(&self, now: Micros, limits: &Saturation) -> bool {
        (limits.max_requests > 0 && self.requests() >= limits.max_requests)
            || self.health.is_full(now, self.requests())
    }

    fn own_backlog(&self, now: Micros) -> Micros {
        self.charged.busy_until.saturating_sub(now).max(self.charged.prefilling / OVERRUN_DIVISOR)
    }
}
