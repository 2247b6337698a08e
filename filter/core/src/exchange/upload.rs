//! A request's body as it arrives: what it costs the budget, and whether it has stalled.

use crate::Micros;
use crate::budget::{Budget, IfDenied, Limits, Reservation, SMALL_BYTES};
use crate::client::Client;
use crate::host::{Stream, WorkerContext};

/// Most bodies are no longer than this, and are spared the bookkeeping.
const FREE_BYTES: usize = 64 << 10;
/// A body is charged in steps of this size.
const STEP: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Upload {
    pub client: Client,
    /// The bytes that have come. What a client declares counts for nothing.
    pub received: usize,
    /// More is to come.
    pub is_open: bool,
    /// It was read and is not small, so it counts against the budget until a pod answers.
    pub is_large: bool,
    reservation: Option<Reservation>,
    /// When it was last seen to have grown, and its size then.
    last_growth: Option<(Micros, usize)>,
}

impl Upload {
    /// Makes sure that the budget covers `size` bytes of it.
    pub fn cover(
        &mut self,
        worker: &mut WorkerContext,
        stream: &dyn Stream,
        size: usize,
        if_denied: IfDenied,
    ) -> bool {
        let bytes = size.next_multiple_of(STEP) as u64;
        if size <= FREE_BYTES || self.reservation.is_some_and(|held| held.bytes >= bytes) {
            return true;
        }
        let held = self.reservation.unwrap_or_else(|| Reservation {
            worker: worker.budget.worker(),
            connection: stream.connection(),
            client: Some(self.client),
            ..Reservation::default()
        });
        let wanted = Reservation { bytes, is_whole: !self.is_open, ..held };
        let (limits, mut granted) = (Limits::of(worker.config, size), None);
        worker.budget.update(&mut |all| granted = all.reserve(wanted, limits, if_denied));
        self.reservation = granted.or(self.reservation);
        granted.is_some()
    }

    /// It is passing through unread, and Envoy keeps only its start.
    pub fn shrink_to_small(&mut self, budget: &mut dyn Budget) {
        if let Some(held) = &mut self.reservation {
            held.bytes = held.bytes.min(SMALL_BYTES as u64);
            budget.update(&mut |all| all.amend(*held));
        }
    }

    /// All of it has come, and it keeps its room until a pod answers.
    pub fn mark_whole(&mut self, budget: &mut dyn Budget) {
        if let Some(held) = self.reservation.as_mut().filter(|held| !held.is_whole) {
            held.is_whole = true;
            budget.update(&mut |all| all.amend(*held));
        }
    }

    pub fn release(&mut self, budget: &mut dyn Budget) {
        if let Some(held) = self.reservation.take() {
            budget.update(&mut |all| all.release(held.ticket));
        }
    }

    pub fn is_charged(&self) -> bool {
        self.reservation.is_some()
    }

    pub fn is_evicted(&self, budget: &mut dyn Budget) -> bool {
        self.reservation.is_some_and(|held| budget.is_evicted(held.ticket))
    }

    pub fn is_worth_freeing(&self) -> bool {
        !self.is_open && self.received > FREE_BYTES
    }

    /// For how long it has not grown, as far as the calls to this have seen.
    pub fn stalled_for(&mut self, now: Micros) -> Micros {
        match self.last_growth {
            Some((since, size)) if size == self.received => now.saturating_sub(since),
            _ => {
                self.last_growth = Some((now, self.received));
                0
            }
        }
    }
}
