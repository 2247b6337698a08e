//! A request's body as it arrives: what it costs the budget, and whether it has stalled.

use std::mem;

use crate::Micros;
use crate::budget::{Budget, ConnectionId, Limits, SMALL_BYTES};
use crate::host::{Stream, WorkerContext};

/// Most bodies are no longer than this, and are spared the bookkeeping.
const FREE_BYTES: usize = 64 << 10;
/// A body is charged in steps of this size.
const STEP: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Upload {
    /// The bytes that have come. What a client declares counts for nothing.
    pub received: usize,
    /// More is to come.
    pub is_open: bool,
    reserved: u64,
    connection: Option<ConnectionId>,
    /// When it was last seen to have grown, and its size then.
    last_growth: Option<(Micros, usize)>,
}

impl Upload {
    /// Makes sure that the budget covers `size` bytes of it.
    pub fn cover(&mut self, worker: &mut WorkerContext, stream: &dyn Stream, size: usize) -> bool {
        let more = (size.next_multiple_of(STEP) as u64).saturating_sub(self.reserved);
        if size <= FREE_BYTES || more == 0 {
            return true;
        }
        let connection = *self.connection.get_or_insert_with(|| stream.connection());
        let is_covered = worker.budget.reserve(connection, more, Limits::of(worker.config, size));
        if is_covered {
            self.reserved += more;
        }
        is_covered
    }

    /// It is passing through unread, and Envoy keeps only its start.
    pub fn shrink_to_small(&mut self, budget: &mut dyn Budget) {
        if let (Some(connection), excess @ 1..) =
            (self.connection, self.reserved.saturating_sub(SMALL_BYTES as u64))
        {
            budget.release(connection, excess);
            self.reserved -= excess;
        }
    }

    pub fn release(&mut self, budget: &mut dyn Budget) {
        if let (Some(connection), reserved @ 1..) = (self.connection, mem::take(&mut self.reserved)) {
            budget.release(connection, reserved);
        }
    }

    pub fn is_charged(&self) -> bool {
        self.reserved > 0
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
