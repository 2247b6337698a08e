//! Takes in what the controller has scraped from a pod.

use podpick_wire::state::{Absence, Load, MAX_RANKS, RankLoad, Scrape};

use super::{Pod, Rank};
use crate::router::health::{Moment, Proof};
use crate::router::index::Index;
use crate::{MILLISECOND, Micros};

/// No KV cache is larger, so a pod that says so is broken.
const MAX_CAPACITY_TOKENS: u64 = 1 << 32;
/// A reading can be this old when it arrives. The controller sends what it has read every 50 ms.
const READING_LAG: Micros = 150 * MILLISECOND;

/// How a pod with several data-parallel ranks is modelled.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::router) enum Ranks {
    Apart,
    /// As one engine, since the engine chooses the rank.
    Together,
}

impl Pod {
    pub fn set_load(&mut self, now: Micros, load: &Load, ranks: Ranks, index: &mut Index) {
        self.is_untried = load.is_untried;
        let absence = (load.scrape() == Scrape::Silent).then(|| load.absence());
        let was_absent = std::mem::take(&mut self.was_absent_when_scrapes_ended);
        if was_absent || absence != self.absence.map(|(absence, _)| absence) {
            self.absence = absence.map(|absence| (absence, now));
            if absence.is_none() {
                self.health.handle_return();
            }
        }
        if load.capacity_tokens > 0 {
            self.cache.capacity_tokens = load.capacity_tokens.min(MAX_CAPACITY_TOKENS);
        }
        if self.set_gauges(load, ranks, index) {
            self.read_details(now, load);
        }
        // A new controller counts from zero again, which is no restart.
        let has_restarted = self.restarts.replace(load.restarts).is_some_and(|before| load.restarts > before);
        // vLLM drops its KV cache when it goes to sleep.
        if has_restarted || absence == Some(Absence::Asleep) || !self.cache.keeps_prefixes {
            for rank in &self.ranks {
                index.forget(rank.cache());
            }
        }
    }

    /// Scrapes are coming, so one that has had none is new, and may not be there at all.
    pub fn await_first_scrape(&mut self) {
        self.is_untried |= self.restarts.is_none();
    }

    /// With no scrapes to say when an absent pod is back, requests have to find that out.
    pub fn forget_load(&mut self, moment: Moment) {
        let has_shown_no_life = self.is_untried && self.health.last_generated().is_none();
        let proof_needed = match self.absence(moment.now) {
            Some(Absence::Asleep) => Some(Proof::Token),
            Some(_) => Some(Proof::Answer),
            None => has_shown_no_life.then_some(Proof::Answer),
        };
        if let Some(proof) = proof_needed {
            self.health.presume_failing(moment, proof);
            self.was_absent_when_scrapes_ended = true;
        }
        self.is_untried = false;
        self.absence = None;
        for rank in &mut self.ranks {
            rank.forget_gauges();
        }
    }

    /// Returns whether `load` is a new reading.
    fn set_gauges(&mut self, load: &Load, ranks: Ranks, index: &mut Index) -> bool {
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
        let capacity_tokens = (self.cache.capacity_tokens / self.ranks.len() as u64).max(1);
        let mut is_new = false;
        for (number, rank) in self.ranks.iter_mut().enumerate() {
            rank.set_capacity(capacity_tokens);
            is_new |= rank.set_gauges(load.reading, readings.get(number));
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

    fn read_details(&mut self, now: Micros, load: &Load) {
        self.adapters.set(load.lora.as_ref());
        self.needs_prefill_pod = load.needs_prefill_pod;
        self.cache.keeps_prefixes = !load.lacks_prefix_cache;
        self.cache.offload_tokens =
            (load.offload_tokens > 0).then(|| load.offload_tokens.min(MAX_CAPACITY_TOKENS));
        if load.block_tokens > 0 {
            self.cache.block_tokens = load.block_tokens;
        }
        let reading = (load.generated_tokens, now.saturating_sub(READING_LAG));
        let (count_before, read_at) = std::mem::replace(&mut self.generated, reading);
        if load.generated_tokens > count_before {
            self.counted_output_since = Some(read_at);
        }
    }
}
