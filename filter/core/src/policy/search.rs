//! Finds the pool of a request that names a stored response and no model.
//!
//! A search shows the request and its API key to every pod that it asks. So the Router notes which pools have accepted
//! each key, and keeps the search to those.

use std::collections::BTreeMap;

use super::sessions::Sessions;
use crate::Micros;
use crate::event::{Decision, Pick, Rejection};
use crate::pool::Pool;

pub enum Search {
    /// Only this pool can have it.
    InPool(String),
    AcrossPools(Decision),
}

pub fn search(now: Micros, pools: &BTreeMap<String, Pool>, sessions: &Sessions, pick: &Pick) -> Search {
    let has_stored = |pool: &Pool| sessions.get(pool.salt(), pick.continues).is_some();
    if let Some((id, _)) = pools_open_to(pools, pick).find(|(_, pool)| has_stored(pool)) {
        return Search::InPool(id.clone());
    }
    match pools_to_search(pools, sessions, pick).as_slice() {
        [] => Search::AcrossPools(Decision::Refuse(Rejection::NoPoolToSearch)),
        [(id, _)] => Search::InPool((*id).clone()),
        pools => {
            let pods = pools.iter().flat_map(|(_, pool)| &pool.pods).map(|(_, pod)| pod);
            let present = pods.filter(|pod| pod.absence(now).is_none());
            Search::AcrossPools(Decision::search(present.map(|pod| pod.address())))
        }
    }
}

/// The likeliest come first. A search never enters a namespace on a guess, since that is another tenant's.
pub fn pools_to_search<'a>(
    pools: &'a BTreeMap<String, Pool>,
    sessions: &Sessions,
    pick: &Pick,
) -> Vec<(&'a String, &'a Pool)> {
    let (mut own, mut without_keys, mut with_other_keys) = (Vec::new(), Vec::new(), Vec::new());
    for (id, pool) in pools_open_to(pools, pick) {
        if sessions.has_accepted(pool.salt(), pick.key_for_pods()) {
            own.push((id, pool));
        } else if sessions.has_accepted_any_key(pool.salt()) {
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

fn pools_open_to<'a>(
    pools: &'a BTreeMap<String, Pool>,
    pick: &Pick,
) -> impl Iterator<Item = (&'a String, &'a Pool)> {
    let is_open = |pool: &Pool| pick.namespace.is_empty() || pool.namespace == pick.namespace;
    pools.iter().filter(move |(_, pool)| is_open(pool) && !pool.is_retired() && !pool.is_only_fallback)
}
