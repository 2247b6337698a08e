//! The blocks of one KV cache, with those that no request is using in order of release.
//!
//! An engine that offloads keeps a copy of every block in its larger tier. So one list serves both tiers: the older
//! blocks are only offloaded, and the newer ones are on the GPU too.

use slab::Slab;

use crate::Micros;

pub type BlockId = u32;
const NONE: BlockId = BlockId::MAX;

/// What a cache may hold.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub gpu_bytes: u64,
    /// In all its tiers.
    pub total_bytes: u64,
    /// This bounds our own memory.
    pub blocks: usize,
}

struct Block {
    hash: u64,
    released: Micros,
    bytes: u32,
    /// The output that followed it, which the engine has cached too.
    output_bytes: u32,
    is_offloaded: bool,
    pins: u32,
    /// The pod has accepted a request with this block.
    confirmed: bool,
    /// Its neighbours in the list of unpinned blocks.
    older: BlockId,
    newer: BlockId,
}

impl Block {
    fn new(hash: u64, bytes: u32, pins: u32) -> Self {
        Self {
            hash,
            released: 0,
            bytes,
            output_bytes: 0,
            is_offloaded: false,
            pins,
            confirmed: false,
            older: NONE,
            newer: NONE,
        }
    }

    fn size(&self) -> u64 {
        u64::from(self.bytes) + u64::from(self.output_bytes)
    }
}

pub struct Cache {
    /// No other cache has had this number, so it tells block ids that were given out by an earlier one.
    pub epoch: u32,
    blocks: Slab<Block>,
    oldest: BlockId,
    /// A copy, so that a pick need not reach into the blocks of every pod.
    oldest_released: Option<Micros>,
    /// The next block to be offloaded.
    oldest_on_gpu: BlockId,
    newest: BlockId,
    confirmed_bytes: u64,
    /// The part of `confirmed_bytes` that is not on the GPU.
    offloaded_bytes: u64,
    has_evicted: bool,
}

/// What is known of one block.
#[derive(Clone, Copy, Default)]
pub struct BlockState {
    pub is_confirmed: bool,
    pub is_offloaded: bool,
}

impl Cache {
    pub fn new(epoch: u32) -> Self {
        Self {
            epoch,
            blocks: Slab::new(),
            oldest: NONE,
            oldest_released: None,
            oldest_on_gpu: NONE,
            newest: NONE,
            confirmed_bytes: 0,
            offloaded_bytes: 0,
            has_evicted: false,
        }
    }

    /// Adds a block with one pin.
    pub fn insert(&mut self, hash: u64, bytes: u32) -> BlockId {
        self.blocks.insert(Block::new(hash, bytes, 1)) as BlockId
    }

    /// Adds a block as the least recently used, if there is room for it.
    pub fn insert_oldest(&mut self, hash: u64, bytes: u32, capacity: Capacity) -> Option<BlockId> {
        let filled = self.confirmed_bytes + u64::from(bytes);
        if filled > capacity.total_bytes || self.blocks.len() >= capacity.blocks {
            return None;
        }
        let is_offloaded = filled > capacity.gpu_bytes || self.has_offloaded();
        let id = self.blocks.insert(Block { is_offloaded, ..Block::new(hash, bytes, 0) }) as BlockId;
        if is_offloaded {
            self.offloaded_bytes += u64::from(bytes);
        } else {
            self.oldest_on_gpu = id;
        }
        self.confirm(id);
        self.join(id, self.oldest);
        self.join(NONE, id);
        Some(id)
    }

    pub fn has_offloaded(&self) -> bool {
        self.offloaded_bytes > 0
    }

    pub fn hashes(&self) -> impl Iterator<Item = u64> {
        self.blocks.iter().map(|(_, block)| block.hash)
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
        BlockState { is_confirmed: block.confirmed, is_offloaded: block.is_offloaded }
    }

    /// Returns `id`. The output that followed the block is most likely in the new prompt, and is counted there.
    pub fn pin(&mut self, id: BlockId) -> BlockId {
        if self.pins(id) == 0 {
            self.unlink(id);
        }
        if let Some(block) = self.blocks.get_mut(id as usize) {
            block.pins += 1;
            self.confirmed_bytes -= u64::from(std::mem::take(&mut block.output_bytes));
        }
        id
    }

    /// Counts output that followed a pinned block.
    pub fn add_output(&mut self, id: BlockId, bytes: u32) {
        if let Some(block) = self.blocks.get_mut(id as usize).filter(|block| block.confirmed) {
            let added = bytes.min(u32::MAX - block.output_bytes);
            block.output_bytes += added;
            self.confirmed_bytes += u64::from(added);
        }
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
        if self.oldest_on_gpu == NONE {
            self.oldest_on_gpu = id;
        }
        None
    }

    /// Offloads the oldest unpinned blocks until the rest fit on the GPU.
    pub fn offload_over(&mut self, capacity: Capacity) {
        while self.confirmed_bytes - self.offloaded_bytes > capacity.gpu_bytes
            && let Some(block) = self.blocks.get_mut(self.oldest_on_gpu as usize)
        {
            block.is_offloaded = true;
            self.offloaded_bytes += block.size();
            self.oldest_on_gpu = block.newer;
        }
    }

    /// If the cache holds too much, removes the oldest unpinned block and returns its hash.
    pub fn evict_over(&mut self, capacity: Capacity) -> Option<u64> {
        if self.confirmed_bytes <= capacity.total_bytes && self.blocks.len() <= capacity.blocks {
            return None;
        }
        let id = self.oldest;
        self.unlink(id);
        let block = self.blocks.try_remove(id as usize)?;
        self.confirmed_bytes -= block.size();
        self.has_evicted = true;
        Some(block.hash)
    }

    pub fn next_victim_released(&self) -> Option<Micros> {
        if self.has_evicted { self.oldest_released } else { None }
    }

    /// Takes an unpinned block out of the list. It no longer counts as offloaded.
    fn unlink(&mut self, id: BlockId) {
        let Some(block) = self.blocks.get_mut(id as usize) else { return };
        if std::mem::take(&mut block.is_offloaded) {
            self.offloaded_bytes -= block.size();
        }
        let (older, newer) = (block.older, block.newer);
        if self.oldest_on_gpu == id {
            self.oldest_on_gpu = newer;
        }
        self.join(older, newer);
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
