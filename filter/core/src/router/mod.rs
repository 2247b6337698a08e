//! The one place in an Envoy that knows every pod's load and cache, and so the one that picks.

mod cost;
mod health;
mod index;
mod pod;
mod pool;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use fastrand::Rng;
use podpick_wire::state::Loads;
use podpick_wire::stream::{PodCache, Report};
use rustc_hash::FxHashMap;

use self::pool::{Charge, Pool};
use crate::directory::Directory;
use crate::event::{Attribution, Decision, Live, Pick, Progress, RequestId};
use crate::local::Pressures;
use crate::{Micros, SECOND};

/// Scraped load older than this is forgotten, and picks go by the ledger alone.
const LOAD_LIFETIME: Micros = 2 * SECOND;
/// The blocks that all the prefix indexes of a Router may hold, at about 100 bytes each.
const MAX_BLOCKS: usize = 2_000_000;
/// Taking in this many holds up picks for some tens of milliseconds.
const MAX_EXPORTED_BLOCKS: usize = 250_000;

/// A request in the ledger. It is charged to one pod at a time, and released exactly once.
struct Entry {
    pick: Pick,
    charge: Option<Charge>,
}

pub struct Router {
    version: u64,
    pools: BTreeMap<String, Pool>,
    /// The pools' ids in the state's order, which [`Loads`] and [`Pressures`] follow.
    order: Vec<String>,
    endpoints: usize,
    ledger: FxHashMap<RequestId, Entry>,
    loads_expire: Option<Micros>,
    rng: Rng,
}

impl Router {
    pub fn new(seed: u64) -> Self {
        Self {
            version: 0,
            pools: BTreeMap::new(),
            order: Vec::new(),
            endpoints: 0,
            ledger: FxHashMap::default(),
            loads_expire: None,
            rng: Rng::with_seed(seed),
        }
    }

    /// Pods that stay keep their load, cache and counters.
    pub fn handle_state(&mut self, directory: &Directory) {
        self.endpoints = directory.pools().map(|(_, pool)| pool.endpoints.len()).sum();
        let mut before = std::mem::take(&mut self.pools);
        for (id, spec) in directory.pools() {
            let mut pool = before.remove(id).unwrap_or_default();
            pool.set_members(&spec.endpoints, MAX_BLOCKS / self.endpoints.max(1), &mut self.rng);
            self.pools.insert(id.to_owned(), pool);
        }
        self.order = directory.pools().map(|(id, _)| id.to_owned()).collect();
        self.version = directory.state().version;
    }

    pub fn handle_loads(&mut self, now: Micros, loads: &Loads) {
        if loads.version != self.version {
            return;
        }
        self.loads_expire = Some(now + LOAD_LIFETIME);
        for (id, loads) in self.order.iter().zip(&loads.pools) {
            if let Some(pool) = self.pools.get_mut(id) {
                pool.set_loads(&loads.endpoints);
            }
        }
    }

    /// Ranks the pool's pods, and charges the request to the first.
    pub fn pick(&mut self, now: Micros, id: RequestId, pick: Pick) -> Decision {
        self.release(now, id);
        let Some(pool) = self.pools.get_mut(&pick.pool) else { return Decision::default() };
        let endpoints = pool.rank(now, &pick);
        if let Some(first) = endpoints.first() {
            let charge = pool.charge(now, first, &pick);
            self.ledger.insert(id, Entry { pick, charge });
        }
        Decision { endpoints }
    }

    /// Counts a request that this Router did not pick for, in place of anything it had under that id.
    pub fn adopt(&mut self, now: Micros, id: RequestId, live: Live) {
        self.release(now, id);
        let charge =
            self.pools.get_mut(&live.pick.pool).and_then(|pool| pool.charge(now, &live.address, &live.pick));
        self.ledger.insert(id, Entry { pick: live.pick, charge });
        self.handle_progress(now, id, &Progress { first_token: live.decoding, ..Progress::default() });
    }

    pub fn handle_progress(&mut self, now: Micros, id: RequestId, progress: &Progress) {
        let Some(entry) = self.ledger.get_mut(&id) else { return };
        if let Some(pool) = self.pools.get_mut(&entry.pick.pool) {
            if let Some(attribution) = &progress.attribution {
                attribute(now, pool, entry, attribution);
            }
            if let Some(charge) = entry.charge.as_mut().filter(|_| progress.first_token) {
                pool.end_prefill(now, charge);
            }
        }
        if progress.finished {
            self.release(now, id);
        }
    }

    pub fn knows(&self, id: RequestId) -> bool {
        self.ledger.contains_key(&id)
    }

    /// Releases the requests that `lost` picks out: those whose end will never be reported.
    pub fn release_lost(&mut self, now: Micros, lost: impl Fn(RequestId) -> bool) {
        for id in self.ledger.keys().copied().filter(|&id| lost(id)).collect::<Vec<_>>() {
            self.release(now, id);
        }
    }

    /// Call about ten times a second.
    pub fn handle_tick(&mut self, now: Micros) {
        let loads_expired = self.loads_expire.take_if(|expiry| *expiry <= now).is_some();
        for pool in self.pools.values_mut() {
            if loads_expired {
                pool.forget_loads(now);
            }
            pool.refresh(now);
        }
        for Entry { pick, charge } in self.ledger.values_mut() {
            if let Some(charge) = charge.as_mut().filter(|charge| charge.is_presumed_decoding(now))
                && let Some(pool) = self.pools.get_mut(&pick.pool)
            {
                pool.end_prefill(now, charge);
            }
        }
    }

    /// The numbers of every endpoint, or of those whose numbers changed since the last call.
    pub fn poll_reports(&mut self, all: bool) -> Vec<Report> {
        self.pools.iter_mut().flat_map(|(id, pool)| pool.poll_reports(id, all)).collect()
    }

    /// The most recently used part of the prefix index, for another Router to start from.
    pub fn export_caches(&self) -> Vec<PodCache> {
        let blocks_per_pod = MAX_EXPORTED_BLOCKS / self.endpoints.max(1);
        self.pools.iter().flat_map(|(id, pool)| pool.export_caches(id, blocks_per_pod)).collect()
    }

    pub fn import_caches(&mut self, caches: Vec<PodCache>) {
        for cache in caches {
            if let Some(pool) = self.pools.get_mut(&cache.pool) {
                pool.import_cache(cache);
            }
        }
    }

    pub fn pressures(&self) -> Pressures {
        let pools = self.order.iter().filter_map(|id| self.pools.get(id)).map(Pool::pressures).collect();
        Pressures { version: self.version, pools }
    }

    fn release(&mut self, now: Micros, id: RequestId) {
        if let Some(Entry { pick, charge: Some(charge) }) = self.ledger.remove(&id)
            && let Some(pool) = self.pools.get_mut(&pick.pool)
        {
            pool.release(now, charge);
        }
    }
}

/// Moves the request's charge to the pod that served it, if one did, and counts the failures.
fn attribute(now: Micros, pool: &mut Pool, entry: &mut Entry, attribution: &Attribution) {
    for address in &attribution.failed {
        pool.count_failure(now, address);
    }
    let served = attribution.served.as_deref();
    if let Some(charge) = entry.charge.take_if(|charge| served.is_none() || pool.address_of(charge) != served)
    {
        pool.release(now, charge);
    }
    let Some(served) = served else { return };
    if entry.charge.is_none() {
        entry.charge = pool.charge(now, served, &entry.pick);
    }
    if let Some(charge) = &entry.charge {
        pool.count_served(charge, attribution);
    }
}
