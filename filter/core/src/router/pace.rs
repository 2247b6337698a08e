//! How long prefill takes: a model of one engine, and each pod's learned multiple of it.

use crate::{MILLISECOND, Micros, SECOND};

/// Prefill speed of an 8B model on one H100.
const SECONDS_PER_TOKEN: f64 = 28e-6;
/// Attention makes a token at this position twice as slow as the first.
const DOUBLING_POSITION: f64 = 30_000.0;
/// A first token that takes less than this, and was expected to, shows mostly the network and the batch.
const TELLING: Micros = 150 * MILLISECOND;
const FEWEST_TOKENS: f64 = 256.0;
/// A pod counts as its pool's usual one unless it differs by this factor. Noise must not break ties.
const NOTICEABLE: f64 = 1.3;
const ENOUGH_SAMPLES: u32 = 3;

/// The seconds it takes the model engine to prefill the last `uncached` of `tokens` tokens.
pub(super) fn nominal_seconds(tokens: f64, uncached: f64) -> f64 {
    uncached * SECONDS_PER_TOKEN * (1.0 + (tokens - uncached / 2.0) * DOUBLING_POSITION.recip())
}

/// Follows the median of observed over nominal time. A mean would follow wrong guesses about the cache.
#[derive(Default)]
pub(super) struct Pace {
    log_slowdown: f64,
    samples: u32,
}

impl Pace {
    /// For a request that had no other prefill ahead of it.
    pub fn observe(&mut self, nominal: f64, observed: Micros) {
        let seconds = observed as f64 / SECOND as f64;
        if nominal < FEWEST_TOKENS * SECONDS_PER_TOKEN
            || nominal.max(seconds) < TELLING as f64 / SECOND as f64
        {
            return;
        }
        let error = (seconds / nominal).clamp(0.05, 500.0).ln() - self.log_slowdown;
        self.samples = self.samples.saturating_add(1);
        let step = if self.samples == 1 { f64::INFINITY } else { (1.0 / f64::from(self.samples)).max(0.03) };
        self.log_slowdown += error.clamp(-step, step);
    }

    pub fn slowdown(&self) -> Option<f64> {
        (self.samples >= ENOUGH_SAMPLES).then(|| self.log_slowdown.exp())
    }

    /// The slowdown to reckon with, in a pool where `usual` is the median.
    pub fn among(&self, usual: f64) -> f64 {
        self.slowdown().filter(|own| (own / usual).max(usual / own) >= NOTICEABLE).unwrap_or(usual)
    }
}
