//! Why a pod is failing, in the form in which one Router passes that on to the next.

use podpick_wire::proto;
use prost::Message;

use super::streak::Streak;
use super::{Health, Moment, Proof};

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
}

impl Health {
    pub fn verdicts(&self) -> Vec<Verdict> {
        let by_model = self.by_model.iter().map(|(model, streak)| (Some(model), streak));
        let all = std::iter::once((None, &self.streak)).chain(by_model);
        let verdict = |(model, streak): (Option<&String>, &Streak)| Verdict {
            model: model.cloned(),
            last_outcome: streak.failures.back().map(|failure| failure.outcome.into()),
            cleared_by: streak.needs() as u32,
        };
        all.filter(|(_, streak)| streak.is_failing).map(verdict).collect()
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
        if let (Some(streak), Some(outcome)) = (streak, verdict.last_outcome) {
            *streak = Streak::default();
            streak.presume_failing(moment, outcome.into(), cleared_by);
        }
    }
}
