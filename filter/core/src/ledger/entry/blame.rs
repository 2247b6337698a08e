//! Turns the failures of a request into marks on pods, and its success on another pod into evidence for them.

use podpick_wire::counters::Count;

use super::{Entry, Lateness};
use crate::Micros;
use crate::event::Attribution;
use crate::pod::health::{Evidence, Mark, Proof, conversation_of};
use crate::pool::Pool;
use crate::response::outcome::{Outcome, OutcomeKind};

/// An attempt that has left a mark, and whose request may yet show whose fault that was.
pub struct FailedAttempt {
    slot: usize,
    at: Micros,
    outcome: Outcome,
    /// It is a prefill pod's first. The next attempt has another decode pod too, so its success proves nothing.
    is_guess: bool,
}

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
        // Without a gate, every attempt went through the same prefill pod, so its error explains them all.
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

    /// Settles the attempt on the pod that the request is charged to.
    pub fn settle_current(&mut self, now: Micros, pool: &mut Pool, outcome: Outcome) {
        let Some(slot) = self.slot(pool) else { return };
        if outcome.kind() == OutcomeKind::Delivered {
            self.confirm(now, pool, Proof::End);
            return self.settle_delivery(now, pool, slot, outcome);
        }
        let culprit = self.culprit(now, pool, slot, outcome);
        if outcome.kind() == OutcomeKind::Full {
            // The pod's limit is the number of requests that it has without this one.
            self.release(now, pool);
        }
        self.settle(now, pool, culprit, outcome);
    }

    /// A pod has served the request, so the pods that failed it before were at fault. A request that was late on this
    /// pod too is just slow.
    pub fn blame_earlier_attempts(&mut self, pool: &mut Pool) {
        for FailedAttempt { slot, at, outcome, is_guess } in std::mem::take(&mut self.failed) {
            let is_slow = outcome.kind() == OutcomeKind::Stalled && self.lateness != Lateness::InTime;
            let evidence = if is_slow || is_guess { Evidence::Disputed } else { Evidence::RequestServed };
            if let Some(pod) = pool.pods.get_mut(slot) {
                pod.health.weigh(self.live.pick.sender, at, evidence);
            }
        }
    }

    /// The request is over. If it has failed on several pods and none has served it, it may be at fault itself.
    pub fn dispute_failures(&mut self, pool: &mut Pool) {
        let failed = std::mem::take(&mut self.failed);
        for FailedAttempt { slot, at, .. } in &failed {
            if failed.iter().any(|other| other.slot != *slot)
                && let Some(pod) = pool.pods.get_mut(*slot)
            {
                pod.health.weigh(self.live.pick.sender, *at, Evidence::Disputed);
            }
        }
    }

    /// Leaves a mark on the pod in `slot`.
    pub fn hold_against(
        &mut self,
        now: Micros,
        pool: &mut Pool,
        slot: usize,
        cause: Outcome,
        evidence: Evidence,
    ) {
        let Some(pod) = pool.pods.get(slot) else { return };
        let (pick, kind) = (&self.live.pick, cause.kind());
        let was_turned_away = matches!(kind, OutcomeKind::Full | OutcomeKind::PassedOver);
        // A busy pod that says 503 is full. An idle one that does so is broken.
        let requests = pod.health.with_aborts(now, pod.requests());
        let full_at = (was_turned_away && requests > 0).then_some(requests);
        // A 429 may be a limit on the client's key.
        let gauges_agree = full_at.is_some()
            && cause.status != Some(429)
            && pod.ranks().iter().any(|rank| rank.gauges.waiting() > 0);
        let is_certain = kind == OutcomeKind::Unreachable || gauges_agree;
        let is_about_model = kind == OutcomeKind::Refused && !matches!(cause.status, Some(401 | 403));
        // After a refusal, the client may mend its request.
        let is_worth_avoiding = matches!(kind, OutcomeKind::Failed | OutcomeKind::Cut | OutcomeKind::Stalled);
        let cleared_by = if pick.is_auxiliary || kind == OutcomeKind::Unreachable {
            Proof::Answer
        } else if self.first_token_at.is_none() {
            Proof::Token
        } else {
            Proof::End
        };
        let mark = Mark {
            cause,
            evidence: if is_certain { Evidence::Certain } else { evidence }.into(),
            sender: pick.sender,
            conversation: conversation_of(pick).filter(|_| is_worth_avoiding),
            model: is_about_model.then(|| pick.model.clone()),
            full_at,
            cleared_by: cleared_by.into(),
        };
        let is_guess = self.prefill_slot(pool) == Some(slot) && pod.health.marks().next().is_none();
        pool.add_mark(now, slot, mark);
        self.failed.push(FailedAttempt { slot, at: now, outcome: cause, is_guess });
    }

    pub fn prefill_slot(&self, pool: &Pool) -> Option<usize> {
        pool.slot(self.live.prefill.as_deref()?)
    }

    /// The slot of the pod that is at fault, when the decode pod in `slot` has given this outcome. The sidecar gives
    /// the prefill pod's error as its own.
    ///
    /// That is the prefill pod, unless the decode pod has also failed with another, or this one has worked meanwhile.
    pub fn culprit(&self, now: Micros, pool: &mut Pool, slot: usize, outcome: Outcome) -> usize {
        use OutcomeKind::{Failed, Full, Refused, Stalled};
        let may_be_passed_on =
            self.first_token_at.is_none() && matches!(outcome.kind(), Full | Failed | Refused | Stalled);
        let Some(prefill_slot) = self.prefill_slot(pool).filter(|_| may_be_passed_on) else { return slot };
        let Some(prefill) = pool.pods.get(prefill_slot) else { return slot };
        let (identity, worked_at) = (prefill.identity(), prefill.last_output());
        let suspicion = pool.pods.get_mut(slot).map(|pod| pod.health.suspect(now, identity));
        let is_cleared =
            suspicion.is_some_and(|first| first.prefill_pod != identity || worked_at > Some(first.since));
        if is_cleared { slot } else { prefill_slot }
    }

    fn settle_delivery(&mut self, now: Micros, pool: &mut Pool, slot: usize, outcome: Outcome) {
        if !outcome.is_hollow {
            pool.handle_client_served(slot, self.live.pick.sender);
            if let Some(pod) = pool.pods.get_mut(slot) {
                pod.health.has_served_a_model = true;
            }
        } else if is_yet_to_serve_a_model(pool, slot) {
            self.hold_against(now, pool, slot, outcome, Evidence::Alone);
        }
    }

    fn settle(&mut self, now: Micros, pool: &mut Pool, slot: usize, outcome: Outcome) {
        let Some(pod) = pool.pods.get_mut(slot) else { return };
        pod.series.counters().add(Count::Failed, (self.is_own() && outcome.is_failure()).into());
        let pick = &self.live.pick;
        let counts_against = match outcome.kind() {
            OutcomeKind::ClientLeft => {
                pod.health.handle_abort(now);
                return self.check_for_giving_up(now, pool, slot);
            }
            OutcomeKind::Refused if matches!(outcome.status, Some(401 | 403)) => true,
            // Any pod answers 404 to a path that it does not have.
            OutcomeKind::Refused if pick.is_auxiliary && pick.model.is_empty() => false,
            OutcomeKind::Refused => outcome.may_be_the_pods_fault() || is_yet_to_serve_a_model(pool, slot),
            _ => outcome.is_failure(),
        };
        if counts_against {
            self.hold_against(now, pool, slot, outcome, Evidence::Alone);
        }
    }
}

/// Such a pod may be no model server at all, so that whatever else it answers counts against it.
fn is_yet_to_serve_a_model(pool: &Pool, slot: usize) -> bool {
    pool.pods.get(slot).is_some_and(|pod| !pod.health.has_served_a_model)
        && pool.pods.iter().any(|(_, pod)| pod.health.has_served_a_model)
}
