//! One pool in the Router: its pods, their prefix index, and what it has learned of its traffic.

mod lanes;
mod models;
mod reports;
mod room;
mod seats;

use std::sync::Arc;

use fastrand::Rng;
use podpick_wire::config::PoolConfig;
use podpick_wire::routing::{PolicyName, Routing};
use podpick_wire::state::{Endpoint, Load};
use rustc_hash::FxHashMap;
use slab::Slab;
use xxhash_rust::xxh3::xxh3_64;

use self::lanes::Lane;
use self::models::Models;

pub(super) use self::reports::{PodCache, PodHealth};
use super::calibration::Calibration;
use super::health::{self, Failure, FailureHistory, Moment, Peer, Turns};
use super::index::{Capacity, Index};
use super::pod::{Pod, Ranks, Typical};
use super::queue::Queue;
use super::residents::Residents;
use super::series::Series;
use super::speed;
use super::waits::Waits;
use crate::Micros;
use crate::catalog::Catalogs;
use crate::event::Pick;
use crate::local::{PoolLoadSummary, UNHEALTHY};
use crate::request::prompt::Prompt;

/// The typical request is the mean of about this many of the latest.
const TYPICAL_SAMPLES: u64 = 50;

/// The public fields are parts that guard their own state.
pub(super) struct Pool {
    /// By slot, which names a pod for as long as it is in the pool.
    pub pods: Slab<Pod>,
    pub index: Index,
    pub queue: Queue,
    /// The first turns of sessions that wait for room in a cache.
    pub newcomers: Queue,
    pub residents: Residents,
    pub waits: Waits,
    pub failure_history: FailureHistory,
    /// What the pool's owner has set. `settings` has that merged with the Router's own config.
    pub owners_settings: PoolConfig,
    /// Empty outside Kubernetes.
    pub namespace: String,
    settings: Routing,
    /// Keeps its sessions apart from those of other pools.
    salt: u64,
    /// By address.
    slots: FxHashMap<String, usize>,
    /// The slots in the state's order.
    order: Vec<usize>,
    /// Other settings, under which requests are waiting.
    lanes: Vec<Lane>,
    /// The queue lets nothing go before this.
    opens_at: Micros,
    /// The pool is no longer in the state, and goes at this time.
    retired_until: Option<Micros>,
    typical: Typical,
    /// The requests that have been sent to a pod.
    dispatches: u64,
    /// The requests that have come, whatever became of them.
    turns: Turns,
    /// The blocks that the index may hold for each pod.
    max_blocks_per_pod: usize,
    catalogs: Arc<Catalogs>,
    has_lora: bool,
    calibration: Calibration,
    series: Series,
    models: Models,
}

impl Pool {
    pub fn new(id: &str, settings: Routing, rng: &mut Rng) -> Self {
        let series = rng.u64(..);
        Self {
            owners_settings: PoolConfig::default(),
            namespace: String::new(),
            settings,
            salt: xxh3_64(id.as_bytes()),
            pods: Slab::new(),
            slots: FxHashMap::default(),
            order: Vec::new(),
            index: Index::default(),
            queue: Queue::default(),
            newcomers: Queue::default(),
            residents: Residents::default(),
            lanes: Vec::new(),
            opens_at: 0,
            retired_until: None,
            typical: Typical::default(),
            waits: Waits::default(),
            dispatches: 0,
            turns: Turns::default(),
            failure_history: FailureHistory::default(),
            max_blocks_per_pod: 0,
            catalogs: Arc::default(),
            has_lora: false,
            calibration: Calibration::default(),
            series: Series::new(series),
            models: Models::new(series),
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
            let slot = match before.get(&endpoint.address) {
                Some(&slot)
                    if self
                        .pods
                        .get(slot)
                        .is_some_and(|pod| pod.identity() == Pod::identity_of(endpoint)) =>
                {
                    before.remove(&endpoint.address);
                    slot
                }
                _ => self.pods.insert(Pod::new(endpoint, rng.u64(..), &mut self.index)),
            };
            if let Some(pod) = self.pods.get_mut(slot) {
                pod.set_spec(endpoint, self.catalogs.of_endpoint(self.order.len()), &self.settings.selector);
            }
            self.slots.insert(endpoint.address.clone(), slot);
            self.order.push(slot);
        }
        for pod in before.into_values().filter_map(|slot| self.pods.try_remove(slot)) {
            for rank in pod.ranks() {
                self.index.remove_cache(rank.cache());
            }
        }
        self.max_blocks_per_pod = max_blocks_per_pod;
        self.refresh_slowdowns();
    }

    pub fn retire(&mut self, until: Micros) {
        self.retired_until.get_or_insert(until);
        self.queue = Queue::default();
        self.newcomers = Queue::default();
        self.lanes.clear();
    }

