//! The KV cache on the GPU: blocks shared by prefix, pinned while in use, and evicted least recently released first.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

struct Block {
    users: usize,
    /// Its key in `idle`, while it has no users.
    released: u64,
}

pub struct Cache {
    capacity: usize,
    blocks: FxHashMap<u64, Block>,
    idle: BTreeMap<u64, u64>,
    releases: u64,
    /// Blocks held by running requests that cannot be shared: they are not yet computed, or not yet full.
    private: usize,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, blocks: FxHashMap::default(), idle: BTreeMap::new(), releases: 0, private: 0 }
    }

    pub fn usage(&self) -> f64 {
        self.in_use() as f64 / self.capacity as f64
    }

    pub fn cached(&self, hashes: &[u64]) -> usize {
        hashes.iter().take_while(|hash| self.blocks.contains_key(hash)).count()
    }

    /// Pins the cached start of `hashes` and reserves the rest of `total` blocks, if there is room.
    /// Returns the number that were cached.
    pub fn admit(&mut self, hashes: &[u64], total: usize) -> Option<usize> {
        let cached = self.cached(hashes);
        let revived = hashes[..cached].iter().filter(|hash| self.blocks[hash].users == 0).count();
        if self.in_use() + revived + total - cached > self.capacity {
            return None;
        }
        hashes[..cached].iter().for_each(|&hash| self.pin(hash));
        self.reserve(total - cached).then_some(cached)
    }

    /// Reserves more blocks, if there is room.
    pub fn reserve(&mut self, blocks: usize) -> bool {
        if self.in_use() + blocks > self.capacity {
            return false;
        }
        self.private += blocks;
        while self.blocks.len() + self.private > self.capacity {
            let (_, hash) = self.idle.pop_first().expect("the blocks in use were seen to fit");
            self.blocks.remove(&hash);
        }
        true
    }

    /// Turns reserved blocks that have now been computed into shared ones.
    pub fn publish(&mut self, hashes: &[u64]) {
        self.private -= hashes.len();
        for &hash in hashes {
            self.pin(hash);
        }
    }

    pub fn release(&mut self, shared: &[u64], private: usize) {
        self.private -= private;
        for hash in shared.iter().rev() {
            let block = self.blocks.get_mut(hash).expect("a pinned block stays");
            block.users -= 1;
            if block.users == 0 {
                self.releases += 1;
                block.released = self.releases;
                self.idle.insert(self.releases, *hash);
            }
        }
    }

    fn pin(&mut self, hash: u64) {
        let block = self.blocks.entry(hash).or_insert(Block { users: 0, released: 0 });
        if block.users == 0 {
            self.idle.remove(&block.released);
        }
        block.users += 1;
    }

    fn in_use(&self) -> usize {
        self.blocks.len() - self.idle.len() + self.private
    }
}
