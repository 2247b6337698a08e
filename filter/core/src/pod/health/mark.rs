//! One failure that is held against a pod: whom it keeps away, and for how long.

use super::{Evidence, Mark, Proof};
use crate::event::Pick;
use crate::pod::state::PodState;
use crate::response::outcome::OutcomeKind;
use crate::{Micros, SECOND};

/// A pod is tried again after a rest of this many seconds. The last is short enough for a pod that has recovered to be
/// back within ten.
const RESTS: [u64; 4] = [1, 2, 4, 5];
/// A mark is forgotten once no request has put it to the test for this long...
const LIFETIME: Micros = 60 * SECOND;
/// ...and for this many rounds of the pool, since time alone proves nothing in a quiet one.
const LIFETIME_ROUNDS: u64 = 10;

/// The requests that a pool has been asked for.
#[derive(Clone, Copy, Default)]
pub struct Turns {
    pub all: u64,
    /// Health checks and model lists must not use up a rest from generating.
    pub generations: u64,
}

/// For whom a pod is judged.
#[derive(Clone, Copy)]
pub enum Asker<'a> {
    Request(&'a Pick),
    /// A client that has had no failure.
    Stranger,
    /// The operator, who is shown the worst that any client has found.
    Status,
}

#[derive(Clone, Copy)]
pub struct Moment<'a> {
    pub now: Micros,
    pub turns: Turns,
    /// The number of pods in the pool.
    pub round: u64,
    pub asker: Asker<'a>,
}

/// What a retry of the request has in common with it.
pub fn conversation_of(pick: &Pick) -> Option<u64> {
    pick.session.or(pick.prompt.conversation)
}

impl Mark {
    /// A client can make up keys but not addresses, so it takes two addresses to speak for all clients.
    pub(super) fn is_confirmed_by(&self, other: &Self) -> bool {
        self.evidence().min(other.evidence()) >= Evidence::ClientServed
            && self.sender.address != other.sender.address
            && self.model == other.model
            && self.full_at.is_some() == other.full_at.is_some()
    }

    /// The state that it gives the pod for `asker`, while the pod rests.
    fn state_for(&self, asker: Asker) -> PodState {
        let (cause, evidence) = (self.cause, self.evidence());
        let (is_own, is_neighbour) = match asker {
            Asker::Request(pick) if self.model.as_ref().is_some_and(|model| *model != pick.model) => {
                return PodState::Ok;
            }
            Asker::Request(pick) => (pick.sender == self.sender, pick.sender.address == self.sender.address),
            _ if self.model.is_some() => return PodState::Ok,
            Asker::Stranger => (false, false),
            // A request that is refused for want of a key is no news about a pod.
            Asker::Status => {
                (cause.kind() != OutcomeKind::Refused || evidence >= Evidence::ClientServed, false)
            }
        };
        let holds = is_own || evidence == Evidence::Certain;
        if self.full_at.is_some() {
            if holds { PodState::Full } else { PodState::Ok }
        } else if holds && evidence >= Evidence::RequestServed {
            PodState::Failing { cause }
        } else if is_own || (is_neighbour && evidence >= Evidence::ClientServed) {
            PodState::Doubted { cause, is_hearsay: !is_own }
        } else {
            PodState::Ok
        }
    }
}

pub(super) struct HeldMark {
    pub mark: Mark,
    /// When the failure happened.
    pub at: Micros,
    /// When the present rest began.
    rest: (Micros, Turns),
    trials: usize,
    /// When the latest trial was sent, if there has been one since the failure.
    tried_at: Option<Micros>,
}

impl HeldMark {
    pub fn new(moment: Moment, mark: Mark) -> Self {
        Self { mark, at: moment.now, rest: (moment.now, moment.turns), trials: 0, tried_at: None }
    }

    pub fn is_repeated_by(&self, new: &Mark) -> bool {
        let subject = |mark: &Mark| (mark.sender, mark.conversation, mark.full_at.is_some());
        subject(&self.mark) == subject(new) && self.mark.model == new.model
    }

