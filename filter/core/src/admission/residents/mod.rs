//! The sessions that live on a pool's ranks: each has a turn running, or had one a moment ago.
//!
//! Every gateway works this out for itself, from its own requests and those that the others tell it of.

mod handover;
mod needs;

use rustc_hash::FxHashMap;

pub use self::handover::{export, import};
use self::needs::Needs;
use crate::Micros;
use crate::event::Pick;
use crate::shared::Footprint;

/// Further sessions of a pool are not tracked. This bounds our memory.
const MAX_SESSIONS: usize = 16_384;
/// A session without a header is known by this many of its prompt's last blocks. Clients rewrite the very last ones.
const NAMING_BLOCKS: usize = 3;
/// The return rate follows about the last twenty first turns.
const SMOOTHING: f64 = 0.05;
/// Where fewer first turns than this share have a second, no room is kept for one.
const RETURN_RATE_WORTH_ROOM: f64 = 0.25;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SessionId(u64);

enum State {
    Live(Footprint),
    /// It has had to give up its room, and its next turn waits.
    Displaced,
    /// It is not expected back, and is remembered only to learn whether that was right.
    Dormant,
}

struct Session {
    names: Vec<u64>,
    state: State,
    /// The identity of its rank.
    rank: u64,
    priority: i32,
    running_turns: u32,
    has_returned: bool,
    live_since: Micros,
    last_answer: Option<Micros>,
}

pub struct Residents {
    sessions: FxHashMap<SessionId, Session>,
    by_name: FxHashMap<u64, SessionId>,
    needs: Needs,
    last_id: u64,
    /// The share of first turns that a second one follows.
    return_rate: f64,
    /// No live session has a lower one.
    lowest_priority: i32,
}

impl Default for Residents {
    fn default() -> Self {
        let (sessions, by_name, needs) = Default::default();
        Self { sessions, by_name, needs, last_id: 0, return_rate: 1.0, lowest_priority: i32::MAX }
    }
}

impl Residents {
    /// The rank of the request's session, if that is live.
    pub fn rank_of(&self, pick: &Pick) -> Option<u64> {
        let session = self.sessions.get(&self.find(pick)?)?;
        matches!(session.state, State::Live(_)).then_some(session.rank)
    }

    pub fn needed_bytes(&self, rank: u64) -> u64 {
        self.needs.bytes(rank)
    }

    pub fn total_needed_bytes(&self) -> u64 {
        self.needs.total_bytes()
    }

    /// What one more session would add to a rank's need.
    pub fn added_bytes(&self, rank: u64, footprint: &Footprint) -> u64 {
        self.needs.unshared_bytes(rank, footprint, 0)
    }

    /// For each rank, what its sessions of a lower priority would free.
    pub fn bytes_below(&self, priority: i32) -> FxHashMap<u64, u64> {
        let mut bytes = FxHashMap::default();
        if self.lowest_priority >= priority {
            return bytes;
        }
        for session in self.sessions.values().filter(|session| session.priority < priority) {
            if let State::Live(footprint) = &session.state {
                *bytes.entry(session.rank).or_default() +=
                    self.needs.unshared_bytes(session.rank, footprint, 1);
            }
        }
        bytes
    }

    /// The numbers of live and of displaced sessions.
    pub fn counts(&self) -> (u32, u32) {
        self.sessions.values().fold((0, 0), |(live, displaced), session| match session.state {
            State::Live(_) => (live + 1, displaced),
            State::Displaced => (live, displaced + 1),
            State::Dormant => (live, displaced),
        })
    }

    /// Whether most sessions have had a second turn.
    pub fn have_returned(&self) -> bool {
        self.sessions.values().filter(|session| session.has_returned).count() * 2 > self.sessions.len()
    }

    /// A turn has been sent to `rank`, where its session lives from now on. [`Self::end_turn`] must follow.
    pub fn start_turn(&mut self, now: Micros, rank: u64, pick: &Pick) -> Option<SessionId> {
        let id = self.find(pick).or_else(|| self.open(now))?;
        let was_live = self.set_state(id, State::Dormant);
        let session = self.sessions.get_mut(&id)?;
        if !was_live {
            session.live_since = now;
        }
        if session.last_answer.is_some() && !session.has_returned {
            session.has_returned = true;
            self.return_rate += (1.0 - self.return_rate) * SMOOTHING;
        }
        session.rank = rank;
        session.priority = pick.priority;
        session.running_turns += 1;
        self.lowest_priority = self.lowest_priority.min(pick.priority);
        self.set_names(id, names_of(pick).take(NAMING_BLOCKS).collect());
        self.set_state(id, State::Live(Footprint::of(&pick.prompt)));
        Some(id)
    }

