//! Passes a pool's sessions on to the next Router, which would otherwise give their seats away.

use super::{NAMING_BLOCKS, Residents, SecondTurn, State};
use crate::Micros;
use crate::shared::SavedSession;

pub fn export(residents: &Residents, now: Micros, pool: &str) -> impl Iterator<Item = SavedSession> {
    residents.sessions.values().filter_map(move |session| {
        let footprint = match &session.state {
            State::Live(footprint) => Some(footprint.clone()),
            State::Displaced => None,
            State::Dormant => return None,
        };
        let idle_since = session.idle_since.filter(|_| session.running_turns == 0).unwrap_or(now);
        Some(SavedSession {
            pool: pool.to_owned(),
            names: session.names.clone(),
            footprint,
            rank: session.rank,
            priority: session.priority,
            has_returned: session.second_turn == SecondTurn::Came,
            live_for: now.saturating_sub(session.live_since),
            idle_for: now.saturating_sub(idle_since),
        })
    })
}

/// A session that has had a turn here already stays as it is.
pub fn import(residents: &mut Residents, now: Micros, mut saved: SavedSession) {
    if saved.names.iter().any(|name| residents.by_name.contains_key(name)) {
        return;
    }
    let Some(id) = residents.open(now.saturating_sub(saved.live_for)) else { return };
    if let Some(session) = residents.sessions.get_mut(&id) {
        session.rank = saved.rank;
        session.priority = saved.priority;
        session.second_turn = if saved.has_returned { SecondTurn::Came } else { SecondTurn::Awaited };
        session.idle_since = Some(now.saturating_sub(saved.idle_for));
    }
    if saved.has_returned {
        residents.return_rate.add(1.0, 1.0);
    }
    saved.names.truncate(NAMING_BLOCKS);
    residents.set_names(id, saved.names);
    residents.set_state(id, saved.footprint.map_or(State::Displaced, State::Live));
}
