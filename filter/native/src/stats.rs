//! Envoy's own stats, which outlive the controller.

use podpick_core::event::Decision;
use rustc_hash::FxHashMap;

use crate::envoy::{ConfigHandle, Metric};

/// The decisions since they were last recorded, by pool. A labelled stat is too slow to touch for each.
#[derive(Default)]
pub struct Picks(FxHashMap<String, FxHashMap<&'static str, u64>>);

impl Picks {
    pub fn add(&mut self, pool: &str, decision: &Decision) {
        // Its final decision will be counted.
        if *decision == Decision::Queued {
            return;
        }
        let counts = match self.0.get_mut(pool) {
            Some(counts) => counts,
            None => self.0.entry(pool.to_owned()).or_default(),
        };
        *counts.entry(decision.name()).or_default() += 1;
    }
}

pub struct Stats {
    pub state_version: Metric,
    pub controller_connected: Metric,
    picks: Metric,
}

impl Stats {
    pub fn define(envoy: ConfigHandle) -> Self {
        Self {
            state_version: envoy.define_gauge("podpick.state_version"),
            controller_connected: envoy.define_gauge("podpick.controller_connected"),
            picks: envoy.define_counter("podpick.picks", ["pool", "reason"]),
        }
    }

    pub fn record_picks(&self, envoy: ConfigHandle, picks: Picks) {
        for (pool, counts) in picks.0 {
            for (reason, count) in counts {
                envoy.record(self.picks, [&pool, reason], count);
            }
        }
    }
}
