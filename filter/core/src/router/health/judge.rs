//! Compares a pool's pods, to tell a pod that fails from requests that would fail anywhere.

use super::streak::Streak;
use super::{ENOUGH_FAILURES, Failure, Health, Proof, Record, Trails};
use crate::outcome::OutcomeKind;

/// After this many failures in a row, a pod is failing even if its peers have had a failure too meanwhile.
const MANY_FAILURES: usize = 6;

/// Decides anew which pods are failing. Each comes with whether the controller finds it present.
pub(in crate::router) fn judge(pods: &mut [(&mut Health, bool)], trails: &Trails) {
    let peers: Vec<Record> =
        pods.iter().filter(|(_, is_present)| *is_present).map(|(health, _)| health.record).collect();
    for (health, _) in pods {
        health.streak.is_failing = stands_out(&health.streak, &peers, trails, true);
        for (_, streak) in &mut health.by_model {
            streak.is_failing = stands_out(streak, &peers, trails, false);
        }
    }
}

/// `peers` includes the pod itself, whose own failures keep it from being a witness.
fn stands_out(streak: &Streak, peers: &[Record], trails: &Trails, is_for_all_models: bool) -> bool {
    if streak.failures.len() < ENOUGH_FAILURES {
        return false;
    }
    let is_the_pods = |failure: &&Failure| {
        trails.fails_everywhere_since(failure.source).is_none_or(|since| failure.at < since)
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
    let is_long = is_for_all_models && newest_first.len() >= MANY_FAILURES;
    match newest.outcome.kind() {
        // No request can be the cause of these.
        OutcomeKind::Unreachable | OutcomeKind::Inconclusive => true,
        _ => peers.iter().any(|peer| is_witness(peer) || (is_long && has_succeeded(peer))),
    }
}
