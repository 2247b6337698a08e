//! The cache that sessions need on each rank. A prefix that several of them share counts once.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use crate::request::prompt::{Prompt, mix};
use crate::shared::{Footprint, Segment};

/// In bytes. Shorter segments would cost more to relay than they tell.
const SHORTEST_SEGMENT: u32 = 1024;
/// A segment is at least this fraction of what comes before it, so no more than that of a shared prefix counts twice.
const SEGMENT_DIVISOR: u32 = 8;

impl Footprint {
    pub fn of(prompt: &Prompt) -> Self {
        let (mut segments, mut start) = (Vec::new(), 0);
        for (&hash, &end) in prompt.hashes.iter().zip(&prompt.ends) {
            if end.saturating_sub(start) >= SHORTEST_SEGMENT.max(start / SEGMENT_DIVISOR) {
                segments.push(Segment { hash, bytes: end - start });
                start = end;
            }
        }
        Self { segments, rest: prompt.bytes.saturating_sub(start).into() }
    }

    pub fn bytes(&self) -> u64 {
        self.rest + self.segments.iter().map(|segment| u64::from(segment.bytes)).sum::<u64>()
    }

    pub fn add_answer(&mut self, bytes: u64) {
        self.rest += bytes;
    }
}

struct Held {
    bytes: u32,
    holders: u32,
}

/// Ranks are named by their identity.
#[derive(Default)]
pub struct Needs {
    /// By the rank and the segment's hash, mixed.
    segments: FxHashMap<u64, Held>,
    bytes: FxHashMap<u64, u64>,
}

impl Needs {
    pub fn bytes(&self, rank: u64) -> u64 {
        self.bytes.get(&rank).copied().unwrap_or(0)
    }

    pub fn total_bytes(&self) -> u64 {
        self.bytes.values().sum()
    }

    /// The bytes of a footprint that no more than `holders` sessions on the rank have.
    pub fn unshared_bytes(&self, rank: u64, footprint: &Footprint, holders: u32) -> u64 {
        let is_shared = |Segment { hash, .. }: &&Segment| {
            self.segments.get(&mix(rank, *hash)).is_some_and(|segment| segment.holders > holders)
        };
        let unshared = footprint.segments.iter().skip_while(is_shared);
        footprint.rest + unshared.map(|segment| u64::from(segment.bytes)).sum::<u64>()
    }

    pub fn add(&mut self, rank: u64, footprint: &Footprint) {
        let need = self.bytes.entry(rank).or_default();
        *need += footprint.rest;
        for &Segment { hash, bytes } in &footprint.segments {
            let segment = self.segments.entry(mix(rank, hash)).or_insert(Held { bytes, holders: 0 });
            if segment.holders == 0 {
                *need += u64::from(bytes);
            }
            segment.holders += 1;
        }
    }

    pub fn remove(&mut self, rank: u64, footprint: &Footprint) {
        let mut freed = footprint.rest;
        for &Segment { hash, .. } in &footprint.segments {
            if let Entry::Occupied(mut segment) = self.segments.entry(mix(rank, hash)) {
                segment.get_mut().holders -= 1;
                if segment.get().holders == 0 {
                    freed += u64::from(segment.remove().bytes);
                }
            }
        }
        match self.bytes(rank).saturating_sub(freed) {
            0 => self.bytes.remove(&rank),
            left => self.bytes.insert(rank, left),
        };
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty() && self.bytes.is_empty()
    }
}
