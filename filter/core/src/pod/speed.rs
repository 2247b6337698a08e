//! How long prefill takes: a model of one engine, and each pod's learned multiple of it.

use crate::learned::{Fading, Learned};
use crate::{MILLISECOND, Micros, seconds};

/// Prefill speed of an 8B model on one H100.
const SECONDS_PER_TOKEN: f64 = 28e-6;
/// Attention makes a token at this position twice as slow as the first.
const DOUBLING_POSITION: f64 = 30_000.0;
/// Loading a token from an offload tier takes about this share of the time to compute it. Dynamo assumes the same.
pub const OFFLOAD_COST: f64 = 0.25;
/// A first token that takes less than this, and should by the model, shows mostly the network and the batch.
const SHORTEST_SAMPLE: Micros = 150 * MILLISECOND;
/// A first token also waits for about one step of the batch.
const STEP_SECONDS: f64 = 0.01;
/// A pod counts as its pool's usual one unless it differs by this factor. Noise must not break ties.
const NOTICEABLE: f64 = 1.3;
/// From a small model on the newest GPU to a large one on a CPU.
const SLOWDOWNS: (f64, f64) = (0.05, 5000.0);

/// The seconds it takes the model engine to prefill the last `uncached` of `tokens` tokens, in `batch` prompts.
pub fn nominal_seconds(tokens: f64, uncached: f64, batch: u32) -> f64 {
    let position = (tokens - uncached / 2.0) / f64::from(batch.max(1));
    uncached * SECONDS_PER_TOKEN * (1.0 + position * DOUBLING_POSITION.recip())
}

/// The seconds it takes the model engine to bring `tokens` offloaded tokens back to the GPU.
pub fn loading_seconds(tokens: f64) -> f64 {
    tokens * SECONDS_PER_TOKEN * OFFLOAD_COST
}

/// Converts a slowdown to tokens a second, or the reverse.
pub fn invert(slowdown_or_speed: f64) -> f64 {
    (SECONDS_PER_TOKEN * slowdown_or_speed).recip()
}

/// One pod's speed, as its requests have shown it.
pub struct Speed {
    /// How many times longer than the model engine the pod is taken to be.
    slowdown: f64,
    /// A mean of logarithms, since one wrong guess about the cache would swamp a plain one.
    log_slowdown: Learned,
    seconds_per_output_token: Learned,
}

impl Default for Speed {
    fn default() -> Self {
        Self { slowdown: 1.0, log_slowdown: Learned::default(), seconds_per_output_token: Learned::default() }
    }
}

impl Speed {
    pub fn slowdown(&self) -> f64 {
        self.slowdown
    }

    /// A first token has taken `elapsed`. The model engine needs `nominal` seconds for its prefill and those ahead of it.
    pub fn observe_prefill(&mut self, nominal: f64, elapsed: Micros) {
        let mut sample = seconds(elapsed) / (nominal + STEP_SECONDS);
        if nominal.max(seconds(elapsed)) < seconds(SHORTEST_SAMPLE) {
            // It only shows that the pod is no slower than this.
            sample = sample.max(1.0);
            if sample >= self.slowdown {
                return;
            }
        }
        self.log_slowdown.add(sample.clamp(SLOWDOWNS.0, SLOWDOWNS.1).ln(), 1.0);
    }

    /// A stream has taken `elapsed` over `tokens` tokens after its first.
    pub fn observe_output(&mut self, tokens: u32, elapsed: Micros) {
        if tokens > 0 {
            self.seconds_per_output_token.add(seconds(elapsed), tokens.into());
        }
    }

    /// Starts from what an earlier Router had learned, as if from two samples.
    pub fn inherit(&mut self, prefill_tokens_per_second: f64) {
        if prefill_tokens_per_second > 0.0 && self.learned().is_none() {
            let slowdown = invert(prefill_tokens_per_second).clamp(SLOWDOWNS.0, SLOWDOWNS.1);
            self.log_slowdown.add(slowdown.ln() * 2.0, 2.0);
        }
    }

    /// The slowdown that its own samples give, while it has some.
    pub fn learned(&self) -> Option<f64> {
        self.log_slowdown.mean().filter(|_| self.log_slowdown.weight() > 1.0).map(f64::exp)
    }

    pub fn output_tokens_per_second(&self) -> Option<f64> {
        self.seconds_per_output_token.mean().filter(|&each| each > 0.0).map(f64::recip)
    }

    pub fn fade(&mut self, fading: Fading) {
        self.log_slowdown.fade(fading);
        self.seconds_per_output_token.fade(fading);
    }

    /// `usual` is the slowdown of the pod's pool, which counts as one sample.
    pub fn set_usual(&mut self, usual: f64) {
        let own = self.log_slowdown.mean_from(usual.ln(), 1.0).exp();
        self.slowdown = if (own / usual).max(usual / own) >= NOTICEABLE { own } else { usual };
    }
}

/// The slowdown of a pool as a whole. `configured` counts as one sample.
pub fn usual_slowdown<'a>(speeds: impl Iterator<Item = &'a Speed>, configured: f64) -> f64 {
    speeds.map(|speed| speed.log_slowdown).sum::<Learned>().mean_from(configured.ln(), 1.0).exp()
}
