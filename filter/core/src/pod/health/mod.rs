//! What requests have shown of one pod. docs/health.md gives the rules and their reasons.
//!
//! A failure puts a pod in doubt, which keeps new conversations away for a few rounds. `judge` calls it failing
//! once its failures stand out among its peers, and then it comes last for every request.

mod handover;
mod judge;
mod limit;
mod source;
mod streak;

pub use self::handover::{restore_streak, save_streaks};
pub use self::judge::{Peer, judge};
use self::limit::QueueLimit;
pub use self::source::{FailureHistory, Source};
use self::streak::{ENOUGH_FAILURES, Streak};
pub use self::streak::{Failure, Moment, Turns};
use super::state::PodState;
use crate::response::outcome::OutcomeKind;
pub use crate::shared::Proof;
use crate::{Micros, SECOND};

/// Clients can make up model names, so only this many are followed for each pod.
const MAX_REFUSED_MODELS: usize = 8;
/// A model that a pod has not refused for this long is forgotten.
const REFUSAL_LIFETIME: Micros = 60 * SECOND;

/// When a pod last did each thing that its peers are compared by.
#[derive(Clone, Copy, Default)]
struct Record {
    answered: Option<Micros>,
    generated: Option<Micros>,
    failed: Option<Micros>,
    refused: Option<Micros>,
}

impl Record {
    fn note(&mut self, failure: Failure) {
        if failure.outcome.kind() == OutcomeKind::Refused {
            self.refused = Some(failure.at);
        } else {
            self.failed = Some(failure.at);
        }
    }
}

#[derive(Default)]
pub struct Health {
    streak: Streak,
    /// A refusal counts for its own model only, unless it is about the API key.
    by_model: Vec<(String, Streak)>,
    pub limit: QueueLimit,
    record: Record,
    suspicion: Option<Suspicion>,
}

/// Since its last token, a decode pod has given an error that was put down to a prefill pod.
#[derive(Clone, Copy)]
pub struct Suspicion {
    pub since: Micros,
    /// The identity of that pod.
    pub prefill_pod: u64,
}

impl Health {
    /// When the pod last gave a first token or ended a generation.
    pub fn last_generated(&self) -> Option<Micros> {
        self.record.generated
    }

    /// The state that its failures alone would give it, for a request for `model`.
    pub fn state(&self, moment: Moment, model: &str) -> PodState {
        let for_all = self.streak.state(moment);
        let for_model = self.by_model.iter().find(|(name, _)| name == model);
        match for_model.map(|(_, streak)| streak.state(moment)) {
            Some(for_model) if for_model.standing() > for_all.standing() => for_model,
            _ => for_all,
        }
    }

    /// A request is being sent to the pod, which has `requests` already.
    pub fn handle_dispatch(&mut self, moment: Moment, model: &str, requests: u32) {
        self.limit.handle_dispatch(moment.now, requests);
        for streak in self.streaks_mut(model) {
            streak.handle_dispatch(moment);
        }
    }

    pub fn handle_success(&mut self, now: Micros, model: &str, proof: Proof) {
        self.limit.handle_success();
        self.record.answered = Some(now);
        if proof >= Proof::Token {
            self.record.generated = Some(now);
            self.suspicion = None;
        }
        for streak in self.streaks_mut(model) {
            streak.handle_success(proof);
        }
        self.by_model.retain(|(_, streak)| !streak.failures.is_empty());
    }

    pub fn suspicion(&self) -> Option<Suspicion> {
        self.suspicion
    }

    /// The pod has given an error that may be that of `prefill_pod`. Returns the first such since its last token.
    pub fn suspect(&mut self, now: Micros, prefill_pod: u64) -> Suspicion {
        *self.suspicion.get_or_insert(Suspicion { since: now, prefill_pod })
    }

    /// `requests` are those that the pod has besides the one that failed.
    pub fn handle_failure(&mut self, moment: Moment, model: &str, failure: Failure, requests: u32) {
        let (kind, status) = (failure.outcome.kind(), failure.outcome.status);
        self.record.note(failure);
        let may_be_full = matches!(kind, OutcomeKind::Full | OutcomeKind::PassedOver);
        let requests = requests.saturating_add(self.limit.aborting(moment.now));
        if may_be_full {
            self.limit.handle_refusal(moment.now, requests);
        }
        let is_about_model = kind == OutcomeKind::Refused && !matches!(status, Some(401 | 403));
        let streak = if is_about_model { self.streak_of(model) } else { Some(&mut self.streak) };
        let Some(streak) = streak else { return };
        // A busy pod that says 503 is full. An idle one that does so is broken.
        if may_be_full && requests > 0 {
            return;
        }
        // One client's burst can fail many requests at once, and says no more than the first of them did.
        let was_under_way = streak.failures.back().is_some_and(|last| failure.sent_at < last.at);
        if !was_under_way || matches!(kind, OutcomeKind::Stalled | OutcomeKind::Unreachable) {
            streak.push(failure);
        }
        streak.begin_rest(moment);
    }

    /// Makes the pod failing on the word of the controller.
    pub fn presume_failing(&mut self, moment: Moment, cleared_by: Proof) {
        self.streak.presume_failing(moment, OutcomeKind::Inconclusive.into(), cleared_by);
    }

    /// The controller finds the pod back, so it need not wait to be tried.
    pub fn handle_return(&mut self) {
        self.streak.handle_success(Proof::Answer);
        self.streak.end_rest();
        self.limit = QueueLimit::default();
    }

    pub fn forget_old(&mut self, now: Micros) {
        let is_recent = |failure: &Failure| now < failure.at + REFUSAL_LIFETIME;
        self.by_model.retain(|(_, streak)| streak.failures.back().is_some_and(is_recent));
    }

    /// The models that it is failing, if there are any, in words.
    pub fn refusal(&self) -> Option<String> {
        let failing = || self.by_model.iter().filter(|(_, streak)| streak.is_failing);
        let cause = failing().find_map(|(_, streak)| streak.last_outcome)?;
        Some(format!("{cause} for {}", Vec::from_iter(failing().map(|(model, _)| model.as_str())).join(", ")))
    }

    /// The streaks that bear on a request for `model`.
    fn streaks_mut(&mut self, model: &str) -> impl Iterator<Item = &mut Streak> {
        let for_model = self.by_model.iter_mut().find(|(name, _)| name == model);
        std::iter::once(&mut self.streak).chain(for_model.map(|(_, streak)| streak))
    }

    fn streak_of(&mut self, model: &str) -> Option<&mut Streak> {
        if self.by_model.iter().all(|(name, _)| name != model) {
            if self.by_model.len() == MAX_REFUSED_MODELS {
                let lengths = self.by_model.iter().map(|(_, streak)| streak.failures.len());
                let (shortest, _) = lengths.enumerate().min_by_key(|&(_, length)| length)?;
                self.by_model.remove(shortest);
            }
            self.by_model.push((model.to_owned(), Streak::default()));
        }
        self.by_model.iter_mut().find(|(name, _)| name == model).map(|(_, streak)| streak)
    }
}
