//! What is known of one session.

use crate::Micros;
use crate::shared::Footprint;

pub enum State {
    Live(Footprint),
    /// It has had to give up its room, and its next turn waits.
    Displaced,
    /// It is not expected back, and is remembered only to learn whether that was right.
    Dormant,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SecondTurn {
    Awaited,
    /// It has been counted as not coming, though it may only be waiting in some gateway's queue.
    Overdue,
    Came,
}

pub struct Session {
    pub names: Vec<u64>,
    /// The hash of how its latest prompt began.
    pub conversation: Option<u64>,
    pub state: State,
    /// The identity of its rank.
    pub rank: u64,
    pub priority: i32,
    pub running_turns: u32,
    pub second_turn: SecondTurn,
    pub live_since: Micros,
    /// When it last had an answer, or a turn in the gateway's queue. `None` until its first answer.
    pub idle_since: Option<Micros>,
    /// What it needed before its running turns, to go back to if no pod computes those.
    pub before_turns: Option<Footprint>,
    /// A pod has computed the prompt of its latest turn.
    pub is_computed: bool,
}

impl Session {
    /// What its running turns have added to its needs, while no pod has computed them.
    pub fn uncomputed_bytes(&self) -> u64 {
        match &self.state {
            State::Live(footprint) if self.running_turns > 0 && !self.is_computed => {
                footprint.bytes().saturating_sub(self.before_turns.as_ref().map_or(0, Footprint::bytes))
            }
            _ => 0,
        }
    }
}
