//! What is wrong with a pod, in the form in which one Router passes that on to the next.

use podpick_wire::proto;
use prost::Message;

use super::limit::SavedLimit;
use super::streak::Streak;
use super::{ENOUGH_FAILURES, Failure, Health, Moment, Proof, Source};
use crate::Micros;

#[derive(Clone, PartialEq, Message)]
pub(in crate::router) struct Verdict {
    /// The model that the pod refuses. Without one, the pod fails requests for any model.
    #[prost(string, optional, tag = "1")]
    model: Option<String>,
    #[prost(message, optional, tag = "2")]
    last_outcome: Option<proto::Outcome>,
    /// The [`Proof`] that would clear it, as a number.
    #[prost(uint32, tag = "3")]
    cleared_by: u32,
    /// For a pod that is not failing yet, the failures that count towards that. Otherwise 0.
    #[prost(uint32, tag = "4")]
    doubts: u32,
}

impl Health {
    pub fn verdicts(&self) -> Vec<Verdict> {
        let by_model = self.by_model.iter().map(|(model, streak)| (Some(model), streak));
        let all = std::iter::once((None, &self.streak)).chain(by_model);
        let verdict = |(model, streak): (Option<&String>, &Streak)| Verdict {
            model: model.cloned(),
            last_outcome: streak.failures.back().map(|failure| failure.outcome.into()),
            cleared_by: streak.needs() as u32,
            // The next Router cannot tell whose requests these were, so they alone must not make the pod failing.
            doubts: if streak.is_failing { 0 } else { streak.failures.len().min(ENOUGH_FAILURES - 1) as u32 },
        };
        all.filter(|(_, streak)| !streak.failures.is_empty()).map(verdict).collect()
    }

    pub fn save_limit(&self, now: Micros) -> Option<SavedLimit> {
        self.limit.save(now)
    }

    pub fn inherit_limit(&mut self, now: Micros, saved: SavedLimit) {
        self.limit.restore(now, saved);
    }

    pub fn inherit(&mut self, moment: Moment, verdict: Verdict) {
        let streak = match &verdict.model {
            Some(model) => self.streak_of(model),
            None => Some(&mut self.streak),
        };
        let cleared_by = match verdict.cleared_by {
            0 => Proof::Answer,
            1 => Proof::Token,
            _ => Proof::End,
        };
        let (Some(streak), Some(outcome)) = (streak, verdict.last_outcome) else { return };
        *streak = Streak::default();
        if verdict.doubts == 0 {
            return streak.presume_failing(moment, outcome.into(), cleared_by);
        }
        // Earlier than the failures of a failing pod, which must still stand out among its peers.
        let at = moment.now.saturating_sub(1);
        let failure =
            Failure { at, sent_at: at, outcome: outcome.into(), cleared_by, source: Source::default() };
        for _ in 0..verdict.doubts {
            streak.push(failure);
        }
        streak.begin_rest(moment);
        self.record.note(failure);
    }
}
