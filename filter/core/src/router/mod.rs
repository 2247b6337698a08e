//! The one place in a gateway that knows every pod's load and cache, and so the one that picks.
//!
//! It has no rule of its own. It keeps the pools, and passes each request from admission to the policy and the ledger.

mod quota;
mod reports;
pub mod snapshot;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use fastrand::Rng;
use podpick_wire::config::PluginConfig;
use podpick_wire::counters::Measure;
use podpick_wire::recent::RequestRecord;
use podpick_wire::report::{Levels, Report, Subject, WHOLE_GATEWAY};
use podpick_wire::state::Loads;
use podpick_wire::stream::{Explanation, Relayed};
use rustc_hash::FxHashMap;

use crate::admission::lanes::LaneId;
use crate::admission::{self, Admission, Admitted, seats};
use crate::directory::Directory;
use crate::event::{Choice, Decision, Hang, Live, Pick, Progress, RequestId};
pub use crate::ledger::series::ReportScope;
use crate::ledger::series::Series;
use crate::ledger::{Key, Ledger, Origin};
use crate::policy::affinity::Affinities;
pub use crate::policy::affinity::Reach;
use crate::policy::search::{self, Search};
use crate::policy::{choice, explain};
use crate::pool::{Pool, View};
use crate::shared::LoadSummary;
use crate::{Micros, SECOND};

/// Scraped load older than this is forgotten, and picks go by the ledger alone.
const LOAD_LIFETIME: Micros = 2 * SECOND;
/// A pool that has gone is still picked from for this long, since workers hear of that after the Router does.
const RETIREMENT: Micros = 2 * SECOND;
/// The blocks that all the prefix indexes of a Router may hold. A few more would double the size of the hash table.
const MAX_BLOCKS: usize = 1_750_000;

pub struct Router {
    config: PluginConfig,
    version: u64,
    pools: BTreeMap<String, Pool>,
    /// The pools' ids in the state's order, which [`Loads`] and [`LoadSummary`] follow.
    order: Vec<String>,
    endpoints: usize,
    admission: Admission,
    /// Other gateways believe that requests wait here.
    is_claiming: bool,
    affinities: Affinities,
    ledger: Ledger,
    /// The requests that are going from pool to pool, in search of a stored response.
    searches: FxHashMap<RequestId, Pick>,
    /// Counts the requests that workers have refused.
    series: Series,
    /// The last scrapes, and when they expire.
    loads: Option<(Loads, Micros)>,
    rng: Rng,
}

