//! Which KV caches of a pool have which prefixes, modelled on the engine's own cache.
//!
//! A cache that holds a block holds every block before it, too: blocks are pinned from the first, and
//! released and evicted from the last.

mod blocks;
pub mod calibration;
mod correction;
mod evicted;
mod matches;
mod node;

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use slab::Slab;

pub use self::blocks::Capacity;
use self::blocks::{BlockId, Cache};
pub use self::correction::Evidence;
use self::evicted::Evicted;
pub use self::matches::Matches;
use self::node::Node;
use crate::Micros;
use crate::learned::Fading;
use crate::request::prompt::Prompt;

/// Names the cache of one pod, or of one data-parallel rank.
pub type CacheId = usize;

/// The blocks of one request in one cache. They cannot be evicted until they are unpinned.
pub struct Pins {
    pub cache: CacheId,
    epoch: u32,
    blocks: Vec<BlockId>,
}

/// How much of one prompt one cache had when the prompt was sent there.
#[derive(Clone, Copy, Default)]
pub struct Hit {
    /// What it has computed or is computing.
    pub bytes: u32,
    /// What it has computed.
    pub confirmed_bytes: u32,
    /// The last part of that, which is not on the GPU.
    pub offloaded_bytes: u32,
    /// What it once had beyond that, and we have evicted.
    pub evicted_bytes: u32,
}

#[derive(Default)]
pub struct Index {
    nodes: FxHashMap<u64, Node>,
    caches: Slab<Cache>,
    last_epoch: u32,
    evicted: Evicted,
    /// Some cache may have offloaded blocks.
    has_offloaded: bool,
    /// The age at which evicting a block is taken to lose nothing.
    stale_age: Micros,
}

impl Index {
    pub fn add_cache(&mut self) -> CacheId {
        let cache = self.new_cache();
        self.caches.insert(cache)
    }

    pub fn remove_cache(&mut self, id: CacheId) {
        self.forget(id);
        self.caches.try_remove(id);
    }

    /// Updates what is too slow to work out on every pick.
    pub fn refresh(&mut self, now: Micros, fading: Fading) {
        self.evicted.fade(fading);
        let mut ages: Vec<_> = self.caches.iter().filter_map(|(id, _)| self.eviction_age(now, id)).collect();
        ages.sort_unstable();
        // One pod with an ancient block should not make all the others look fresh.
        let cap = ages.get(ages.len() / 2).map_or(0, |median| median.saturating_mul(2));
        self.stale_age = ages.last().map_or(0, |&oldest| oldest.min(cap));
        self.has_offloaded = self.caches.iter().any(|(_, cache)| cache.has_offloaded());
    }

    /// From 0, if the cache has room or would evict the pool's stalest block, to 1 if it would evict a fresh one.
    pub fn eviction_loss(&self, now: Micros, id: CacheId) -> f64 {
        match self.eviction_age(now, id) {
            Some(age) if age < self.stale_age => 1.0 - age as f64 / self.stale_age as f64,
            _ => 0.0,
        }
    }

    /// The share of evicted blocks that a later request asks for.
    pub fn return_rate(&self) -> f64 {
        self.evicted.return_rate()
    }

    /// How often an engine still has blocks that we have evicted.
    pub fn evicted_hit_rate(&self) -> f64 {
        self.evicted.hit_rate()
    }

    /// How many times the size of its GPU's cache an engine seems to keep.
    pub fn learned_multiple(&self) -> f64 {
        self.evicted.multiple
    }

    /// Makes the prompt's blocks visible in the cache at once, and evicts nothing for them yet.
    pub fn pin(&mut self, id: CacheId, prompt: &Prompt) -> (Pins, Hit) {
        let mut pins = Pins { cache: id, epoch: 0, blocks: Vec::with_capacity(prompt.hashes.len()) };
        let Some(cache) = self.caches.get_mut(id) else { return (pins, Hit::default()) };
        pins.epoch = cache.epoch;
        let (mut start, mut hit, mut known) = (0, Hit::default(), 0_usize);
        for (&hash, &end) in prompt.hashes.iter().zip(&prompt.ends) {
            let bytes = end.saturating_sub(start);
            let block = match self.nodes.entry(hash) {
                Entry::Occupied(mut node) => {
                    known += 1;
                    let node = node.get_mut();
                    match node.get(id) {
                        Some(block) => {
                            let state = cache.state(block);
                            hit.bytes = end;
                            if state.is_confirmed {
                                hit.confirmed_bytes = end;
                            }
                            if state.is_offloaded {
                                hit.offloaded_bytes += bytes;
                            }
                            cache.pin(block)
                        }
                        None => node.insert(id, cache.insert(hash, bytes)),
                    }
                }
                Entry::Vacant(node) => {
                    let block = cache.insert(hash, bytes);
                    node.insert(Node::new(id, block));
                    block
                }
            };
            pins.blocks.push(block);
            start = end;
        }
        let former = self.evicted.find(prompt, known);
        let once_known = former.map_or(known, |(_, bytes)| prompt.ends.partition_point(|&end| end <= bytes));
        self.evicted.observe_request(once_known.saturating_sub(known));
        if let Some((epoch, bytes)) = former
            && epoch == pins.epoch
        {
            hit.evicted_bytes = bytes.saturating_sub(hit.confirmed_bytes);
        }
        let last_known = known.checked_sub(1).and_then(|index| prompt.hashes.get(index));
        if forks_at(prompt, known)
            && let Some(node) = last_known.and_then(|hash| self.nodes.get_mut(hash))
        {
            node.add_fork();
        }
        (pins, hit)
    }

