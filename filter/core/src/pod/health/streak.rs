//! A pod's failures since it last showed that it works, and the rest that they earn it.

use std::collections::VecDeque;

use super::source::Source;
use crate::pod::state::PodState;
use crate::response::outcome::{Outcome, OutcomeKind};
use crate::shared::Proof;
use crate::{Micros, SECOND};

/// This many failures in a row can make a pod failing.
pub const ENOUGH_FAILURES: usize = 3;
/// Only the latest failures are kept.
const MAX_FAILURES: usize = 8;
/// A failing pod is tried again after this long, and then after twice as long each time.
const FIRST_PAUSE: Micros = SECOND;
/// Short enough for a pod that has recovered to be back within ten seconds, although the last request that it
/// failed and the first that it serves each take some of them.
const LONGEST_PAUSE: Micros = 5 * SECOND;
/// After a failure a pod sits out this many rounds of the pool, unless that takes longer than [`LONGEST_PAUSE`].
const RESTING_ROUNDS: u64 = 3;

/// The requests that a pool has been asked for, which is the clock that a rest goes by.
#[derive(Clone, Copy, Default)]
pub struct Turns {
    pub all: u64,
    /// Health checks and model lists must not use up a rest from generating.
    pub generations: u64,
}

/// The moment at which a pod is judged for one request.
#[derive(Clone, Copy)]
pub struct Moment {
    pub now: Micros,
    pub turns: Turns,
    /// The number of pods in the pool.
    pub round: u64,
    pub is_auxiliary: bool,
}

#[derive(Clone, Copy)]
pub struct Failure {
    pub at: Micros,
    /// When its request was sent.
    pub sent_at: Micros,
    pub outcome: Outcome,
    pub cleared_by: Proof,
    pub source: Source,
}

#[derive(Default)]
pub struct Streak {
    /// Oldest first.
    pub failures: VecDeque<Failure>,
    /// Its failures are the pod's own, and not those of the requests.
    pub is_failing: bool,
    pub last_outcome: Option<Outcome>,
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
        self.last_outcome = Some(failure.outcome);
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

    /// The state that its failures alone would give a pod.
    pub fn state(&self, moment: Moment) -> PodState {
        // A single failure keeps its rest even after a success has cleared it.
        let cause = self.last_outcome.unwrap_or(OutcomeKind::Inconclusive.into());
        match (self.is_resting(moment), self.is_failing) {
            (false, false) => PodState::Ok,
            (false, true) => PodState::OnTrial { cause },
            (true, false) => {
                PodState::Doubted { failures: self.failures.len().min(ENOUGH_FAILURES) as u8, cause }
            }
            (true, true) => PodState::Failing { cause },
        }
    }

    /// A rest is never shorter than one round, so that a broken pod gets less than its even share at any rate.
    fn is_resting(&self, moment: Moment) -> bool {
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
