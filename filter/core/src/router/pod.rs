//! One endpoint's load: what the ledger has charged to it, and what scrapes show on top of that.

use std::collections::BTreeMap;

use podpick_wire::routing::{Routing, Saturation};
use podpick_wire::state::{Absence, Endpoint, Load, Scrape};
use podpick_wire::stream::Condition;
use xxhash_rust::xxh3::xxh3_64;

use super::adapters::Adapters;
use super::gauges::Gauges;
use super::health::{Health, Moment, Proof, Standing};
use super::speed::{self, Speed};
use super::tally::Tally;
use crate::catalog::CatalogId;
use crate::eligibility::{Role, Subset};
use crate::prompt::mix;
use crate::{MILLISECOND, Micros, SECOND, seconds};

/// Assumed for a pod that does not report the size of its KV cache.
const DEFAULT_CAPACITY_TOKENS: u64 = 460_000;
const MAX_CAPACITY_TOKENS: u64 = 1 << 32;
/// Assumed for a pod that does not report the size of its blocks. Few engines have larger ones.
const DEFAULT_BLOCK_TOKENS: u32 = 128;
/// Output needs some of the KV cache too.
const USABLE_KV: f64 = 0.95;
/// With more of its KV cache in use than this, a pod may make a new request wait for memory.
const ROOMY_KV: f64 = 0.7;
/// A request that someone else queued on the pod is taken to need at least this much prefill.
const MIN_FOREIGN_SECONDS: f64 = 0.05;
/// A prefill that overruns its estimate is taken to have this fraction of it still to go.
const OVERRUN_DIVISOR: Micros = 10;
/// A pod that the controller cannot reach counts as present for this long after it has given a token.
const TOKENS_OVERRULE_FOR: Micros = 2 * SECOND;

/// The pool's usual request, which stands in for those that we see only in scrapes.
#[derive(Clone, Copy, Default)]
pub(super) struct Typical {
    pub tokens: f64,
    pub prefill: f64,
}

/// What one request adds to a pod's load.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub tokens: u64,
    pub sequences: u32,
    /// It came through this gateway.
    pub is_own: bool,
}

/// What the pod has told of its KV cache.
pub(super) struct CacheShape {
    pub capacity_tokens: u64,
    pub block_tokens: u32,
    pub keeps_prefixes: bool,
}

pub(super) struct Pod {
    pub address: String,
    /// The same on every gateway, and different for another process at the address.
    pub identity: u64,
    /// Tells this pod from earlier ones in the same slot.
    pub serial: u64,
    pub labels: BTreeMap<String, String>,
    pub role: Role,
    pub is_cordoned: bool,
    /// The controller has yet to get an answer from it.
    pub is_untried: bool,
    pub catalog: Option<CatalogId>,
    pub health: Health,
    pub cache: CacheShape,
    pub gauges: Gauges,
    pub adapters: Adapters,
    pub tally: Tally,
    /// Breaks ties in favour of the pod that has gone longest without being a first choice.
    pub last_turn: LastTurn,
    pub speed: Speed,
    /// How many times longer than the model engine it takes.
    pub slowdown: f64,
    /// Why the controller says that it cannot take requests, and since when.
    absence: Option<(Absence, Micros)>,
    restarts: Option<u32>,
    /// The engine's count of output tokens at the last reading, and the time of that reading.
    generated: (u64, Micros),
    /// That count has grown since this time.
    counted_output_since: Option<Micros>,
    own_in_flight: u32,
    in_flight: u32,
    tokens: u64,
    /// Its requests that have no first token yet, and their prefill time.
    unstarted: u32,
    prefilling: Micros,
    /// When those should be through, first come first served.
    busy_until: Micros,
}

impl Pod {
    pub fn new(spec: &Endpoint, serial: u64) -> Self {
        Self {
            address: spec.address.clone(),
            identity: Self::identity_of(spec),
            serial,
            labels: BTreeMap::new(),
            is_cordoned: false,
            is_untried: false,
            role: Role::default(),
            catalog: None,
            health: Health::default(),
            cache: CacheShape {
                capacity_tokens: DEFAULT_CAPACITY_TOKENS,
                block_tokens: DEFAULT_BLOCK_TOKENS,
                keeps_prefixes: true,
            },
            gauges: Gauges::default(),
            adapters: Adapters::default(),
            tally: Tally::new(serial),
            last_turn: LastTurn::default(),
            speed: Speed::default(),
            slowdown: 1.0,
            absence: None,
            restarts: None,
            generated: (0, 0),
            counted_output_since: None,
            own_in_flight: 0,
            in_flight: 0,
            tokens: 0,
            unstarted: 0,
            prefilling: 0,
            busy_until: 0,
        }
    }

