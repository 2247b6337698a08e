//! One engine behind a pod's port, with a queue and a KV cache of its own. Most pods have just one.
//!
//! Its load is what the ledger has charged to it, and what scrapes show on top of that.

use podpick_wire::routing::Saturation;
use podpick_wire::state::RankLoad;

use super::gauges::Gauges;
use super::slots::Slots;
use crate::cache::CacheId;
use crate::{Micros, RELAY, seconds};

/// The rest of the KV cache is for the running requests' output to grow into.
const USABLE_KV: f64 = 0.8;
/// A prefill that overruns its estimate is taken to have this fraction of it still to go.
const OVERRUN_DIVISOR: Micros = 4;
/// KV usage comes as an f32, in which 0.9 is a little less than 0.9.
const F32_ERROR: f64 = 1e-6;

/// The pool's usual request, which stands in for those that we see only in scrapes.
#[derive(Clone, Copy, Default)]
pub struct Typical {
    pub tokens: f64,
    pub uncached: f64,
    /// The seconds of its prefill on the model engine. A pod's own would outlast a slow spell.
    pub prefill: f64,
    /// The seconds for which it holds a slot.
    pub hold: f64,
}

/// What one request adds to a rank's load.
#[derive(Clone, Copy)]
pub struct Work {
    pub tokens: u64,
    pub sequences: u32,
    /// It came through this gateway.
    pub is_own: bool,
    pub streams: bool,
    /// No parser has claimed it, so it may be an idle WebSocket.
    pub is_auxiliary: bool,
}

/// The sum of the charges on a rank.
#[derive(Default)]
struct Charged {
    /// The requests of this gateway alone.
    own_in_flight: u32,
    in_flight: u32,
    auxiliary: u32,
    tokens: u64,
    /// The requests that have no first token yet.
    unstarted: u32,
    /// Those of them whose first token we shall see.
    unstarted_streams: u32,
    /// The time that their prefills take.
    prefilling: Micros,
    /// When those prefills should be through, first come first served.
    busy_until: Micros,
    /// How many of this gateway's requests have ever ended.
    own_ended: u64,
}

/// Where a request stood in a rank's line when it was sent.
#[derive(Clone, Copy)]
pub struct Place {
    /// This gateway's requests that were ahead of it, and those that had ended by then.
    own_ahead: u32,
    own_ended: u64,
    /// The time that the prefills ahead of it would take.
    pub prefills_ahead: Micros,
    /// Nothing but those could keep it waiting.
    pub had_room: bool,
}

pub struct Rank {
    number: u32,
    cache: CacheId,
    /// The size of its KV cache on the GPU.
    pub capacity_tokens: u64,
    pub gauges: Gauges,
    pub slots: Slots,
    charged: Charged,
    /// The number of the pool's last dispatch to it.
    last_turn: u64,
    last_dispatch_at: Micros,
    /// The requests that this gateway has sent it within the [`RELAY`] that began at `unheard_since`.
    unheard: u32,
    unheard_since: Micros,
}

