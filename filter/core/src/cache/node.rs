//! One block, and the caches that hold it. Nearly always there is just one, which needs no allocation.

use super::blocks::BlockId;

#[derive(Clone, Copy)]
pub struct Holder {
    cache: u32,
    block: BlockId,
}

/// The size of this is most of the size of the index's table. So `forks` sits beside the tag, and the list is boxed.
pub enum Node {
    One {
        forks: u32,
        holder: Holder,
    },
    /// Sorted by cache.
    #[expect(clippy::box_collection)]
    Many {
        forks: u32,
        holders: Box<Vec<Holder>>,
    },
}

impl Node {
    pub fn new(cache: usize, block: BlockId) -> Self {
        Self::One { forks: 0, holder: Holder { cache: cache as u32, block } }
    }

    /// How many different prompts have parted from the known ones right after this block.
    pub fn forks(&self) -> u32 {
        let (Self::One { forks, .. } | Self::Many { forks, .. }) = self;
        *forks
    }

    pub fn add_fork(&mut self) {
        let (Self::One { forks, .. } | Self::Many { forks, .. }) = self;
        *forks = forks.saturating_add(1);
    }

    pub fn holders(&self) -> usize {
        self.as_slice().len()
    }

    /// Each holder's cache, and its own id for the block.
    pub fn blocks(&self) -> impl Iterator<Item = (usize, BlockId)> {
        self.as_slice().iter().map(|holder| (holder.cache as usize, holder.block))
    }

    pub fn get(&self, cache: usize) -> Option<BlockId> {
        self.as_slice().get(self.search(cache).ok()?).map(|holder| holder.block)
    }

    /// Adds a cache that is not a holder yet, and returns `block`.
    pub fn insert(&mut self, cache: usize, block: BlockId) -> BlockId {
        if let Self::One { forks, holder } = *self {
            *self = Self::Many { forks, holders: Box::new(vec![holder]) };
        }
        if let (Err(place), Self::Many { holders, .. }) = (self.search(cache), self) {
            holders.insert(place, Holder { cache: cache as u32, block });
        }
        block
    }

    /// Removes a cache, unless it is the last holder: then it returns true, and the caller drops the lot.
    pub fn remove_is_last(&mut self, cache: usize) -> bool {
        match (self.search(cache), self) {
            (Ok(place), Self::Many { holders, .. }) if holders.len() > 1 => {
                holders.remove(place);
                false
            }
            (found, _) => found.is_ok(),
        }
    }

    fn search(&self, cache: usize) -> Result<usize, usize> {
        self.as_slice().binary_search_by_key(&cache, |holder| holder.cache as usize)
    }

    fn as_slice(&self) -> &[Holder] {
        match self {
            Self::One { holder, .. } => std::slice::from_ref(holder),
            Self::Many { holders, .. } => holders,
        }
    }
}
