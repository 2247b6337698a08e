//! The one place in an Envoy that knows every pod's load and cache, and so the one that picks.

mod adapters;
mod admission;
mod charge;
mod explain;
mod gauges;
mod health;
mod index;
mod lanes;
mod ledger;
mod peers;
mod pod;
mod policy;
mod pool;
mod queue;
mod rank;
mod sessions;
mod speed;
mod tally;
#[cfg(test)]
mod tests;
mod waits;

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use podpick_wire::config::PluginConfig;
use podpick_wire::state::Loads;
use podpick_wire::stream::{Explanation, Report};
use prost::Message;
use rustc_hash::FxHashMap;

use self::ledger::{Entry, Via};
use self::peers::{Event, Origin, Peers};
use self::pool::{PodCache, Pool};
use self::sessions::{Session, Sessions};
use crate::directory::Directory;
use crate::event::{Decision, Live, Pick, Progress, RequestId};
use crate::local::Pressures;
use crate::{Micros, SECOND};

/// Scraped load older than this is forgotten, and picks go by the ledger alone.
const LOAD_LIFETIME: Micros = 2 * SECOND;
/// Envoy hears of a pod by another path, and until then answers 503 for a pool that was empty.
const ENDPOINT_LAG: Micros = SECOND;
/// A pool that has gone is still picked from for this long, since workers hear of that after the Router does.
const RETIREMENT: Micros = 2 * SECOND;
/// The blocks that all the prefix indexes of a Router may hold. A few more would double the size of the hash table.
const MAX_BLOCKS: usize = 1_750_000;
/// Taking in this many holds up picks for some tens of milliseconds.
const MAX_EXPORTED_BLOCKS: usize = 250_000;
/// The origin of this gateway's own requests.
const LOCAL: Origin = 0;

/// What a Router has learned and counted, for another to start from.
#[derive(Clone, PartialEq, Message)]
pub struct Memory {
    #[prost(message, repeated, tag = "1")]
    caches: Vec<PodCache>,
    #[prost(message, repeated, tag = "2")]
    sessions: Vec<Session>,
    #[prost(message, repeated, tag = "3")]
    reports: Vec<Report>,
    #[prost(message, optional, tag = "4")]
    loads: Option<Loads>,
}

pub struct Router {
    /// It has lost the controller, so its pools may be out of date.
    pub is_cut_off: bool,
    config: PluginConfig,
    version: u64,
    pools: BTreeMap<String, Pool>,
    /// The pools' ids in the state's order, which [`Loads`] and [`Pressures`] follow.
    order: Vec<String>,
    endpoints: usize,
    /// The requests that have been sent, by this gateway or another.
    ledger: FxHashMap<(Origin, RequestId), Entry>,
    /// The pool of each request that waits in a queue.
    waiting: FxHashMap<RequestId, String>,
    /// For requests that have left a queue.
    decisions: VecDeque<(RequestId, Decision)>,
    sessions: Sessions,
    peers: Peers,
    /// The last scrapes, and when they expire.
    loads: Option<(Loads, Micros)>,
    rng: Rng,
}

impl Router {
    pub fn new(config: PluginConfig, seed: u64) -> Self {
        Self {
            is_cut_off: false,
            config,
            version: 0,
            pools: BTreeMap::new(),
            order: Vec::new(),
            endpoints: 0,
            ledger: FxHashMap::default(),
            waiting: FxHashMap::default(),
            decisions: VecDeque::new(),
            sessions: Sessions::default(),
            peers: Peers::default(),
            loads: None,
            rng: Rng::with_seed(seed),
        }
    }

    /// Everything that it has learned and counted stays. `directory` is the state that it last had.
    pub fn set_config(&mut self, now: Micros, config: PluginConfig, directory: Option<&Directory>) {
        self.pools.iter_mut().for_each(|(id, pool)| pool.settings = config.routing_of(id));
        self.config = config;
        directory.into_iter().for_each(|directory| self.handle_state(now, directory));
        self.pools.values_mut().for_each(|pool| {
            let evicted = pool.evict_over_limits();
            evicted.iter().for_each(|(id, _)| drop(self.waiting.remove(id)));
            self.decisions.extend(evicted);
        });
    }

