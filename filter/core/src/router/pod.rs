//! One endpoint's load: what the ledger has charged to it, and what scrapes show on top of that.

use podpick_wire::state::{Endpoint, Load, Scrape};
use podpick_wire::stream::Counters;

use super::cost::Standing;
use super::health::Health;
use crate::prompt::BYTES_PER_TOKEN;
use crate::{Micros, SECOND};

/// Assumed for a pod that does not report the size of its KV cache.
const DEFAULT_CAPACITY_TOKENS: u64 = 460_000;
const MAX_CAPACITY_TOKENS: u64 = 1 << 32;
/// A request that someone else queued on the pod is taken to need at least this much prefill.
const MIN_FOREIGN_SECONDS: f64 = 0.05;

/// The pool's usual request, which stands in for those that we see only in scrapes.
#[derive(Clone, Copy, Default)]
pub(super) struct Typical {
    pub tokens: f64,
    pub prefill: f64,
}

/// Requests that did not pass through this Router.
#[derive(Clone, Copy, Default)]
struct Foreign {
    waiting: u32,
    requests: u32,
    tokens: f64,
}

pub(super) struct Pod {
    pub spec: Endpoint,
    /// Tells this pod from earlier ones in the same slot.
    pub serial: u64,
    pub health: Health,
    pub silent: bool,
    pub restarts: Option<u32>,
    pub capacity_tokens: u64,
    pub counters: Counters,
    /// Its report has changed since it was last polled.
    pub dirty: bool,
    /// Breaks ties in favour of the pod that has gone longest without being a first choice.
    pub last_turn: u64,
    pub in_flight: u32,
    tokens: u64,
    /// The prefill time of its requests that have no first token yet.
    prefilling: Micros,
    /// When those should be through, first come first served.
    busy_until: Micros,
    /// The most requests in flight since the last scrape, and between the two before.
    peaks: [u32; 2],
    foreign: Foreign,
}

impl Pod {
    pub fn new(spec: Endpoint, serial: u64) -> Self {
        Self {
            spec,
            serial,
            health: Health::default(),
            silent: false,
            restarts: None,
            capacity_tokens: DEFAULT_CAPACITY_TOKENS,
            counters: Counters::default(),
            dirty: true,
            last_turn: 0,
            in_flight: 0,
            tokens: 0,
            prefilling: 0,
            busy_until: 0,
            peaks: [0; 2],
            foreign: Foreign::default(),
        }
    }

    pub fn standing(&self, now: Micros, typical: Typical, eviction_loss: f64) -> Standing {
        // Time already served counts, but a prefill that overruns its estimate is still not over.
        let own = self.busy_until.saturating_sub(now).max(self.prefilling / 10) as f64 / SECOND as f64;
        let foreign = &self.foreign;
        Standing {
            backlog: own + f64::from(foreign.waiting) * typical.prefill.max(MIN_FOREIGN_SECONDS),
            requests: f64::from(self.requests()),
            tokens: self.tokens as f64 + foreign.tokens.max(f64::from(foreign.requests) * typical.tokens),
            eviction_loss,
        }
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.capacity_tokens * u64::from(BYTES_PER_TOKEN)
    }

    pub fn requests(&self) -> u32 {
        self.in_flight.saturating_add(self.foreign.requests)
    }

    /// Adds a request, and returns when its first token is expected.
    pub fn admit(&mut self, now: Micros, tokens: u64, prefill: Micros) -> Micros {
        self.in_flight += 1;
        self.peaks[0] = self.peaks[0].max(self.in_flight);
        self.tokens += tokens;
        self.prefilling += prefill;
        self.busy_until = self.busy_until.max(now) + prefill;
        self.dirty = true;
        self.busy_until
    }

    pub fn end_prefill(&mut self, now: Micros, prefill: Micros) {
        self.prefilling = self.prefilling.saturating_sub(prefill);
        self.busy_until = self.busy_until.min(now + self.prefilling);
    }

    pub fn dismiss(&mut self, tokens: u64) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.tokens = self.tokens.saturating_sub(tokens);
        self.dirty = true;
    }

    pub fn set_load(&mut self, load: &Load) {
        let silent = load.scrape() == Scrape::Silent;
        if self.silent && !silent {
            self.health.hasten_probe();
        }
        self.silent = silent;
        if load.capacity_tokens > 0 {
            self.capacity_tokens = load.capacity_tokens.min(MAX_CAPACITY_TOKENS);
        }
        // The scrape is a little old, and may show requests of ours that have since ended.
        let ours = self.peaks[0].max(self.peaks[1]);
        self.peaks = [self.in_flight, self.peaks[0]];
        self.foreign = Foreign::default();
        if load.scrape() == Scrape::Fresh {
            let seen = load.waiting.saturating_add(load.running);
            let requests = seen.saturating_sub(ours);
            let share = if ours == 0 { 1.0 } else { f64::from(requests) / f64::from(seen.max(1)) };
            let usage = if load.kv_usage > 0.0 { f64::from(load.kv_usage.min(1.0)) } else { 0.0 };
            let tokens = share * usage * self.capacity_tokens as f64;
            self.foreign = Foreign { waiting: load.waiting.min(requests), requests, tokens };
        }
    }

    /// With no scrapes to say when a silent pod is back, requests have to find that out.
    pub fn forget_load(&mut self, now: Micros) {
        if std::mem::take(&mut self.silent) {
            self.health.demote(now);
            self.dirty = true;
        }
        self.foreign = Foreign::default();
    }
}