impl Router {
    pub fn new(config: PluginConfig, seed: u64) -> Self {
        Self {
            config,
            version: 0,
            pools: BTreeMap::new(),
            order: Vec::new(),
            endpoints: 0,
            admission: Admission::default(),
            is_claiming: false,
            affinities: Affinities::default(),
            ledger: Ledger::default(),
            searches: FxHashMap::default(),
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
        self.affinities.reach = reach;
    }

    /// Pods that stay keep their load, cache and counters.
    pub fn handle_state(&mut self, now: Micros, directory: &Directory) {
        self.endpoints = directory.pools().map(|(_, pool)| pool.endpoints.len()).sum();
        let mut before = std::mem::take(&mut self.pools);
        for (id, spec) in directory.pools() {
            let kept = before.remove(id).filter(|pool| !pool.is_retired());
            let mut pool = kept.unwrap_or_else(|| Pool::new(id, self.rng.u64(..)));
            pool.namespace.clone_from(&spec.namespace);
            pool.is_only_fallback = spec.is_only_fallback;
            pool.owners_settings.clone_from(directory.owners_settings(id));
            pool.lanes.own.settings = self.config.settings_of(id, &pool.owners_settings);
            if pool.pods.is_empty() && pool.lanes.waiting() > 0 {
                pool.lanes.opening.await_envoy(now);
            }
            pool.catalogs = directory.catalogs(id).cloned().unwrap_or_default();
            pool.set_members(&spec.endpoints, MAX_BLOCKS / self.endpoints.max(1), &mut self.rng);
            if self.loads.is_some() {
                for (_, pod) in &mut pool.pods {
                    pod.await_first_scrape();
                }
            }
            self.admission.evict_over_limits(&mut pool, LaneId::Own, None);
            self.pools.insert(id.to_owned(), pool);
        }
        self.order = directory.pools().map(|(id, _)| id.to_owned()).collect();
        self.version = directory.state().version;
        self.admission.refuse_orphans(|id| before.contains_key(id));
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
                pool.handle_scrapes(now, &loads.endpoints);
            }
        }
        self.serve_queues(now);
    }

    /// Lists pods for a request, and charges it to the first. After [`Decision::Queued`], the decision comes later, from
    /// [`Self::poll_decision`].
    pub fn pick(&mut self, now: Micros, id: RequestId, pick: Pick) -> Decision {
        self.pick_under(None, now, id, pick)
    }

    /// Like [`Self::pick`]. `other_config` is for a request that came under another config than the Router's.
    pub fn pick_under(
        &mut self,
        other_config: Option<&PluginConfig>,
        now: Micros,
        id: RequestId,
        mut pick: Pick,
    ) -> Decision {
        self.release(now, id);
        if let Err(over) = quota::admit(now, &mut self.pools, &self.ledger, &pick) {
            return Decision::OverQuota(over);
        }
        let mut found_pool = None;
        if pick.pool.is_empty() {
            match search::search(now, &self.pools, &self.affinities.sessions, &pick) {
                Search::InPool(pool_id) => pick.pool = pool_id,
                Search::AcrossPools(decision) => {
                    self.searches.insert(id, pick);
                    return decision;
                }
            }
            found_pool = Some(pick.pool.clone());
        }
        // The request's worker may have a state in which the pool still exists. Envoy keeps its pods for a while.
        let Some(pool) = self.pools.get_mut(&pick.pool) else { return Decision::LeftToEnvoy };
        let lane = match other_config {
            Some(config) => pool.lanes.select(now, config.settings_of(&pick.pool, &pool.owners_settings)),
            None => LaneId::Own,
        };
        let mut decision = match self.admission.admit(now, pool, lane, &self.affinities, id, pick) {
            Admitted::Now(pick) => self.dispatch(now, lane, id, pick),
            Admitted::No(decision) => decision,
        };
        if let Decision::Send(choice) = &mut decision {
            choice.pool = found_pool;
        }
        decision
    }

    /// The decision on a request that was queued.
    pub fn poll_decision(&mut self) -> Option<(RequestId, Decision)> {
        self.admission.decisions.pop_front()
    }

    /// A request that should be moved to another pod.
    pub fn poll_hang(&mut self) -> Option<Hang> {
        self.ledger.hangs.pop()
    }

    pub fn has_waiting(&self) -> bool {
        self.admission.waiting().len() > 0
    }

    /// Refuses the requests whose time is up, and sends those for which there is room.
    pub fn serve_queues(&mut self, now: Micros) {
        if !self.has_waiting() && !self.is_claiming {
            return;
        }
        let mut lanes = Vec::new();
        for (pool_id, pool) in &self.pools {
            let busy = pool.lanes.iter().filter(|(_, lane)| lane.waiting() > 0);
            lanes.extend(busy.map(|(lane, _)| (pool_id.clone(), lane)));
        }
        self.admission.begin_round(now, &mut self.rng);
        // No listener may always come first.
        self.rng.shuffle(&mut lanes);
        for (pool_id, lane) in lanes {
            while let Some(pool) = self.pools.get_mut(&pool_id)
                && let Some((id, pick)) = self.admission.next_to_send(now, pool, lane, &self.affinities)
            {
                let decision = self.dispatch(now, lane, id, pick);
                self.admission.decisions.push_back((id, decision));
            }
        }
        self.is_claiming = false;
        for (id, pool) in &mut self.pools {
            let priority = admission::claimed_priority(pool, now);
            if let Some(claim) = pool.lanes.claims.update(now, id, priority) {
                self.ledger.peers.tell_claim(claim);
            }
            self.is_claiming |= pool.lanes.claims.is_claiming();
        }
    }

    /// A new Router will have heard what is in flight by `time`. Until then it lets no request out of a queue, and gives
    /// other gateways no list of its open requests, since they would release those that are missing.
    pub fn await_census_until(&mut self, time: Micros) {
        self.ledger.peers.next_list = time;
        for pool in self.pools.values_mut() {
            pool.lanes.opening.at = time;
        }
    }

    /// Counts a request that this Router did not pick for, in place of anything it had under that id.
    pub fn adopt(&mut self, now: Micros, id: RequestId, live: Live) {
        self.release(now, id);
        if let Some(pool) = self.pools.get_mut(&live.pick.pool) {
            pool.count_turn(live.pick.is_auxiliary);
            self.ledger.open(now, pool, &mut self.affinities.sessions, id, live);
        }
    }

    pub fn handle_progress(&mut self, now: Micros, id: RequestId, progress: &Progress) {
        if let Some(Ok(count)) = progress.refused.map(TryInto::try_into) {
            self.series.counters().add(count, 1);
        }
        if let Some(record) = &progress.refusal {
            self.ledger.recent.push(false, RequestRecord::clone(record));
        }
        self.follow_search(now, id, progress);
        if let Some(attribution) = &progress.attribution
            && !self.ledger.contains(Key::local(id))
        {
            let pick = Pick { pool: attribution.pool.clone(), ..Pick::default() };
            self.adopt(now, id, Live { pick, ..Live::default() });
        }
        if !self.advance(now, id, progress) && progress.finished {
            self.leave_queue(id);
        }
        self.serve_queues(now);
    }

    pub fn handle_relayed(&mut self, now: Micros, batch: &Relayed) {
        self.ledger.peers.last_relayed = batch.id;
        // Old requests tell what is cached. Their tokens must not count against their keys now.
        let kept = batch.is_past.then(|| std::mem::take(&mut self.ledger.quotas));
        self.handle_events(now, batch.origin, &batch.events);
        if let Some(quotas) = kept {
            self.ledger.quotas = quotas;
        }
    }

    /// Takes what [`Self::poll_events`] gave on the gateway `peer`.
    pub fn handle_events(&mut self, now: Micros, peer: u64, events: &[u8]) {
        self.ledger.handle_events(now, &mut self.pools, &mut self.affinities.sessions, peer, events);
        self.serve_queues(now);
    }

    /// What the other gateways have not been told yet.
    pub fn poll_events(&mut self) -> Vec<u8> {
        self.ledger.peers.poll_events()
    }

    pub fn has_events(&self) -> bool {
        self.ledger.peers.has_events()
    }

    /// Where a new stream to the controller is to go on from.
    pub fn last_relayed(&self) -> u64 {
        self.ledger.peers.last_relayed
    }

    pub fn knows(&self, id: RequestId) -> bool {
        self.ledger.contains(Key::local(id)) || self.admission.has(id) || self.searches.contains_key(&id)
    }

    /// Releases the requests that `lost` picks out: those whose end will never be reported.
    pub fn release_lost(&mut self, now: Micros, lost: impl Fn(RequestId) -> bool) {
        let unsent = self.admission.waiting().chain(self.searches.keys().copied());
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
                pool.handle_end_of_scrapes(now);
            }
            pool.refresh(now);
            seats::refresh(pool, now);
        }
        self.ledger.handle_tick(now, &mut self.pools, &mut self.affinities.sessions);
        self.serve_queues(now);
    }

    /// How `pick` would be routed. It changes nothing.
    pub fn explain(&self, now: Micros, pick: &Pick) -> Explanation {
        let Some(pool) = self.pools.get(&pick.pool) else { return Explanation::default() };
        explain::explain(View::new(pool, LaneId::Own, now), pick, &self.affinities)
    }

    /// The numbers of pools, endpoints and models, and then those of the gateway itself.
    pub fn poll_reports(&mut self, now: Micros, scope: ReportScope) -> Vec<Report> {
        self.ledger.add_to_flows(&mut self.pools);
        let own = self.series.poll(WHOLE_GATEWAY, || Subject::Pool, Levels::default(), scope);
        self.pools.iter_mut().flat_map(|(id, pool)| reports::poll(now, id, pool, scope)).chain(own).collect()
    }

    pub fn poll_records(&mut self) -> Vec<RequestRecord> {
        self.ledger.recent.take()
    }

    pub fn load_summary(&self, now: Micros) -> LoadSummary {
        let pools = self.order.iter().filter_map(|id| self.pools.get(id));
        LoadSummary {
            version: self.version,
            pools: pools.map(|pool| reports::load_summary(now, pool)).collect(),
            is_cut_off: self.affinities.reach.is_cut_off(),
            ..LoadSummary::default()
        }
    }

    /// Chooses pods for a request that has been admitted, and enters it in the ledger.
    fn dispatch(&mut self, now: Micros, lane: LaneId, id: RequestId, pick: Pick) -> Decision {
        let Some(pool) = self.pools.get_mut(&pick.pool) else { return Decision::LeftToEnvoy };
        let choice = match choice::choose(View::new(pool, lane, now), &pick, &self.affinities) {
            Ok(choice) => Choice { waited: pick.waited, ..choice },
            Err(rejection) => return admission::refuse(pool, lane, &pick, rejection),
        };
        if pick.waited == 0 {
            let tokens = pool.calibration.tokens(pick.prompt.bytes) as u64;
            pool.lanes.get_mut(lane).newcomers.charge(&pick, tokens);
        }
        if pick.may_wait
            && pool.lanes.get(lane).settings.flow_control.is_some()
            && let Some(counters) = pool.tally.of_class(&pick, &pool.catalogs)
        {
            counters.observe(Measure::WaitUntilSent, pick.waited);
        }
        pool.lanes.opening.handle_dispatch(now);
        pool.share_trial(now, &pick, &choice.endpoints);
        let address = choice.endpoints.first().cloned().unwrap_or_default();
        let (prefill, rank, reason) = (choice.prefill.clone(), choice.rank, choice.reason);
        let live = Live { pick, address, prefill, rank, reason, ..Live::default() };
        self.ledger.open(now, pool, &mut self.affinities.sessions, id, live);
        Decision::Send(choice)
    }

    /// Once a pod has answered a search across pools, the request goes into the ledger as one of that pod's pool.
    fn follow_search(&mut self, now: Micros, id: RequestId, progress: &Progress) {
        if progress.attribution.is_none() && !progress.finished {
            return;
        }
        let Some(pick) = self.searches.remove(&id) else { return };
        let served = progress.attribution.as_ref().and_then(|attempts| attempts.served.as_deref());
        let pools = search::pools_to_search(&self.pools, &self.affinities.sessions, &pick);
        if let Some(address) = served
            && let Some((pool, _)) = pools.into_iter().find(|(_, pool)| pool.pod(address).is_some())
        {
            let pick = Pick { pool: pool.clone(), ..pick };
            self.adopt(now, id, Live { pick, address: address.to_owned(), ..Live::default() });
        }
    }

    /// Returns whether the request was in the ledger.
    fn advance(&mut self, now: Micros, id: RequestId, progress: &Progress) -> bool {
        self.ledger.advance(now, &mut self.pools, &mut self.affinities.sessions, Key::local(id), progress)
    }

    fn leave_queue(&mut self, id: RequestId) {
        if let Some(pool) = self.admission.remove(id).and_then(|pool| self.pools.get_mut(&pool)) {
            pool.lanes.remove(id);
        }
    }

    fn release(&mut self, now: Micros, id: RequestId) {
        self.advance(now, id, &Progress::finished());
        self.leave_queue(id);
        self.searches.remove(&id);
    }
}