    pub fn set_loads(&mut self, now: Micros, loads: &[Load]) {
        // The sidecar would pass a rank's number on to the prefill pod, which may have no such rank.
        let splits = self.pods.iter().any(|(_, pod)| pod.role().prefill);
        let names_ranks =
            self.settings.route_to_ranks && self.settings.policy != PolicyName::RoundRobin && !splits;
        let ranks = if names_ranks { Ranks::Apart } else { Ranks::Together };
        for (&slot, load) in self.order.iter().zip(loads) {
            if let Some(pod) = self.pods.get_mut(slot) {
                pod.set_load(now, load, ranks, &mut self.index);
            }
        }
        self.has_lora = self.pods.iter().any(|(_, pod)| pod.adapters().are_known());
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
    pub fn count_dispatch(&mut self, request: Typical) -> u64 {
        self.dispatches += 1;
        let weight = 1.0 / self.dispatches.min(TYPICAL_SAMPLES) as f64;
        self.typical.tokens += (request.tokens - self.typical.tokens) * weight;
        self.typical.uncached += (request.uncached - self.typical.uncached) * weight;
        self.typical.prefill += (request.prefill - self.typical.prefill) * weight;
        self.dispatches
    }

    pub fn moment(&self, now: Micros, is_auxiliary: bool) -> Moment {
        Moment { now, turns: self.turns, round: self.pods.len() as u64, is_auxiliary }
    }

    /// Holds a failure against the pod in `slot`, unless it is plainly the request's own.
    pub fn handle_failure(&mut self, slot: usize, pick: &Pick, failure: Failure) {
        let moment = self.moment(failure.at, pick.is_auxiliary);
        let Some(pod) = self.pods.get_mut(slot) else { return };
        self.failure_history.handle_failure(failure.at, failure.source, pod.identity(), failure.outcome);
        let failing_since = self.failure_history.fails_everywhere_since(failure.source);
        let serves_others = failing_since.is_some() && pod.health().last_generated() > failing_since;
        if !serves_others {
            pod.handle_failure(moment, &pick.model, failure);
        }
        self.judge(failure.at);
    }

    /// Updates what is too slow to work out on every pick.
    pub fn refresh(&mut self, now: Micros) {
        self.index.refresh(now);
        self.refresh_slowdowns();
        self.queue.tidy();
        self.newcomers.tidy();
        self.refresh_sessions(now);
        self.failure_history.forget_old(now);
        for (_, pod) in &mut self.pods {
            pod.health_mut().forget_old(now);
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
        self.calibration.tokens(bytes)
    }

    pub fn bytes(&self, tokens: u64) -> u64 {
        self.calibration.bytes(tokens)
    }

    /// The size of a pod's offload tier, by the settings or its metrics. `None` if that has to be learned.
    pub fn offload_tokens(&self, pod: &Pod) -> Option<u64> {
        self.settings.offload_tokens.or(pod.cache().offload_tokens)
    }

    /// What the cache of each of a pod's ranks may hold, in bytes of prompt.
    pub fn capacity(&self, pod: &Pod) -> Capacity {
        let (ranks, on_gpu) = (pod.ranks().len(), pod.cache().capacity_tokens);
        let in_all =
            self.offload_tokens(pod).unwrap_or((on_gpu as f64 * self.index.learned_multiple()) as u64);
        Capacity {
            gpu_bytes: self.bytes(on_gpu) / ranks as u64,
            total_bytes: self.bytes(in_all.max(on_gpu)) / ranks as u64,
            blocks: self.max_blocks_per_pod / ranks,
        }
    }

    /// Learns from a pod's own count of a prompt.
    pub fn calibrate(&mut self, prompt: &Prompt, tokens: u32) {
        self.calibration.observe(prompt, tokens);
    }

    pub fn settings(&self) -> &Routing {
        &self.settings
    }

    pub fn set_settings(&mut self, settings: Routing) {
        self.settings = settings;
    }

    pub fn salt(&self) -> u64 {
        self.salt
    }

    pub fn typical(&self) -> Typical {
        self.typical
    }

    pub fn catalogs(&self) -> &Catalogs {
        &self.catalogs
    }

    pub fn has_lora(&self) -> bool {
        self.has_lora
    }

    pub fn is_retired(&self) -> bool {
        self.retired_until.is_some()
    }

    pub fn has_expired(&self, now: Micros) -> bool {
        self.retired_until.is_some_and(|end| now >= end)
    }

    pub fn load_summary(&self, now: Micros) -> PoolLoadSummary {
        let requests = |pod: &Pod| if pod.is_unhealthy(now) { UNHEALTHY } else { pod.requests() };
        let pods = self.order.iter().filter_map(|&slot| self.pods.get(slot));
        PoolLoadSummary { requests: pods.map(requests).collect(), saturated: self.is_saturated(now) }
    }

    fn judge(&mut self, now: Micros) {
        let mut pods = Vec::with_capacity(self.pods.len());
        for (_, pod) in &mut self.pods {
            let is_present = pod.role().decode && pod.absence(now).is_none();
            pods.push(Peer { health: pod.health_mut(), is_present });
        }
        health::judge(&mut pods, &self.failure_history);
    }

    fn refresh_slowdowns(&mut self) {
        let mut known: Vec<_> = self.pods.iter().filter_map(|(_, pod)| pod.learned_slowdown()).collect();
        known.sort_unstable_by(f64::total_cmp);
        let configured = self.settings.prefill_tokens_per_second.map(|speed| speed::invert(speed.into()));
        let usual = known.get(known.len() / 2).copied().or(configured).unwrap_or(1.0);
        for (_, pod) in &mut self.pods {
            pod.set_usual_slowdown(usual);
        }
    }
}
