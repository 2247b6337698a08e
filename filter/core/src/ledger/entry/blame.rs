//! Settles each attempt of a request with the health of its pod.

use podpick_wire::counters::Count;

use super::Entry;
use crate::event::Attribution;
use crate::pod::health::{Failure, Proof, Source};
use crate::pool::Pool;
use crate::response::outcome::{Outcome, OutcomeKind};
use crate::{MILLISECOND, Micros, SECOND};

/// How late a first token must be before the pod is taken to have stalled.
struct Patience {
    times_expected: Micros,
    at_least: Micros,
}

/// A client that gives up is evidence in itself. The most impatient wait a second.
const ONCE_THE_CLIENT_LEAVES: Patience = Patience { times_expected: 2, at_least: 700 * MILLISECOND };
const FOR_A_STREAM: Patience = Patience { times_expected: 4, at_least: 5 * SECOND };
/// A response that does not stream is silent for as long as its output takes, and that varies a lot.
const FOR_A_WHOLE_RESPONSE: Patience = Patience { times_expected: 10, at_least: 60 * SECOND };

impl Entry {
    /// Settles the attempts that were over by the response's headers. `outcome` is that of the last, unless the pod
    /// accepted the request.
    pub fn settle_attempts(
        &mut self,
        now: Micros,
        pool: &mut Pool,
        attempts: &Attribution,
        outcome: Option<Outcome>,
    ) {
        let last = if attempts.accepted { None } else { attempts.last().zip(outcome) };
        let last = last.and_then(|(address, outcome)| Some((pool.slot(address)?, outcome)));
        let culprit = last.map(|(slot, outcome)| (self.culprit(now, pool, slot, outcome), outcome));
        // Every attempt went through the same prefill pod, so its error explains them all.
        if culprit == last {
            for address in &attempts.failed {
                if let Some(slot) =
                    pool.slot(address).filter(|&slot| last.is_none_or(|(last, _)| last != slot))
                {
                    self.settle(now, pool, slot, OutcomeKind::PassedOver.into());
                }
            }
        }
        if let Some((slot, outcome)) = culprit {
            self.settle(now, pool, slot, outcome);
        }
    }

    /// Settles the attempt that a pod had accepted.
    pub fn settle_response(&mut self, now: Micros, pool: &mut Pool, outcome: Outcome) {
        let Some(slot) = self.charge.as_ref().and_then(|charge| charge.pod(pool).map(|_| charge.slot)) else {
            return;
        };
        if outcome.kind() == OutcomeKind::Delivered {
            self.confirm(now, pool, Proof::End);
            pool.failure_history.handle_delivery(Source::of(&self.live.pick));
            return;
        }
        let is_error = outcome.is_failure() || outcome.kind() == OutcomeKind::Refused;
        self.count(pool, |counters| counters.add(Count::Errors, is_error.into()));
        if outcome.kind() == OutcomeKind::Full {
            // The pod's limit is the number of requests that it has without this one.
            self.release(now, pool);
        }
        let culprit = self.culprit(now, pool, slot, outcome);
        self.settle(now, pool, culprit, outcome);
    }

    /// Holds a stall against the pod while the client still waits. It counts as failed only if no token ever comes.
    pub fn check_overdue(&mut self, now: Micros, pool: &mut Pool) {
        let pick = &self.live.pick;
        // Until some pod has given a token, there is no telling how long one should take.
        if self.is_overdue
            || pick.is_auxiliary
            || pick.is_uploading
            || pool.waits.usual(pick.stream).is_none()
        {
            return;
        }
        let patience = if pick.stream { FOR_A_STREAM } else { FOR_A_WHOLE_RESPONSE };
        if let Some(slot) = self.charge.as_ref().and_then(|charge| charge.pod(pool).map(|_| charge.slot))
            && let Some(slot) = self.stalled_pod(now, pool, slot, &patience)
        {
            self.hold_against(now, pool, slot, OutcomeKind::Stalled.into());
            self.is_overdue = true;
        }
    }

