//! One pool in the Router: its pods, their prefix index, and the ranking of them for a request.

use fastrand::Rng;
use podpick_wire::state::{Endpoint, Load};
use podpick_wire::stream::{PodCache, Report};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::cost;
use super::index::{Index, Pins};
use super::pod::{Pod, Typical};
use crate::event::{Attribution, Pick};
use crate::local::{PoolPressures, UNHEALTHY};
use crate::prompt::BYTES_PER_TOKEN;
use crate::{Micros, SECOND};

/// Even a request with no prompt keeps a pod a little busy.
const MIN_TOKENS: f64 = 8.0;

/// What one request adds to one pod.
pub(super) struct Charge {
    slot: usize,
    serial: u64,
    tokens: u64,
    /// Zero once the prefill is over.
    prefill: Micros,
    /// For a response that does not show its first token, when that should be ready.
    presumed_first_token: Option<Micros>,
    pins: Pins,
}

impl Charge {
    pub fn is_presumed_decoding(&self, now: Micros) -> bool {
        self.prefill > 0 && self.presumed_first_token.is_some_and(|at| at <= now)
    }
}

#[derive(Default)]
pub(super) struct Pool {
    pods: Slab<Pod>,
    slots: FxHashMap<String, usize>,
    /// The slots in the state's order.
    order: Vec<usize>,
    index: Index,
    typical: Typical,
    turns: u64,
    /// The age at which evicting a block is taken to lose nothing.
    stale_age: Micros,
}

impl Pool {
    pub fn set_members(&mut self, endpoints: &[Endpoint], max_blocks_per_pod: usize, rng: &mut Rng) {
        let mut before = std::mem::take(&mut self.slots);
        self.order.clear();
        for endpoint in endpoints {
            let kept = before.get(&endpoint.address).and_then(|&slot| Some((slot, self.pods.get_mut(slot)?)));
            let slot = match kept.filter(|(_, pod)| pod.spec.instance == endpoint.instance) {
                Some((slot, pod)) => {
                    pod.spec.clone_from(endpoint);
                    before.remove(&endpoint.address);
                    slot
                }
                None => self.pods.insert(Pod::new(endpoint.clone(), rng.u64(..))),
            };
            self.slots.insert(endpoint.address.clone(), slot);
            self.order.push(slot);
        }
        for slot in before.into_values() {
            self.pods.try_remove(slot);
            self.index.forget(slot);
        }
        self.index.max_blocks_per_pod = max_blocks_per_pod;
    }

    pub fn set_loads(&mut self, loads: &[Load]) {
        for (&slot, load) in self.order.iter().zip(loads) {
            if let Some(pod) = self.pods.get_mut(slot) {
                pod.set_load(load);
                // A new controller counts from zero again, which is no restart.
                if pod.restarts.replace(load.restarts).is_some_and(|before| load.restarts > before) {
                    self.index.forget(slot);
                }
            }
        }
    }

    pub fn forget_loads(&mut self, now: Micros) {
        self.pods.iter_mut().for_each(|(_, pod)| pod.forget_load(now));
    }

    /// Updates what is too slow to work out on every pick.
    pub fn refresh(&mut self, now: Micros) {
        let mut ages: Vec<_> =
            self.order.iter().filter_map(|&slot| self.index.eviction_age(now, slot)).collect();
        ages.sort_unstable();
        // One pod with an ancient block should not make all the others look fresh.
        let cap = ages.get(ages.len() / 2).map_or(0, |median| median.saturating_mul(2));
        self.stale_age = ages.last().map_or(0, |&oldest| oldest.min(cap));
    }

    /// The best pods for `pick`, best first.
    pub fn rank(&self, now: Micros, pick: &Pick) -> Vec<String> {
        let found = self.index.find(&pick.prompt, self.pods.capacity());
        let all_silent = self.pods.iter().all(|(_, pod)| pod.silent);
        let wanted = pick.max_endpoints as usize;
        let mut best = Vec::with_capacity(wanted.min(self.pods.len()) + 1);
        for (slot, pod) in self.pods.iter().filter(|(_, pod)| all_silent || !pod.silent) {
            let cached = found.cached_bytes(slot);
            // An idle pod takes a copy of a popular prefix for free, and ahead of pods that have one.
            let copies = pod.requests() == 0 && cached < found.popular_bytes;
            let counted = if copies { found.popular_bytes } else { cached };
            let (tokens, uncached) = token_counts(pod, pick, counted);
            let standing = pod.standing(now, self.typical, self.eviction_loss(now, slot));
            let cost = cost::cost(standing, cost::prefill(tokens, uncached));
            // Costs are never negative, and such floats sort as their bits do.
            let key = (pod.health.is_demoted(now), cost.to_bits(), !copies, pod.last_turn, pod.serial);
            let place = best.partition_point(|(better, _)| *better < key);
            if place < wanted {
                best.insert(place, (key, pod));
                best.truncate(wanted);
            }
        }
        best.into_iter().map(|(_, pod)| pod.spec.address.clone()).collect()
    }

