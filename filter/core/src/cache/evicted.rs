//! Learns from prompts that return after the index has evicted them: how much an eviction costs, and whether engines
//! keep more than their metrics tell.

use rustc_hash::FxHashMap;

use crate::learned::{Fading, Learned};
use crate::request::prompt::Prompt;

/// One evicted block in this many is remembered, which is enough to recognise a prompt.
const SAMPLING: u64 = 4;
/// At least this many are remembered, and at most twice as many.
const GENERATION: usize = 28_000;
/// Just enough to send a returning prompt back to its pod when that costs next to nothing, and so find out.
const FIRST_HIT_RATE: f64 = 0.3;
/// Each hit on an evicted block makes the caches count this much larger, and each miss on an offloaded one smaller.
const GROWTH: f64 = 1.1;
/// Until this many blocks have been evicted, the return rate is mostly the first guess.
const PRIOR_BLOCKS: f64 = 1000.0;
/// The traces that we tuned on have about this.
const FIRST_RETURN_RATE: f64 = 0.2;
/// A tier on disk can be that much larger than a GPU's cache.
const LARGEST_MULTIPLE: f64 = 1000.0;

pub struct Evicted {
    /// From a block's hash to the epoch of the cache that had it last.
    recent: FxHashMap<u64, u32>,
    older: FxHashMap<u64, u32>,
    /// The share of returning prompts that their pod still had.
    hits: Learned,
    /// How many times the size of its GPU's cache an engine seems to keep.
    pub multiple: f64,
    /// The blocks that were asked for again, against those that were evicted.
    returns: Learned,
}

impl Default for Evicted {
    fn default() -> Self {
        Self {
            recent: FxHashMap::default(),
            older: FxHashMap::default(),
            hits: Learned::default(),
            multiple: 1.0,
            returns: Learned::default(),
        }
    }
}

impl Evicted {
    pub fn insert(&mut self, hash: u64, epoch: u32) {
        self.returns.add(0.0, 1.0);
        if !hash.is_multiple_of(SAMPLING) {
            return;
        }
        if self.recent.len() >= GENERATION {
            std::mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
        }
        self.recent.insert(hash, epoch);
    }

    /// The epoch of the cache that had most of the prompt beyond its first `known` blocks, and how many bytes it had.
    pub fn find(&self, prompt: &Prompt, known: usize) -> Option<(u32, u32)> {
        let blocks = prompt.hashes.iter().zip(&prompt.ends).skip(known).rev();
        blocks
            .filter(|(hash, _)| hash.is_multiple_of(SAMPLING))
            .find_map(|(hash, &end)| Some((*self.recent.get(hash).or_else(|| self.older.get(hash))?, end)))
    }

    /// A request has been sent, with this many blocks that had been evicted.
    pub fn observe_request(&mut self, returned_blocks: usize) {
        self.returns.add(returned_blocks as f64, 0.0);
    }

    /// The share of evicted blocks that a later request asks for.
    pub fn return_rate(&self) -> f64 {
        self.returns.mean_from(FIRST_RETURN_RATE, PRIOR_BLOCKS).min(1.0)
    }

    pub fn hit_rate(&self) -> f64 {
        self.hits.mean_from(FIRST_HIT_RATE, 1.0)
    }

    pub fn fade(&mut self, fading: Fading) {
        self.hits.fade(fading);
        self.returns.fade(fading);
        self.multiple = self.multiple.powf(fading.0);
    }

    /// A prompt has gone back to the cache that we had evicted it from.
    pub fn observe_return(&mut self, was_hit: bool) {
        self.hits.add(was_hit.into(), 1.0);
        if was_hit {
            self.multiple = (self.multiple * GROWTH).min(LARGEST_MULTIPLE);
        }
    }

    pub fn observe_offload_miss(&mut self) {
        self.multiple = (self.multiple / GROWTH).max(1.0);
    }
}
