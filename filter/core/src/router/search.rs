//! Finds the pool of a request that names a stored response and no model.
//!
//! A search shows the request and its API key to every pod that it asks. So the Router notes which pools have accepted
//! each key, and keeps the search to those.

use super::Router;
use super::pool::Pool;
use crate::Micros;
use crate::event::{Decision, Live, Pick, Progress, Rejection, RequestId};

pub(super) enum Search {
    /// Only this pool can have it.
    InPool(String),
    AcrossPools(Decision),
}

impl Router {
    pub(super) fn search(&mut self, now: Micros, id: RequestId, pick: &Pick) -> Search {
        let has_stored = |pool: &Pool| self.sessions.get(pool.salt(), pick.continues).is_some();
        if let Some((id, _)) = self.pools_open_to(pick).find(|(_, pool)| has_stored(pool)) {
            return Search::InPool(id.clone());
        }
        match self.pools_to_search(pick).as_slice() {
            [] => Search::AcrossPools(Decision::Refuse(Rejection::NoPoolToSearch)),
            [(id, _)] => Search::InPool((*id).clone()),
            pools => {
                let pods = pools.iter().flat_map(|(_, pool)| &pool.pods).map(|(_, pod)| pod);
                let present = pods.filter(|pod| pod.absence(now).is_none());
                let decision = Decision::search(present.map(|pod| pod.address()));
                self.searches.insert(id, pick.clone());
                Search::AcrossPools(decision)
            }
        }
    }

    /// Once a pod has answered a search across pools, the request goes into the ledger as one of that pod's pool.
    pub(super) fn follow_search(&mut self, now: Micros, id: RequestId, progress: &Progress) {
        if progress.attribution.is_none() && !progress.finished {
            return;
        }
        let Some(pick) = self.searches.remove(&id) else { return };
        let served = progress.attribution.as_ref().and_then(|attempts| attempts.served.as_deref());
        let pools = self.pools_to_search(&pick);
        if let Some(address) = served
            && let Some((pool, _)) = pools.into_iter().find(|(_, pool)| pool.pod(address).is_some())
        {
            let pick = Pick { pool: pool.clone(), ..pick };
            self.adopt(now, id, Live { pick, address: address.to_owned(), ..Live::default() });
        }
    }

    fn pools_open_to(&self, pick: &Pick) -> impl Iterator<Item = (&String, &Pool)> {
        let is_open = |pool: &Pool| pick.namespace.is_empty() || pool.namespace == pick.namespace;
        self.pools.iter().filter(move |(_, pool)| is_open(pool) && !pool.is_retired())
    }

    /// The likeliest come first. A search never enters a namespace on a guess, since that is another tenant's.
    fn pools_to_search(&self, pick: &Pick) -> Vec<(&String, &Pool)> {
        let (mut own, mut without_keys, mut with_other_keys) = (Vec::new(), Vec::new(), Vec::new());
        for (id, pool) in self.pools_open_to(pick) {
            if self.sessions.has_accepted(pool.salt(), pick.client.key) {
                own.push((id, pool));
            } else if self.sessions.has_accepted_any_key(pool.salt()) {
                with_other_keys.push((id, pool));
            } else {
                without_keys.push((id, pool));
            }
        }
        if !own.is_empty() {
            without_keys.retain(|(_, pool)| own.iter().any(|(_, known)| known.namespace == pool.namespace));
            return [own, without_keys].concat();
        }
        let all = [without_keys, with_other_keys].concat();
        let namespace = all.first().map(|(_, pool)| &pool.namespace);
        if all.iter().all(|(_, pool)| Some(&pool.namespace) == namespace) { all } else { Vec::new() }
    }
}
