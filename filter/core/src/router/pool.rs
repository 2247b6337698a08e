//! One pool in the Router: its pods, their prefix index, and what it has learned of its traffic.

use std::sync::Arc;

use fastrand::Rng;
use podpick_wire::routing::Routing;
use podpick_wire::state::{Endpoint, Load};
use podpick_wire::stream::{Report, Subject};
use prost::Message;
use rustc_hash::FxHashMap;
use slab::Slab;
use xxhash_rust::xxh3::xxh3_64;

use super::health::{self, Failure, Moment, Proof, Trails, Turns};
use super::index::Index;
use super::lanes::Lane;
use super::pod::{Pod, Typical};
use super::queue::Queue;
use super::speed;
use super::tally::{Levels, Tally};
use super::waits::Waits;
use crate::Micros;
use crate::catalog::Catalogs;
use crate::eligibility::Role;
use crate::event::Pick;
use crate::local::{PoolPressures, UNHEALTHY};
use crate::prompt::{BYTES_PER_TOKEN, Prompt, mix};

/// Even a request with no prompt keeps a pod a little busy.
const MIN_TOKENS: f64 = 8.0;
/// Further models of a pool are counted together, under [`OTHER_MODELS`].
const MAX_MODELS: usize = 100;
const OTHER_MODELS: &str = "other";
/// The typical request is the mean of about this many of the latest.
const TYPICAL_SAMPLES: u64 = 50;

/// The blocks that a pod is believed to have, most recently used first.
#[derive(Clone, PartialEq, Message)]
pub(super) struct PodCache {
    #[prost(string, tag = "1")]
    pub pool: String,
    #[prost(string, tag = "2")]
    address: String,
    #[prost(fixed64, tag = "3")]
    identity: u64,
    #[prost(fixed64, repeated, tag = "4")]
    hashes: Vec<u64>,
    #[prost(uint32, repeated, tag = "5")]
    sizes: Vec<u32>,
}

pub(super) struct Pool {
    pub settings: Routing,
    /// Keeps its sessions apart from those of other pools.
    pub salt: u64,
    pub pods: Slab<Pod>,
    slots: FxHashMap<String, usize>,
    /// The slots in the state's order.
    order: Vec<usize>,
    pub index: Index,
    pub queue: Queue,
    /// Other settings, under which requests are waiting.
    pub lanes: Vec<Lane>,
    /// The queue lets nothing go before this.
    pub opens_at: Micros,
    /// It is no longer in the state, and goes at this time.
    pub retired_until: Option<Micros>,
    pub typical: Typical,
    pub waits: Waits,
    /// The requests that have been sent to a pod.
    dispatches: u64,
    /// The requests that have come, whatever became of them.
    turns: Turns,
    pub trails: Trails,
    pub catalogs: Arc<Catalogs>,
    /// Some response has counted more than 0 cached tokens.
    pub reports_cache_hits: bool,
    pub has_lora: bool,
    /// The age at which evicting a block is taken to lose nothing.
    pub stale_age: Micros,
    /// Decaying sums of the bytes of prompts, and of their tokens as the pods counted them.
    calibration: (f64, f64),
    pub tokens_per_byte: f64,
    pub tally: Tally,
    series: u64,
    models: FxHashMap<String, Tally>,
}

impl Pool {
    pub fn new(id: &str, settings: Routing, rng: &mut Rng) -> Self {
        let series = rng.u64(..);
        Self {
            settings,
            salt: xxh3_64(id.as_bytes()),
            pods: Slab::new(),
            slots: FxHashMap::default(),
            order: Vec::new(),
            index: Index::default(),
            queue: Queue::default(),
            lanes: Vec::new(),
            opens_at: 0,
            retired_until: None,
            typical: Typical::default(),
            waits: Waits::default(),
            dispatches: 0,
            turns: Turns::default(),
            trails: Trails::default(),
            catalogs: Arc::default(),
            reports_cache_hits: false,
            has_lora: false,
            stale_age: 0,
            calibration: (100.0 * f64::from(BYTES_PER_TOKEN), 100.0),
            tokens_per_byte: 1.0 / f64::from(BYTES_PER_TOKEN),
            tally: Tally::new(series),
            series,
            models: FxHashMap::default(),
        }
    }

    pub fn set_members(
        &mut self,
        endpoints: &[Endpoint],
        catalogs: Arc<Catalogs>,
        max_blocks_per_pod: usize,
        rng: &mut Rng,
    ) {
        self.catalogs = catalogs;
        let mut before = std::mem::take(&mut self.slots);
        self.order.clear();
        for endpoint in endpoints {
            let is_same = |slot: &usize| {
                self.pods.get(*slot).is_some_and(|pod| pod.identity == Pod::identity_of(endpoint))
            };
            let kept = before
                .get(&endpoint.address)
                .is_some_and(is_same)
                .then(|| before.remove(&endpoint.address))
                .flatten();
            let slot = kept.unwrap_or_else(|| self.pods.insert(Pod::new(endpoint, rng.u64(..))));
            if let Some(pod) = self.pods.get_mut(slot) {
                pod.is_cordoned = endpoint.cordoned;
                pod.labels.clone_from(&endpoint.labels);
                pod.role = Role::of(&pod.labels, &self.settings.selector);
                pod.catalog = self.catalogs.of_endpoint(self.order.len());
            }
            self.slots.insert(endpoint.address.clone(), slot);
            self.order.push(slot);
        }
        for slot in before.into_values() {
            self.pods.try_remove(slot);
            self.index.forget(slot);
        }
        self.index.max_blocks_per_pod = max_blocks_per_pod;
        self.refresh_slowdowns();
    }

