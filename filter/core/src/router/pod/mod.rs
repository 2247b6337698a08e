//! One endpoint of a pool: what it is, what scrapes say of it, and what its requests have shown.

mod load;

use std::collections::BTreeMap;

use podpick_wire::counters::Counters;
use podpick_wire::report::{Condition, Levels, Report, Subject};
use podpick_wire::routing::Selector;
use podpick_wire::state::{Absence, Endpoint, Load, Scrape};
use xxhash_rust::xxh3::xxh3_64;

use self::load::Charged;

pub(super) use self::load::{Typical, Work};
use super::adapters::Adapters;
use super::gauges::Gauges;
use super::health::{Failure, Health, Moment, Proof, Standing};
use super::series::{ReportScope, Series};
use super::speed::{self, Sample, Speed};
use crate::catalog::CatalogId;
use crate::eligibility::{Role, Subset};
use crate::event::Pick;
use crate::request::prompt::mix;
use crate::{Micros, SECOND};

/// Assumed for a pod that does not report the size of its KV cache.
const DEFAULT_CAPACITY_TOKENS: u64 = 460_000;
/// No KV cache is larger, so a pod that says so is broken.
const MAX_CAPACITY_TOKENS: u64 = 1 << 32;
/// Assumed for a pod that does not report the size of its blocks. Few engines have larger ones.
const DEFAULT_BLOCK_TOKENS: u32 = 128;
/// A pod that the controller cannot reach counts as present for this long after it has given a token.
const TOKENS_OVERRULE_FOR: Micros = 2 * SECOND;

/// What the pod has told of its KV cache.
pub(super) struct CacheShape {
    pub capacity_tokens: u64,
    pub block_tokens: u32,
    pub keeps_prefixes: bool,
}

pub(super) struct Pod {
    address: String,
    /// The same on every gateway, and different for another process at the address.
    identity: u64,
    /// Tells this pod from earlier ones in the same slot.
    serial: u64,
    labels: BTreeMap<String, String>,
    role: Role,
    is_cordoned: bool,
    /// The controller has yet to get an answer from it.
    is_untried: bool,
    catalog: Option<CatalogId>,
    health: Health,
    cache: CacheShape,
    gauges: Gauges,
    adapters: Adapters,
    series: Series,
    /// Breaks ties in favour of the pod that has gone longest without being a first choice.
    last_turn: LastTurn,
    speed: Speed,
    /// How many times longer than the model engine it takes.
    slowdown: f64,
    /// Why the controller says that it cannot take requests, and since when.
    absence: Option<(Absence, Micros)>,
    restarts: Option<u32>,
    /// The engine's count of output tokens at the last reading, and the time of that reading.
    generated: (u64, Micros),
    /// That count has grown since this time.
    counted_output_since: Option<Micros>,
    charged: Charged,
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
            series: Series::new(serial),
            last_turn: LastTurn::default(),
            speed: Speed::default(),
            slowdown: 1.0,
            absence: None,
            restarts: None,
            generated: (0, 0),
            counted_output_since: None,
            charged: Charged::default(),
        }
    }

    pub fn identity_of(spec: &Endpoint) -> u64 {
        mix(xxh3_64(spec.address.as_bytes()), spec.instance)
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn identity(&self) -> u64 {
        self.identity
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn is_cordoned(&self) -> bool {
        self.is_cordoned
    }

    pub fn catalog(&self) -> Option<CatalogId> {
        self.catalog
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    pub fn cache(&self) -> &CacheShape {
        &self.cache
    }

    pub fn gauges(&self) -> &Gauges {
        &self.gauges
    }

    pub fn adapters(&self) -> &Adapters {
        &self.adapters
    }

    pub fn slowdown(&self) -> f64 {
        self.slowdown
    }

    /// The number of the last dispatch of this kind that had it as first choice.
    pub fn last_turn(&self, is_auxiliary: bool) -> u64 {
        if is_auxiliary { self.last_turn.any } else { self.last_turn.generation }
    }

    /// Takes what the latest state says of it.
    pub fn set_spec(&mut self, spec: &Endpoint, catalog: Option<CatalogId>, selector: &Selector) {
        self.is_cordoned = spec.cordoned;
        self.labels.clone_from(&spec.labels);
        self.catalog = catalog;
        self.apply_selector(selector);
    }

    pub fn apply_selector(&mut self, selector: &Selector) {
        self.role = Role::of(&self.labels, selector);
    }

    /// Whether a worker that picks alone should avoid it.
    pub fn is_unhealthy(&self, now: Micros) -> bool {
        self.absence(now).is_some() || self.health.is_failing() || self.is_untried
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

    /// `pick` is being sent to it, as the pool's dispatch number `turn`.
    pub fn handle_dispatch(&mut self, moment: Moment, pick: &Pick, turn: u64) {
        self.last_turn.any = turn;
        if !pick.is_auxiliary {
            self.last_turn.generation = turn;
        }
        self.health.handle_dispatch(moment, &pick.model, self.requests());
    }

    pub fn handle_success(&mut self, now: Micros, model: &str, proof: Proof) {
        self.health.handle_admission();
        self.health.handle_success(now, model, proof);
    }

    pub fn handle_failure(&mut self, moment: Moment, model: &str, failure: Failure) {
        self.health.handle_failure(moment, model, failure, self.requests());
    }

    /// For the pool, which judges the health of all its pods together.
    pub fn health_mut(&mut self) -> &mut Health {
        &mut self.health
    }

    pub fn observe_prefill(&mut self, now: Micros, sample: &Sample) {
        self.speed.observe_prefill(now, sample);
    }

    /// A stream has taken `elapsed` over `tokens` tokens after its first.
    pub fn observe_output(&mut self, tokens: u32, elapsed: Micros) {
        self.speed.observe_output(tokens, elapsed);
    }

    /// Its own slowdown, once that has been learned.
    pub fn learned_slowdown(&self) -> Option<f64> {
        self.speed.slowdown()
    }

    /// `usual` is the median of its pool.
    pub fn set_usual_slowdown(&mut self, usual: f64) {
        self.slowdown = self.speed.among(usual);
    }

    pub fn counters(&mut self) -> &mut Counters {
        self.series.counters()
    }

    pub fn poll_report(&mut self, now: Micros, pool: &str, scope: ReportScope) -> Option<Report> {
        let condition = Condition {
            full: self.health.is_full(now, self.requests()),
            prefill_tokens_per_second: self.speed.slowdown().map_or(0.0, speed::invert) as f32,
            output_tokens_per_second: self.speed.output_tokens_per_second().unwrap_or(0.0) as f32,
            ..self.health.condition()
        };
        let levels = Levels {
            in_flight: self.own_in_flight(),
            failing: self.health.is_failing(),
            condition: Some(condition),
            ..Levels::default()
        };
        self.series.poll(pool, || Subject::Endpoint(self.address.clone()), levels, scope)
    }

    /// Goes on from an earlier Router's last report of it.
    pub fn inherit(&mut self, moment: Moment, report: &Report) {
        if report.levels.failing {
            self.health.presume_failing(moment, Proof::Token);
        }
        if let Some(condition) = &report.levels.condition {
            self.speed.inherit(condition.prefill_tokens_per_second.into());
        }
        self.series.continue_from(report);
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
}

/// Kept by kind of request, or a health check between any two generations would send them all to one pod of two.
#[derive(Default)]
struct LastTurn {
    generation: u64,
    any: u64,
}
