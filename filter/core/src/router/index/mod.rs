//! Which pods of a pool have which prefixes cached, modelled on the engine's own cache.
//!
//! A pod that holds a block holds every block before it, too: blocks are pinned from the first, and
//! released and evicted from the last.

mod cache;
mod node;

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use self::cache::{BlockId, Cache};
use self::node::Node;
use crate::Micros;
use crate::request::prompt::{BYTES_PER_TOKEN, Prompt};

/// A prefix is popular, and worth a copy on one more pod, once each pod that holds it has seen this many
/// different continuations of it...
const FORKS_PER_HOLDER: u32 = 2;
/// ...and one more for each of these many bytes that a copy would have to compute.
const BYTES_PER_FORK: u32 = 512 * BYTES_PER_TOKEN;

/// A prefix is popular too if this many running requests share it on each pod that holds it.
const SHARERS_PER_HOLDER: u32 = 4;
/// This many holders stand for all of them. Each look is a miss in the processor's cache.
const HOLDERS_ASKED: usize = 32;

/// The blocks of one request on one pod. They cannot be evicted until they are unpinned.
pub(super) struct Pins {
    slot: usize,
    epoch: u32,
    blocks: Vec<BlockId>,
}

/// How much of one prompt one pod had when the prompt was sent there.
#[derive(Clone, Copy, Default)]
pub(super) struct Hit {
    /// What it has computed or is computing, less what is in doubt.
    pub sure_bytes: u32,
    /// What it has computed, in doubt or not.
    pub confirmed_bytes: u32,
    /// When the last block of that was released, unless a request was using it.
    pub released: Option<Micros>,
}

/// How much of one prompt each pod has.
pub(super) struct Matches {
    by_slot: Vec<u32>,
    /// For pods that may have lost some of their cache: the slot, and the bytes that are not in doubt.
    sure: Vec<(usize, u32)>,
    /// The length of the longest prefix that any pod has.
    pub known_bytes: u32,
    /// The same, if more pods should have that prefix. Otherwise 0.
    pub popular_bytes: u32,
}

impl Matches {
    pub fn cached_bytes(&self, slot: usize) -> u32 {
        self.by_slot.get(slot).copied().unwrap_or(0)
    }

    /// The part of [`Self::cached_bytes`] that is not in doubt.
    pub fn sure_bytes(&self, slot: usize) -> u32 {
        match self.sure.binary_search_by_key(&slot, |&(slot, _)| slot).ok().and_then(|at| self.sure.get(at)) {
            Some(&(_, bytes)) => bytes,
            None => self.cached_bytes(slot),
        }
    }
}

#[derive(Default)]
pub(super) struct Index {
    nodes: FxHashMap<u64, Node>,
    /// By pod slot.
    caches: Vec<Cache>,
    /// The slots whose cache has blocks in doubt.
    doubted: BTreeSet<usize>,
    max_blocks_per_pod: usize,
    /// The age at which evicting a block is taken to lose nothing.
    stale_age: Micros,
    /// Some response has counted more than 0 cached tokens. Some servers always say 0.
    has_seen_hit: bool,
}

impl Index {
    pub fn set_max_blocks_per_pod(&mut self, blocks: usize) {
        self.max_blocks_per_pod = blocks;
    }

    /// Updates what is too slow to work out on every pick.
    pub fn refresh(&mut self, now: Micros) {
        let mut ages: Vec<_> =
            (0..self.caches.len()).filter_map(|slot| self.eviction_age(now, slot)).collect();
        ages.sort_unstable();
        // One pod with an ancient block should not make all the others look fresh.
        let cap = ages.get(ages.len() / 2).map_or(0, |median| median.saturating_mul(2));
        self.stale_age = ages.last().map_or(0, |&oldest| oldest.min(cap));
    }

    /// From 0, if the pod has room or would evict the pool's stalest block, to 1 if it would evict a fresh one.
    pub fn eviction_loss(&self, now: Micros, slot: usize) -> f64 {
        match self.eviction_age(now, slot) {
            Some(age) if age < self.stale_age => 1.0 - age as f64 / self.stale_age as f64,
            _ => 0.0,
        }
    }

