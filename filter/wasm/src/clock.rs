//! A clock that never goes back or leaps ahead, made from the wall clock, which is all that the ABI has.

use podpick_core::{Micros, SECOND};

use crate::host::Host;

/// Ticks come more often than this, so a longer gap is a stall or a step of the wall clock.
const LONGEST_STEP: Micros = SECOND;

#[derive(Default)]
pub struct Clock {
    now: Micros,
    wall: Micros,
}

impl Clock {
    /// The time of the last reading. That saves a call to Envoy, and is no more than a tick old.
    pub fn last(&self) -> Micros {
        self.now
    }

    pub fn read(&mut self, host: &dyn Host) -> Micros {
        let wall = host.wall_time();
        let step = wall.saturating_sub(self.wall);
        // It starts far from 0, so that it has times for what happened before this VM began.
        self.now += if self.wall == 0 { step } else { step.min(LONGEST_STEP) };
        self.wall = wall;
        self.now
    }
}

/// Something to do every so often.
pub struct Every {
    period: Micros,
    next: Micros,
}

impl Every {
    pub fn new(period: Micros) -> Self {
        Self { period, next: 0 }
    }

    pub fn is_due(&mut self, now: Micros) -> bool {
        // A tick that comes a hair early would otherwise put it off for a whole tick.
        let due = now + self.period / 20 >= self.next;
        if due {
            self.next = now + self.period;
        }
        due
    }
}
