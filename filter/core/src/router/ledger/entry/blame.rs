//! Tells which of a split request's two pods has failed it. The sidecar gives the prefill pod's error as its own.

use super::Entry;
use crate::Micros;
use crate::response::outcome::{Outcome, OutcomeKind};
use crate::router::pool::Pool;

impl Entry {
    pub(super) fn prefill_slot(&self, pool: &Pool) -> Option<usize> {
        pool.slot(self.live.prefill.as_deref()?)
    }

    /// The slot of the pod that is at fault, when the decode pod in `slot` has given this outcome.
    ///
    /// That is the prefill pod, unless the decode pod has also failed with another, or this one has worked meanwhile.
    pub(super) fn culprit(&self, now: Micros, pool: &mut Pool, slot: usize, outcome: Outcome) -> usize {
        let is_error = matches!(outcome.kind, OutcomeKind::Full | OutcomeKind::Failed | OutcomeKind::Refused);
        let (Some(prefill_slot), None, true) = (self.prefill_slot(pool), self.first_token_at, is_error)
        else {
            return slot;
        };
        let Some(prefill) = pool.pods.get(prefill_slot) else { return slot };
        let (identity, worked_at) = (prefill.identity(), prefill.health().last_generated());
        let suspicion = pool.pods.get_mut(slot).map(|pod| pod.health_mut().suspect(now, identity));
        let is_cleared =
            suspicion.is_some_and(|first| first.prefill_pod != identity || worked_at > Some(first.since));
        if is_cleared { slot } else { prefill_slot }
    }

    /// The slot of the first of its pods that has made no token at all since the request was sent.
    pub(super) fn idle_pod(&self, pool: &Pool, slot: usize) -> Option<usize> {
        let mut slots = self.prefill_slot(pool).into_iter().chain([slot]);
        slots.find(|&slot| pool.pods.get(slot).is_some_and(|pod| !pod.has_generated_since(self.sent_at)))
    }
}
