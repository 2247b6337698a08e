//! Believes an engine over the index, where the two disagree on what was cached.

use super::{CacheId, Hit, Index};
use crate::Micros;

/// A prediction of fewer tokens than this, past the last whole block, is lost in the error of counting by bytes.
const FEWEST_TOKENS_TO_CHECK: f64 = 64.0;
/// Counting by bytes can be off by this share of a prefix.
const COUNTING_ERROR: f64 = 0.2;
/// A pod that had less than this share of what the index predicted contradicts it.
const CONTRADICTING_SHARE: f64 = 0.5;
/// One that had more than this share bears it out.
const AGREEING_SHARE: f64 = 0.8;

/// What the index predicted for one request, and what the engine then counted.
pub struct Evidence {
    pub cache: CacheId,
    pub predicted: Hit,
    pub sent_at: Micros,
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
            return index.evicted.observe_offload_miss();
        }

        let expected = self.tokens(hit.confirmed_bytes) - f64::from(self.block_tokens);
        if expected < FEWEST_TOKENS_TO_CHECK {
            return;
        }
        let found = f64::from(self.cached_tokens) / expected;
        let tested_doubt = hit.sure_bytes <= hit.confirmed_bytes / 2;
        if found < CONTRADICTING_SHARE {
            // The first miss puts the pod's blocks in doubt, and a second one proves the loss.
            if tested_doubt && let Some(released) = hit.released {
                index.handle_lost_block(self.cache, released);
            }
            index.set_doubt(self.cache, Some(self.sent_at));
        } else if found > AGREEING_SHARE && tested_doubt {
            index.set_doubt(self.cache, None);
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