    pub fn continue_from(&mut self, earlier: &Self) {
        self.trials = earlier.trials;
        // That a pod was full for everyone says nothing of now.
        let most = if self.mark.full_at.is_some() { Evidence::RequestServed } else { Evidence::Certain };
        if earlier.mark.evidence() > Evidence::Alone {
            self.mark.set_evidence(self.mark.evidence().max(earlier.mark.evidence().min(most)));
        }
    }

    pub fn weigh(&mut self, new: Evidence) {
        let evidence = match self.mark.evidence() {
            Evidence::Alone => new,
            Evidence::Disputed if new == Evidence::ClientServed => Evidence::Disputed,
            known => known.max(new),
        };
        self.mark.set_evidence(evidence);
    }

    /// `requests` are those that the pod has.
    pub fn state(&self, moment: Moment, requests: u32) -> PodState {
        match self.mark.state_for(moment.asker) {
            _ if self.has_room(requests) => PodState::Ok,
            state if self.is_resting(moment) => state,
            PodState::Failing { cause } => PodState::OnTrial { cause },
            _ => PodState::Ok,
        }
    }

    pub fn is_trial_due(&self, moment: Moment, requests: u32) -> bool {
        let is_auxiliary = matches!(moment.asker, Asker::Request(pick) if pick.is_auxiliary);
        let can_clear = !is_auxiliary || self.mark.cleared_by() == Proof::Answer;
        can_clear
            && !self.has_room(requests)
            && !self.is_resting(moment)
            && self.mark.state_for(moment.asker) != PodState::Ok
    }

    /// The pod gets one request at a time, until one of them succeeds.
    pub fn begin_trial(&mut self, moment: Moment) {
        self.trials += 1;
        self.tried_at = Some(moment.now);
        self.rest_from(moment);
    }

    pub fn rest_from(&mut self, moment: Moment) {
        self.rest = (moment.now, moment.turns);
    }

    /// Takes a success on the pod, and returns whether the mark stays.
    pub fn outlasts_success(&mut self, moment: Moment, sent_at: Micros, model: &str, proof: Proof) -> bool {
        let is_about_it =
            proof >= self.mark.cleared_by() && self.mark.model.as_ref().is_none_or(|own| own == model);
        if !is_about_it {
            return true;
        }
        if self.mark.full_at.is_some() {
            // That the pod takes a request in place of one that has ended does not show that it can take more.
            return self.tried_at != Some(sent_at);
        }
        if self.mark.cause.kind() == OutcomeKind::Stalled {
            return false;
        }
        if sent_at < self.at {
            return true;
        }
        // Its client sits out the first rest, so that a pod which fails every other request gets fewer of them.
        self.mark.set_evidence(Evidence::Disputed);
        self.tried_at.is_none() && self.is_resting(moment)
    }

    pub fn has_lapsed(&self, moment: Moment) -> bool {
        moment.now >= self.rest.0 + LIFETIME && self.turns_of_rest(moment) > LIFETIME_ROUNDS * moment.round
    }

    /// A pod that was full has room again as soon as one of its requests ends.
    fn has_room(&self, requests: u32) -> bool {
        self.mark.full_at.is_some_and(|full_at| requests < full_at)
    }

    /// A rest also lasts as many rounds of the pool, so that a broken pod gets less than its even share at any rate.
    fn is_resting(&self, moment: Moment) -> bool {
        let length = RESTS.into_iter().take(self.trials.saturating_add(1)).next_back().unwrap_or(1);
        self.turns_of_rest(moment) <= length * moment.round || moment.now < self.rest.0 + length * SECOND
    }

    /// The requests that could have cleared it, and have come since its rest began.
    fn turns_of_rest(&self, moment: Moment) -> u64 {
        let (_, turns) = self.rest;
        match self.mark.cleared_by() {
            Proof::Answer => moment.turns.all - turns.all,
            Proof::Token | Proof::End => moment.turns.generations - turns.generations,
        }
    }
}
