//! One pool in the Router: its pods, and one part for each thing that is known of them together.

mod contention;
mod typical;
mod view;

use std::sync::Arc;

use fastrand::Rng;
use podpick_wire::config::PoolConfig;
use podpick_wire::routing::PoolSettings;
use podpick_wire::state::{Endpoint, Load};
use rustc_hash::FxHashMap;
use slab::Slab;
use xxhash_rust::xxh3::xxh3_64;

use self::contention::Contention;
use self::typical::Requests;
pub use self::view::View;
use crate::admission::lanes::Lanes;
use crate::admission::residents::Residents;
use crate::cache::calibration::Calibration;
use crate::cache::{Capacity, Index};
use crate::catalog::Catalogs;
use crate::event::Pick;
use crate::learned::Fading;
use crate::ledger::tally::Tally;
use crate::ledger::waits::Waits;
use crate::pod::adapters::Room;
use crate::pod::health::{Asker, Evidence, Mark, Moment, Sender, Turns};
use crate::pod::slots::PoolShown;
use crate::pod::{Pod, Rank, Ranks, Spec, Typical, model_engine, speed};
use crate::{Micros, seconds};

/// The public fields are parts that guard their own data.
#[derive(Default)]
pub struct Pool {
    /// By slot, which names a pod for as long as it is in the pool.
    pub pods: Slab<Pod>,
    pub catalogs: Arc<Catalogs>,
    pub index: Index,
    pub calibration: Calibration,
    pub lanes: Lanes,
    pub residents: Residents,
    pub requests: Requests,
    pub contention: Contention,
    pub waits: Waits,
    pub tally: Tally,
    /// What the pool's owner has set. Each lane has that merged with a plugin_config.
    pub owners_settings: PoolConfig,
    /// Empty outside Kubernetes.
    pub namespace: String,
    /// It gets only the requests that other pools pass on to it.
    pub is_only_fallback: bool,
    /// Its last request passed no gate.
    pub lacks_gate: bool,
    /// A response on Anthropic's API has counted cached tokens, so one that does not has had none.
    pub tells_hits_on_messages: bool,
    /// Tells this pool from an earlier one of the same id.
    serial: u64,
    /// Keeps its sessions apart from those of other pools.
    salt: u64,
    /// By address.
    slots: FxHashMap<String, usize>,
    /// The slots in the state's order.
    order: Vec<usize>,
    /// The pool is no longer in the state, and goes at this time.
    retired_until: Option<Micros>,
    /// When [`Self::refresh`] last ran.
    refreshed_at: Option<Micros>,
    /// The lowest context limit among its pods, if they differ.
    least_context: Option<u32>,
    /// The requests that have been sent to a pod.
    dispatches: u64,
    /// The requests that have come, whatever became of them.
    turns: Turns,
    /// The blocks that the index may hold for each pod.
    max_blocks_per_pod: usize,
    has_lora: bool,
    /// Some pod's adapters may be waiting for each other's room.
    has_competing_adapters: bool,
    /// Some pod may have a mark. While none has, a request need not look at each pod's.
    has_marks: bool,
}

impl Pool {
    pub fn new(id: &str, serial: u64) -> Self {
        Self { serial, salt: xxh3_64(id.as_bytes()), tally: Tally::new(serial), ..Self::default() }
    }

