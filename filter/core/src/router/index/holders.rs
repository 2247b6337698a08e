//! The pods that hold one block. Nearly always there is just one, which needs no allocation.

use super::cache::BlockId;

#[derive(Clone, Copy)]
pub(super) struct Holder {
    slot: u32,
    block: BlockId,
}

pub(super) enum Holders {
    One(Holder),
    /// Sorted by slot. Boxed, since the size of this enum is most of the size of the index's table.
    #[expect(clippy::box_collection)]
    Many(Box<Vec<Holder>>),
}

impl Holders {
    pub fn one(slot: usize, block: BlockId) -> Self {
        Self::One(Holder { slot: slot as u32, block })
    }

    pub fn len(&self) -> usize {
        self.as_slice().len()
    }

    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.as_slice().iter().map(|holder| holder.slot as usize)
    }

    pub fn get(&self, slot: usize) -> Option<BlockId> {
        self.as_slice().get(self.search(slot).ok()?).map(|holder| holder.block)
    }

    /// Adds a pod that is not a holder yet, and returns `block`.
    pub fn insert(&mut self, slot: usize, block: BlockId) -> BlockId {
        if let Self::One(only) = *self {
            *self = Self::Many(Box::new(vec![only]));
        }
        if let (Err(place), Self::Many(holders)) = (self.search(slot), self) {
            holders.insert(place, Holder { slot: slot as u32, block });
        }
        block
    }

    /// Removes a pod, unless it is the last holder: then it returns true, and the caller drops the lot.
    pub fn remove_is_last(&mut self, slot: usize) -> bool {
        match (self.search(slot), self) {
            (Ok(place), Self::Many(holders)) if holders.len() > 1 => {
                holders.remove(place);
                false
            }
            (found, _) => found.is_ok(),
        }
    }

    fn search(&self, slot: usize) -> Result<usize, usize> {
        self.as_slice().binary_search_by_key(&slot, |holder| holder.slot as usize)
    }

    fn as_slice(&self) -> &[Holder] {
        match self {
            Self::One(only) => std::slice::from_ref(only),
            Self::Many(holders) => holders,
        }
    }
}
