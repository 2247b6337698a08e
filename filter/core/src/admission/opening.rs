//! When a pool's queue opens. Envoy hears of a pod by another path than we do, and until then answers 503 for a pool that was
//! empty. So the queue waits for a while, and then one request goes ahead of the others.

use crate::{MILLISECOND, Micros, SECOND};

/// Little beside the minutes that a pod takes to start.
pub const ENDPOINT_LAG: Micros = 3 * SECOND;
/// Envoy's 503 comes at once, so a request that has not had it by then has found a pod.
const TRIAL: Micros = 250 * MILLISECOND;

#[derive(Clone, Copy, Default, PartialEq)]
enum Trial {
    #[default]
    Unneeded,
    Due,
    Sent,
}

#[derive(Default)]
pub struct Opening {
    /// No request leaves a queue before this time.
    pub at: Micros,
    trial: Trial,
}

impl Opening {
    pub fn await_envoy(&mut self, now: Micros) {
        *self = Self { at: now + ENDPOINT_LAG, trial: Trial::Due };
    }

    pub fn handle_dispatch(&mut self, now: Micros) {
        match self.trial {
            _ if now < self.at => {}
            Trial::Due => *self = Self { at: now + TRIAL, trial: Trial::Sent },
            Trial::Sent | Trial::Unneeded => self.trial = Trial::Unneeded,
        }
    }

    /// A request has ended, and Envoy has tried no pod for it.
    pub fn handle_no_host(&mut self, now: Micros) {
        if self.trial == Trial::Sent {
            self.await_envoy(now);
        }
    }
}
