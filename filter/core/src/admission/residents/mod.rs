//! The sessions that live on a pool's ranks: each has a turn running, or had one a moment ago.
//!
//! Every gateway works this out for itself, from its own requests and those that the others tell it of.

mod demand;
mod handover;
mod needs;
mod session;

use rustc_hash::FxHashMap;

use self::demand::Demand;
pub use self::handover::{export, import};
use self::needs::Needs;
use self::session::{SecondTurn, Session, State};
use crate::Micros;
use crate::event::Pick;
use crate::learned::{Fading, Learned};
use crate::shared::Footprint;

/// Further sessions of a pool are not tracked. This bounds our memory.
const MAX_SESSIONS: usize = 16_384;
/// A session without a header is known by this many of its prompt's last blocks. Clients rewrite the very last ones.
const NAMING_BLOCKS: usize = 3;
/// Where fewer first turns than this share have a second, no room is kept for one.
const RETURN_RATE_WORTH_ROOM: f64 = 0.25;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SessionId(u64);

pub struct Residents {
    pub demand: Demand,
    sessions: FxHashMap<SessionId, Session>,
    by_name: FxHashMap<u64, SessionId>,
    needs: Needs,
    last_id: u64,
    /// The share of first turns that a second one follows.
    return_rate: Learned,
    /// No live session has a lower one.
    lowest_priority: i32,
}

