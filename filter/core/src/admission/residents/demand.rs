//! How much of a pool's time its sessions' prompts would take, if it kept none of them in its cache.

use crate::shared::PoolTraffic;
use crate::{Micros, seconds};

/// A turn of this age counts for about a third. That spans several turns of an agent.
const WINDOW_SECONDS: f64 = 30.0;
/// Below this share, a miss costs less than a wait for a seat. Sessions that evict each other take nearly all of the
/// time, so it must be well below 1.
const HEAVY_SHARE: f64 = 0.6;

#[derive(Default)]
pub struct Demand {
    /// The prefills of recent turns, in seconds on the model engine.
    nominal_seconds: f64,
    /// The seconds that each rank would spend on one of those.
    slowdown_per_rank: f64,
    /// The recent time in which a rank had no room, as a mean over the ranks.
    full_seconds: f64,
}

impl Demand {
    pub fn add_turn(&mut self, nominal_seconds: f64) {
        self.nominal_seconds += nominal_seconds;
    }

    /// Requests that queue teach nothing of a pod's speed. So a pool that is already behind goes by its queues.
    pub fn is_heavy(&self) -> bool {
        let prefill_seconds = self.nominal_seconds * self.slowdown_per_rank;
        prefill_seconds.max(self.full_seconds) >= WINDOW_SECONDS * HEAVY_SHARE
    }

    pub fn set_pool(&mut self, slowdown: f64, ranks: usize) {
        self.slowdown_per_rank = slowdown / ranks.max(1) as f64;
    }

    /// `full_share` is the share of the ranks that had no room in that time.
    pub fn pass_time(&mut self, span: Micros, full_share: f64) {
        let kept = (-seconds(span) / WINDOW_SECONDS).exp();
        self.nominal_seconds *= kept;
        self.full_seconds = self.full_seconds * kept + full_share * WINDOW_SECONDS * (1.0 - kept);
    }

    pub fn export(&self, saved: &mut PoolTraffic) {
        saved.session_seconds = self.nominal_seconds;
        saved.full_seconds = self.full_seconds;
    }

    pub fn import(&mut self, saved: &PoolTraffic) {
        self.nominal_seconds += saved.session_seconds;
        self.full_seconds = self.full_seconds.max(saved.full_seconds);
    }
}
