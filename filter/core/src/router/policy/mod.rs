//! Policies. Each is one file that puts a cost on every candidate.
//!
//! What holds for all of them is decided outside: roles, subsets, failing pods, stored responses and ties.

mod default;
mod weighted;

use podpick_wire::routing::{PolicyName, Routing};

use super::adapters::Fit;
use super::health::Standing;
use super::pod::Pod;

/// A pod that may take the request, as a policy sees it.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub slot: usize,
    pub pod: &'a Pod,
    pub standing: Standing,
    /// The number of prompts, if the request is a batch.
    pub batch: u32,
    /// The tokens of the prompt, those that the pod has, and those to count as work for it.
    pub tokens: f64,
    pub cached: f64,
    pub uncached: f64,
    /// Seconds of prefill ahead of a new request.
    pub backlog: f64,
    /// The prompt tokens of its requests.
    pub resident_tokens: f64,
    /// From 0, if the pod has room or would evict the pool's stalest block, to 1 for a fresh one.
    pub eviction_loss: f64,
    /// By how much of its KV cache it would be over, with this request and those that wait.
    pub overflow: f64,
    pub fit: Fit,
    pub has_session: bool,
    /// Under flow control: it comes after the pods that have room, whatever its cost.
    pub is_crowded: bool,
    /// Gateways that cannot hear each other all prefer this pod for the conversation.
    pub is_home: bool,
    /// It is idle, and should get a copy of a popular prefix.
    pub copies: bool,
    /// For the policy to set. The lowest comes first.
    pub cost: f64,
}

trait Policy {
    fn price(&self, candidates: &mut [Candidate]);
}

pub(super) fn price(settings: &Routing, candidates: &mut [Candidate]) {
    let policy: &dyn Policy = match settings.policy {
        PolicyName::Default => &default::Seconds,
        PolicyName::Weighted => &settings.scorers,
    };
    policy.price(candidates);
}