    /// A response has counted this many cached tokens.
    pub fn observe_cached_tokens(&mut self, tokens: u32) {
        self.has_seen_hit |= tokens > 0;
    }

    /// `slots` is one more than the highest pod slot.
    pub fn find(&self, prompt: &Prompt, slots: usize) -> Matches {
        let blocks = prompt.hashes.iter().zip(&prompt.ends);
        let path: Vec<(&Node, u32)> =
            blocks.map_while(|(hash, &end)| Some((self.nodes.get(hash)?, end))).collect();
        let mut found = Matches { by_slot: Vec::new(), sure: Vec::new(), known_bytes: 0, popular_bytes: 0 };
        let Some(&(deepest, end)) = path.last() else { return found };
        found.known_bytes = end;
        let forks_wanted = deepest.holders() as u64 * u64::from(FORKS_PER_HOLDER + end / BYTES_PER_FORK);
        let sharers =
            |(slot, block): (usize, BlockId)| self.caches.get(slot).map_or(0, |cache| cache.pins(block));
        let is_crowded =
            deepest.blocks().take(HOLDERS_ASKED).all(|holder| sharers(holder) >= SHARERS_PER_HOLDER);
        if is_crowded || (u64::from(deepest.forks()) >= forks_wanted && forks_at(prompt, path.len())) {
            found.popular_bytes = end;
        }
        for &slot in &self.doubted {
            let is_sure = |node: &Node| {
                let held = node.get(slot).zip(self.caches.get(slot));
                held.is_some_and(|(block, cache)| !cache.state(block).is_doubted)
            };
            let sure = path.iter().take_while(|(node, _)| is_sure(node)).last();
            found.sure.push((slot, sure.map_or(0, |&(_, end)| end)));
        }
        found.by_slot.resize(slots, 0);
        let mut seen = 0;
        // From the deepest block up, holders are only ever added, so most blocks need no look.
        for (node, end) in path.into_iter().rev() {
            if node.holders() > seen {
                seen = node.holders();
                for (slot, _) in node.blocks() {
                    if let Some(cached @ 0) = found.by_slot.get_mut(slot) {
                        *cached = end;
                    }
                }
            }
        }
        found
    }

    /// Makes the prompt's blocks visible on the pod at once, and evicts nothing for them yet.
    pub fn pin(&mut self, slot: usize, prompt: &Prompt) -> (Pins, Hit) {
        let mut pins = Pins { slot, epoch: 0, blocks: Vec::with_capacity(prompt.hashes.len()) };
        let Some(cache) = cache_of(&mut self.caches, slot) else { return (pins, Hit::default()) };
        pins.epoch = cache.epoch;
        let (mut start, mut hit, mut known) = (0, Hit::default(), 0_usize);
        for (&hash, &end) in prompt.hashes.iter().zip(&prompt.ends) {
            let bytes = end.saturating_sub(start);
            let block = match self.nodes.entry(hash) {
                Entry::Occupied(mut node) => {
                    known += 1;
                    let node = node.get_mut();
                    match node.get(slot) {
                        Some(block) => {
                            let state = cache.state(block);
                            if !state.is_doubted {
                                hit.sure_bytes = end;
                            }
                            if state.is_confirmed {
                                hit.confirmed_bytes = end;
                                hit.released = state.released;
                            }
                            cache.pin(block)
                        }
                        None => node.insert(slot, cache.insert(hash, bytes)),
                    }
                }
                Entry::Vacant(node) => {
                    let block = cache.insert(hash, bytes);
                    node.insert(Node::new(slot, block));
                    block
                }
            };
            pins.blocks.push(block);
            start = end;
        }
        let last_known = known.checked_sub(1).and_then(|index| prompt.hashes.get(index));
        if forks_at(prompt, known)
            && let Some(node) = last_known.and_then(|hash| self.nodes.get_mut(hash))
        {
            node.add_fork();
        }
        (pins, hit)
    }