    /// Pods that stay keep their load, cache and counters.
    pub fn handle_state(&mut self, now: Micros, directory: &Directory) {
        self.endpoints = directory.pools().map(|(_, pool)| pool.endpoints.len()).sum();
        let mut before = std::mem::take(&mut self.pools);
        for (id, spec) in directory.pools() {
            let kept = before.remove(id).filter(|pool| pool.retired_until.is_none());
            let mut pool = kept.unwrap_or_else(|| Pool::new(id, self.config.routing_of(id), &mut self.rng));
            if pool.pods.is_empty() && pool.queued() > 0 {
                pool.opens_at = now + ENDPOINT_LAG;
            }
            let catalogs = directory.catalogs(id).cloned().unwrap_or_default();
            pool.set_members(&spec.endpoints, catalogs, MAX_BLOCKS / self.endpoints.max(1), &mut self.rng);
            if self.loads.is_some() {
                for (_, pod) in &mut pool.pods {
                    pod.await_first_scrape();
                }
            }
            self.pools.insert(id.to_owned(), pool);
        }
        self.order = directory.pools().map(|(id, _)| id.to_owned()).collect();
        self.version = directory.state().version;
        let orphans = self.waiting.extract_if(|_, pool| before.contains_key(pool));
        self.decisions.extend(orphans.map(|(id, _)| (id, Decision::default())));
        for (id, mut pool) in before {
            pool.retire(now + RETIREMENT);
            self.pools.insert(id, pool);
        }
        self.serve_queues(now);
    }

    pub fn handle_loads(&mut self, now: Micros, loads: &Loads) {
        if loads.version != self.version {
            return;
        }
        self.loads = Some((loads.clone(), now + LOAD_LIFETIME));
        for (id, loads) in self.order.iter().zip(&loads.pools) {
            if let Some(pool) = self.pools.get_mut(id) {
                pool.set_loads(now, &loads.endpoints);
            }
        }
        self.serve_queues(now);
    }

    /// Counts a request that this Router did not pick for, in place of anything it had under that id.
    pub fn adopt(&mut self, now: Micros, id: RequestId, live: Live) {
        self.release(now, id);
        if let Some(pool) = self.pools.get_mut(&live.pick.pool) {
            pool.count_turn(live.pick.is_auxiliary);
        }
        self.open(now, id, live, 0);
    }

    pub fn handle_progress(&mut self, now: Micros, id: RequestId, progress: &Progress) {
        if let Some(attribution) =
            progress.attribution.as_ref().filter(|_| !self.ledger.contains_key(&(LOCAL, id)))
        {
            let pick = Pick { pool: attribution.pool.clone(), ..Pick::default() };
            self.adopt(now, id, Live { pick, ..Live::default() });
        }
        if self.advance(now, (LOCAL, id), progress) {
            self.peers.tell(&Event { id, progress: Some(progress.clone()), ..Event::default() });
        } else if progress.finished {
            self.leave_queue(id);
        }
        self.serve_queues(now);
    }

    /// Lets no request out of a queue before `time`. A new Router needs that until it has heard what is in flight.
    pub fn open_queues_at(&mut self, time: Micros) {
        for pool in self.pools.values_mut() {
            pool.opens_at = time;
        }
    }

    pub fn knows(&self, id: RequestId) -> bool {
        self.ledger.contains_key(&(LOCAL, id)) || self.waiting.contains_key(&id)
    }

    /// Releases the requests that `lost` picks out: those whose end will never be reported.
    pub fn release_lost(&mut self, now: Micros, lost: impl Fn(RequestId) -> bool) {
        let ids = self.own_requests().chain(self.waiting.keys().copied());
        for id in ids.filter(|&id| lost(id)).collect::<Vec<_>>() {
            self.release(now, id);
        }
    }