impl Rank {
    pub fn new(number: u32, cache: CacheId, capacity_tokens: u64) -> Self {
        let (gauges, slots, charged) = Default::default();
        Self {
            number,
            cache,
            capacity_tokens,
            gauges,
            slots,
            charged,
            last_turn: 0,
            last_dispatch_at: 0,
            unheard: 0,
            unheard_since: 0,
        }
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
    pub fn backlog(&self, now: Micros, typical: Typical, slowdown: f64) -> f64 {
        seconds(self.own_backlog(now)) + f64::from(self.gauges.foreign_waiting()) * typical.prefill * slowdown
    }

    /// The open requests of this gateway that other gateways have yet to hear of.
    pub fn unheard(&self, now: Micros) -> u32 {
        if now < self.unheard_since + RELAY { self.unheard.min(self.charged.own_in_flight) } else { 0 }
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

    /// Returns whether `load` is a new reading.
    pub fn set_gauges(&mut self, now: Micros, reading: u32, load: Option<&RankLoad>) -> bool {
        let is_new = self.gauges.set(reading, load);
        if let Some(load) = load.filter(|_| is_new) {
            // If more requests lack a token than wait, one is in its prefill, and the others may be waiting for that.
            let waits_for_prefill = self.charged.unstarted > load.waiting;
            let waits_for_kv = f64::from(load.kv_usage) >= USABLE_KV;
            let waits_for_slot = load.waiting > 0 && !waits_for_prefill && !waits_for_kv;
            self.slots.observe_gauges(now, load.running, waits_for_slot);
        }
        is_new
    }

    /// The generations of the ledger that hold a slot.
    pub fn running(&self) -> u32 {
        let own_waiting = self.gauges.waiting().saturating_sub(self.gauges.foreign_waiting());
        let without_slot = if self.is_limited() { self.beyond_slots(0) } else { 0 };
        self.charged
            .in_flight
            .saturating_sub(self.charged.auxiliary)
            .saturating_sub(own_waiting.max(without_slot))
    }

    /// The seconds for which a new request is expected to wait for a slot, if `more` are ahead of it than we know of.
    /// `hold` is how long each slot is held.
    pub fn slot_wait(&self, now: Micros, hold: f64, more: u32) -> f64 {
        let ends_to_await = f64::from(self.beyond_slots(1 + more));
        if ends_to_await == 0.0 {
            return 0.0;
        }
        let slots = f64::from(self.slot_count());
        let between_ends = hold / slots;
        // The longer its requests have run, the sooner the first of them ends. That saves up to half of one gap.
        let quiet = seconds(now.saturating_sub(self.last_dispatch_at));
        let wait = between_ends * (ends_to_await - quiet / (quiet + between_ends) / 2.0);
        // An engine that has shown no limit may have one here. The more that it has run, the less likely that is.
        if self.is_limited() { wait } else { wait * ends_to_await / (slots + ends_to_await) }
    }

    /// The place of a request that is sent now.
    pub fn next_place(&self, now: Micros) -> Place {
        Place {
            own_ahead: self.charged.own_in_flight,
            own_ended: self.charged.own_ended,
            prefills_ahead: self.charged.busy_until.saturating_sub(now),
            had_room: self.starts_at_once(),
        }
    }

    /// Whether nothing but other prefills would keep a new request waiting.
    pub fn starts_at_once(&self) -> bool {
        let has_slot = !self.is_limited() || self.beyond_slots(1) == 0;
        has_slot && self.gauges.waiting() == 0 && self.gauges.kv_usage() < USABLE_KV
    }

    /// The request in `place` is running. Engines serve in order, so all that were ahead of it are too, or have ended.
    pub fn handle_start(&mut self, now: Micros, place: Place) {
        let ended_since = self.charged.own_ended.saturating_sub(place.own_ended);
        self.slots.observe_order(now, u64::from(place.own_ahead).saturating_sub(ended_since) as u32 + 1);
    }

    /// Without gauges a limit would never show, so such an engine is trusted with no more than has been seen to run.
    fn is_limited(&self) -> bool {
        self.slots.believed().is_limit || !self.gauges.are_known()
    }

    /// With `more` requests, how many it would have beyond the most that it is known to run at once.
    fn beyond_slots(&self, more: u32) -> u32 {
        self.gauges.sequences().saturating_add(more).saturating_sub(self.slot_count())
    }

    /// Any engine runs at least one.
    fn slot_count(&self) -> u32 {
        self.slots.believed().most.max(1)
    }

    pub fn is_saturated(&self, limits: &Saturation) -> bool {
        self.gauges.waiting() >= limits.queue_depth || self.is_short_of_kv(limits)
    }

    pub fn is_short_of_kv(&self, limits: &Saturation) -> bool {
        self.gauges.kv_usage() >= limits.kv_usage - F32_ERROR
    }

    /// Whether it has this much prefill to do. Our estimate of that may be far off, so something must bear it out.
    pub fn has_backlog_of(&self, now: Micros, span: Micros) -> bool {
        self.own_backlog(now) >= span && (self.charged.unstarted_streams > 0 || self.gauges.waiting() > 0)
    }

    /// Whether requests queue up on it. This counts what we have sent since the last scrape, or one good scrape would let the whole queue go.
    pub fn is_queueing(&self, limits: &Saturation) -> bool {
        let unstarted = self.charged.unstarted.saturating_add(self.gauges.foreign_waiting());
        let slots = self.slots.believed();
        // Each gateway may try an engine that has shown no limit with twice as many as it has seen that run.
        let unseen = if slots.is_limit {
            self.gauges.sequences().saturating_sub(slots.most)
        } else {
            self.charged.own_in_flight.saturating_sub(slots.most.saturating_mul(2)).min(unstarted)
        };
        self.gauges.waiting().max(unseen) >= limits.queue_depth
    }

    /// By what share of its KV cache it would be over what is usable, with `uncached` more tokens and the requests that wait.
    pub fn overflow(&self, uncached: f64, typical: Typical) -> f64 {
        let coming = uncached + f64::from(self.gauges.waiting()) * typical.uncached;
        (self.gauges.kv_usage() + coming / self.capacity_tokens as f64 - USABLE_KV).clamp(0.0, 1.0)
    }

    /// Adds a request as the pool's dispatch number `turn`, and returns when its first token is expected.
    pub fn admit(&mut self, now: Micros, work: Work, prefill: Micros, turn: u64) -> Micros {
        if work.is_own {
            self.last_turn = turn;
            self.unheard = self.unheard(now) + 1;
            if self.unheard == 1 {
                self.unheard_since = now;
            }
        }
        self.last_dispatch_at = now;
        self.charged.in_flight += 1;
        self.charged.auxiliary += u32::from(work.is_auxiliary);
        self.charged.own_in_flight += u32::from(work.is_own);
        self.gauges.add_to_ledger(work.sequences);
        self.charged.tokens += work.tokens;
        self.charged.unstarted += 1;
        self.charged.unstarted_streams += u32::from(work.streams);
        self.charged.prefilling += prefill;
        self.charged.busy_until = self.charged.busy_until.max(now) + prefill;
        self.charged.busy_until
    }

    pub fn end_prefill(&mut self, now: Micros, work: Work, prefill: Micros) {
        self.charged.unstarted_streams = self.charged.unstarted_streams.saturating_sub(work.streams.into());
        self.charged.unstarted = self.charged.unstarted.saturating_sub(1);
        self.charged.prefilling = self.charged.prefilling.saturating_sub(prefill);
        self.charged.busy_until = self.charged.busy_until.min(now + self.charged.prefilling);
    }

    pub fn dismiss(&mut self, work: Work) {
        self.charged.in_flight = self.charged.in_flight.saturating_sub(1);
        self.charged.own_in_flight = self.charged.own_in_flight.saturating_sub(work.is_own.into());
        self.charged.auxiliary = self.charged.auxiliary.saturating_sub(work.is_auxiliary.into());
        self.charged.own_ended += u64::from(work.is_own);
        self.gauges.remove_from_ledger(work.sequences);
        self.charged.tokens = self.charged.tokens.saturating_sub(work.tokens);
    }

    fn own_backlog(&self, now: Micros) -> Micros {
        self.charged.busy_until.saturating_sub(now).max(self.charged.prefilling / OVERRUN_DIVISOR)
    }
}