    /// The pod has computed the prompt: its blocks are to stay, and others make room for them.
    pub fn confirm(&mut self, pins: &Pins, capacity_bytes: u64) {
        let Some(cache) = self.caches.get_mut(pins.slot).filter(|cache| cache.epoch == pins.epoch) else {
            return;
        };
        for &block in &pins.blocks {
            cache.confirm(block);
        }
        while let Some(hash) = cache.evict_over(capacity_bytes, self.max_blocks_per_pod) {
            remove_holder(&mut self.nodes, hash, pins.slot);
        }
    }

    /// Blocks that were never confirmed go. The rest become the pod's most recently used.
    pub fn unpin(&mut self, now: Micros, pins: Pins) {
        let Some(cache) = self.caches.get_mut(pins.slot).filter(|cache| cache.epoch == pins.epoch) else {
            return;
        };
        for &block in pins.blocks.iter().rev() {
            if let Some(hash) = cache.unpin(now, block) {
                remove_holder(&mut self.nodes, hash, pins.slot);
            }
        }
    }

    /// The hash and size of each block of a pod, most recently used first.
    pub fn export(&self, slot: usize) -> impl Iterator<Item = (u64, u32)> {
        self.caches.get(slot).into_iter().flat_map(Cache::newest_first)
    }

    /// Adds what [`Self::export`] gave elsewhere, behind the blocks that the pod has and while it has room.
    pub fn import(&mut self, slot: usize, blocks: impl Iterator<Item = (u64, u32)>, capacity_bytes: u64) {
        let Some(cache) = cache_of(&mut self.caches, slot) else { return };
        for (hash, size) in blocks {
            if self.nodes.get(&hash).is_some_and(|node| node.get(slot).is_some()) {
                continue;
            }
            let Some(block) = cache.insert_oldest(hash, size, capacity_bytes, self.max_blocks_per_pod) else {
                break;
            };
            let node = self.nodes.entry(hash).or_insert(Node::new(slot, block));
            if node.get(slot).is_none() {
                node.insert(slot, block);
            }
        }
    }

    /// Puts in doubt the blocks that a pod released until this time. `None` lifts the doubt.
    pub fn set_doubt(&mut self, slot: usize, until: Option<Micros>) {
        if let Some(cache) = self.caches.get_mut(slot) {
            cache.doubted_until = until;
        }
        if until.is_some() {
            self.doubted.insert(slot);
        } else {
            self.doubted.remove(&slot);
        }
    }

    /// A pod has lost a block that it released at `time`. Engines evict the oldest first, so older ones are gone too.
    /// In a pool whose servers have never reported a hit, a miss proves nothing.
    pub fn handle_lost_block(&mut self, slot: usize, time: Micros) {
        if !self.has_seen_hit {
            return;
        }
        while let Some(hash) = self.caches.get_mut(slot).and_then(|cache| cache.evict_released_until(time)) {
            remove_holder(&mut self.nodes, hash, slot);
        }
    }

    /// Empties a pod's cache. Pins into it are void from now on.
    pub fn forget(&mut self, slot: usize) {
        self.doubted.remove(&slot);
        for hash in self.caches.get_mut(slot).into_iter().flat_map(Cache::clear) {
            remove_holder(&mut self.nodes, hash, slot);
        }
    }

    /// The age of the block that the pod would evict next, if its cache has ever been full.
    fn eviction_age(&self, now: Micros, slot: usize) -> Option<Micros> {
        self.caches.get(slot)?.next_victim_released().map(|released| now.saturating_sub(released))
    }

    #[cfg(test)]
    pub fn blocks(&self) -> usize {
        self.nodes.values().map(|node| node.holders()).sum()
    }
}

fn cache_of(caches: &mut Vec<Cache>, slot: usize) -> Option<&mut Cache> {
    if caches.len() <= slot {
        caches.resize_with(slot + 1, Cache::default);
    }
    caches.get_mut(slot)
}

/// Whether the prompt goes on after its first `blocks` blocks with one that others could share.
fn forks_at(prompt: &Prompt, blocks: usize) -> bool {
    prompt.hashes.len() > blocks + usize::from(prompt.open_ended)
}

fn remove_holder(nodes: &mut FxHashMap<u64, Node>, hash: u64, slot: usize) {
    if let Entry::Occupied(mut node) = nodes.entry(hash)
        && node.get_mut().remove_is_last(slot)
    {
        node.remove();
    }
}
