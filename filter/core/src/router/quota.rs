//! Holds a request to the limits of its client key.

use std::collections::BTreeMap;

use podpick_wire::counters::Count;

use crate::Micros;
use crate::event::{OverQuota, Pick};
use crate::ledger::Ledger;
use crate::ledger::quotas::InUse;
use crate::pool::Pool;

/// A request that waits in a queue counts like one that runs. A refusal is counted for its team.
pub fn admit(
    now: Micros,
    pools: &mut BTreeMap<String, Pool>,
    ledger: &Ledger,
    pick: &Pick,
) -> Result<(), OverQuota> {
    let Some(quota) = pick.quota else { return Ok(()) };
    let waiting = pools.values().flat_map(|pool| pool.lanes.requests()).map(|request| &request.pick);
    let mut in_use = InUse::default();
    for open in ledger.picks().chain(waiting) {
        if open.quota.is_some_and(|other| other.key == quota.key) {
            in_use.requests += 1;
            in_use.tokens +=
                pools.get(&open.pool).map_or(0.0, |pool| pool.calibration.tokens(open.prompt.bytes));
        }
    }
    let Err(over) = ledger.quotas.check(now, quota, in_use) else { return Ok(()) };
    if let Some(team) = pools.get_mut(&pick.pool).and_then(|pool| pool.tally.of_team(pick)) {
        let is_about_tokens = over.seconds_until_tokens.is_some();
        team.counters()
            .add(if is_about_tokens { Count::RefusedKeyTokens } else { Count::RefusedKeyRequests }, 1);
    }
    Err(over)
}