    pub fn identity_of(spec: &Endpoint) -> u64 {
        mix(xxh3_64(spec.address.as_bytes()), spec.instance)
    }

    pub fn is_in(&self, subset: Option<&Subset>) -> bool {
        subset.is_none_or(|subset| subset.allows(&self.address))
    }

    /// Why it cannot take requests. Scrapes do not overrule what requests have shown since.
    pub fn absence(&self, now: Micros) -> Option<Absence> {
        let (absence, since) = self.absence?;
        let last_token = self.health.last_generated();
        let is_overruled = last_token.is_some_and(|at| at > since && now < at + TOKENS_OVERRULE_FOR);
        (absence == Absence::Asleep || !is_overruled).then_some(absence)
    }

    /// How far it can be trusted with a request for `model`.
    pub fn standing(&self, moment: Moment, model: &str) -> Standing {
        let by_load = match self.absence(moment.now) {
            Some(Absence::Asleep) => Standing::Asleep,
            Some(_) => Standing::Absent,
            None if self.health.is_full(moment.now, self.requests()) => Standing::Full,
            None if self.is_untried => Standing::Doubted(0),
            None => Standing::Good,
        };
        by_load.max(self.health.standing(moment, model))
    }

    /// Whether it is known to have made a token, for any request, after `time`.
    pub fn has_generated_since(&self, time: Micros) -> bool {
        self.health.last_generated().max(self.counted_output_since) > Some(time)
    }

    /// Seconds of prefill ahead of a new request.
    pub fn backlog(&self, now: Micros, typical: Typical) -> f64 {
        seconds(self.own_backlog(now))
            + f64::from(self.gauges.foreign_waiting()) * typical.prefill.max(MIN_FOREIGN_SECONDS)
    }

    /// The prompt tokens of its requests.
    pub fn resident_tokens(&self, typical: Typical) -> f64 {
        let by_usage = self.gauges.foreign_kv_usage() * self.cache.capacity_tokens as f64;
        self.tokens as f64 + by_usage.max(f64::from(self.gauges.foreign()) * typical.tokens)
    }

    pub fn requests(&self) -> u32 {
        self.in_flight.saturating_add(self.gauges.foreign())
    }

    /// The requests of this gateway alone.
    pub fn own_in_flight(&self) -> u32 {
        self.own_in_flight
    }

    /// A request sent now would start its prefill at once, and not wait for others or for KV memory.
    pub fn is_clear(&self) -> bool {
        self.unstarted == 0 && self.gauges.waiting() == 0 && self.gauges.kv_usage() < ROOMY_KV
    }

    pub fn is_full(&self, now: Micros, limits: &Saturation) -> bool {
        // The usage came as an f32, in which 0.9 is a little less.
        self.gauges.waiting() >= limits.queue_depth
            || self.gauges.kv_usage() >= limits.kv_usage - 1e-6
            || self.is_at_limit(now, limits)
    }

    /// It counts what we have sent since the last scrape, or one good scrape would let the whole queue go.
    pub fn is_queueing(&self, now: Micros, limits: &Saturation) -> bool {
        let unstarted = self.unstarted.saturating_add(self.gauges.foreign_waiting());
        self.gauges.waiting().max(unstarted) >= limits.queue_depth || self.is_at_limit(now, limits)
    }

    /// By what share of its KV cache it would be over, with `uncached` more tokens and the requests that wait.
    pub fn overflow(&self, uncached: f64, typical: Typical) -> f64 {
        let coming = uncached + f64::from(self.gauges.waiting()) * typical.tokens;
        (self.gauges.kv_usage() + coming / self.cache.capacity_tokens as f64 - USABLE_KV).clamp(0.0, 1.0)
    }

    /// For flow control.
    pub fn has_room(&self, now: Micros, settings: &Routing) -> bool {
        let Some(flow) = &settings.flow_control else { return true };
        !self.is_full(now, &settings.saturation)
            && !self.is_queueing(now, &settings.saturation)
            && self.own_backlog(now) < flow.max_backlog_ms * MILLISECOND
    }

