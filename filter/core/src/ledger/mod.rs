//! The requests that have been sent to pods, by this gateway or another, and what is counted of them.

mod charge;
mod entry;
pub mod flows;
mod named;
mod peers;
pub mod quotas;
pub mod series;
pub mod tally;
pub mod waits;

use std::collections::BTreeMap;

use podpick_wire::recent::{Recent, RequestRecord};
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use self::entry::Entry;
use self::peers::Peers;
pub use self::peers::{LIST_EVERY, SILENCE};
use self::quotas::Quotas;
use crate::Micros;
use crate::event::{Hang, Live, Pick, Progress, RequestId};
use crate::policy::sessions::Sessions;
use crate::pool::Pool;
use crate::shared::{OpenRequests, PeerEvent};

/// Past this many requests in the ledger, other gateways' are known by scrapes alone.
const MAX_ENTRIES: usize = 1 << 18;

/// Each report has up to this many of the requests that went well, and as many of the others.
const RECORDS_PER_REPORT: usize = 20;

type Pools = BTreeMap<String, Pool>;

/// The gateway that a request came through.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Origin {
    Local,
    Peer(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub origin: Origin,
    pub id: RequestId,
}

impl Key {
    pub fn local(id: RequestId) -> Self {
        Self { origin: Origin::Local, id }
    }
}

#[derive(Default)]
pub struct Ledger {
    pub peers: Peers,
    /// What the hosts have not been told yet.
    pub hangs: Vec<Hang>,
    pub quotas: Quotas,
    /// Our own requests that have ended since the last report.
    pub recent: Recent<RequestRecord, RECORDS_PER_REPORT>,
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

    pub fn picks(&self) -> impl Iterator<Item = &Pick> {
        self.entries.values().map(|entry| &entry.live().pick)
    }

    /// The requests that have no first token yet.
    pub fn without_token(&self) -> impl Iterator<Item = (Key, &Live)> {
        let waiting = self.entries.iter().filter(|(_, entry)| entry.is_waiting_for_token());
        waiting.map(|(&key, entry)| (key, entry.live()))
    }

    /// Charges one of our own requests to its pod, and tells the other gateways. The ledger must not have it already.
    pub fn open(&mut self, now: Micros, pool: &mut Pool, sessions: &mut Sessions, id: RequestId, live: Live) {
        self.peers.tell_live(id, &live, pool.pod(&live.address).map_or(0, |pod| pod.identity()));
        self.entries.insert(Key::local(id), Entry::open(now, pool, sessions, live, Origin::Local));
    }

    /// Charges another gateway's request. `identity` is that of the pod which it was sent to.
    pub fn open_for_peer(
        &mut self,
        now: Micros,
        pools: &mut Pools,
        sessions: &mut Sessions,
        key: Key,
        live: Live,
        identity: u64,
    ) {
        self.advance(now, pools, sessions, key, &Progress::finished());
        if self.len() < MAX_ENTRIES
            && let Some(pool) = pools.get_mut(&live.pick.pool)
            && pool.pod(&live.address).is_some_and(|pod| pod.identity() == identity)
        {
            pool.count_turn(live.pick.is_auxiliary);
            self.entries.insert(key, Entry::open(now, pool, sessions, live, key.origin));
        }
    }

    /// Returns whether the request was in the ledger.
    pub fn advance(
        &mut self,
        now: Micros,
        pools: &mut Pools,
        sessions: &mut Sessions,
        key: Key,
        progress: &Progress,
    ) -> bool {
        let Some(entry) = self.entries.get_mut(&key) else { return false };
        if let Some(pool) = entry.pool(pools) {
            entry.advance(now, pool, sessions, progress);
        }
        if progress.finished {
            self.close(now, pools, key);
        }
        if key.origin == Origin::Local {
            self.peers.tell_progress(key.id, progress);
        }
        true
    }

    /// Takes what [`Peers::poll_events`] gave on the gateway `peer`.
    pub fn handle_events(
        &mut self,
        now: Micros,
        pools: &mut Pools,
        sessions: &mut Sessions,
        peer: u64,
        mut events: &[u8],
    ) {
        self.peers.handle_sign_of_life(now, peer);
        while let Ok(event) = PeerEvent::decode_length_delimited(&mut events) {
            let key = Key { origin: Origin::Peer(peer), id: event.id };
            if let Some(mut live) = event.live {
                live.pick.prompt.check();
                self.open_for_peer(now, pools, sessions, key, live, event.identity);
            }
            if let Some(progress) = event.progress {
                self.advance(now, pools, sessions, key, &progress);
            }
            if let Some(OpenRequests { ids }) = event.open_requests {
                self.release_all_but(now, pools, sessions, key.origin, &ids.into_iter().collect());
            }
            if let Some(claim) = event.claim
                && let Some(pool) = pools.get_mut(&claim.pool)
            {
                pool.lanes.claims.handle_peer(now, peer, &claim);
            }
        }
    }

    pub fn add_to_flows(&self, pools: &mut Pools) {
        for entry in self.entries.values() {
            if let Some(pool) = entry.pool(pools) {
                entry.add_to_flows(pool);
            }
        }
    }

    pub fn handle_tick(&mut self, now: Micros, pools: &mut Pools, sessions: &mut Sessions) {
        for (key, entry) in self.entries.iter_mut().filter(|(_, entry)| entry.is_waiting_for_token()) {
            let Some(pool) = entry.pool(pools) else { continue };
            entry.handle_tick(now, pool);
            if entry.check_for_hang(now, pool) {
                self.hangs.push(Hang { id: key.id, address: entry.live().address.clone() });
            }
        }
        self.quotas.handle_tick(now);
        let own = self.entries.keys().filter(|key| key.origin == Origin::Local);
        self.peers.list_if_due(now, own.map(|key| key.id));
        for peer in self.peers.take_silent(now) {
            self.release_all_but(now, pools, sessions, Origin::Peer(peer), &FxHashSet::default());
        }
    }

    fn close(&mut self, now: Micros, pools: &mut Pools, key: Key) {
        let Some(entry) = self.entries.remove(&key) else { return };
        let pick = &entry.live().pick;
        if let Some(quota) = pick.quota {
            let prompt = entry.pool(pools).map_or(0.0, |pool| pool.calibration.tokens(pick.prompt.bytes));
            self.quotas.charge(now, quota, entry.tokens_used(prompt as u64));
        }
        if key.origin == Origin::Local
            && let Some(record) = entry.into_record()
        {
            self.recent.push(record.went_well(), record);
        }
    }

    fn release_all_but(
        &mut self,
        now: Micros,
        pools: &mut Pools,
        sessions: &mut Sessions,
        origin: Origin,
        open: &FxHashSet<RequestId>,
    ) {
        let lost: Vec<_> = self.requests_of(origin).filter(|id| !open.contains(id)).collect();
        for id in lost {
            self.advance(now, pools, sessions, Key { origin, id }, &Progress::finished());
        }
    }
}
