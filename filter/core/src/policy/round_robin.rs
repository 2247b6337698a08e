//! Each pod in turn, whatever its cache and load. It shows what the other policies gain.

use super::{Candidate, Policy, Term};

pub struct RoundRobin {
    /// The last turn of the pod that has waited longest.
    oldest_turn: u64,
}

impl RoundRobin {
    pub fn new(candidates: &[Candidate]) -> Self {
        Self { oldest_turn: candidates.iter().map(|candidate| candidate.last_turn).min().unwrap_or(0) }
    }
}

impl Policy for RoundRobin {
    fn terms(&self, candidate: &Candidate) -> impl IntoIterator<Item = Term> {
        [Term { name: "turn", value: (candidate.last_turn - self.oldest_turn) as f64 }]
    }
}