    /// Adds a request, and returns when its first token is expected.
    pub fn admit(&mut self, now: Micros, work: Work, prefill: Micros) -> Micros {
        self.in_flight += 1;
        self.own_in_flight += u32::from(work.is_own);
        self.gauges.add_to_ledger(work.sequences);
        self.tokens += work.tokens;
        self.unstarted += 1;
        self.prefilling += prefill;
        self.busy_until = self.busy_until.max(now) + prefill;
        self.busy_until
    }

    pub fn end_prefill(&mut self, now: Micros, prefill: Micros) {
        self.unstarted = self.unstarted.saturating_sub(1);
        self.prefilling = self.prefilling.saturating_sub(prefill);
        self.busy_until = self.busy_until.min(now + self.prefilling);
    }

    pub fn dismiss(&mut self, work: Work) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.own_in_flight = self.own_in_flight.saturating_sub(work.is_own.into());
        self.gauges.remove_from_ledger(work.sequences);
        self.tokens = self.tokens.saturating_sub(work.tokens);
    }

    /// Returns whether the pod has lost its cache.
    pub fn set_load(&mut self, now: Micros, load: &Load) -> bool {
        self.is_untried = load.is_untried;
        let absence = (load.scrape() == Scrape::Silent).then(|| load.absence());
        if absence != self.absence.map(|(absence, _)| absence) {
            self.absence = absence.map(|absence| (absence, now));
            if absence.is_none() {
                self.health.handle_return();
            }
        }
        if load.capacity_tokens > 0 {
            self.cache.capacity_tokens = load.capacity_tokens.min(MAX_CAPACITY_TOKENS);
        }
        if self.gauges.set(load) {
            self.read_details(now, load);
        }
        // A new controller counts from zero again, which is no restart.
        let has_restarted = self.restarts.replace(load.restarts).is_some_and(|before| load.restarts > before);
        // vLLM drops its KV cache when it goes to sleep.
        has_restarted || absence == Some(Absence::Asleep) || !self.cache.keeps_prefixes
    }

    /// Scrapes are coming, so one that has had none is new, and may not be there at all.
    pub fn await_first_scrape(&mut self) {
        self.is_untried |= self.restarts.is_none();
    }

    /// With no scrapes to say when an absent pod is back, requests have to find that out.
    pub fn forget_load(&mut self, moment: Moment) {
        self.is_untried = false;
        match self.absence.take() {
            Some((Absence::Asleep, _)) => self.health.presume_failing(moment, Proof::Token),
            Some(_) => self.health.presume_failing(moment, Proof::Answer),
            None => {}
        }
        self.gauges.forget();
    }

    /// What requests have shown of it, for status.
    pub fn condition(&self, now: Micros) -> Condition {
        Condition {
            full: self.health.is_full(now, self.requests()),
            prefill_tokens_per_second: self.speed.slowdown().map_or(0.0, speed::invert) as f32,
            output_tokens_per_second: self.speed.output_tokens_per_second().unwrap_or(0.0) as f32,
            ..self.health.condition()
        }
    }

    fn read_details(&mut self, now: Micros, load: &Load) {
        self.adapters.set(load.lora.as_ref());
        self.cache.keeps_prefixes = !load.lacks_prefix_cache;
        if load.block_tokens > 0 {
            self.cache.block_tokens = load.block_tokens;
        }
        let (count_before, read_at) = std::mem::replace(&mut self.generated, (load.generated_tokens, now));
        if load.generated_tokens > count_before {
            self.counted_output_since = Some(read_at);
        }
    }

    fn is_at_limit(&self, now: Micros, limits: &Saturation) -> bool {
        (limits.max_requests > 0 && self.requests() >= limits.max_requests)
            || self.health.is_full(now, self.requests())
    }

    fn own_backlog(&self, now: Micros) -> Micros {
        self.busy_until.saturating_sub(now).max(self.prefilling / OVERRUN_DIVISOR)
    }
}

/// Kept by kind of request, or a health check between any two generations would send them all to one pod of two.
#[derive(Default)]
pub(super) struct LastTurn {
    generation: u64,
    any: u64,
}

impl LastTurn {
    pub fn get(&self, is_auxiliary: bool) -> u64 {
        if is_auxiliary { self.any } else { self.generation }
    }

    pub fn set(&mut self, is_auxiliary: bool, turn: u64) {
        self.any = turn;
        if !is_auxiliary {
            self.generation = turn;
        }
    }
}