    /// The engine has computed the prompt: its blocks are to stay, and others make room for them.
    pub fn confirm(&mut self, pins: &Pins, capacity: Capacity) {
        let Some(cache) = self.caches.get_mut(pins.cache).filter(|cache| cache.epoch == pins.epoch) else {
            return;
        };
        for &block in &pins.blocks {
            cache.confirm(block);
        }
        while let Some(hash) = cache.evict_over(capacity) {
            remove_holder(&mut self.nodes, hash, pins.cache);
            self.evicted.insert(hash, pins.epoch);
        }
        cache.offload_over(capacity);
        self.has_offloaded |= cache.has_offloaded();
    }

    /// Blocks that were never confirmed go. The rest become the most recently used, along with the request's output.
    pub fn unpin(&mut self, now: Micros, pins: Pins, output_bytes: u32) {
        let Some(cache) = self.caches.get_mut(pins.cache).filter(|cache| cache.epoch == pins.epoch) else {
            return;
        };
        if let Some(&last) = pins.blocks.last() {
            cache.add_output(last, output_bytes);
        }
        for &block in pins.blocks.iter().rev() {
            if let Some(hash) = cache.unpin(now, block) {
                remove_holder(&mut self.nodes, hash, pins.cache);
            }
        }
    }

    /// The hash and size of each block of a cache, most recently used first.
    pub fn export(&self, id: CacheId) -> impl Iterator<Item = (u64, u32)> {
        self.caches.get(id).into_iter().flat_map(Cache::newest_first)
    }

    /// Adds what [`Self::export`] gave elsewhere, behind the blocks that the cache has and while it has room.
    pub fn import(&mut self, id: CacheId, blocks: impl Iterator<Item = (u64, u32)>, capacity: Capacity) {
        let Some(cache) = self.caches.get_mut(id) else { return };
        for (hash, size) in blocks {
            if self.nodes.get(&hash).is_some_and(|node| node.get(id).is_some()) {
                continue;
            }
            let Some(block) = cache.insert_oldest(hash, size, capacity) else { break };
            let node = self.nodes.entry(hash).or_insert(Node::new(id, block));
            if node.get(id).is_none() {
                node.insert(id, block);
            }
        }
    }

    /// Empties a cache. Pins into it are void from now on.
    pub fn forget(&mut self, id: CacheId) {
        let empty = self.new_cache();
        let Some(cache) = self.caches.get_mut(id) else { return };
        for hash in std::mem::replace(cache, empty).hashes() {
            remove_holder(&mut self.nodes, hash, id);
        }
    }

    fn new_cache(&mut self) -> Cache {
        self.last_epoch = self.last_epoch.wrapping_add(1);
        Cache::new(self.last_epoch)
    }

    /// The age of the block that a cache would evict next, if it has ever been full.
    fn eviction_age(&self, now: Micros, id: CacheId) -> Option<Micros> {
        self.caches.get(id)?.next_victim_released().map(|released| now.saturating_sub(released))
    }

    #[cfg(test)]
    pub fn blocks(&self) -> usize {
        self.nodes.values().map(|node| node.holders()).sum()
    }
}

/// Whether the prompt goes on after its first `blocks` blocks with one that others could share.
fn forks_at(prompt: &Prompt, blocks: usize) -> bool {
    prompt.hashes.len() > blocks + usize::from(prompt.open_ended)
}

fn remove_holder(nodes: &mut FxHashMap<u64, Node>, hash: u64, cache: CacheId) {
    if let Entry::Occupied(mut node) = nodes.entry(hash)
        && node.get_mut().remove_is_last(cache)
    {
        node.remove();
    }
}
