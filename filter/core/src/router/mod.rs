//! The one place in a gateway that knows every pod's load and cache, and so the one that picks.

mod adapters;
mod admission;
mod calibration;
mod choice;
mod estimate;
mod explain;
mod gauges;
mod health;
mod index;
mod ledger;
mod newcomers;
mod peers;
mod pod;
mod policy;
mod pool;
mod queue;
mod ranking;
mod reach;
mod residents;
mod search;
mod series;
mod sessions;
mod snapshot;
mod speed;
mod split;
#[cfg(test)]
mod tests;
mod waits;

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use podpick_wire::config::PluginConfig;
use podpick_wire::report::{Levels, Report, Subject, WHOLE_GATEWAY};
use podpick_wire::state::Loads;
use podpick_wire::stream::Explanation;
use rustc_hash::FxHashMap;

use self::ledger::{Key, Ledger, Origin, Via};
use self::peers::Peers;
use self::pool::Pool;
use self::ranking::Affinity;
pub use self::reach::Reach;
pub use self::series::ReportScope;
use self::series::Series;
use self::sessions::Sessions;
use self::snapshot::InheritedWait;
pub use self::snapshot::Snapshot;
use crate::directory::Directory;
use crate::event::{Decision, Live, Pick, Progress, Rejection, RequestId};
use crate::local::LoadSummary;
use crate::{Micros, SECOND};

/// Scraped load older than this is forgotten, and picks go by the ledger alone.
const LOAD_LIFETIME: Micros = 2 * SECOND;
/// Envoy hears of a pod by another path, and until then answers 503 for a pool that was empty.
const ENDPOINT_LAG: Micros = SECOND;
/// A pool that has gone is still picked from for this long, since workers hear of that after the Router does.
const RETIREMENT: Micros = 2 * SECOND;
/// The blocks that all the prefix indexes of a Router may hold. A few more would double the size of the hash table.
const MAX_BLOCKS: usize = 1_750_000;

pub struct Router {
    reach: Reach,
    config: PluginConfig,
    version: u64,
    pools: BTreeMap<String, Pool>,
    /// The pools' ids in the state's order, which [`Loads`] and [`LoadSummary`] follow.
    order: Vec<String>,
    endpoints: usize,
    ledger: Ledger,
    /// The pool of each request that waits in a queue.
    waiting: FxHashMap<RequestId, String>,
    /// The requests that are going from pool to pool, in search of a stored response.
    searches: FxHashMap<RequestId, Pick>,
    /// For requests that have left a queue.
    decisions: VecDeque<(RequestId, Decision)>,
    inherited_waits: Vec<InheritedWait>,
    next_seat_review: Micros,
    sessions: Sessions,
    peers: Peers,
    /// Counts the requests that workers have refused.
    series: Series,
    /// The last scrapes, and when they expire.
    loads: Option<(Loads, Micros)>,
    rng: Rng,
}

impl Router {
    pub fn new(config: PluginConfig, seed: u64) -> Self {
        Self {
            reach: Reach::default(),
            config,
            version: 0,
            pools: BTreeMap::new(),
            order: Vec::new(),
            endpoints: 0,
            ledger: Ledger::default(),
            waiting: FxHashMap::default(),
            searches: FxHashMap::default(),
            decisions: VecDeque::new(),
            inherited_waits: Vec::new(),
            next_seat_review: 0,
            sessions: Sessions::default(),
            peers: Peers::default(),
            series: Series::new(seed),
            loads: None,
            rng: Rng::with_seed(seed),
        }
    }

    /// Everything that it has learned and counted stays. `directory` is the state that it last had.
    pub fn set_config(&mut self, now: Micros, config: PluginConfig, directory: Option<&Directory>) {
        self.config = config;
        if let Some(directory) = directory {
            self.handle_state(now, directory);
        }
    }

    pub fn set_reach(&mut self, reach: Reach) {
        self.reach = reach;
    }

