//! What gateways tell each other, through the controller, of their requests.
//!
//! Another gateway's request goes into the ledger like one of our own. Any message may be lost: each gateway
//! lists its open requests every second, and one that falls silent has them all released.

use podpick_wire::proto::{OpenRequests, PeerEvent};
use podpick_wire::stream::Relayed;
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Router;
use super::ledger::{Key, Origin, Via};
use crate::client::Client;
use crate::event::{Live, Progress, RequestId};
use crate::{Micros, SECOND};

/// A gateway lists its open requests this often, so a lost event misleads the others for no longer.
const LIST_EVERY: Micros = SECOND;
/// A gateway that has missed three lists has gone.
const SILENCE: Micros = 3 * LIST_EVERY;
/// Events that nobody collects are dropped past this size.
const MAX_OUTBOX_BYTES: usize = 1 << 20;
/// Past this many requests in the ledger, other gateways' are known by scrapes alone.
const MAX_ENTRIES: usize = 1 << 18;

#[derive(Default)]
pub(super) struct Peers {
    /// Events, each with its length before it.
    outbox: Vec<u8>,
    last_heard: FxHashMap<u64, Micros>,
    next_list: Micros,
    /// The id of the latest batch from the controller, or 0.
    last_relayed: u64,
}

impl Peers {
    /// `identity` is that of the request's pod.
    pub fn tell_live(&mut self, id: RequestId, live: &Live, identity: u64) {
        let mut live = live.clone();
        live.pick.client = Client::default();
        self.tell(PeerEvent { id, live: Some(live.into()), identity, ..PeerEvent::default() });
    }

    pub fn tell_progress(&mut self, id: RequestId, progress: &Progress) {
        self.tell(PeerEvent { id, progress: Some(progress.clone().into()), ..PeerEvent::default() });
    }

    /// Goes on from an earlier Router. Its unsent events go out first.
    pub fn inherit(&mut self, mut events: Vec<u8>, last_relayed: u64) {
        if self.last_relayed == 0 {
            self.last_relayed = last_relayed;
        }
        events.append(&mut self.outbox);
        self.outbox = events;
    }

    fn tell(&mut self, event: PeerEvent) {
        if self.outbox.len() < MAX_OUTBOX_BYTES {
            // A Vec has room for anything.
            let _ = event.encode_length_delimited(&mut self.outbox);
        }
    }
}

impl Router {
    pub fn handle_relayed(&mut self, now: Micros, batch: &Relayed) {
        self.peers.last_relayed = batch.id;
        self.handle_events(now, batch.origin, &batch.events);
    }

    /// Where a new stream to the controller is to go on from.
    pub fn last_relayed(&self) -> u64 {
        self.peers.last_relayed
    }

    /// Takes what [`Self::poll_events`] gave on the gateway `peer`.
    pub fn handle_events(&mut self, now: Micros, peer: u64, mut events: &[u8]) {
        self.peers.last_heard.insert(peer, now);
        while let Ok(event) = PeerEvent::decode_length_delimited(&mut events) {
            let key = Key { origin: Origin::Peer(peer), id: event.id };
            if let Some(live) = event.live {
                self.open_for_peer(now, key, live.into(), event.identity);
            }
            if let Some(progress) = event.progress {
                self.advance(now, key, &progress.into());
            }
            if let Some(OpenRequests { ids }) = event.open_requests {
                let open: FxHashSet<_> = ids.into_iter().collect();
                self.release_of_peer(now, peer, |id| !open.contains(&id));
            }
        }
        self.serve_queues(now);
    }

    /// What the other gateways have not been told yet.
    pub fn poll_events(&mut self) -> Vec<u8> {
        let capacity = self.peers.outbox.len();
        std::mem::replace(&mut self.peers.outbox, Vec::with_capacity(capacity))
    }

    pub fn has_events(&self) -> bool {
        !self.peers.outbox.is_empty()
    }

    /// Lists our open requests when that is due, and releases those of gateways that have gone.
    pub(super) fn tick_peers(&mut self, now: Micros) {
        if now >= self.peers.next_list {
            self.peers.next_list = now + LIST_EVERY;
            let ids: Vec<_> = self.ledger.requests_of(Origin::Local).collect();
            if !ids.is_empty() {
                self.peers
                    .tell(PeerEvent { open_requests: Some(OpenRequests { ids }), ..PeerEvent::default() });
            }
        }
        let silent: Vec<_> = self.peers.last_heard.extract_if(|_, heard| now >= *heard + SILENCE).collect();
        for (peer, _) in silent {
            self.release_of_peer(now, peer, |_| true);
        }
    }

    /// Takes a request of the gateway `peer` from an earlier Router.
    pub(super) fn inherit_from_peer(&mut self, now: Micros, peer: u64, id: RequestId, live: Live) {
        let pod = self.pools.get(&live.pick.pool).and_then(|pool| pool.pod(&live.address));
        if let Some(identity) = pod.map(|pod| pod.identity()) {
            self.peers.last_heard.insert(peer, now);
            self.open_for_peer(now, Key { origin: Origin::Peer(peer), id }, live, identity);
        }
    }

    fn open_for_peer(&mut self, now: Micros, key: Key, live: Live, identity: u64) {
        self.advance(now, key, &Progress::finished());
        if self.ledger.len() < MAX_ENTRIES
            && let Some(pool) = self.pools.get_mut(&live.pick.pool)
            && pool.pod(&live.address).is_some_and(|pod| pod.identity() == identity)
        {
            pool.count_turn(live.pick.is_auxiliary);
            self.ledger.open(now, pool, &mut self.sessions, key, live, Via::Peer);
        }
    }

    fn release_of_peer(&mut self, now: Micros, peer: u64, is_lost: impl Fn(RequestId) -> bool) {
        let origin = Origin::Peer(peer);
        let lost: Vec<_> = self.ledger.requests_of(origin).filter(|&id| is_lost(id)).collect();
        for id in lost {
            self.advance(now, Key { origin, id }, &Progress::finished());
        }
    }
}
