//! What requests have shown of one pod. docs/failover.md gives the rules and their reasons.
//!
//! Each failure leaves a mark. The stronger its evidence, the more clients it keeps away from the pod. A success clears it.

mod mark;

use std::collections::VecDeque;

use self::mark::HeldMark;
pub use self::mark::{Asker, Moment, Turns, conversation_of};
use super::state::PodState;
use crate::event::Pick;
use crate::response::outcome::OutcomeKind;
pub use crate::shared::{Evidence, Mark, Proof, Sender};
use crate::{MILLISECOND, Micros};

/// Clients can make up models and conversations, so only this many marks are kept. The weakest go first.
const MAX_MARKS: usize = 16;
/// An engine keeps a request for up to this long after its client has left, since it looks only between steps.
const ABORT_LAG: Micros = 500 * MILLISECOND;

#[derive(Default)]
pub struct Health {
    marks: Vec<HeldMark>,
    /// When the engine should have dropped each request whose client has left, soonest first.
    aborts: VecDeque<Micros>,
    suspicion: Option<Suspicion>,
    /// It has given an answer that only a model server would give.
    pub has_served_a_model: bool,
}

/// Since its last token, a decode pod has given an error that was put down to a prefill pod.
#[derive(Clone, Copy)]
pub struct Suspicion {
    pub since: Micros,
    /// The identity of that pod.
    pub prefill_pod: u64,
}

impl Health {
    /// The state that its marks alone would give it. `requests` are those that it has.
    pub fn state(&self, moment: Moment, requests: u32) -> PodState {
        let states = self.marks.iter().map(|held| held.state(moment, self.with_aborts(moment.now, requests)));
        states.max_by_key(|state| (state.standing(), *state != PodState::Ok)).unwrap_or(PodState::Ok)
    }

    /// Whether it has failed this very conversation.
    pub fn has_failed(&self, pick: &Pick) -> bool {
        let is_theirs = |held: &HeldMark| {
            held.mark.sender == pick.sender
                && held.mark.conversation.is_some()
                && held.mark.conversation == conversation_of(pick)
        };
        self.marks.iter().any(is_theirs)
    }

    /// The models that it refuses although other pods serve them, in words.
    pub fn refusal(&self) -> Option<String> {
        let proven = self.marks().filter(|mark| mark.evidence() >= Evidence::RequestServed);
        let mut refusals: Vec<_> =
            proven.filter_map(|mark| Some((mark.model.as_deref()?, mark.cause))).collect();
        refusals.sort_by_key(|(model, _)| *model);
        refusals.dedup_by_key(|(model, _)| *model);
        let (_, cause) = refusals.first()?;
        Some(format!("{cause} for {}", Vec::from_iter(refusals.iter().map(|(model, _)| *model)).join(", ")))
    }

    pub fn marks(&self) -> impl Iterator<Item = &Mark> {
        self.marks.iter().map(|held| &held.mark)
    }

    /// `requests`, and those that the engine may still have although their clients have left.
    pub fn with_aborts(&self, now: Micros, requests: u32) -> u32 {
        let aborting = self.aborts.len() - self.aborts.partition_point(|&dropped| dropped <= now);
        requests.saturating_add(aborting as u32)
    }

    pub fn add_mark(&mut self, moment: Moment, mark: Mark) {
        let mut new = HeldMark::new(moment, mark);
        if let Some(place) = self.marks.iter().position(|held| held.is_repeated_by(&new.mark)) {
            new.continue_from(&self.marks.swap_remove(place));
        }
        let weights = self.marks.iter().map(|held| (held.mark.evidence(), held.at)).enumerate();
        if self.marks.len() == MAX_MARKS
            && let Some((weakest, _)) = weights.min_by_key(|&(_, weight)| weight)
        {
            self.marks.swap_remove(weakest);
        }
        self.marks.push(new);
    }

    /// Takes new evidence on the marks that `sender` has left since a time.
    pub fn weigh(&mut self, sender: Sender, since: Micros, evidence: Evidence) {
        for held in self.marks.iter_mut().filter(|held| held.mark.sender == sender && held.at >= since) {
            held.weigh(evidence);
        }
        let confirmed: Vec<bool> =
            self.marks().map(|mark| self.marks().any(|other| mark.is_confirmed_by(other))).collect();
        for (held, _) in self.marks.iter_mut().zip(confirmed).filter(|(_, is_confirmed)| *is_confirmed) {
            held.mark.set_evidence(Evidence::Certain);
        }
    }

    /// A request is being sent to the pod, which has `requests` already. It is the trial of each mark whose rest is over.
    pub fn handle_dispatch(&mut self, moment: Moment, requests: u32) {
        let requests = self.with_aborts(moment.now, requests);
        for held in self.marks.iter_mut().filter(|held| held.is_trial_due(moment, requests)) {
            held.begin_trial(moment);
        }
    }

    /// Whether a request that is sent now tests if the pod is still full.
    pub fn is_room_in_question(&self, moment: Moment, requests: u32) -> bool {
        self.marks.iter().any(|held| held.mark.full_at.is_some() && held.is_trial_due(moment, requests))
    }

    /// Another pod's trial will come here if it is turned away, so this pod needs none of its own meanwhile.
    pub fn postpone_trial_of_room(&mut self, moment: Moment) {
        for held in self.marks.iter_mut().filter(|held| held.mark.full_at.is_some()) {
            held.rest_from(moment);
        }
    }

    /// A request for `model` that was sent at `sent_at` has got as far as `proof`.
    pub fn handle_success(&mut self, moment: Moment, sent_at: Micros, model: &str, proof: Proof) {
        if proof >= Proof::Token {
            self.suspicion = None;
        }
        self.marks.retain_mut(|held| held.outlasts_success(moment, sent_at, model, proof));
    }

    pub fn handle_abort(&mut self, now: Micros) {
        self.aborts.retain(|&dropped| dropped > now);
        self.aborts.push_back(now + ABORT_LAG);
    }

    /// Makes the pod failing on the word of the controller.
    pub fn presume_failing(&mut self, moment: Moment, cleared_by: Proof) {
        let mark = Mark {
            cause: OutcomeKind::Inconclusive.into(),
            evidence: Evidence::Certain.into(),
            cleared_by: cleared_by.into(),
            ..Mark::default()
        };
        self.add_mark(moment, mark);
    }

    /// The controller finds the pod back, so it starts afresh.
    pub fn handle_return(&mut self) {
        self.marks.clear();
    }

    pub fn forget_old(&mut self, moment: Moment) {
        self.marks.retain(|held| !held.has_lapsed(moment));
    }

    pub fn suspicion(&self) -> Option<Suspicion> {
        self.suspicion
    }

    /// The pod has given an error that may be that of `prefill_pod`. Returns the first such since its last token.
    pub fn suspect(&mut self, now: Micros, prefill_pod: u64) -> Suspicion {
        *self.suspicion.get_or_insert(Suspicion { since: now, prefill_pod })
    }
}
