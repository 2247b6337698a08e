//! One endpoint of a pool: what it is, its state, its load and its speed.

pub mod adapters;
pub mod gauges;
pub mod health;
pub mod loaded;
pub mod model_engine;
mod presence;
mod rank;
mod server;
pub mod slots;
pub mod speed;
mod state;

use std::collections::BTreeMap;

use podpick_wire::report::{Condition, EndpointState, Levels, Report, Subject};
use podpick_wire::routing::Selector;
use podpick_wire::state::{Absence, Endpoint, Load, MAX_RANKS, RankLoad, Scrape};
use xxhash_rust::xxh3::xxh3_64;

use self::health::{Health, Mark, Moment, Proof};
use self::presence::Presence;
pub use self::rank::{Place, Rank, Typical, Work};
use self::server::Server;
use self::speed::Speed;
pub use self::state::{PodState, Standing};
use crate::cache::Index;
use crate::catalog::CatalogId;
use crate::eligibility::Role;
use crate::event::Pick;
use crate::ledger::flows::Flows;
use crate::ledger::series::{ReportScope, Series};
use crate::request::prompt::mix;
use crate::response::outcome::OutcomeKind;
use crate::{Micros, SECOND};

/// The pods of one rollout of a prefill and decode set share this label. KV does not transfer between rollouts.
const REVISION_LABEL: &str = "disaggregatedset.x-k8s.io/revision";
/// A pod that the controller cannot reach counts as present for this long after output has come from it.
const OUTPUT_OVERRULES_FOR: Micros = 2 * SECOND;

/// How a pod with several data-parallel ranks is modelled.
#[derive(Clone, Copy, PartialEq)]
pub enum Ranks {
    Apart,
    /// As one engine, since the engine chooses the rank.
    Together,
}

/// What the pool state says of a pod.
#[derive(Default)]
pub struct Spec {
    pub labels: BTreeMap<String, String>,
    /// Under the selector of the pool's own lane.
    pub role: Role,
    /// The hash of its revision.
    pub revision: Option<u64>,
    pub is_cordoned: bool,
    pub catalog: Option<CatalogId>,
}

impl Spec {
    pub fn new(endpoint: &Endpoint, catalog: Option<CatalogId>, selector: &Selector) -> Self {
        Self {
            labels: endpoint.labels.clone(),
            role: Role::of(&endpoint.labels, selector),
            revision: endpoint.labels.get(REVISION_LABEL).map(|name| xxh3_64(name.as_bytes())),
            is_cordoned: endpoint.cordoned,
            catalog,
        }
    }
}

/// The public fields are parts that guard their own data.
pub struct Pod {
    pub spec: Spec,
    pub server: Server,
    pub health: Health,
    pub speed: Speed,
    pub series: Series,
    /// Filled just before a report, which empties it.
    pub flows: Flows,
    address: String,
    /// The same on every gateway, and different for another process at the address.
    identity: u64,
    /// Tells this pod from earlier ones in the same slot.
    serial: u64,
    presence: Presence,
    last_output: Option<Micros>,
    /// When the newest of the requests that it has served was sent. `None` if it has been out of reach since.
    last_served_dispatch: Option<Micros>,
    /// There is at least one.
    ranks: Vec<Rank>,
    /// The numbers of the last dispatch, and of the last generation, that had it as first choice. Were they one, a
    /// health check between any two generations would send them all to one pod of two.
    last_dispatch: u64,
    last_generation: u64,
}

impl Pod {
    pub fn new(endpoint: &Endpoint, serial: u64, index: &mut Index) -> Self {
        let server = Server::default();
        Self {
            spec: Spec::default(),
            health: Health::default(),
            speed: Speed::default(),
            series: Series::new(serial),
            flows: Flows::default(),
            address: endpoint.address.clone(),
            identity: Self::identity_of(endpoint),
            serial,
            presence: Presence::New,
            last_output: None,
            last_served_dispatch: None,
            ranks: vec![Rank::new(0, index.add_cache(), server.capacity_tokens)],
            server,
            last_dispatch: 0,
            last_generation: 0,
        }
    }

