//! A pod's failures since it last showed that it works, and the rest that they earn it.

use std::collections::VecDeque;

use super::source::Source;
use crate::response::outcome::Outcome;
use crate::{Micros, SECOND};

/// This many failures in a row can make a pod failing.
pub(super) const ENOUGH_FAILURES: usize = 3;
/// Only the latest failures are kept.
const MAX_FAILURES: usize = 8;
/// A failing pod is tried again after this long, and then after twice as long each time.
const FIRST_PAUSE: Micros = SECOND;
/// Short enough for a pod that has recovered to be back within ten seconds, although the last request that it
/// failed and the first that it serves each take some of them.
const LONGEST_PAUSE: Micros = 5 * SECOND;
/// After a failure a pod sits out this many rounds of the pool, unless that takes longer than [`LONGEST_PAUSE`].
const RESTING_ROUNDS: u64 = 3;

/// How far a request got. A failure is cleared by a success that gets past the place where it happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::router) enum Proof {
    /// The pod accepted a request of any kind.
    Answer,
    /// It gave a first token.
    Token,
    /// It brought a generation to its end.
    End,
}

/// The requests that a pool has been asked for, which is the clock that a rest goes by.
#[derive(Clone, Copy, Default)]
pub(in crate::router) struct Turns {
    pub all: u64,
    /// Health checks and model lists must not use up a rest from generating.
    pub generations: u64,
}

/// The moment at which a pod is judged for one request.
#[derive(Clone, Copy)]
pub(in crate::router) struct Moment {
    pub now: Micros,
    pub turns: Turns,
    /// The number of pods in the pool.
    pub round: u64,
    pub is_auxiliary: bool,
}

#[derive(Clone, Copy)]
pub(in crate::router) struct Failure {
    pub at: Micros,
    /// When its request was sent.
    pub sent_at: Micros,
    pub outcome: Outcome,
    pub cleared_by: Proof,
    pub source: Source,
}

#[derive(Default)]
pub(super) struct Streak {
    /// Oldest first.
    pub failures: VecDeque<Failure>,
    /// Its failures are the pod's own, and not those of the requests.
    pub is_failing: bool,
    /// When its rest began.
    rest: Option<(Micros, Turns)>,
    /// How often it has been tried since it began to fail.
    probes: u32,
}

impl Streak {
    pub fn push(&mut self, failure: Failure) {
        if self.failures.len() == MAX_FAILURES {
            self.failures.pop_front();
        }
        self.failures.push_back(failure);
    }

    /// Makes it failing as if it had just seen enough of this outcome.
    pub fn presume_failing(&mut self, moment: Moment, outcome: Outcome, cleared_by: Proof) {
        let failure =
            Failure { at: moment.now, sent_at: moment.now, outcome, cleared_by, source: Source::default() };
        for _ in 0..ENOUGH_FAILURES {
            self.push(failure);
        }
        self.is_failing = true;
        self.begin_rest(moment);
    }

    pub fn begin_rest(&mut self, moment: Moment) {
        self.rest = Some((moment.now, moment.turns));
    }

    pub fn end_rest(&mut self) {
        self.rest = None;
    }

    /// A rest is never shorter than one round, so that a broken pod gets less than its even share at any rate.
    pub fn is_resting(&self, moment: Moment) -> bool {
        let Some((since, turns)) = self.rest else { return false };
        let passed = if moment.is_auxiliary {
            moment.turns.all - turns.all
        } else {
            moment.turns.generations - turns.generations
        };
        let elapsed = moment.now.saturating_sub(since);
        if passed <= moment.round {
            true
        } else if self.is_failing {
            elapsed < FIRST_PAUSE.saturating_mul(1 << self.probes.min(8)).min(LONGEST_PAUSE)
        } else {
            passed <= RESTING_ROUNDS * moment.round && elapsed < LONGEST_PAUSE
        }
    }

    /// A pod that has failed twice gets one request at a time, until one of them succeeds.
    pub fn handle_dispatch(&mut self, moment: Moment) {
        let can_clear = !moment.is_auxiliary || self.needs() == Proof::Answer;
        if self.failures.len() >= 2 && can_clear && !self.is_resting(moment) {
            self.probes += u32::from(self.is_failing);
            self.begin_rest(moment);
        }
    }

    /// A single failure keeps its rest, so that a pod which fails every other request gets fewer of them.
    pub fn handle_success(&mut self, proof: Proof) {
        let was_on_trial = self.failures.len() >= 2;
        self.failures.retain(|failure| failure.cleared_by > proof);
        if was_on_trial && self.failures.len() < 2 {
            self.rest = None;
            self.is_failing = false;
            self.probes = 0;
        }
    }

    /// The success that would clear all of its failures.
    pub fn needs(&self) -> Proof {
        self.failures.iter().map(|failure| failure.cleared_by).max().unwrap_or(Proof::Answer)
    }
}
