//! One endpoint of a pool: what it is, what scrapes say of it, and what its requests have shown.

mod flows;
mod load;
mod rank;
mod scrapes;

use std::collections::BTreeMap;

use podpick_wire::counters::Counters;
use podpick_wire::report::{Condition, Levels, Report, Subject};
use podpick_wire::routing::Selector;
use podpick_wire::state::{Absence, Endpoint};
use xxhash_rust::xxh3::xxh3_64;

use self::flows::Flows;
pub(super) use self::rank::{Rank, Typical, Work};
pub(super) use self::scrapes::Ranks;
use super::adapters::Adapters;
use super::health::{Failure, Health, Moment, Proof, Standing};
use super::index::Index;
use super::series::{ReportScope, Series};
use super::speed::{self, Sample, Speed};
use crate::catalog::CatalogId;
use crate::eligibility::{Role, Subset};
use crate::event::Pick;
use crate::request::prompt::mix;
use crate::{Micros, SECOND};

/// Assumed for a pod that does not report the size of its KV cache.
const DEFAULT_CAPACITY_TOKENS: u64 = 460_000;
/// The pods of one rollout of a prefill and decode set share this label. KV does not transfer between rollouts.
const REVISION_LABEL: &str = "disaggregatedset.x-k8s.io/revision";
/// Assumed for a pod that does not report the size of its blocks. Few engines have larger ones.
const DEFAULT_BLOCK_TOKENS: u32 = 128;
/// A pod that the controller cannot reach counts as present for this long after it has given a token.
const TOKENS_OVERRULE_FOR: Micros = 2 * SECOND;

/// What the pod has told of its KV cache. Sizes are those of all its ranks together.
pub(super) struct CacheShape {
    pub capacity_tokens: u64,
    pub offload_tokens: Option<u64>,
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
    /// The hash of its revision.
    revision: Option<u64>,
    /// As a decode pod, its engine refuses a request that names no prefill pod.
    needs_prefill_pod: bool,
    is_cordoned: bool,
    /// The controller has yet to get an answer from it.
    is_untried: bool,
    catalog: Option<CatalogId>,
    health: Health,
    cache: CacheShape,
    /// There is at least one.
    ranks: Vec<Rank>,
    adapters: Adapters,
    series: Series,
    /// Filled just before a report, which empties it.
    flows: Flows,
    /// Breaks ties in favour of the pod that has gone longest without being a first choice.
    last_turn: LastTurn,
    speed: Speed,
    /// How many times longer than the model engine it takes.
    slowdown: f64,
    /// Why the controller says that it cannot take requests, and since when.
    absence: Option<(Absence, Micros)>,
    /// It is presumed to be failing for that reason. The next good scrape clears it, or starts its trial if it slept.
    was_absent_when_scrapes_ended: bool,
    restarts: Option<u32>,
    /// The engine's count of output tokens at the last reading, and the earliest time at which that can have been taken.
    generated: (u64, Micros),
    /// That count has grown since this time.
    counted_output_since: Option<Micros>,
}

impl Pod {
    pub fn new(spec: &Endpoint, serial: u64, index: &mut Index) -> Self {
        Self {
            address: spec.address.clone(),
            identity: Self::identity_of(spec),
            serial,
            labels: BTreeMap::new(),
            is_cordoned: false,
            is_untried: false,
            role: Role::default(),
            revision: None,
            needs_prefill_pod: false,
            catalog: None,
            health: Health::default(),
            cache: CacheShape {
                capacity_tokens: DEFAULT_CAPACITY_TOKENS,
                offload_tokens: None,
                block_tokens: DEFAULT_BLOCK_TOKENS,
                keeps_prefixes: true,
            },
            ranks: vec![Rank::new(0, index.add_cache(), DEFAULT_CAPACITY_TOKENS)],
            adapters: Adapters::default(),
            series: Series::new(serial),
            flows: Flows::default(),
            last_turn: LastTurn::default(),
            speed: Speed::default(),
            slowdown: 1.0,
            absence: None,
            was_absent_when_scrapes_ended: false,
            restarts: None,
            generated: (0, 0),
            counted_output_since: None,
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

    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    pub fn rank(&self, number: u32) -> Option<&Rank> {
        self.ranks.get(number as usize)
    }

    pub fn rank_mut(&mut self, number: u32) -> Option<&mut Rank> {
        self.ranks.get_mut(number as usize)
    }

    /// Names one of its ranks, on every gateway. That of the first is the pod's own identity.
    pub fn identity_of_rank(&self, number: u32) -> u64 {
        self.identity.wrapping_add(number.into())
    }

    pub fn revision(&self) -> Option<u64> {
        self.revision
    }

    /// Whether it can exchange KV with a pod of this revision. A pod without one pairs with any.
    pub fn pairs_with(&self, revision: Option<u64>) -> bool {
        self.revision.is_none() || revision.is_none() || self.revision == revision
    }

    pub fn needs_prefill_pod(&self) -> bool {
        self.needs_prefill_pod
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
        self.revision = spec.labels.get(REVISION_LABEL).map(|name| xxh3_64(name.as_bytes()));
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

    pub fn observe_prefill(&mut self, sample: &Sample) {
        self.speed.observe_prefill(sample);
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

    pub fn flows(&mut self) -> &mut Flows {
        &mut self.flows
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
            flows: self.flows.take(),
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
}

/// Kept by kind of request, or a health check between any two generations would send them all to one pod of two.
#[derive(Default)]
struct LastTurn {
    generation: u64,
    any: u64,
}
