//! Tells a pod that keeps failing from one that failed once, and notices when it recovers.

use crate::{Micros, SECOND};

/// This many failures in a row put a pod last in every list.
const FAILURES: u32 = 3;
const FIRST_PAUSE: Micros = SECOND;
const LONGEST_PAUSE: Micros = 8 * SECOND;

#[derive(Default)]
pub(super) struct Health {
    failures: u32,
    pause: Micros,
    /// When a failing pod may be a first choice once, to see whether it has recovered.
    next_probe: Micros,
}

impl Health {
    pub fn is_failing(&self) -> bool {
        self.failures >= FAILURES
    }

    pub fn is_demoted(&self, now: Micros) -> bool {
        self.is_failing() && now < self.next_probe
    }

    pub fn handle_dispatch(&mut self, now: Micros) {
        if self.is_failing() && now >= self.next_probe {
            self.pause = (self.pause * 2).min(LONGEST_PAUSE);
            self.next_probe = now + self.pause;
        }
    }

    pub fn handle_failure(&mut self, now: Micros) {
        self.failures = self.failures.saturating_add(1);
        if self.failures == FAILURES {
            self.demote(now);
        }
    }

    pub fn handle_success(&mut self) {
        *self = Self::default();
    }

    pub fn demote(&mut self, now: Micros) {
        *self = Self { failures: FAILURES, pause: FIRST_PAUSE, next_probe: now + FIRST_PAUSE };
    }

    /// There is news that the pod is back, so the next probe need not wait.
    pub fn hasten_probe(&mut self) {
        self.next_probe = 0;
    }
}
