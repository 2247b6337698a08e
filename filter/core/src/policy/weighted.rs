//! The EPP's way: a weighted sum of scores from 0 to 1.

use podpick_wire::routing::Scorers;

use super::{Candidate, Policy, Term};
use crate::pod::adapters::Fit;

/// The EPP's score for a pod that has room for the adapter, and has not loaded it.
const ROOM_FOR_ADAPTER: f64 = 0.8;

pub struct Weighted<'a> {
    weights: &'a Scorers,
    shortest_queue: u32,
    longest_queue: u32,
    most_requests: u32,
}

impl<'a> Weighted<'a> {
    pub fn new(weights: &'a Scorers, candidates: &[Candidate]) -> Self {
        let queues = || candidates.iter().map(|candidate| candidate.rank.gauges.waiting());
        Self {
            weights,
            shortest_queue: queues().min().unwrap_or(0),
            longest_queue: queues().max().unwrap_or(0),
            most_requests: candidates.iter().map(|candidate| candidate.rank.requests()).max().unwrap_or(0),
        }
    }
}

impl Policy for Weighted<'_> {
    /// Each term is what one score falls short of a perfect one, times its weight.
    fn terms(&self, candidate: &Candidate) -> impl IntoIterator<Item = Term> {
        let (rank, weights) = (candidate.rank, self.weights);
        let share = |part: u32, whole: u32| f64::from(part) / f64::from(whole.max(1));
        let queue =
            share(rank.gauges.waiting() - self.shortest_queue, self.longest_queue - self.shortest_queue);
        let prefix =
            if candidate.is_home { 1.0 } else { (candidate.cached / candidate.estimate.tokens).min(1.0) };
        let lora = match candidate.fit {
            Fit::Ready => 1.0,
            Fit::Room => ROOM_FOR_ADAPTER,
            Fit::Full | Fit::Unloaded => 0.0,
        };
        let term = |name, weight: f64, score: f64| Term { name, value: weight * (1.0 - score) };
        [
            term("queue", weights.queue, 1.0 - queue),
            term("kv", weights.kv, 1.0 - rank.gauges.kv_usage()),
            term("prefix", weights.prefix, prefix),
            term("lora", weights.lora, lora),
            term("activeRequests", weights.active_requests, 1.0 - share(rank.requests(), self.most_requests)),
            term("session", weights.session, candidate.has_session.into()),
        ]
    }
}
