//! Passes a pool's sessions on to the next Router, which would otherwise give their seats away.

use prost::Message;

use super::{Footprint, NAMING_BLOCKS, Residents, State};
use crate::Micros;

#[derive(Clone, PartialEq, Message)]
pub(in crate::router) struct SavedSession {
    #[prost(string, tag = "1")]
    pub pool: String,
    #[prost(fixed64, repeated, tag = "2")]
    names: Vec<u64>,
    /// `None` for a session that has been displaced.
    #[prost(message, optional, tag = "3")]
    footprint: Option<Footprint>,
    #[prost(fixed64, tag = "4")]
    rank: u64,
    #[prost(sint32, tag = "5")]
    priority: i32,
    #[prost(bool, tag = "6")]
    has_returned: bool,
    #[prost(uint64, tag = "7")]
    live_for: Micros,
    #[prost(uint64, tag = "8")]
    idle_for: Micros,
}

impl Residents {
    pub fn export(&self, now: Micros, pool: &str) -> impl Iterator<Item = SavedSession> {
        self.sessions.values().filter_map(move |session| {
            let footprint = match &session.state {
                State::Live(footprint) => Some(footprint.clone()),
                State::Displaced => None,
                State::Dormant => return None,
            };
            let idle_since = session.last_answer.filter(|_| session.running_turns == 0).unwrap_or(now);
            Some(SavedSession {
                pool: pool.to_owned(),
                names: session.names.clone(),
                footprint,
                rank: session.rank,
                priority: session.priority,
                has_returned: session.has_returned,
                live_for: now.saturating_sub(session.live_since),
                idle_for: now.saturating_sub(idle_since),
            })
        })
    }

    /// A session that has had a turn here already stays as it is.
    pub fn import(&mut self, now: Micros, mut saved: SavedSession) {
        if saved.names.iter().any(|name| self.by_name.contains_key(name)) {
            return;
        }
        let Some(id) = self.open(now.saturating_sub(saved.live_for)) else { return };
        if let Some(session) = self.sessions.get_mut(&id) {
            session.rank = saved.rank;
            session.priority = saved.priority;
            session.has_returned = saved.has_returned;
            session.last_answer = Some(now.saturating_sub(saved.idle_for));
        }
        saved.names.truncate(NAMING_BLOCKS);
        self.set_names(id, saved.names);
        self.set_state(id, saved.footprint.map_or(State::Displaced, State::Live));
    }
}
