//! One pod's blocks, with those that no request is using in order of release.

use slab::Slab;

use crate::Micros;

pub(super) type BlockId = u32;
const NONE: BlockId = BlockId::MAX;

struct Block {
    hash: u64,
    released: Micros,
    bytes: u32,
    pins: u32,
    /// The pod has accepted a request with this block.
    confirmed: bool,
    /// Its neighbours in the list of unpinned blocks.
    older: BlockId,
    newer: BlockId,
}

pub(super) struct Cache {
    /// Grows each time the cache is cleared, which voids the block ids given out before.
    pub epoch: u32,
    blocks: Slab<Block>,
    oldest: BlockId,
    /// A copy, so that a pick need not reach into the blocks of every pod.
    oldest_released: Option<Micros>,
    newest: BlockId,
    confirmed_bytes: u64,
    has_evicted: bool,
    /// The pod may have lost the blocks that were released until then.
    pub doubted_until: Option<Micros>,
}

/// What is known of one block.
#[derive(Clone, Copy, Default)]
pub(super) struct BlockState {
    pub is_confirmed: bool,
    pub is_doubted: bool,
    /// `None` while a request uses it.
    pub released: Option<Micros>,
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            epoch: 0,
            blocks: Slab::new(),
            oldest: NONE,
            oldest_released: None,
            newest: NONE,
            confirmed_bytes: 0,
            has_evicted: false,
            doubted_until: None,
        }
    }
}

impl Cache {
    /// Adds a block with one pin.
    pub fn insert(&mut self, hash: u64, bytes: u32) -> BlockId {
        let block = Block { hash, released: 0, bytes, pins: 1, confirmed: false, older: NONE, newer: NONE };
        self.blocks.insert(block) as BlockId
    }

    /// Adds a block as the least recently used, unless that would go over either limit.
    pub fn insert_oldest(&mut self, hash: u64, size: u32, bytes: u64, blocks: usize) -> Option<BlockId> {
        if self.confirmed_bytes + u64::from(size) > bytes || self.blocks.len() >= blocks {
            return None;
        }
        let block =
            Block { hash, released: 0, bytes: size, pins: 0, confirmed: false, older: NONE, newer: NONE };
        let id = self.blocks.insert(block) as BlockId;
        self.confirm(id);
        self.join(id, self.oldest);
        self.join(NONE, id);
        Some(id)
    }

    /// The hash and size of each confirmed block, most recently used first.
    pub fn newest_first(&self) -> impl Iterator<Item = (u64, u32)> {
        let pinned =
            self.blocks.iter().map(|(_, block)| block).filter(|block| block.pins > 0 && block.confirmed);
        let get = |id: BlockId| self.blocks.get(id as usize);
        let unpinned = std::iter::successors(get(self.newest), move |block| get(block.older));
        pinned.chain(unpinned).map(|block| (block.hash, block.bytes))
    }

    pub fn pins(&self, id: BlockId) -> u32 {
        self.blocks.get(id as usize).map_or(0, |block| block.pins)
    }

    pub fn state(&self, id: BlockId) -> BlockState {
        let Some(block) = self.blocks.get(id as usize) else { return BlockState::default() };
        let released = (block.pins == 0).then_some(block.released);
        let is_doubted = released.is_some() && released <= self.doubted_until;
        BlockState { is_confirmed: block.confirmed, is_doubted, released }
    }

    /// Returns `id`.
    pub fn pin(&mut self, id: BlockId) -> BlockId {
        if let Some(block) = self.blocks.get_mut(id as usize) {
            block.pins += 1;
            if block.pins == 1 {
                let (older, newer) = (block.older, block.newer);
                self.join(older, newer);
            }
        }
        id
    }

    pub fn confirm(&mut self, id: BlockId) {
        if let Some(block) = self.blocks.get_mut(id as usize).filter(|block| !block.confirmed) {
            block.confirmed = true;
            self.confirmed_bytes += u64::from(block.bytes);
        }
    }

    /// Returns the block's hash if this removed it.
    pub fn unpin(&mut self, now: Micros, id: BlockId) -> Option<u64> {
        let block = self.blocks.get_mut(id as usize)?;
        block.pins = block.pins.checked_sub(1)?;
        if block.pins > 0 {
            return None;
        }
        if !block.confirmed {
            return self.blocks.try_remove(id as usize).map(|block| block.hash);
        }
        block.released = now;
        self.join(self.newest, id);
        self.join(id, NONE);
        None
    }

    /// If the cache is over either limit, removes the oldest unpinned block and returns its hash.
    pub fn evict_over(&mut self, bytes: u64, blocks: usize) -> Option<u64> {
        if self.confirmed_bytes <= bytes && self.blocks.len() <= blocks {
            return None;
        }
        let hash = self.evict_oldest()?;
        self.has_evicted = true;
        Some(hash)
    }

    /// Removes the oldest unpinned block and returns its hash, if it was released no later than `time`.
    pub fn evict_released_until(&mut self, time: Micros) -> Option<u64> {
        if self.oldest_released? <= time { self.evict_oldest() } else { None }
    }

    fn evict_oldest(&mut self) -> Option<u64> {
        let block = self.blocks.try_remove(self.oldest as usize)?;
        self.join(NONE, block.newer);
        self.confirmed_bytes -= u64::from(block.bytes);
        Some(block.hash)
    }

    pub fn next_victim_released(&self) -> Option<Micros> {
        if self.has_evicted { self.oldest_released } else { None }
    }

    /// Returns the hashes of all the blocks it had.
    pub fn clear(&mut self) -> impl Iterator<Item = u64> + use<> {
        let before = std::mem::replace(self, Self { epoch: self.epoch.wrapping_add(1), ..Self::default() });
        before.blocks.into_iter().map(|(_, block)| block.hash)
    }

    /// Makes two blocks neighbours in the list. `NONE` stands for an end of it.
    fn join(&mut self, older: BlockId, newer: BlockId) {
        match self.blocks.get_mut(older as usize) {
            Some(block) => block.newer = newer,
            None => {
                self.oldest = newer;
                self.oldest_released = self.blocks.get(newer as usize).map(|block| block.released);
            }
        }
        match self.blocks.get_mut(newer as usize) {
            Some(block) => block.older = older,
            None => self.newest = older,
        }
    }
}
