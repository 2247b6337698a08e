//! A set of blocks, of which the least recently used go first.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Lru {
    used: FxHashMap<u64, u64>,
    by_age: BTreeMap<u64, u64>,
    clock: u64,
}

impl Lru {
    /// How many of the leading blocks it has.
    pub fn matched(&self, blocks: &[u64]) -> usize {
        blocks.iter().take_while(|block| self.used.contains_key(block)).count()
    }

    /// The last of `blocks` will be the first of them to go.
    pub fn insert(&mut self, blocks: &[u64], capacity: usize) {
        for &block in blocks.iter().rev() {
            self.clock += 1;
            if let Some(before) = self.used.insert(block, self.clock) {
                self.by_age.remove(&before);
            }
            self.by_age.insert(self.clock, block);
        }
        while self.used.len() > capacity
            && let Some((_, block)) = self.by_age.pop_first()
        {
            self.used.remove(&block);
        }
    }
}