impl Default for Residents {
    fn default() -> Self {
        let (demand, sessions, by_name, needs, return_rate) = Default::default();
        Self { demand, sessions, by_name, needs, last_id: 0, return_rate, lowest_priority: i32::MAX }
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

    /// The part of a live session's prompt that no other on its rank shares.
    pub fn own_bytes(&self, id: SessionId) -> u32 {
        let Some(Session { state: State::Live(footprint), rank, .. }) = self.sessions.get(&id) else {
            return 0;
        };
        self.needs.unshared_bytes(*rank, footprint, 1).try_into().unwrap_or(u32::MAX)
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

    /// Whether sessions come back, and are such a load that others should wait to leave them their cache.
    pub fn are_worth_room(&self) -> bool {
        self.return_rate.mean() >= Some(RETURN_RATE_WORTH_ROOM) && self.demand.is_heavy()
    }

    /// Whether most sessions have had a second turn.
    pub fn have_returned(&self) -> bool {
        let returned = self.sessions.values().filter(|session| session.second_turn == SecondTurn::Came);
        returned.count() * 2 > self.sessions.len()
    }

    /// A turn has been sent to `rank`, where its session lives from now on. [`Self::end_turn`] must follow.
    pub fn start_turn(&mut self, now: Micros, rank: u64, pick: &Pick) -> Option<SessionId> {
        let is_known_by_prompt = self.find_by_prompt(pick).is_some();
        let id = self.find(pick).or_else(|| self.open(now))?;
        let before = self.set_state(id, State::Dormant);
        let session = self.sessions.get_mut(&id)?;
        if before.is_none() {
            session.live_since = now;
        }
        if session.running_turns == 0 {
            session.before_turns = before;
        }
        let conversation = std::mem::replace(&mut session.conversation, pick.prompt.conversation);
        let has_answer = session.idle_since.is_some();
        if has_answer && !is_known_by_prompt && conversation != pick.prompt.conversation {
            // Another prompt under the same key makes no use of the cache that was kept.
            if session.second_turn == SecondTurn::Awaited {
                self.return_rate.add(0.0, 1.0);
            }
        } else if has_answer {
            match std::mem::replace(&mut session.second_turn, SecondTurn::Came) {
                SecondTurn::Awaited => self.return_rate.add(1.0, 1.0),
                SecondTurn::Overdue => self.return_rate.add(1.0, 0.0),
                // While old sessions go on and no new one begins, they are all the evidence there is.
                SecondTurn::Came if self.return_rate.mean().is_none() => self.return_rate.add(1.0, 1.0),
                SecondTurn::Came => {}
            }
        }
        session.rank = rank;
        session.priority = pick.priority;
        session.running_turns += 1;
        session.is_computed = false;
        self.lowest_priority = self.lowest_priority.min(pick.priority);
        self.set_names(
            id,
            pick.session.into_iter().chain(names_by_prompt(pick)).take(NAMING_BLOCKS).collect(),
        );
        self.set_state(id, State::Live(Footprint::of(&pick.prompt)));
        Some(id)
    }

    pub fn handle_first_token(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.get_mut(&id) {
            session.is_computed = true;
        }
    }

    /// `answer_bytes` is `None` if the pod never computed the prompt.
    pub fn end_turn(&mut self, now: Micros, id: SessionId, answer_bytes: Option<u64>) {
        let expects_returns = self.return_rate.mean().is_none_or(|rate| rate >= RETURN_RATE_WORTH_ROOM);
        let Some(session) = self.sessions.get_mut(&id) else { return };
        session.running_turns = session.running_turns.saturating_sub(1);
        if let Some(bytes) = answer_bytes {
            session.idle_since = Some(now);
            session.before_turns = None;
            if let State::Live(footprint) = &mut session.state {
                self.needs.remove(session.rank, footprint);
                footprint.add_answer(bytes);
                self.needs.add(session.rank, footprint);
            }
        }
        if session.running_turns > 0 {
            return;
        }
        if session.idle_since.is_none() {
            self.close(id);
        } else if let Some(footprint) = session.before_turns.take() {
            self.set_state(id, State::Live(footprint));
        } else if session.second_turn != SecondTurn::Came && !expects_returns {
            self.set_state(id, State::Dormant);
        }
    }

    /// A turn is waiting in the gateway, so its session is not idle.
    pub fn keep_seat(&mut self, now: Micros, pick: &Pick) {
        let session = self.find(pick).and_then(|id| self.sessions.get_mut(&id));
        if let Some(Session { state: State::Live(_), idle_since: Some(since), .. }) = session {
            *since = now;
        }
    }

    pub fn fade(&mut self, fading: Fading) {
        self.return_rate.fade(fading);
    }

    /// Frees the room of the sessions that have had no turn for `idle`. Their next turn may be waiting in a queue, so
    /// they are remembered for `longest_wait` more, while that leaves enough of the table to the others.
    pub fn forget_idle(&mut self, now: Micros, idle: Micros, longest_wait: Micros) {
        let (mut gone_quiet, mut ended) = (Vec::new(), Vec::new());
        let is_crowded = self.sessions.len() > MAX_SESSIONS / 2;
        self.lowest_priority = i32::MAX;
        for (&id, session) in &mut self.sessions {
            let idle_since = session.idle_since.filter(|_| session.running_turns == 0);
            let Some(overdue) = idle_since.and_then(|at| now.checked_sub(at + idle)) else {
                self.lowest_priority = self.lowest_priority.min(session.priority);
                continue;
            };
            if session.second_turn == SecondTurn::Awaited {
                session.second_turn = SecondTurn::Overdue;
                self.return_rate.add(0.0, 1.0);
            }
            if overdue >= longest_wait || (is_crowded && !matches!(session.state, State::Displaced)) {
                ended.push(id);
            } else if matches!(session.state, State::Live(_)) {
                gone_quiet.push(id);
            }
        }
        for id in gone_quiet {
            self.set_state(id, State::Dormant);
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
        // A prompt that has had no token may never be computed, and must not cost another session its seat.
        let bytes = bytes + live.clone().map(|(_, one)| one.uncomputed_bytes()).sum::<u64>();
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
        // A whole application may share one key. A rewritten prompt comes between turns, and another client's at any time.
        let is_between_turns =
            |id: &SessionId| self.sessions.get(id).is_some_and(|one| one.running_turns == 0);
        self.find_by_prompt(pick)
            .or_else(|| self.by_name.get(&pick.session?).copied().filter(is_between_turns))
    }

    fn find_by_prompt(&self, pick: &Pick) -> Option<SessionId> {
        names_by_prompt(pick).find_map(|name| self.by_name.get(&name).copied())
    }

    fn open(&mut self, now: Micros) -> Option<SessionId> {
        if self.sessions.len() >= MAX_SESSIONS {
            return None;
        }
        self.last_id += 1;
        let session = Session {
            names: Vec::new(),
            conversation: None,
            state: State::Dormant,
            rank: 0,
            priority: 0,
            running_turns: 0,
            second_turn: SecondTurn::Awaited,
            live_since: now,
            idle_since: None,
            before_turns: None,
            is_computed: false,
        };
        self.sessions.insert(SessionId(self.last_id), session);
        Some(SessionId(self.last_id))
    }

    fn close(&mut self, id: SessionId) {
        self.set_state(id, State::Dormant);
        self.set_names(id, Vec::new());
        self.sessions.remove(&id);
    }

    /// Keeps the needs in step. Returns what the session needed before, if it was live.
    fn set_state(&mut self, id: SessionId, state: State) -> Option<Footprint> {
        let session = self.sessions.get_mut(&id)?;
        if let State::Live(footprint) = &state {
            self.needs.add(session.rank, footprint);
        }
        let State::Live(before) = std::mem::replace(&mut session.state, state) else { return None };
        self.needs.remove(session.rank, &before);
        Some(before)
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

/// The blocks of a request that other conversations lack, last first.
fn names_by_prompt(pick: &Pick) -> impl Iterator<Item = u64> {
    let prompt = &pick.prompt;
    let blocks = prompt.hashes.iter().zip(&prompt.ends).rev().skip(prompt.open_ended.into());
    let own = blocks.take_while(|(_, end)| **end >= prompt.conversation_bytes).map(|(&hash, _)| hash);
    // A short first message ends no block. Its hash serves until the second turn, whose blocks then replace it.
    own.chain(prompt.conversation)
}