    pub fn state(&self, moment: Moment) -> PodState {
        let by_requests = self.health.state(moment, self.requests());
        if let Some(why) = self.absence(moment.now) {
            PodState::Absent { why, is_failing: matches!(by_requests, PodState::Failing { .. }) }
        } else if self.presence == Presence::Untried && by_requests == PodState::Ok {
            PodState::Untried
        } else {
            by_requests
        }
    }

    /// What scrapes add to its state. A pod that answers clients is there, even if it does not answer the controller.
    pub fn absence(&self, now: Micros) -> Option<Absence> {
        let Presence::Absent { why, since } = self.presence else { return None };
        let is_flowing = self.last_output.is_some_and(|at| now < at + OUTPUT_OVERRULES_FOR);
        let is_overruled = is_flowing || self.last_served_dispatch > Some(since);
        (why != Absence::NoAnswer || !is_overruled).then_some(why)
    }

    /// Since when it has answered neither the controller nor any request.
    pub fn silent_since(&self, now: Micros) -> Option<Micros> {
        let Presence::Absent { since, .. } = self.presence else { return None };
        (self.absence(now) == Some(Absence::NoAnswer)).then_some(since.max(self.last_output.unwrap_or(0)))
    }

    pub fn poll_report(&mut self, moment: Moment, pool: &str, scope: ReportScope) -> Option<Report> {
        let levels = Levels {
            in_flight: self.ranks.iter().map(Rank::own_in_flight).sum(),
            condition: Some(self.condition(moment)),
            flows: self.flows.take(|_| true),
            ..Levels::default()
        };
        self.series.poll(pool, || Subject::Endpoint(self.address.clone()), levels, scope)
    }

    /// Its state and speed, for status.
    fn condition(&self, moment: Moment) -> Condition {
        let state = self.state(moment);
        let (name, reason) = match self.health.refusal() {
            Some(refusal) if state.name() < EndpointState::Refusing => (EndpointState::Refusing, refusal),
            _ => (state.name(), state.reason()),
        };
        Condition {
            state: Some(name.into()),
            reason,
            prefill_tokens_per_second: self.speed.learned().map_or(0.0, model_engine::invert) as f32,
            output_tokens_per_second: self.speed.output_tokens_per_second().unwrap_or(0.0) as f32,
        }
    }

