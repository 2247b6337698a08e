//! Compares a pool's pods, to tell a pod that fails from requests that would fail anywhere.

use super::streak::Streak;
use super::{ENOUGH_FAILURES, Failure, FailureHistory, Health, Proof, Record};
use crate::response::outcome::OutcomeKind;

/// After this many failures in a row, a pod is failing even if its peers have had a failure too meanwhile.
const MANY_FAILURES: usize = 6;

pub struct Peer<'a> {
    pub health: &'a mut Health,
    /// The controller finds the pod present, so that others can be compared with it.
    pub is_present: bool,
}

/// Which requests a streak is about.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    AllModels,
    OneModel,
}

/// Decides anew which pods are failing.
pub fn judge(pods: &mut [Peer], failure_history: &FailureHistory) {
    let peers: Vec<Record> = pods.iter().filter(|pod| pod.is_present).map(|pod| pod.health.record).collect();
    for Peer { health, .. } in pods {
        health.streak.is_failing = stands_out(&health.streak, &peers, failure_history, Scope::AllModels);
        for (_, streak) in &mut health.by_model {
            streak.is_failing = stands_out(streak, &peers, failure_history, Scope::OneModel);
        }
    }
}

/// `peers` includes the pod itself, whose own failures keep it from being a witness.
fn stands_out(streak: &Streak, peers: &[Record], failure_history: &FailureHistory, scope: Scope) -> bool {
    if streak.failures.len() < ENOUGH_FAILURES {
        return false;
    }
    let is_the_pods = |failure: &&Failure| {
        failure_history.fails_everywhere_since(failure.source).is_none_or(|since| failure.at < since)
    };
    let newest_first: Vec<&Failure> = streak.failures.iter().rev().filter(is_the_pods).collect();
    let (Some(newest), Some(third)) = (newest_first.first(), newest_first.get(ENOUGH_FAILURES - 1)) else {
        return false;
    };
    let since = Some(third.at);
    let has_succeeded =
        |peer: &Record| since <= if streak.needs() == Proof::Answer { peer.answered } else { peer.generated };
    let is_witness = |peer: &Record| match newest.outcome.kind() {
        OutcomeKind::Refused => peer.refused < since && has_succeeded(peer),
        _ => peer.failed < since,
    };
    let is_long = scope == Scope::AllModels && newest_first.len() >= MANY_FAILURES;
    match newest.outcome.kind() {
        // No request can be the cause of these.
        OutcomeKind::Unreachable | OutcomeKind::Inconclusive => true,
        _ => peers.iter().any(|peer| is_witness(peer) || (is_long && has_succeeded(peer))),
    }
}
