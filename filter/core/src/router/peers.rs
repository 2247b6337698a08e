//! What gateways tell each other, through the controller, of their requests.
//!
//! Another gateway's request goes into the ledger like one of our own. Any message may be lost: each gateway
//! lists its open requests every second, and one that falls silent has them all released.

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use super::ledger::{Entry, Via};
use super::{LOCAL, Router, finished};
use crate::event::{Live, Progress, RequestId};
use crate::{Micros, SECOND};

/// Names a gateway.
pub(super) type Origin = u64;

const CENSUS: Micros = SECOND;
const SILENCE: Micros = 3 * SECOND;
/// Events that nobody collects are dropped past this size.
const MAX_OUTBOX_BYTES: usize = 1 << 20;
/// Past this many requests in the ledger, other gateways' are known by scrapes alone.
const MAX_ENTRIES: usize = 1 << 18;

#[derive(Clone, PartialEq, Message)]
pub(super) struct Event {
    #[prost(uint64, tag = "1")]
    pub id: RequestId,
    #[prost(message, optional, tag = "2")]
    pub live: Option<Live>,
    /// That of the pod in `live`. An event can outlive its pod, whose address another then takes.
    #[prost(fixed64, tag = "3")]
    pub identity: u64,
    #[prost(message, optional, tag = "4")]
    pub progress: Option<Progress>,
    #[prost(message, optional, tag = "5")]
    pub census: Option<Census>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Census {
    #[prost(uint64, repeated, tag = "1")]
    open: Vec<RequestId>,
}

#[derive(Default)]
pub(super) struct Peers {
    /// Events, each with its length before it.
    outbox: Vec<u8>,
    last_heard: FxHashMap<Origin, Micros>,
    next_census: Micros,
    /// There may be other gateways, and we hear nothing of them.
    pub are_out_of_reach: bool,
}

impl Peers {
    pub fn tell(&mut self, event: &Event) {
        if self.outbox.len() < MAX_OUTBOX_BYTES {
            // A Vec has room for anything.
            let _ = event.encode_length_delimited(&mut self.outbox);
        }
    }
}

impl Router {
    /// Takes what [`Self::poll_events`] gave on the gateway `origin`.
    pub fn handle_events(&mut self, now: Micros, origin: u64, mut events: &[u8]) {
        if origin == LOCAL {
            return;
        }
        self.peers.last_heard.insert(origin, now);
        while let Ok(Event { id, live, identity, progress, census }) =
            Event::decode_length_delimited(&mut events)
        {
            if let Some(live) = live {
                self.advance(now, (origin, id), &finished());
                let pool = self.pools.get_mut(&live.pick.pool).filter(|_| self.ledger.len() < MAX_ENTRIES);
                if let Some(pool) =
                    pool.filter(|pool| pool.pod(&live.address).is_some_and(|pod| pod.identity == identity))
                {
                    pool.count_turn(live.pick.is_auxiliary);
                    let entry = Entry::open(now, pool, &mut self.sessions, live, Via::Peer);
                    self.ledger.insert((origin, id), entry);
                }
            }
            if let Some(progress) = progress {
                self.advance(now, (origin, id), &progress);
            }
            if let Some(census) = census {
                let open: FxHashSet<_> = census.open.into_iter().collect();
                self.release_of(now, origin, |id| !open.contains(&id));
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

    /// While gateways cannot hear each other, they place new conversations by hash, and so still agree.
    pub fn set_peers_out_of_reach(&mut self, out_of_reach: bool) {
        self.peers.are_out_of_reach = out_of_reach;
    }

    pub(super) fn tend_peers(&mut self, now: Micros) {
        if now >= self.peers.next_census {
            self.peers.next_census = now + CENSUS;
            let open: Vec<_> = self.own_requests().collect();
            if !open.is_empty() {
                self.peers.tell(&Event { census: Some(Census { open }), ..Event::default() });
            }
        }
        let silent: Vec<_> = self.peers.last_heard.extract_if(|_, heard| now >= *heard + SILENCE).collect();
        silent.into_iter().for_each(|(origin, _)| self.release_of(now, origin, |_| true));
    }

    fn release_of(&mut self, now: Micros, origin: Origin, lost: impl Fn(RequestId) -> bool) {
        for key in
            self.ledger.keys().copied().filter(|&(from, id)| from == origin && lost(id)).collect::<Vec<_>>()
        {
            self.advance(now, key, &finished());
        }
    }
}