    /// Call about ten times a second.
    pub fn handle_tick(&mut self, now: Micros) {
        self.pools.retain(|_, pool| pool.retired_until.is_none_or(|end| now < end));
        let loads_expired = self.loads.take_if(|(_, expiry)| *expiry <= now).is_some();
        for pool in self.pools.values_mut() {
            if loads_expired {
                pool.forget_loads(now);
            }
            pool.refresh(now);
        }
        for entry in self.ledger.values_mut().filter(|entry| entry.is_waiting_for_token()) {
            if let Some(pool) = self.pools.get_mut(&entry.live.pick.pool) {
                entry.handle_tick(now, pool);
            }
        }
        self.tend_peers(now);
        self.serve_queues(now);
    }

    /// How `pick` would be routed. It changes nothing.
    pub fn explain(&self, now: Micros, pick: &Pick) -> Explanation {
        let explain = |pool: &Pool| pool.explain(now, pick, self.homes(pool, pick));
        self.pools.get(&pick.pool).map(explain).unwrap_or_default()
    }

    /// The numbers of every pool, endpoint and model, or of those whose numbers changed since the last call.
    pub fn poll_reports(&mut self, now: Micros, all: bool) -> Vec<Report> {
        self.pools.iter_mut().flat_map(|(id, pool)| pool.poll_reports(now, id, all)).collect()
    }

    /// Of the prefix index, it has the most recently used part.
    pub fn export(&mut self, now: Micros) -> Memory {
        let blocks_per_pod = MAX_EXPORTED_BLOCKS / self.endpoints.max(1);
        let caches =
            self.pools.iter().flat_map(|(id, pool)| pool.export_caches(id, blocks_per_pod)).collect();
        let loads = self.loads.as_ref().map(|(loads, _)| loads.clone());
        Memory { caches, loads, sessions: self.sessions.export(), reports: self.poll_reports(now, true) }
    }

    pub fn import(&mut self, now: Micros, memory: Memory) {
        if let Some(loads) = memory.loads.filter(|_| self.loads.is_none()) {
            self.handle_loads(now, &loads);
        }
        self.sessions.import(memory.sessions);
        for report in memory.reports {
            if let Some(pool) = self.pools.get_mut(&report.pool) {
                pool.import_report(now, report);
            }
        }
        for cache in memory.caches {
            if let Some(pool) = self.pools.get_mut(&cache.pool) {
                pool.import_cache(cache);
            }
        }
    }

    pub fn pressures(&self, now: Micros) -> Pressures {
        let pools =
            self.order.iter().filter_map(|id| self.pools.get(id)).map(|pool| pool.pressures(now)).collect();
        Pressures { version: self.version, pools, is_cut_off: self.is_cut_off }
    }

    fn own_requests(&self) -> impl Iterator<Item = RequestId> {
        self.ledger.keys().filter(|(origin, _)| *origin == LOCAL).map(|&(_, id)| id)
    }

    /// Enters one of our own requests in the ledger, and tells the other gateways.
    fn open(&mut self, now: Micros, id: RequestId, live: Live, waited: Micros) {
        let Some(pool) = self.pools.get_mut(&live.pick.pool) else { return };
        let identity = pool.pod(&live.address).map_or(0, |pod| pod.identity);
        let mut event = Event { id, live: Some(live), identity, ..Event::default() };
        self.peers.tell(&event);
        if let Some(live) = event.live.take() {
            self.ledger
                .insert((LOCAL, id), Entry::open(now, pool, &mut self.sessions, live, Via::Local { waited }));
        }
    }

    /// Returns whether the request was in the ledger.
    fn advance(&mut self, now: Micros, key: (Origin, RequestId), progress: &Progress) -> bool {
        let Some(entry) = self.ledger.get_mut(&key) else { return false };
        if let Some(pool) = self.pools.get_mut(&entry.live.pick.pool) {
            entry.advance(now, pool, &mut self.sessions, progress);
        }
        if progress.finished {
            self.ledger.remove(&key);
        }
        true
    }

    fn release(&mut self, now: Micros, id: RequestId) {
        if self.advance(now, (LOCAL, id), &finished()) {
            self.peers.tell(&Event { id, progress: Some(finished()), ..Event::default() });
        }
        self.leave_queue(id);
    }
}

fn finished() -> Progress {
    Progress { finished: true, ..Progress::default() }
}
