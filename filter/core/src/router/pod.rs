//! One endpoint's load: what the ledger has charged to it, and what scrapes show on top of that.

use podpick_wire::routing::{Routing, Saturation};
use podpick_wire::state::{Endpoint, Load, Lora, Scrape};
use xxhash_rust::xxh3::xxh3_64;

use super::health::Health;
use super::pace::Pace;
use super::tally::Tally;
use crate::eligibility::{Role, Subset};
use crate::prompt::mix;
use crate::{MILLISECOND, Micros, SECOND};

/// Assumed for a pod that does not report the size of its KV cache.
const DEFAULT_CAPACITY_TOKENS: u64 = 460_000;
const MAX_CAPACITY_TOKENS: u64 = 1 << 32;
const MAX_ADAPTERS: usize = 256;
/// Output needs some of the KV cache too.
const USABLE_KV: f64 = 0.95;
/// A request that someone else queued on the pod is taken to need at least this much prefill.
const MIN_FOREIGN_SECONDS: f64 = 0.05;

/// The pool's usual request, which stands in for those that we see only in scrapes.
#[derive(Clone, Copy, Default)]
pub(super) struct Typical {
    pub tokens: f64,
    pub prefill: f64,
}

/// Requests that passed through no gateway that we hear of.
#[derive(Clone, Copy, Default)]
struct Foreign {
    waiting: u32,
    requests: u32,
    tokens: f64,
}

/// How a pod stands with a request's LoRA adapter. Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fit {
    /// It has the adapter, or none is needed.
    Ready,
    Room,
    Full,
}

pub(super) struct Pod {
    pub address: String,
    /// The same on every gateway, and different for another process at the address.
    pub identity: u64,
    /// Tells this pod from earlier ones in the same slot.
    pub serial: u64,
    pub role: Role,
    pub health: Health,
    pub silent: bool,
    pub restarts: Option<u32>,
    pub capacity_tokens: u64,
    pub tally: Tally,
    /// Breaks ties in favour of the pod that has gone longest without being a first choice.
    pub last_turn: u64,
    pub pace: Pace,
    /// How many times longer than the model engine it takes.
    pub slowdown: f64,
    /// By its last scrape, or 0 if that is stale.
    pub waiting: u32,
    pub kv_usage: f64,
    /// The requests of this gateway alone.
    pub own_in_flight: u32,
    in_flight: u32,
    tokens: u64,
    /// Its requests that have no first token yet, and their prefill time.
    unstarted: u32,
    prefilling: Micros,
    /// When those should be through, first come first served.
    busy_until: Micros,
    /// The most requests in flight since the last scrape, and between the two before.
    peaks: [u32; 2],
    foreign: Foreign,
    pub lora: Option<Lora>,
    /// vLLM lists only adapters that have requests. It keeps the last ones used, and so do we, newest last.
    adapters: Vec<u64>,
}

impl Pod {
    pub fn new(spec: &Endpoint, serial: u64) -> Self {
        Self {
            address: spec.address.clone(),
            identity: Self::identity_of(spec),
            serial,
            role: Role::default(),
            health: Health::default(),
            silent: false,
            restarts: None,
            capacity_tokens: DEFAULT_CAPACITY_TOKENS,
            tally: Tally::new(serial),
            last_turn: 0,
            pace: Pace::default(),
            slowdown: 1.0,
            waiting: 0,
            kv_usage: 0.0,
            own_in_flight: 0,
            in_flight: 0,
            tokens: 0,
            unstarted: 0,
            prefilling: 0,
            busy_until: 0,
            peaks: [0; 2],
            foreign: Foreign::default(),
            lora: None,
            adapters: Vec::new(),
        }
    }

    pub fn identity_of(spec: &Endpoint) -> u64 {
        mix(xxh3_64(spec.address.as_bytes()), spec.instance)
    }

    pub fn is_in(&self, subset: Option<&Subset>) -> bool {
        subset.is_none_or(|subset| subset.allows(&self.address))
    }

    /// Seconds of prefill ahead of a new request.
    pub fn backlog(&self, now: Micros, typical: Typical) -> f64 {
        self.own_backlog(now) as f64 * (SECOND as f64).recip()
            + f64::from(self.foreign.waiting) * typical.prefill.max(MIN_FOREIGN_SECONDS)
    }

    /// The prompt tokens of its requests.
    pub fn resident_tokens(&self, typical: Typical) -> f64 {
        self.tokens as f64 + self.foreign.tokens.max(f64::from(self.foreign.requests) * typical.tokens)
    }

    pub fn requests(&self) -> u32 {
        self.in_flight.saturating_add(self.foreign.requests)
    }

