//! Looks a prompt up in the index: how much of it each cache has, and whether its prefix is popular.

use super::node::Node;
use super::{CacheId, Index, forks_at};
use crate::request::prompt::{BYTES_PER_TOKEN, Prompt};

/// A prefix is popular, and worth a copy on one more cache, once each cache that holds it has seen this many
/// different continuations of it...
const FORKS_PER_HOLDER: u32 = 2;
/// ...and one more for each of these many bytes that a copy would have to compute.
const BYTES_PER_FORK: u32 = 512 * BYTES_PER_TOKEN;

/// A prefix is popular too if this many running requests share it on each cache that holds it.
const SHARERS_PER_HOLDER: u32 = 4;
/// This many holders stand for all of them. Each look is a trip to main memory.
const HOLDERS_ASKED: usize = 32;

/// The known blocks of a prompt, each with the byte at which it ends.
type Path<'a> = [(&'a Node, u32)];

/// How much of one prompt each cache has.
#[derive(Default)]
pub struct Matches {
    by_cache: Vec<u32>,
    /// The part of each match that is offloaded. Empty if no cache has offloaded anything.
    offloaded: Vec<u32>,
    /// The cache that we have evicted more of the prompt from than any has now, and how many bytes it had.
    former: Option<(CacheId, u32)>,
    /// The length of the longest prefix that any cache has.
    pub known_bytes: u32,
    /// The same, if more caches should have that prefix. Otherwise 0.
    pub popular_bytes: u32,
    /// Several prompts have gone on from that prefix in different ways, so it is not one conversation's.
    pub is_shared: bool,
}

impl Matches {
    pub fn cached_bytes(&self, cache: CacheId) -> u32 {
        self.by_cache.get(cache).copied().unwrap_or(0)
    }

    /// The part of [`Self::cached_bytes`] that is not on the GPU.
    pub fn offloaded_bytes(&self, cache: CacheId) -> u32 {
        self.offloaded.get(cache).copied().unwrap_or(0)
    }

    /// What the cache once had beyond [`Self::cached_bytes`], and may still have in a tier that we do not know of.
    pub fn evicted_bytes(&self, cache: CacheId) -> u32 {
        match self.former {
            Some((former, bytes)) if former == cache => bytes.saturating_sub(self.cached_bytes(cache)),
            _ => 0,
        }
    }
}

impl Index {
    pub fn find(&self, prompt: &Prompt) -> Matches {
        let blocks = prompt.hashes.iter().zip(&prompt.ends);
        let path: Vec<(&Node, u32)> =
            blocks.map_while(|(hash, &end)| Some((self.nodes.get(hash)?, end))).collect();
        let former = self.evicted.find(prompt, path.len()).and_then(|(epoch, bytes)| {
            Some((self.caches.iter().find(|(_, cache)| cache.epoch == epoch)?.0, bytes))
        });
        let Some(&(deepest, known_bytes)) = path.last() else {
            return Matches { former, ..Matches::default() };
        };
        let is_popular = self.is_popular(deepest, known_bytes, forks_at(prompt, path.len()));
        let by_cache = self.longest_matches(&path);
        Matches {
            offloaded: self.offloaded_parts(&path, &by_cache),
            by_cache,
            is_shared: deepest.forks() >= FORKS_PER_HOLDER,
            former,
            known_bytes,
            popular_bytes: if is_popular { known_bytes } else { 0 },
        }
    }

    /// `node` ends a prefix of `bytes`. `forks` tells whether the prompt at hand is one more continuation of it.
    fn is_popular(&self, node: &Node, bytes: u32, forks: bool) -> bool {
        let forks_wanted = node.holders() as u64 * u64::from(FORKS_PER_HOLDER + bytes / BYTES_PER_FORK);
        let mut holders = node.blocks().take(HOLDERS_ASKED);
        let is_crowded = holders.all(|(cache, block)| {
            self.caches.get(cache).is_some_and(|cache| cache.pins(block) >= SHARERS_PER_HOLDER)
        });
        is_crowded || (forks && u64::from(node.forks()) >= forks_wanted)
    }

    fn longest_matches(&self, path: &Path) -> Vec<u32> {
        let (mut by_cache, mut seen) = (vec![0; self.caches.capacity()], 0);
        // From the deepest block up, holders are only ever added, so most blocks need no look.
        for &(node, end) in path.iter().rev() {
            if node.holders() > seen {
                seen = node.holders();
                for (cache, _) in node.blocks() {
                    if let Some(cached @ 0) = by_cache.get_mut(cache) {
                        *cached = end;
                    }
                }
            }
        }
        by_cache
    }

    fn offloaded_parts(&self, path: &Path, by_cache: &[u32]) -> Vec<u32> {
        if !self.has_offloaded {
            return Vec::new();
        }
        let offloaded = |(cache, &cached): (CacheId, &u32)| {
            let matched = path.get(..path.partition_point(|&(_, end)| end <= cached)).unwrap_or_default();
            cached - self.bytes_on_gpu(matched, cache)
        };
        by_cache.iter().enumerate().map(offloaded).collect()
    }

    /// Later blocks are always the older ones, so those on the GPU come first.
    fn bytes_on_gpu(&self, path: &Path, cache: CacheId) -> u32 {
        let passes = |(node, _): &(&Node, u32)| {
            node.get(cache)
                .zip(self.caches.get(cache))
                .is_some_and(|(block, cache)| !cache.state(block).is_offloaded)
        };
        let count = if path.last().is_some_and(passes) { path.len() } else { path.partition_point(passes) };
        count.checked_sub(1).and_then(|last| path.get(last)).map_or(0, |&(_, end)| end)
    }
}