    pub fn set_members(&mut self, endpoints: &[Endpoint], max_blocks_per_pod: usize, rng: &mut Rng) {
        let mut before = std::mem::take(&mut self.slots);
        self.order.clear();
        for (place, endpoint) in endpoints.iter().enumerate() {
            let is_same = |pod: &Pod| pod.identity() == Pod::identity_of(endpoint);
            let slot = match before.get(&endpoint.address) {
                Some(&slot) if self.pods.get(slot).is_some_and(is_same) => {
                    before.remove(&endpoint.address);
                    slot
                }
                _ => self.pods.insert(Pod::new(endpoint, rng.u64(..), &mut self.index)),
            };
            if let Some(pod) = self.pods.get_mut(slot) {
                pod.spec =
                    Spec::new(endpoint, self.catalogs.of_endpoint(place), &self.lanes.own.settings.selector);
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
        self.lanes.clear();
    }

    pub fn handle_scrapes(&mut self, now: Micros, loads: &[Load]) {
        // The sidecar would pass a rank's number on to the prefill pod, which may have no such rank.
        let splits = self.pods.iter().any(|(_, pod)| pod.spec.role.prefill);
        let names_ranks = !splits && self.lanes.iter().any(|(_, lane)| lane.settings.names_ranks());
        let ranks = if names_ranks { Ranks::Apart } else { Ranks::Together };
        for (&slot, load) in self.order.iter().zip(loads) {
            if let Some(pod) = self.pods.get_mut(slot) {
                pod.handle_scrape(now, load, ranks, &mut self.index);
            }
        }
        self.refresh_slots(now);
        self.has_lora = self.pods.iter().any(|(_, pod)| pod.server.adapters.are_known());
        self.has_competing_adapters =
            self.pods.iter().any(|(_, pod)| self.adapter_room(pod) == Room::Contested);
        let limits = || self.pods.iter().map(|(_, pod)| pod.server.context_tokens);
        self.least_context = limits().min().filter(|&least| Some(least) != limits().max());
    }

    pub fn handle_end_of_scrapes(&mut self, now: Micros) {
        let moment = self.moment(now, Asker::Stranger);
        for (_, pod) in &mut self.pods {
            pod.handle_end_of_scrapes(moment);
        }
    }

    /// A request has come for the pool.
    pub fn count_turn(&mut self, is_auxiliary: bool) {
        self.turns.all += 1;
        self.turns.generations += u64::from(!is_auxiliary);
    }

    /// A request is being sent to a pod. Returns its number.
    pub fn count_dispatch(&mut self, now: Micros, is_own: bool) -> u64 {
        self.contention.handle_dispatch(now, is_own);
        self.dispatches += 1;
        self.dispatches
    }

    /// A request that tests whether the first pod on its list is still full tests the others too, if it is turned away.
    /// A trial for each of them would only fail more requests.
    pub fn share_trial(&mut self, now: Micros, pick: &Pick, list: &[String]) {
        let moment = self.moment(now, Asker::Request(pick));
        let Some((first, others)) = list.split_first().filter(|_| self.has_marks) else { return };
        if self.pod(first).is_some_and(|pod| pod.health.is_room_in_question(moment, pod.requests())) {
            for address in others {
                if let Some(pod) = self.pod_mut(address) {
                    pod.health.postpone_trial_of_room(moment);
                }
            }
        }
    }

    pub fn moment<'a>(&self, now: Micros, asker: Asker<'a>) -> Moment<'a> {
        Moment { now, turns: self.turns, round: self.pods.len() as u64, asker }
    }

    /// Holds a failure against the pod in `slot`.
    pub fn add_mark(&mut self, now: Micros, slot: usize, mark: Mark) {
        let moment = self.moment(now, Asker::Stranger);
        if let Some(pod) = self.pods.get_mut(slot) {
            pod.handle_failure(moment, mark);
            self.has_marks = true;
        }
    }

    /// The pod in `slot` has served `sender`, which speaks against the other pods that have failed that client.
    pub fn handle_client_served(&mut self, slot: usize, sender: Sender) {
        if self.has_marks {
            for (_, pod) in self.pods.iter_mut().filter(|(other, _)| *other != slot) {
                pod.health.weigh(sender, 0, Evidence::ClientServed);
            }
        }
    }