    /// Pods that stay keep their load, cache and counters.
    pub fn handle_state(&mut self, now: Micros, directory: &Directory) {
        self.endpoints = directory.pools().map(|(_, pool)| pool.endpoints.len()).sum();
        let mut before = std::mem::take(&mut self.pools);
        for (id, spec) in directory.pools() {
            let kept = before.remove(id).filter(|pool| !pool.is_retired());
            let settings = self.config.routing_of(id, directory.owners_settings(id));
            let mut pool = kept.unwrap_or_else(|| Pool::new(id, settings.clone(), &mut self.rng));
            pool.set_settings(settings);
            pool.namespace.clone_from(&spec.namespace);
            pool.owners_settings.clone_from(directory.owners_settings(id));
            if pool.pods.is_empty() && pool.queued() > 0 {
                pool.open_at(now + ENDPOINT_LAG);
            }
            let catalogs = directory.catalogs(id).cloned().unwrap_or_default();
            pool.set_members(&spec.endpoints, catalogs, MAX_BLOCKS / self.endpoints.max(1), &mut self.rng);
            if self.loads.is_some() {
                for (_, pod) in &mut pool.pods {
                    pod.await_first_scrape();
                }
            }
            while let Some((id, refusal)) = pool.evict_over_limits() {
                self.waiting.remove(&id);
                self.decisions.push_back((id, refusal));
            }
            self.pools.insert(id.to_owned(), pool);
        }
        self.order = directory.pools().map(|(id, _)| id.to_owned()).collect();
        self.version = directory.state().version;
        let orphans = self.waiting.extract_if(|_, pool| before.contains_key(pool));
        self.decisions.extend(orphans.map(|(id, _)| (id, Decision::Refuse(Rejection::NoEndpoints))));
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
        if let Some(count) = progress.refused {
            self.series.counters().add(count, 1);
        }
        self.follow_search(now, id, progress);
        if let Some(attribution) = &progress.attribution
            && !self.ledger.contains(Key::local(id))
        {
            let pick = Pick { pool: attribution.pool.clone(), ..Pick::default() };
            self.adopt(now, id, Live { pick, ..Live::default() });
        }
        if self.advance(now, Key::local(id), progress) {
            self.peers.tell_progress(id, progress);
        } else if progress.finished {
            self.leave_queue(id);
        }
        self.serve_queues(now);
    }

    /// Lets no request out of a queue before `time`. A new Router needs that until it has heard what is in flight.
    pub fn open_queues_at(&mut self, time: Micros) {
        for pool in self.pools.values_mut() {
            pool.open_at(time);
        }
    }

    pub fn knows(&self, id: RequestId) -> bool {
        self.ledger.contains(Key::local(id))
            || self.waiting.contains_key(&id)
            || self.searches.contains_key(&id)
    }

    /// Releases the requests that `lost` picks out: those whose end will never be reported.
    pub fn release_lost(&mut self, now: Micros, lost: impl Fn(RequestId) -> bool) {
        let unsent = self.waiting.keys().chain(self.searches.keys()).copied();
        let ids = self.ledger.requests_of(Origin::Local).chain(unsent);
        for id in ids.filter(|&id| lost(id)).collect::<Vec<_>>() {
            self.release(now, id);
        }
    }

    /// Call about ten times a second.
    pub fn handle_tick(&mut self, now: Micros) {
        self.pools.retain(|_, pool| !pool.has_expired(now));
        let loads_expired = self.loads.take_if(|(_, expiry)| *expiry <= now).is_some();
        for pool in self.pools.values_mut() {
            if loads_expired {
                pool.forget_loads(now);
            }
            pool.refresh(now);
        }
        self.ledger.handle_tick(now, &mut self.pools);
        self.tick_peers(now);
        self.continue_inherited_waits(now);
        self.serve_queues(now);
    }

    /// How `pick` would be routed. It changes nothing.
    pub fn explain(&self, now: Micros, pick: &Pick) -> Explanation {
        let Some(pool) = self.pools.get(&pick.pool) else { return Explanation::default() };
        explain::explain(pool, now, pick, Affinity::of(pool, pick, &self.sessions, self.reach))
    }

    /// The numbers of pools, endpoints and models, and then those of the gateway itself.
    pub fn poll_reports(&mut self, now: Micros, scope: ReportScope) -> Vec<Report> {
        self.ledger.add_to_flows(&mut self.pools);
        let own = self.series.poll(WHOLE_GATEWAY, || Subject::Pool, Levels::default(), scope);
        self.pools.iter_mut().flat_map(|(id, pool)| pool.poll_reports(now, id, scope)).chain(own).collect()
    }

    pub fn load_summary(&self, now: Micros) -> LoadSummary {
        let pools = self
            .order
            .iter()
            .filter_map(|id| self.pools.get(id))
            .map(|pool| pool.load_summary(now))
            .collect();
        LoadSummary {
            version: self.version,
            pools,
            is_cut_off: self.reach.is_cut_off(),
            ..LoadSummary::default()
        }
    }

    /// Enters one of our own requests in the ledger, and tells the other gateways.
    fn open(&mut self, now: Micros, id: RequestId, live: Live, waited: Micros) {
        let Some(pool) = self.pools.get_mut(&live.pick.pool) else { return };
        self.peers.tell_live(id, &live, pool.pod(&live.address).map_or(0, |pod| pod.identity()));
        self.ledger.open(now, pool, &mut self.sessions, Key::local(id), live, Via::Local { waited });
    }

    /// Returns whether the request was in the ledger.
    fn advance(&mut self, now: Micros, key: Key, progress: &Progress) -> bool {
        self.ledger.advance(now, &mut self.pools, &mut self.sessions, key, progress)
    }

    fn release(&mut self, now: Micros, id: RequestId) {
        if self.advance(now, Key::local(id), &Progress::finished()) {
            self.peers.tell_progress(id, &Progress::finished());
        }
        self.leave_queue(id);
        self.searches.remove(&id);
    }
}