    /// Returns `None` if the pool has no such pod.
    pub fn charge(&mut self, now: Micros, address: &str, pick: &Pick) -> Option<Charge> {
        let slot = *self.slots.get(address)?;
        let pod = self.pods.get_mut(slot)?;
        let (pins, cached) = self.index.pin(slot, &pick.prompt);
        let (tokens, uncached) = token_counts(pod, pick, cached);
        let seconds = cost::prefill(tokens, uncached);
        self.turns += 1;
        let rate = 1.0 / self.turns.min(50) as f64;
        self.typical.tokens += (tokens - self.typical.tokens) * rate;
        self.typical.prefill += (seconds - self.typical.prefill) * rate;

        let (tokens, prefill) = (tokens as u64, (seconds * SECOND as f64) as Micros);
        pod.last_turn = self.turns;
        pod.health.handle_dispatch(now);
        let first_token = pod.admit(now, tokens, prefill);
        let presumed_first_token = (!pick.stream).then_some(first_token);
        Some(Charge { slot, serial: pod.serial, tokens, prefill, presumed_first_token, pins })
    }

    pub fn address_of(&self, charge: &Charge) -> Option<&str> {
        self.pods
            .get(charge.slot)
            .filter(|pod| pod.serial == charge.serial)
            .map(|pod| pod.spec.address.as_str())
    }

    pub fn count_failure(&mut self, now: Micros, address: &str) {
        if let Some(pod) = self.slots.get(address).and_then(|&slot| self.pods.get_mut(slot)) {
            pod.counters.failed += 1;
            pod.health.handle_failure(now);
            pod.dirty = true;
        }
    }

    pub fn count_served(&mut self, charge: &Charge, attribution: &Attribution) {
        let Some(pod) = charged_pod(&mut self.pods, charge) else { return };
        pod.counters.served += 1;
        pod.counters.fallbacks += u64::from(attribution.fallback);
        pod.health.handle_success();
        pod.dirty = true;
        if attribution.accepted {
            self.index.confirm(&charge.pins, pod.capacity_bytes());
        }
    }

    pub fn end_prefill(&mut self, now: Micros, charge: &mut Charge) {
        if let Some(pod) = charged_pod(&mut self.pods, charge).filter(|_| charge.prefill > 0) {
            pod.end_prefill(now, charge.prefill);
        }
        charge.prefill = 0;
    }

    pub fn release(&mut self, now: Micros, mut charge: Charge) {
        self.end_prefill(now, &mut charge);
        if let Some(pod) = charged_pod(&mut self.pods, &charge) {
            pod.dismiss(charge.tokens);
            self.index.unpin(now, charge.pins);
        }
    }

    pub fn poll_reports(&mut self, id: &str, all: bool) -> Vec<Report> {
        let changed = self
            .pods
            .iter_mut()
            .filter_map(|(_, pod)| (std::mem::take(&mut pod.dirty) || all).then_some(pod));
        changed
            .map(|pod| Report {
                pool: id.to_owned(),
                address: pod.spec.address.clone(),
                in_flight: pod.in_flight,
                failing: pod.health.is_failing(),
                counters: pod.counters,
                series: pod.serial,
            })
            .collect()
    }

    pub fn export_caches(&self, id: &str, blocks_per_pod: usize) -> impl Iterator<Item = PodCache> {
        self.pods.iter().map(move |(slot, pod)| {
            let (hashes, sizes) = self.index.export(slot).take(blocks_per_pod).unzip();
            PodCache {
                pool: id.to_owned(),
                address: pod.spec.address.clone(),
                instance: pod.spec.instance,
                hashes,
                sizes,
            }
        })
    }

    pub fn import_cache(&mut self, cache: PodCache) {
        let Some(&slot) = self.slots.get(&cache.address) else { return };
        if let Some(pod) = self.pods.get(slot).filter(|pod| pod.spec.instance == cache.instance) {
            self.index.import(slot, cache.hashes.into_iter().zip(cache.sizes), pod.capacity_bytes());
        }
    }

    pub fn pressures(&self) -> PoolPressures {
        let pressure =
            |pod: &Pod| if pod.silent || pod.health.is_failing() { UNHEALTHY } else { pod.requests() };
        PoolPressures {
            requests: self.order.iter().filter_map(|&slot| self.pods.get(slot)).map(pressure).collect(),
        }
    }

    fn eviction_loss(&self, now: Micros, slot: usize) -> f64 {
        match self.index.eviction_age(now, slot) {
            Some(age) if age < self.stale_age => 1.0 - age as f64 / self.stale_age as f64,
            _ => 0.0,
        }
    }
}

/// The pod that `charge` was made to, unless it has left the pool since.
fn charged_pod<'a>(pods: &'a mut Slab<Pod>, charge: &Charge) -> Option<&'a mut Pod> {
    pods.get_mut(charge.slot).filter(|pod| pod.serial == charge.serial)
}

/// A prompt's tokens, and those of them that are not among its first `cached` bytes.
fn token_counts(pod: &Pod, pick: &Pick, cached: u32) -> (f64, f64) {
    let in_tokens = |bytes: u32| f64::from(bytes) / f64::from(BYTES_PER_TOKEN);
    // The pod will turn down a prompt that it has no room for, not spend an hour on it.
    let tokens = in_tokens(pick.prompt.bytes).min(pod.capacity_tokens as f64).max(MIN_TOKENS);
    (tokens, (tokens - in_tokens(cached)).max(0.0))
}

#[cfg(test)]
impl Pool {
    pub fn blocks(&self) -> usize {
        self.index.blocks()
    }
}