    pub fn retire(&mut self, until: Micros) {
        self.retired_until.get_or_insert(until);
        self.queue = Queue::default();
        self.lanes.clear();
    }

    pub fn set_loads(&mut self, now: Micros, loads: &[Load]) {
        for (&slot, load) in self.order.iter().zip(loads) {
            if self.pods.get_mut(slot).is_some_and(|pod| pod.set_load(now, load)) {
                self.index.forget(slot);
            }
        }
        self.has_lora = self.pods.iter().any(|(_, pod)| pod.adapters.are_known());
    }

    pub fn forget_loads(&mut self, now: Micros) {
        let moment = self.moment(now, false);
        for (_, pod) in &mut self.pods {
            pod.forget_load(moment);
        }
    }

    /// A request has come for the pool.
    pub fn count_turn(&mut self, is_auxiliary: bool) {
        self.turns.all += 1;
        self.turns.generations += u64::from(!is_auxiliary);
    }

    /// A request of this size is being sent to a pod. Returns its number.
    pub fn count_dispatch(&mut self, tokens: f64, prefill_seconds: f64) -> u64 {
        self.dispatches += 1;
        let weight = 1.0 / self.dispatches.min(TYPICAL_SAMPLES) as f64;
        self.typical.tokens += (tokens - self.typical.tokens) * weight;
        self.typical.prefill += (prefill_seconds - self.typical.prefill) * weight;
        self.dispatches
    }

    pub fn moment(&self, now: Micros, is_auxiliary: bool) -> Moment {
        Moment { now, turns: self.turns, round: self.pods.len() as u64, is_auxiliary }
    }

    /// Holds a failure against the pod in `slot`, unless it is plainly the request's own.
    pub fn handle_failure(&mut self, slot: usize, pick: &Pick, failure: Failure) {
        let moment = self.moment(failure.at, pick.is_auxiliary);
        let Some(pod) = self.pods.get_mut(slot) else { return };
        self.trails.handle_failure(failure.at, failure.source, pod.identity, failure.outcome);
        let failing_since = self.trails.fails_everywhere_since(failure.source);
        let serves_others = failing_since.is_some() && pod.health.last_generated() > failing_since;
        if !serves_others {
            pod.health.handle_failure(moment, &pick.model, failure, pod.requests());
        }
        self.judge(failure.at);
    }

    /// Updates what is too slow to work out on every pick.
    pub fn refresh(&mut self, now: Micros) {
        let mut ages: Vec<_> =
            self.order.iter().filter_map(|&slot| self.index.eviction_age(now, slot)).collect();
        ages.sort_unstable();
        // One pod with an ancient block should not make all the others look fresh.
        let cap = ages.get(ages.len() / 2).map_or(0, |median| median.saturating_mul(2));
        self.stale_age = ages.last().map_or(0, |&oldest| oldest.min(cap));
        self.refresh_slowdowns();
        self.queue.tidy();
        self.trails.forget_old(now);
        for (_, pod) in &mut self.pods {
            pod.health.forget_old(now);
        }
        self.judge(now);
        // Requests that wait must not keep a resting pod from its next trial.
        if self.queued() > 0 {
            self.count_turn(false);
        }
    }

    pub fn slot(&self, address: &str) -> Option<usize> {
        self.slots.get(address).copied()
    }

    pub fn pod(&self, address: &str) -> Option<&Pod> {
        self.pods.get(self.slot(address)?)
    }

    pub fn tokens(&self, bytes: u32) -> f64 {
        f64::from(bytes) * self.tokens_per_byte
    }

    /// A prompt's tokens, and those of them that are not among its first `cached` bytes.
    pub fn token_counts(&self, pod: &Pod, pick: &Pick, cached: u32) -> (f64, f64) {
        // The pod will turn down a prompt that it has no room for, not spend an hour on it.
        let most = pod.cache.capacity_tokens as f64 * f64::from(pick.batch.max(1));
        let tokens = self.tokens(pick.prompt.bytes).min(most).max(MIN_TOKENS);
        (tokens, (tokens - self.tokens(cached)).max(0.0))
    }

    /// The size of a pod's KV cache, in bytes of prompt.
    pub fn capacity_bytes(&self, slot: usize) -> u64 {
        self.pods.get(slot).map_or(0, |pod| (pod.cache.capacity_tokens as f64 / self.tokens_per_byte) as u64)
    }

