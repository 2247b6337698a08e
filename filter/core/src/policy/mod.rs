//! Which pods a request gets, and in which order.
//!
//! A policy is one file that puts a cost on a candidate, as a sum of named terms. What holds for all policies is decided
//! in `ranking` and `choice`: roles, subsets, pods' states, stored responses and ties.

pub mod affinity;
pub mod choice;
mod default;
pub mod estimate;
pub mod explain;
pub mod ranking;
mod round_robin;
pub mod search;
pub mod sessions;
mod split;
mod weighted;

use podpick_wire::routing::PolicyName;

use self::estimate::Estimate;
use crate::pod::Standing;
use crate::pod::adapters::Fit;
use crate::pod::{Pod, Rank};
use crate::pool::View;

/// A rank of a pod that may take the request, as a policy sees it.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub pod: &'a Pod,
    pub rank: &'a Rank,
    /// The number of the last dispatch that had the pod as first choice.
    pub last_turn: u64,
    pub standing: Standing,
    pub estimate: Estimate,
    /// The tokens of the prompt that the pod has.
    pub cached: f64,
    /// The chance that a block which it evicts is wanted again, beyond that of the pool's stalest block.
    pub eviction_loss: f64,
    /// By how much of its KV cache it would be over, with this request and those that wait.
    pub overflow: f64,
    pub fit: Fit,
    /// It served the last request that named this session.
    pub has_session: bool,
    /// It has the session, which stands in for a prompt that could not be read.
    pub has_unseen_prefix: bool,
    /// Under flow control: it has as many requests as it may, so it comes after the others, whatever its cost.
    pub is_at_limit: bool,
    /// Under session admission: its cache has no room for the session, so it comes after those that have.
    pub lacks_seat: bool,
    /// Gateways that cannot hear each other all prefer this pod for the conversation.
    pub is_home: bool,
    /// It is idle, and should get a copy of a popular prefix.
    pub copies: bool,
    /// For the policy to set. The lowest comes first.
    pub cost: f64,
}

/// One part of a cost. `podpick explain` shows it by its name.
pub struct Term {
    pub name: &'static str,
    pub value: f64,
}

/// A policy is made for one set of candidates, so that it can compare each with the rest.
trait Policy {
    fn terms(&self, candidate: &Candidate) -> impl IntoIterator<Item = Term>;
}

/// Sets the cost of each candidate.
pub fn price(view: View, candidates: &mut [Candidate]) {
    price_and_show(view, candidates, |_, _| {});
}

/// Like [`price`], and calls `show` with each term and the place of its candidate.
pub fn price_and_show(
    View { pool, settings, .. }: View,
    candidates: &mut [Candidate],
    show: impl FnMut(usize, Term),
) {
    match settings.policy {
        PolicyName::Default => sum_terms(default::Seconds::new(pool, candidates), candidates, show),
        PolicyName::RoundRobin => sum_terms(round_robin::RoundRobin::new(candidates), candidates, show),
        PolicyName::Weighted => {
            sum_terms(weighted::Weighted::new(&settings.scorers, candidates), candidates, show)
        }
    }
}

fn sum_terms(policy: impl Policy, candidates: &mut [Candidate], mut show: impl FnMut(usize, Term)) {
    for (place, candidate) in candidates.iter_mut().enumerate() {
        let mut cost = 0.0;
        for term in policy.terms(candidate) {
            cost += term.value;
            show(place, term);
        }
        candidate.cost = cost;
    }
}