    /// A request sent now would start its prefill at once, and not wait for others or for KV memory.
    pub fn is_clear(&self) -> bool {
        self.unstarted == 0 && self.waiting == 0 && self.kv_usage < 0.7
    }

    pub fn is_full(&self, limits: &Saturation) -> bool {
        // The usage came as an f32, in which 0.9 is a little less.
        self.waiting >= limits.queue_depth
            || self.kv_usage >= limits.kv_usage - 1e-6
            || self.is_at_limit(limits)
    }

    /// It counts what we have sent since the last scrape, or one good scrape would let the whole queue go.
    pub fn is_queueing(&self, limits: &Saturation) -> bool {
        self.waiting.max(self.unstarted.saturating_add(self.foreign.waiting)) >= limits.queue_depth
            || self.is_at_limit(limits)
    }

    pub fn overflow(&self, uncached: f64, typical: Typical) -> f64 {
        let coming = (uncached + f64::from(self.waiting) * typical.tokens) / self.capacity_tokens as f64;
        (self.kv_usage + coming - USABLE_KV).clamp(0.0, 1.0)
    }

    /// For flow control.
    pub fn has_room(&self, now: Micros, settings: &Routing) -> bool {
        let Some(flow) = &settings.flow_control else { return true };
        !self.is_full(&settings.saturation)
            && !self.is_queueing(&settings.saturation)
            && self.own_backlog(now) < flow.max_backlog_ms * MILLISECOND
    }

    pub fn fit(&self, model: u64) -> Fit {
        match &self.lora {
            Some(lora) if lora.base_model == model || self.adapters.contains(&model) => Fit::Ready,
            Some(lora) if lora.active.len() >= lora.slots.max(1) as usize => Fit::Full,
            _ => Fit::Room,
        }
    }

    /// Adds a request, and returns when its first token is expected.
    pub fn admit(&mut self, now: Micros, tokens: u64, prefill: Micros) -> Micros {
        self.in_flight += 1;
        self.unstarted += 1;
        self.peaks[0] = self.peaks[0].max(self.in_flight);
        self.tokens += tokens;
        self.prefilling += prefill;
        self.busy_until = self.busy_until.max(now) + prefill;
        self.busy_until
    }

    pub fn end_prefill(&mut self, now: Micros, prefill: Micros) {
        self.unstarted = self.unstarted.saturating_sub(1);
        self.prefilling = self.prefilling.saturating_sub(prefill);
        self.busy_until = self.busy_until.min(now + self.prefilling);
    }

    pub fn dismiss(&mut self, tokens: u64) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.tokens = self.tokens.saturating_sub(tokens);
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
        (self.foreign, self.waiting, self.kv_usage) = Default::default();
        if load.scrape() == Scrape::Fresh {
            self.waiting = load.waiting;
            self.kv_usage = if load.kv_usage > 0.0 { f64::from(load.kv_usage.min(1.0)) } else { 0.0 };
            let seen = load.waiting.saturating_add(load.running);
            let requests = seen.saturating_sub(ours);
            let share = if ours == 0 { 1.0 } else { f64::from(requests) / f64::from(seen.max(1)) };
            let tokens = share * self.kv_usage * self.capacity_tokens as f64;
            self.foreign = Foreign { waiting: load.waiting.min(requests), requests, tokens };
            self.set_lora(load.lora.as_ref());
        }
    }

    /// With no scrapes to say when a silent pod is back, requests have to find that out.
    pub fn forget_load(&mut self, now: Micros) {
        if std::mem::take(&mut self.silent) {
            self.health.demote(now);
        }
        (self.foreign, self.waiting, self.kv_usage) = Default::default();
    }

    fn is_at_limit(&self, limits: &Saturation) -> bool {
        (1..=self.requests()).contains(&limits.max_requests)
    }

    /// Time already served counts, but a prefill that overruns its estimate is still not over.
    fn own_backlog(&self, now: Micros) -> Micros {
        self.busy_until.saturating_sub(now).max(self.prefilling / 10)
    }

    fn set_lora(&mut self, lora: Option<&Lora>) {
        if self.lora.as_ref() == lora {
            return;
        }
        self.lora = lora.cloned();
        let Some(lora) = lora else { return self.adapters.clear() };
        let active = lora.active.get(..MAX_ADAPTERS).unwrap_or(&lora.active);
        self.adapters.retain(|adapter| !active.contains(adapter));
        self.adapters.extend(active);
        let kept = (lora.slots as usize).min(MAX_ADAPTERS).max(active.len());
        self.adapters.drain(..self.adapters.len().saturating_sub(kept));
    }
}