    /// Learns from a pod's own count of a prompt that we read. Short ones are mostly chat template.
    pub fn calibrate(&mut self, prompt: &Prompt, tokens: u32) {
        let (bytes, tokens) = (f64::from(prompt.bytes), f64::from(tokens));
        if !prompt.hashes.is_empty() && bytes >= 256.0 && (1.0..=16.0).contains(&(bytes / tokens)) {
            self.calibration = (self.calibration.0 * 0.98 + bytes, self.calibration.1 * 0.98 + tokens);
            self.tokens_per_byte = self.calibration.1 / self.calibration.0;
        }
    }

    /// A model gets counters once a pod has accepted it, so that clients cannot make up names.
    pub fn model_tally(&mut self, model: &str, accepted: bool) -> Option<&mut Tally> {
        if !accepted || model.is_empty() || self.models.contains_key(model) {
            return self.models.get_mut(model);
        }
        let name = if self.models.len() < MAX_MODELS { model } else { OTHER_MODELS };
        let series = mix(self.series, xxh3_64(name.as_bytes()));
        Some(self.models.entry(name.to_owned()).or_insert_with(|| Tally::new(series)))
    }

    pub fn poll_reports(&mut self, now: Micros, id: &str, all: bool) -> Vec<Report> {
        let levels =
            Levels { in_flight: self.queued() as u32, failing: self.is_saturated(now), condition: None };
        let mut reports = Vec::from_iter(self.tally.poll(id, || None, levels, all));
        for (_, pod) in &mut self.pods {
            let levels = Levels {
                in_flight: pod.own_in_flight(),
                failing: pod.health.is_failing(),
                condition: Some(pod.condition(now)),
            };
            reports.extend(pod.tally.poll(id, || Some(Subject::Endpoint(pod.address.clone())), levels, all));
        }
        for (model, tally) in &mut self.models {
            reports.extend(tally.poll(id, || Some(Subject::Model(model.clone())), Levels::default(), all));
        }
        reports
    }

    pub fn import_report(&mut self, now: Micros, report: Report) {
        let moment = self.moment(now, false);
        let tally = match &report.subject {
            None => Some(&mut self.tally),
            Some(Subject::Endpoint(address)) => {
                self.slot(address).and_then(|slot| self.pods.get_mut(slot)).map(|pod| {
                    if report.failing {
                        pod.health.presume_failing(moment, Proof::Token);
                    }
                    if let Some(condition) = &report.condition {
                        pod.speed.inherit(condition.prefill_tokens_per_second.into());
                    }
                    &mut pod.tally
                })
            }
            Some(Subject::Model(model)) => self.model_tally(model, true),
        };
        tally.into_iter().for_each(|tally| tally.continue_from(&report));
    }

    pub fn export_caches(&self, id: &str, blocks_per_pod: usize) -> impl Iterator<Item = PodCache> {
        self.pods.iter().map(move |(slot, pod)| {
            let (hashes, sizes) = self.index.export(slot).take(blocks_per_pod).unzip();
            PodCache {
                pool: id.to_owned(),
                address: pod.address.clone(),
                identity: pod.identity,
                hashes,
                sizes,
            }
        })
    }

    pub fn import_cache(&mut self, cache: PodCache) {
        let is_same = self.pod(&cache.address).is_some_and(|pod| pod.identity == cache.identity);
        if let Some(slot) = self.slot(&cache.address).filter(|_| is_same) {
            self.index.import(slot, cache.hashes.into_iter().zip(cache.sizes), self.capacity_bytes(slot));
        }
    }

    pub fn pressures(&self, now: Micros) -> PoolPressures {
        let pressure = |pod: &Pod| {
            if pod.absence(now).is_some() || pod.health.is_failing() || pod.is_untried {
                UNHEALTHY
            } else {
                pod.requests()
            }
        };
        let requests = self.order.iter().filter_map(|&slot| self.pods.get(slot)).map(pressure).collect();
        PoolPressures { requests, saturated: self.is_saturated(now) }
    }

    fn judge(&mut self, now: Micros) {
        let mut pods = Vec::with_capacity(self.pods.len());
        for (_, pod) in &mut self.pods {
            let is_present = pod.role.decode && pod.absence(now).is_none();
            pods.push((&mut pod.health, is_present));
        }
        health::judge(&mut pods, &self.trails);
    }

    fn refresh_slowdowns(&mut self) {
        let mut known: Vec<_> = self.pods.iter().filter_map(|(_, pod)| pod.speed.slowdown()).collect();
        known.sort_unstable_by(f64::total_cmp);
        let configured = self.settings.prefill_tokens_per_second.map(|speed| speed::invert(speed.into()));
        let usual = known.get(known.len() / 2).copied().or(configured).unwrap_or(1.0);
        self.pods.iter_mut().for_each(|(_, pod)| pod.slowdown = pod.speed.among(usual));
    }
}
