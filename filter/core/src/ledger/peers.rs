//! What gateways tell each other, through the controller, of their requests.
//!
//! Another gateway's request goes into the ledger like one of our own. Any message may be lost: each gateway
//! lists its open requests every second, and one that falls silent has them all released.

use prost::Message;
use rustc_hash::FxHashMap;

use crate::client::Client;
use crate::event::{Live, Progress, RequestId};
use crate::shared::{OpenRequests, PeerEvent, RoomClaim};
use crate::{Micros, SECOND};

/// A gateway lists its open requests this often, so a lost event misleads the others for no longer.
pub const LIST_EVERY: Micros = SECOND;
/// A gateway that has missed three lists has gone.
pub const SILENCE: Micros = 3 * LIST_EVERY;
/// Events that nobody collects are dropped past this size.
const MAX_OUTBOX_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Peers {
    /// The id of the latest batch from the controller, or 0. A new stream goes on from there.
    pub last_relayed: u64,
    /// When to list our open requests next.
    pub next_list: Micros,
    /// Events, each with its length before it.
    outbox: Vec<u8>,
    last_heard: FxHashMap<u64, Micros>,
    /// The last list was empty, and no request has begun since. Another would tell nothing new.
    is_known_idle: bool,
}

impl Peers {
    /// `identity` is that of the request's pod.
    pub fn tell_live(&mut self, id: RequestId, live: &Live, identity: u64) {
        let mut live = live.clone();
        live.pick.client = Client::default();
        self.is_known_idle = false;
        self.tell(PeerEvent { id, live: Some(live), identity, ..PeerEvent::default() });
    }

    pub fn tell_progress(&mut self, id: RequestId, progress: &Progress) {
        self.tell(PeerEvent { id, progress: Some(progress.clone()), ..PeerEvent::default() });
    }

    pub fn tell_claim(&mut self, claim: RoomClaim) {
        self.tell(PeerEvent { claim: Some(claim), ..PeerEvent::default() });
    }

    pub fn list_if_due(&mut self, now: Micros, open: impl Iterator<Item = RequestId>) {
        if now < self.next_list {
            return;
        }
        self.next_list = now + LIST_EVERY;
        if self.is_known_idle {
            return;
        }
        let ids: Vec<_> = open.collect();
        self.is_known_idle = ids.is_empty();
        self.tell(PeerEvent { open_requests: Some(OpenRequests { ids }), ..PeerEvent::default() });
    }

    /// What the other gateways have not been told yet.
    pub fn poll_events(&mut self) -> Vec<u8> {
        let capacity = self.outbox.len();
        std::mem::replace(&mut self.outbox, Vec::with_capacity(capacity))
    }

    pub fn has_events(&self) -> bool {
        !self.outbox.is_empty()
    }

    pub fn handle_sign_of_life(&mut self, now: Micros, peer: u64) {
        self.last_heard.insert(peer, now);
    }

    /// Forgets the gateways that have gone, and returns them.
    pub fn take_silent(&mut self, now: Micros) -> Vec<u64> {
        self.last_heard.extract_if(|_, heard| now >= *heard + SILENCE).map(|(peer, _)| peer).collect()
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
