//! Learns from an engine's count of cached tokens how much it keeps beyond its GPU.
//!
//! A miss drops no block. The request has just put its own back, and any client can cause a miss.

use super::calibration::COUNTING_ERROR;
use super::{Hit, Index};

/// A prediction of fewer tokens than this, past the last whole block, is lost in the error of counting by bytes.
const FEWEST_TOKENS_TO_CHECK: f64 = 64.0;

/// What the index predicted for one request, and what the engine then counted.
pub struct Evidence {
    pub predicted: Hit,
    pub prompt_bytes: u32,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub block_tokens: u32,
    /// Neither the settings nor the pod tell the size of its offload tier.
    pub learns_size: bool,
}

impl Evidence {
    pub fn correct(&self, index: &mut Index) {
        let hit = self.predicted;
        if let Some(was_hit) = self.had(hit.confirmed_bytes, hit.evicted_bytes) {
            index.evicted.observe_return(was_hit);
        }
        let on_gpu = hit.confirmed_bytes.saturating_sub(hit.offloaded_bytes);
        if self.learns_size && self.had(on_gpu, hit.offloaded_bytes) == Some(false) {
            index.evicted.observe_offload_miss();
        }
    }

    fn tokens(&self, bytes: u32) -> f64 {
        f64::from(bytes) / f64::from(self.prompt_bytes.max(1)) * f64::from(self.prompt_tokens)
    }

    /// Whether the engine had the `bytes` that follow the first `start`, if its count can tell.
    fn had(&self, start: u32, bytes: u32) -> Option<bool> {
        let (before, these) = (self.tokens(start), self.tokens(bytes));
        let least = (f64::from(self.block_tokens) + FEWEST_TOKENS_TO_CHECK).max(before * COUNTING_ERROR);
        (these >= least).then(|| f64::from(self.cached_tokens) >= before + these / 2.0)
    }
}