    /// `answer_bytes` is `None` if the pod never computed the prompt.
    pub fn end_turn(&mut self, now: Micros, id: SessionId, answer_bytes: Option<u64>) {
        let expects_returns = self.return_rate >= RETURN_RATE_WORTH_ROOM;
        let Some(session) = self.sessions.get_mut(&id) else { return };
        session.running_turns = session.running_turns.saturating_sub(1);
        if let Some(bytes) = answer_bytes {
            session.last_answer = Some(now);
            if let State::Live(footprint) = &mut session.state {
                self.needs.remove(session.rank, footprint);
                footprint.add_answer(bytes);
                self.needs.add(session.rank, footprint);
            }
        }
        if session.running_turns > 0 {
            return;
        }
        if session.last_answer.is_none() {
            self.close(id);
        } else if !session.has_returned && !expects_returns {
            self.set_state(id, State::Dormant);
        }
    }

    /// Forgets the sessions that have had no turn for `idle`. A displaced one may be waiting, for up to `longest_wait`.
    pub fn forget_idle(&mut self, now: Micros, idle: Micros, longest_wait: Micros) {
        let mut ended = Vec::new();
        self.lowest_priority = i32::MAX;
        for (&id, session) in &self.sessions {
            let patience = if matches!(session.state, State::Displaced) { idle + longest_wait } else { idle };
            if session.running_turns == 0 && session.last_answer.is_some_and(|at| now >= at + patience) {
                if !session.has_returned {
                    self.return_rate *= 1.0 - SMOOTHING;
                }
                ended.push(id);
            } else {
                self.lowest_priority = self.lowest_priority.min(session.priority);
            }
        }
        for id in ended {
            self.close(id);
        }
    }

    /// Displaces sessions from a rank until the rest need no more than `bytes`, or only one is left. The lowest priority
    /// goes first, and of that the session that has been live longest.
    pub fn displace_over(&mut self, rank: u64, bytes: u64) {
        if self.needs.bytes(rank) <= bytes {
            return;
        }
        let live =
            self.sessions.iter().filter(|(_, one)| one.rank == rank && matches!(one.state, State::Live(_)));
        let mut order: Vec<_> = live.map(|(&id, one)| (one.priority, one.live_since, id)).collect();
        order.sort_unstable();
        order.pop();
        for (_, _, id) in order {
            if self.needs.bytes(rank) > bytes {
                self.set_state(id, State::Displaced);
            }
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.sessions.is_empty() && self.by_name.is_empty() && self.needs.is_empty()
    }

    fn find(&self, pick: &Pick) -> Option<SessionId> {
        names_of(pick).find_map(|name| self.by_name.get(&name).copied())
    }

    fn open(&mut self, now: Micros) -> Option<SessionId> {
        if self.sessions.len() >= MAX_SESSIONS {
            return None;
        }
        self.last_id += 1;
        let session = Session {
            names: Vec::new(),
            state: State::Dormant,
            rank: 0,
            priority: 0,
            running_turns: 0,
            has_returned: false,
            live_since: now,
            last_answer: None,
        };
        self.sessions.insert(SessionId(self.last_id), session);
        Some(SessionId(self.last_id))
    }

    fn close(&mut self, id: SessionId) {
        self.set_state(id, State::Dormant);
        self.set_names(id, Vec::new());
        self.sessions.remove(&id);
    }

    /// Keeps the needs in step. Returns whether the session was live before.
    fn set_state(&mut self, id: SessionId, state: State) -> bool {
        let Some(session) = self.sessions.get_mut(&id) else { return false };
        if let State::Live(footprint) = &state {
            self.needs.add(session.rank, footprint);
        }
        let State::Live(before) = std::mem::replace(&mut session.state, state) else { return false };
        self.needs.remove(session.rank, &before);
        true
    }

    fn set_names(&mut self, id: SessionId, names: Vec<u64>) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        for name in &session.names {
            if self.by_name.get(name) == Some(&id) {
                self.by_name.remove(name);
            }
        }
        self.by_name.extend(names.iter().map(|&name| (name, id)));
        session.names = names;
    }
}

/// What may name a request's session: its header, or else the blocks that other conversations lack, last first.
fn names_of(pick: &Pick) -> impl Iterator<Item = u64> {
    let prompt = &pick.prompt;
    let blocks = prompt.hashes.iter().zip(&prompt.ends).rev().skip(prompt.open_ended.into());
    let own = blocks.take_while(|(_, end)| **end >= prompt.conversation_bytes).map(|(&hash, _)| hash);
    // A short first message ends no block. Its hash serves until the second turn, whose blocks then replace it.
    let by_prompt = own.chain(prompt.conversation);
    pick.session.into_iter().chain(by_prompt.take_while(|_| pick.session.is_none()))
}
