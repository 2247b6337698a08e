//! The requests that have been sent to pods, by this gateway or another, and have not ended.

mod charge;
mod entry;

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use self::entry::Entry;

pub(super) use self::entry::Via;
use super::pool::Pool;
use super::sessions::Sessions;
use crate::Micros;
use crate::event::{Live, Progress, RequestId};

/// The gateway that a request came through.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    Local,
    Peer(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub origin: Origin,
    pub id: RequestId,
}

impl Key {
    pub fn local(id: RequestId) -> Self {
        Self { origin: Origin::Local, id }
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    entries: FxHashMap<Key, Entry>,
}

impl Ledger {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn contains(&self, key: Key) -> bool {
        self.entries.contains_key(&key)
    }

    pub fn requests_of(&self, origin: Origin) -> impl Iterator<Item = RequestId> {
        self.entries.keys().filter(move |key| key.origin == origin).map(|key| key.id)
    }

    /// The requests that have no first token yet.
    pub fn without_token(&self) -> impl Iterator<Item = (Key, &Live)> {
        let waiting = self.entries.iter().filter(|(_, entry)| entry.is_waiting_for_token());
        waiting.map(|(&key, entry)| (key, entry.live()))
    }

    /// Charges a request to its pod. The ledger must not have `key` already.
    pub fn open(
        &mut self,
        now: Micros,
        pool: &mut Pool,
        sessions: &mut Sessions,
        key: Key,
        live: Live,
        via: Via,
    ) {
        self.entries.insert(key, Entry::open(now, pool, sessions, live, via));
    }

    /// Returns whether the request was in the ledger.
    pub fn advance(
        &mut self,
        now: Micros,
        pools: &mut BTreeMap<String, Pool>,
        sessions: &mut Sessions,
        key: Key,
        progress: &Progress,
    ) -> bool {
        let Some(entry) = self.entries.get_mut(&key) else { return false };
        if let Some(pool) = pools.get_mut(entry.pool_id()) {
            entry.advance(now, pool, sessions, progress);
        }
        if progress.finished {
            self.entries.remove(&key);
        }
        true
    }

    pub fn add_to_flows(&self, pools: &mut BTreeMap<String, Pool>) {
        for entry in self.entries.values() {
            if let Some(pool) = pools.get_mut(entry.pool_id()) {
                entry.add_to_flows(pool);
            }
        }
    }

    pub fn handle_tick(&mut self, now: Micros, pools: &mut BTreeMap<String, Pool>) {
        for entry in self.entries.values_mut().filter(|entry| entry.is_waiting_for_token()) {
            if let Some(pool) = pools.get_mut(entry.pool_id()) {
                entry.handle_tick(now, pool);
            }
        }
    }
}