    fn settle(&mut self, now: Micros, pool: &mut Pool, mut slot: usize, mut outcome: Outcome) {
        if outcome.kind() == OutcomeKind::ClientLeft {
            if let Some(stalled) = self.stalled_pod(now, pool, slot, &ONCE_THE_CLIENT_LEAVES) {
                slot = stalled;
                outcome = OutcomeKind::Stalled.into();
            } else if let Some(pod) = pool.pods.get_mut(slot) {
                pod.health.limit.handle_abort(now);
            }
        }
        if let Some(pod) = pool.pods.get_mut(slot) {
            pod.series.counters().add(Count::Failed, (self.is_own() && outcome.is_failure()).into());
        }
        let pick = &self.live.pick;
        let counts_against = match outcome.kind() {
            OutcomeKind::Stalled => !self.is_overdue,
            // Any pod answers 404 to a path that it does not have.
            OutcomeKind::Refused => {
                !pick.is_auxiliary || !pick.model.is_empty() || matches!(outcome.status, Some(401 | 403))
            }
            _ => outcome.is_failure(),
        };
        if counts_against {
            self.hold_against(now, pool, slot, outcome);
        }
    }

    /// The slot of the pod that has stalled, if one has. `slot` is that of the decode pod.
    fn stalled_pod(&self, now: Micros, pool: &Pool, slot: usize, patience: &Patience) -> Option<usize> {
        let expected = self.expected_wait.max(pool.waits.usual(self.live.pick.stream).unwrap_or(0));
        let allowed = expected.saturating_mul(patience.times_expected).max(patience.at_least);
        let is_late = self.first_token_at.is_none() && now.saturating_sub(self.sent_at) >= allowed;
        if is_late { self.idle_pod(pool, slot) } else { None }
    }

    fn hold_against(&self, now: Micros, pool: &mut Pool, slot: usize, outcome: Outcome) {
        let pick = &self.live.pick;
        let was_never_admitted = match outcome.kind() {
            OutcomeKind::Unreachable | OutcomeKind::PassedOver => true,
            OutcomeKind::Full => !self.live.awaits_token,
            _ => false,
        };
        let cleared_by = if was_never_admitted || pick.is_auxiliary {
            Proof::Answer
        } else if self.first_token_at.is_none() || outcome.kind() == OutcomeKind::Refused {
            Proof::Token
        } else {
            Proof::End
        };
        // No request is the cause of a full queue or a closed port.
        let is_about_load = was_never_admitted || outcome.kind() == OutcomeKind::Full;
        let source = if is_about_load { Source::default() } else { Source::of(pick) };
        let failure = Failure { at: now, sent_at: self.sent_at, outcome, cleared_by, source };
        pool.handle_failure(slot, pick, failure);
    }

    pub fn prefill_slot(&self, pool: &Pool) -> Option<usize> {
        pool.slot(self.live.prefill.as_deref()?)
    }

    /// The slot of the pod that is at fault, when the decode pod in `slot` has given this outcome. The sidecar gives
    /// the prefill pod's error as its own.
    ///
    /// That is the prefill pod, unless the decode pod has also failed with another, or this one has worked meanwhile.
    fn culprit(&self, now: Micros, pool: &mut Pool, slot: usize, outcome: Outcome) -> usize {
        let is_error =
            matches!(outcome.kind(), OutcomeKind::Full | OutcomeKind::Failed | OutcomeKind::Refused);
        let (Some(prefill_slot), None, true) = (self.prefill_slot(pool), self.first_token_at, is_error)
        else {
            return slot;
        };
        let Some(prefill) = pool.pods.get(prefill_slot) else { return slot };
        let (identity, worked_at) = (prefill.identity(), prefill.health.last_generated());
        let suspicion = pool.pods.get_mut(slot).map(|pod| pod.health.suspect(now, identity));
        let is_cleared =
            suspicion.is_some_and(|first| first.prefill_pod != identity || worked_at > Some(first.since));
        if is_cleared { slot } else { prefill_slot }
    }

    /// The slot of the first of its pods that has made no token at all since the request was sent.
    fn idle_pod(&self, pool: &Pool, slot: usize) -> Option<usize> {
        let mut slots = self.prefill_slot(pool).into_iter().chain([slot]);
        slots.find(|&slot| pool.pods.get(slot).is_some_and(|pod| !pod.has_generated_since(self.sent_at)))
    }
}
