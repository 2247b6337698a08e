//! How often a host ticks. Ticks bound how long news waits to be sent, and cost too much to keep fast when idle.

use crate::{MILLISECOND, Micros, SECOND};

/// Other gateways hear of a request within this time.
pub const BUSY_TICK: Micros = 10 * MILLISECOND;
/// The pace of reports, which go out even when there is nothing else to do.
pub const IDLE_TICK: Micros = 100 * MILLISECOND;
/// Ticks stay fast for this long after the last work, since more work is likely.
const IDLE_AFTER: Micros = SECOND;

#[derive(Default)]
pub struct TickPolicy {
    busy_until: Micros,
}

impl TickPolicy {
    pub fn handle_work(&mut self, now: Micros) {
        self.busy_until = now + IDLE_AFTER;
    }

    pub fn period(&self, now: Micros) -> Micros {
        if now < self.busy_until { BUSY_TICK } else { IDLE_TICK }
    }
}
