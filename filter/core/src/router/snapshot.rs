//! What one Router passes on to the next, as on a reload.

use podpick_wire::proto;
use podpick_wire::report::{Report, WHOLE_GATEWAY};
use podpick_wire::state::Loads;
use prost::Message;

use super::ledger::{Key, Origin};
use super::pool::{PodCache, PodHealth};
use super::residents::SavedSession;
use super::sessions::Session;
use super::{ReportScope, Router};
use crate::event::{Live, RequestId};
use crate::{Micros, SECOND};

/// The requests that waited under the last Router ask again within this time.
const TIME_TO_RETURN: Micros = 5 * SECOND;
/// Taking in this many holds up picks for some tens of milliseconds.
const MAX_EXPORTED_BLOCKS: usize = 250_000;

/// What a Router has learned and counted, for another to start from.
#[derive(Clone, PartialEq, Message)]
pub struct Snapshot {
    #[prost(message, repeated, tag = "1")]
    caches: Vec<PodCache>,
    #[prost(message, repeated, tag = "2")]
    sessions: Vec<Session>,
    #[prost(message, repeated, tag = "3")]
    reports: Vec<proto::Report>,
    #[prost(message, optional, tag = "4")]
    loads: Option<Loads>,
    /// What other gateways have not been told yet.
    #[prost(bytes, tag = "5")]
    events: Vec<u8>,
    #[prost(message, repeated, tag = "6")]
    residents: Vec<SavedSession>,
    #[prost(message, repeated, tag = "7")]
    waits: Vec<SavedWait>,
    /// Release 0.1.0 has none, and says only in `reports` which pods are failing.
    #[prost(message, repeated, tag = "8")]
    health: Vec<PodHealth>,
    #[prost(fixed64, tag = "9")]
    last_relayed: u64,
    /// Those that have no first token yet, and so are not in `caches`. No census lists another gateway's request, or
    /// one that ends before its worker hears of the move.
    #[prost(message, repeated, tag = "10")]
    requests: Vec<SavedRequest>,
}

#[derive(Clone, PartialEq, Message)]
struct SavedRequest {
    #[prost(uint64, tag = "1")]
    id: RequestId,
    #[prost(message, required, tag = "2")]
    live: proto::Live,
    /// The gateway that it came through, if that is not this one.
    #[prost(fixed64, optional, tag = "3")]
    peer: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
struct SavedWait {
    #[prost(uint64, tag = "1")]
    request: RequestId,
    #[prost(uint64, tag = "2")]
    waited: Micros,
}

/// A wait that began under the last Router, and whose request has yet to join one of our queues.
pub(super) struct InheritedWait {
    request: RequestId,
    since: Micros,
    forgotten_at: Micros,
}

impl Router {
    /// A snapshot has only the most recently used part of the prefix index.
    pub fn export(&mut self, now: Micros) -> Snapshot {
        let blocks_per_pod = MAX_EXPORTED_BLOCKS / self.endpoints.max(1);
        let caches =
            self.pools.iter().flat_map(|(id, pool)| pool.export_caches(id, blocks_per_pod)).collect();
        let loads = self.loads.as_ref().map(|(loads, _)| loads.clone());
        let reports = self.poll_reports(now, ReportScope::All).into_iter().map(Into::into).collect();
        let residents = self.pools.iter().flat_map(|(id, pool)| pool.residents.export(now, id)).collect();
        let waiting =
            self.pools.values().flat_map(|pool| pool.queue.requests().chain(pool.newcomers.requests()));
        let waits =
            waiting.map(|one| SavedWait { request: one.id, waited: now.saturating_sub(one.since) }).collect();
        let save = |(key, live): (Key, &Live)| SavedRequest {
            id: key.id,
            live: live.clone().into(),
            peer: match key.origin {
                Origin::Local => None,
                Origin::Peer(peer) => Some(peer),
            },
        };
        Snapshot {
            requests: self.ledger.without_token().map(save).collect(),
            health: self.pools.iter().flat_map(|(id, pool)| pool.export_health(now, id)).collect(),
            last_relayed: self.last_relayed(),
            residents,
            waits,
            caches,
            loads,
            sessions: self.sessions.export(),
            reports,
            events: self.poll_events(),
        }
    }

    pub fn import(&mut self, now: Micros, snapshot: Snapshot) {
        if self.loads.is_none()
            && let Some(loads) = snapshot.loads
        {
            self.handle_loads(now, &loads);
        }
        self.sessions.import(snapshot.sessions);
        self.peers.inherit(snapshot.events, snapshot.last_relayed);
        for report in snapshot.reports.into_iter().map(Report::from) {
            if let Some(pool) = self.pools.get_mut(&report.pool) {
                pool.import_report(now, &report);
            } else if report.pool == WHOLE_GATEWAY {
                self.series.continue_from(&report);
            }
        }
        for health in snapshot.health {
            if let Some(pool) = self.pools.get_mut(&health.pool) {
                pool.import_health(now, health);
            }
        }
        for session in snapshot.residents {
            if let Some(pool) = self.pools.get_mut(&session.pool) {
                pool.residents.import(now, session);
            }
        }
        for SavedWait { request, waited } in snapshot.waits {
            let (since, forgotten_at) = (now.saturating_sub(waited), now + TIME_TO_RETURN);
            self.inherited_waits.push(InheritedWait { request, since, forgotten_at });
        }
        for cache in snapshot.caches {
            if let Some(pool) = self.pools.get_mut(&cache.pool) {
                pool.import_cache(cache);
            }
        }
        for SavedRequest { id, live, peer } in snapshot.requests {
            match peer {
                Some(peer) => self.inherit_from_peer(now, peer, id, live.into()),
                None if !self.knows(id) => self.adopt(now, id, live.into()),
                None => {}
            }
        }
    }

    /// A request's time to wait does not start again with a new Router.
    pub(super) fn continue_inherited_waits(&mut self, now: Micros) {
        self.inherited_waits.retain(|&InheritedWait { request, since, forgotten_at }| {
            let pool = self.waiting.get(&request).and_then(|pool| self.pools.get_mut(pool));
            let is_back = pool.is_some_and(|pool| {
                pool.queue.backdate(request, since) || pool.newcomers.backdate(request, since)
            });
            !is_back && now < forgotten_at
        });
    }
}
