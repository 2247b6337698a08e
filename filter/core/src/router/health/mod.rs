//! What requests have shown of one pod. docs/health.md gives the rules and their reasons.
//!
//! A failure puts a pod in doubt, which keeps new conversations away for a few rounds. `judge` calls it failing
//! once its failures stand out among its peers, and then it comes last for every request.

mod judge;
mod limit;
mod source;
mod streak;
mod verdict;

use podpick_wire::report::Condition;

pub(super) use self::judge::{Peer, judge};
use self::limit::QueueLimit;
pub(super) use self::limit::SavedLimit;
pub(super) use self::source::{FailureHistory, Source};
use self::streak::{ENOUGH_FAILURES, Streak};
pub(super) use self::streak::{Failure, Moment, Proof, Turns};
pub(super) use self::verdict::Verdict;
use crate::response::outcome::{Outcome, OutcomeKind};
use crate::{Micros, SECOND};

/// Clients can make up model names, so only this many are followed for each pod.
const MAX_REFUSED_MODELS: usize = 8;
/// A model that a pod has not refused for this long is forgotten.
const REFUSAL_LIFETIME: Micros = 60 * SECOND;

/// How far a pod can be trusted with a request. Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    Good,
    /// It rests after this many failures, up to [`ENOUGH_FAILURES`].
    Doubted(u8),
    /// It has just failed this very request.
    FailedThis,
    /// It would answer 503.
    Full,
    /// The operator is taking it out, and this request is not one of its own conversations.
    Cordoned,
    /// The controller finds it down or still loading.
    Absent,
    Failing,
    /// It would hold a request until it is woken.
    Asleep,
}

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
        if failure.outcome.kind == OutcomeKind::Refused {
            self.refused = Some(failure.at);
        } else {
            self.failed = Some(failure.at);
        }
    }
}

#[derive(Default)]
pub(super) struct Health {
    streak: Streak,
    /// A refusal counts for its own model only, unless it is about the API key.
    by_model: Vec<(String, Streak)>,
    limit: QueueLimit,
    record: Record,
    suspicion: Option<Suspicion>,
}

/// Since its last token, a decode pod has given an error that was put down to a prefill pod.
#[derive(Clone, Copy)]
pub(super) struct Suspicion {
    pub since: Micros,
    /// The identity of that pod.
    pub prefill_pod: u64,
}

impl Health {
    pub fn is_failing(&self) -> bool {
        self.streak.is_failing
    }

    pub fn is_full(&self, now: Micros, requests: u32) -> bool {
        self.limit.is_reached(now, requests)
    }

    /// When the pod last gave a first token or ended a generation.
    pub fn last_generated(&self) -> Option<Micros> {
        self.record.generated
    }

    /// How its failures leave it standing with a request for `model`.
    pub fn standing(&self, moment: Moment, model: &str) -> Standing {
        let of_streak = |streak: &Streak| {
            if !streak.is_resting(moment) {
                Standing::Good
            } else if streak.is_failing {
                Standing::Failing
            } else {
                Standing::Doubted(streak.failures.len().min(ENOUGH_FAILURES) as u8)
            }
        };
        let for_model = self.by_model.iter().find(|(name, _)| name == model);
        of_streak(&self.streak).max(for_model.map_or(Standing::Good, |(_, streak)| of_streak(streak)))
    }

    /// A request is being sent to the pod, which has `requests` already.
    pub fn handle_dispatch(&mut self, moment: Moment, model: &str, requests: u32) {
        self.limit.handle_dispatch(moment.now, requests);
        for streak in self.streaks_mut(model) {
            streak.handle_dispatch(moment);
        }
    }

    pub fn handle_success(&mut self, now: Micros, model: &str, proof: Proof) {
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

    /// A client has left a request that the pod had.
    pub fn handle_abort(&mut self, now: Micros) {
        self.limit.handle_abort(now);
    }

    pub fn is_trial_due(&self, now: Micros, requests: u32) -> bool {
        self.limit.is_trial_due(now, requests)
    }

    pub fn postpone_trial(&mut self, now: Micros) {
        self.limit.postpone_trial(now);
    }

    /// The pod has taken a request, so it was not full.
    pub fn handle_admission(&mut self) {
        self.limit.handle_success();
    }

    /// `requests` are those that the pod has besides the one that failed.
    pub fn handle_failure(&mut self, moment: Moment, model: &str, failure: Failure, requests: u32) {
        let Outcome { status, .. } = failure.outcome;
        let kind = failure.outcome.kind;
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

    /// Makes the pod failing on the word of the controller, or of a Router that gave no cause.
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

    /// Its failures, for status.
    pub fn condition(&self) -> Condition {
        let failing_models = || self.by_model.iter().filter(|(_, streak)| streak.is_failing);
        let shown = match failing_models().next() {
            Some((_, streak)) if !self.streak.is_failing => streak,
            _ => &self.streak,
        };
        let last = shown.failures.back();
        Condition {
            failures: shown.failures.len() as u32,
            last_failure: last.map(|failure| failure.outcome.to_string()).unwrap_or_default(),
            refused_models: failing_models().map(|(model, _)| model.clone()).collect(),
            ..Condition::default()
        }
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