    pub fn identity_of(endpoint: &Endpoint) -> u64 {
        mix(xxh3_64(endpoint.address.as_bytes()), endpoint.instance)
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

    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    pub fn ranks_mut(&mut self) -> &mut [Rank] {
        &mut self.ranks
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

    pub fn requests(&self) -> u32 {
        self.ranks.iter().fold(0, |sum, rank| sum.saturating_add(rank.requests()))
    }

    /// Whether it can exchange KV with a pod of this revision. A pod without one pairs with any.
    pub fn pairs_with(&self, revision: Option<u64>) -> bool {
        self.spec.revision.is_none() || revision.is_none() || self.spec.revision == revision
    }

    /// The number of the last dispatch of this kind that had it as first choice.
    pub fn last_turn(&self, is_auxiliary: bool) -> u64 {
        if is_auxiliary { self.last_dispatch } else { self.last_generation }
    }

    /// When its responses or its metrics last showed that it was working.
    pub fn last_work(&self) -> Option<Micros> {
        self.last_output.max(self.server.last_progress)
    }

    /// When output last came from it.
    pub fn last_output(&self) -> Option<Micros> {
        self.last_output
    }

    pub fn handle_output(&mut self, now: Micros) {
        self.last_output = Some(now);
    }

    /// A request for `model` that was sent at `sent_at` has got as far as `proof`.
    pub fn handle_success(&mut self, moment: Moment, sent_at: Micros, model: &str, proof: Proof) {
        if proof >= Proof::Token {
            self.handle_output(moment.now);
        }
        self.last_served_dispatch = self.last_served_dispatch.max(Some(sent_at));
        self.health.handle_success(moment, sent_at, model, proof);
    }

    pub fn handle_failure(&mut self, moment: Moment, mark: Mark) {
        if matches!(
            mark.cause.kind(),
            OutcomeKind::Unreachable | OutcomeKind::PassedOver | OutcomeKind::Stalled
        ) {
            self.last_served_dispatch = None;
        }
        self.health.add_mark(moment, mark);
    }

    /// A request is being sent to it, by any gateway.
    pub fn handle_dispatch(&mut self, moment: Moment) {
        self.health.handle_dispatch(moment, self.requests());
    }

    /// This gateway is sending it `pick`, as the pool's dispatch number `turn`.
    pub fn take_turn(&mut self, pick: &Pick, turn: u64) {
        self.last_dispatch = turn;
        if !pick.is_auxiliary {
            self.last_generation = turn;
        }
    }

    pub fn handle_scrape(&mut self, now: Micros, load: &Load, ranks: Ranks, index: &mut Index) {
        let was_absent = self.presence.was_last_seen_absent();
        self.presence = self.presence.after_scrape(now, load);
        if was_absent && !self.presence.was_last_seen_absent() {
            self.health.handle_return();
        }
        let has_restarted = self.server.handle_scrape(load);
        if self.set_gauges(now, load, ranks, index) {
            self.server.handle_new_reading(now, load);
        }
        if has_restarted {
            for rank in &mut self.ranks {
                rank.slots = Default::default();
            }
        }
        // vLLM drops its KV cache when it goes to sleep.
        if has_restarted || self.absence(now) == Some(Absence::Asleep) || !self.server.keeps_prefixes {
            for rank in &self.ranks {
                index.forget(rank.cache());
            }
        }
    }

    /// Scrapes are coming, so a pod that has had none may not be there at all.
    pub fn await_first_scrape(&mut self) {
        if self.presence == Presence::New {
            self.presence = Presence::Untried;
        }
    }

    /// With no scrapes to say when an absent pod is back, requests have to find that out.
    pub fn handle_end_of_scrapes(&mut self, moment: Moment) {
        let has_shown_no_life = self.presence == Presence::Untried && self.last_output.is_none();
        let proof_needed = match self.absence(moment.now) {
            Some(Absence::Asleep) => Some(Proof::Token),
            Some(_) => Some(Proof::Answer),
            None => has_shown_no_life.then_some(Proof::Answer),
        };
        if let Some(proof) = proof_needed {
            self.health.presume_failing(moment, proof);
        }
        self.presence = Presence::Unknown { was_absent: proof_needed.is_some() };
        for rank in &mut self.ranks {
            rank.gauges.forget();
        }
    }

    /// Returns whether `load` is a new reading.
    fn set_gauges(&mut self, now: Micros, load: &Load, ranks: Ranks, index: &mut Index) -> bool {
        let together = [RankLoad { waiting: load.waiting, running: load.running, kv_usage: load.kv_usage }];
        let readings = match load.scrape() {
            Scrape::Fresh if ranks == Ranks::Apart && (2..=MAX_RANKS).contains(&load.ranks.len()) => {
                &load.ranks[..]
            }
            Scrape::Fresh => &together,
            _ => &[],
        };
        if !readings.is_empty() {
            self.set_rank_count(readings.len(), index);
        }
        let capacity_tokens = (self.server.capacity_tokens / self.ranks.len() as u64).max(1);
        let mut is_new = false;
        for (number, rank) in self.ranks.iter_mut().enumerate() {
            rank.capacity_tokens = capacity_tokens;
            is_new |= rank.set_gauges(now, load.reading, readings.get(number));
        }
        is_new
    }

    fn set_rank_count(&mut self, count: usize, index: &mut Index) {
        for rank in self.ranks.drain(count.min(self.ranks.len())..) {
            index.remove_cache(rank.cache());
        }
        for number in self.ranks.len()..count {
            self.ranks.push(Rank::new(number as u32, index.add_cache(), 1));
        }
    }
}