    /// Updates what is too slow to work out on every pick.
    pub fn refresh(&mut self, now: Micros) {
        let span = self.refreshed_at.replace(now).map_or(0, |before| now.saturating_sub(before));
        let fading = Fading::over(span);
        let running: f64 = self.ranks().map(|rank| f64::from(rank.running())).sum();
        self.requests.refresh(fading, running * seconds(span));
        self.index.refresh(now, fading);
        self.calibration.fade(fading);
        self.residents.fade(fading);
        self.residents.demand.pass_time(span, self.full_share());
        self.contention.fade(fading);
        self.waits.fade(fading);
        for (_, pod) in &mut self.pods {
            pod.speed.fade(fading);
        }
        self.refresh_slowdowns();
        self.refresh_slots(now);
        self.lanes.tidy(now);
        let moment = self.moment(now, Asker::Stranger);
        for (_, pod) in &mut self.pods {
            pod.health.forget_old(moment);
        }
        self.has_marks = self.pods.iter().any(|(_, pod)| pod.health.marks().next().is_some());
        // Requests that wait must not keep a resting pod from its next trial.
        if self.lanes.waiting() > 0 {
            self.count_turn(false);
        }
    }

    pub fn slot(&self, address: &str) -> Option<usize> {
        self.slots.get(address).copied()
    }

    pub fn pod(&self, address: &str) -> Option<&Pod> {
        self.pods.get(self.slot(address)?)
    }

    pub fn pod_mut(&mut self, address: &str) -> Option<&mut Pod> {
        self.pods.get_mut(self.slot(address)?)
    }

    pub fn ranks(&self) -> impl Iterator<Item = &Rank> {
        self.pods.iter().flat_map(|(_, pod)| pod.ranks())
    }

    pub fn pods_in_order(&self) -> impl Iterator<Item = &Pod> {
        self.order.iter().filter_map(|&slot| self.pods.get(slot))
    }

    /// The size of a pod's offload tier, by the settings or its metrics. `None` if that has to be learned.
    pub fn offload_tokens(&self, pod: &Pod) -> Option<u64> {
        self.settings().offload_tokens.or(pod.server.offload_tokens)
    }

    /// What the cache of each of a pod's ranks may hold, in bytes of prompt.
    pub fn capacity(&self, pod: &Pod) -> Capacity {
        let (ranks, on_gpu) = (pod.ranks().len(), pod.server.capacity_tokens);
        let in_all =
            self.offload_tokens(pod).unwrap_or((on_gpu as f64 * self.index.learned_multiple()) as u64);
        Capacity {
            gpu_bytes: self.calibration.bytes(on_gpu) / ranks as u64,
            total_bytes: self.calibration.bytes(in_all.max(on_gpu)) / ranks as u64,
            blocks: self.max_blocks_per_pod / ranks,
        }
    }

    /// Those of the Router's own config. What is learned of pods goes by these in every lane.
    pub fn settings(&self) -> &PoolSettings {
        &self.lanes.own.settings
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn salt(&self) -> u64 {
        self.salt
    }

    pub fn typical(&self) -> Typical {
        self.requests.typical()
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

    /// Whether the adapters that a pod lists fit in it together.
    fn adapter_room(&self, pod: &Pod) -> Room {
        let has_gauges = pod.ranks().iter().any(|rank| rank.gauges.are_known());
        pod.server.adapters.room(self.catalogs.adapter_count(pod.spec.catalog), has_gauges)
    }

    /// The share of the ranks on which a new request would have to queue. That is all of them while requests wait here.
    fn full_share(&self) -> f64 {
        if self.lanes.queued().next().is_some() {
            return 1.0;
        }
        self.ranks().filter(|rank| !rank.starts_at_once()).count() as f64 / self.ranks().count().max(1) as f64
    }

    fn refresh_slots(&mut self, now: Micros) {
        let shown = PoolShown::of(self.ranks().map(|rank| &rank.slots));
        for rank in self.pods.iter_mut().flat_map(|(_, pod)| pod.ranks_mut()) {
            rank.slots.refresh(now, shown);
        }
    }

    fn refresh_slowdowns(&mut self) {
        let configured =
            self.settings().prefill_tokens_per_second.map(|speed| model_engine::invert(speed.into()));
        let usual = speed::Usual::of(self.pods.iter().map(|(_, pod)| &pod.speed), configured);
        for (_, pod) in &mut self.pods {
            pod.speed.set_usual(usual);
        }
        let ranks = self.ranks().count();
        self.residents.demand.set_pool(usual.best_estimate(), ranks);
    }
}
