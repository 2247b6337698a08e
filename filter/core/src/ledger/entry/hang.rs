//! Tells a pod that hangs from one that is slow.

use super::{Entry, Lateness};
use crate::admission::lanes::LaneId;
use crate::ledger::waits::LONG_WAIT_FACTOR;
use crate::pod::Pod;
use crate::pod::health::Evidence;
use crate::pool::{Pool, View};
use crate::response::outcome::OutcomeKind;
use crate::{MILLISECOND, Micros, SECOND};

/// A pod hangs once it has shown no work for this long, after a first token was well overdue.
const PATIENCE: Micros = 5 * SECOND;
/// A client that gives up after this much of that time has its retry sent elsewhere.
const A_CLIENTS_PATIENCE: Micros = 700 * MILLISECOND;
/// Stands in for a long wait until the pool has answered a request. Its pods may be far slower than we assume.
const LONG_WAIT_AT_FIRST: Micros = 10 * SECOND;

impl Entry {
    /// Marks the request's pod if that hangs. Returns true once, when the gate should move the request.
    pub fn check_for_hang(&mut self, now: Micros, pool: &mut Pool) -> bool {
        if self.lateness == Lateness::Told || now < self.sent_at + PATIENCE {
            return false;
        }
        let Some(slot) = self.slot(pool).filter(|&slot| self.hangs(now, pool, slot, PATIENCE)) else {
            return false;
        };
        if self.lateness == Lateness::InTime {
            self.lateness = Lateness::Overdue;
            self.hold_hang_against(now, pool, slot, Evidence::Alone);
        }
        let view = View::new(pool, LaneId::Own, now).for_request(&self.live.pick);
        let has_other_pod = || view.usable_pods().any(|pod| pod.address() != self.live.address);
        let should_move = self.is_own() && self.live.pick.has_gate && has_other_pod();
        if should_move {
            self.lateness = Lateness::Told;
        }
        should_move
    }

    /// The client has left. That proves nothing, but a pod that hangs must not look idle to clients that never wait long.
    pub fn check_for_giving_up(&mut self, now: Micros, pool: &mut Pool, slot: usize) {
        if self.lateness == Lateness::InTime && self.hangs(now, pool, slot, A_CLIENTS_PATIENCE) {
            self.hold_hang_against(now, pool, slot, Evidence::Disputed);
        }
    }

    fn hold_hang_against(&mut self, now: Micros, pool: &mut Pool, slot: usize, evidence: Evidence) {
        let outcome = OutcomeKind::Stalled.into();
        let culprit = self.culprit(now, pool, slot, outcome);
        self.hold_against(now, pool, culprit, outcome, evidence);
    }

    /// `slot` is that of the decode pod.
    fn hangs(&self, now: Micros, pool: &Pool, slot: usize, patience: Micros) -> bool {
        let pick = &self.live.pick;
        if self.first_token_at.is_some() || pick.is_uploading {
            return false;
        }
        let long_wait = pool.waits.long(true).or(pool.waits.long(false)).unwrap_or(LONG_WAIT_AT_FIRST);
        let overdue_at = self.sent_at + long_wait.max(self.expected_wait.saturating_mul(LONG_WAIT_FACTOR));
        let has_stopped = |pod: &Pod| {
            // An answer that does not stream shows nothing until it is whole, so only the pod's counter can tell.
            let watched_until = if pick.stream { Some(now) } else { pod.server.watched_until };
            let quiet_since = overdue_at.max(pod.last_work().unwrap_or(0));
            let is_stalled = !pick.is_auxiliary && watched_until >= Some(quiet_since + patience);
            is_stalled || pod.silent_since(now).is_some_and(|since| now >= since.max(self.sent_at) + patience)
        };
        // Without a stream, there is no telling whether the prefill pod has done its part.
        let prefill_slot = self.prefill_slot(pool).filter(|_| pick.stream);
        prefill_slot.into_iter().chain([slot]).filter_map(|slot| pool.pods.get(slot)).any(has_stopped)
    }
}
