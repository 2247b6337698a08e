//! How long prefill takes: a model of one engine, and each pod's learned multiple of it.

use crate::{MILLISECOND, Micros, SECOND, seconds};

/// Prefill speed of an 8B model on one H100.
const SECONDS_PER_TOKEN: f64 = 28e-6;
/// Attention makes a token at this position twice as slow as the first.
const DOUBLING_POSITION: f64 = 30_000.0;
/// Loading a token from an offload tier takes about this share of the time to compute it. Dynamo assumes the same.
pub const OFFLOAD_COST: f64 = 0.25;
/// A first token that takes less than this, and was expected to, shows mostly the network and the batch.
const SHORTEST_SAMPLE: Micros = 150 * MILLISECOND;
/// So does a prompt with less to compute than this, when it runs alone.
const FEWEST_TOKENS: f64 = 256.0;
/// In a queue, much shorter prompts add up to a measure.
const FEWEST_QUEUED_TOKENS: f64 = 24.0;
/// A pod counts as its pool's usual one unless it differs by this factor. Noise must not break ties.
const NOTICEABLE: f64 = 1.3;
const ENOUGH_SAMPLES: u32 = 3;
/// From a small model on the newest GPU to a large one on a CPU.
const SLOWDOWNS: (f64, f64) = (0.05, 5000.0);
/// The least that one sample moves the median by, as a share of it.
const SMALLEST_STEP: f64 = 0.03;
/// Each sample leaves this much of the sums before it, so they cover about the last fifty.
const DECAY: f64 = 0.98;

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

/// One request's way to its first token.
pub struct Sample {
    pub nominal_seconds: f64,
    pub elapsed: Micros,
    /// The part of that since the first token before it.
    pub own_time: Micros,
    /// It had no other prefill ahead of it.
    pub ran_alone: bool,
}

/// Two decaying sums, for the ratio of one to the other.
#[derive(Default)]
struct Ratio {
    seconds: f64,
    work: f64,
    samples: u32,
}

impl Ratio {
    fn add(&mut self, seconds: f64, work: f64) {
        self.seconds = self.seconds * DECAY + seconds;
        self.work = self.work * DECAY + work;
        self.samples = self.samples.saturating_add(1);
    }

    fn seconds_for_work(&self) -> Option<f64> {
        (self.samples >= ENOUGH_SAMPLES && self.seconds > 0.0).then(|| self.seconds / self.work)
    }
}

/// One pod's speed, as its requests have shown it.
pub struct Speed {
    /// How many times longer than the model engine the pod is taken to be.
    slowdown: f64,
    /// The median over requests that ran alone. A mean would follow wrong guesses about the cache.
    log_slowdown: f64,
    samples: u32,
    /// The time for which it had a prefill to do, against the work that it did. It serves until there is a median.
    under_load: Ratio,
    output: Ratio,
}

impl Default for Speed {
    fn default() -> Self {
        Self {
            slowdown: 1.0,
            log_slowdown: 0.0,
            samples: 0,
            under_load: Ratio::default(),
            output: Ratio::default(),
        }
    }
}

impl Speed {
    pub fn slowdown(&self) -> f64 {
        self.slowdown
    }

    pub fn observe_prefill(&mut self, sample: &Sample) {
        let nominal = sample.nominal_seconds;
        if nominal.max(seconds(sample.elapsed)) < seconds(SHORTEST_SAMPLE) {
            return;
        }
        if nominal >= FEWEST_QUEUED_TOKENS * SECONDS_PER_TOKEN {
            self.under_load.add(seconds(sample.own_time), nominal);
        }
        if sample.ran_alone && nominal >= FEWEST_TOKENS * SECONDS_PER_TOKEN {
            let slowdown = (seconds(sample.elapsed) / nominal).clamp(SLOWDOWNS.0, SLOWDOWNS.1);
            let error = slowdown.ln() - self.log_slowdown;
            self.samples = self.samples.saturating_add(1);
            let step = f64::from(self.samples).recip().max(SMALLEST_STEP);
            self.log_slowdown += if self.samples == 1 { error } else { error.clamp(-step, step) };
        }
    }

    /// A stream has taken `elapsed` over `tokens` tokens after its first.
    pub fn observe_output(&mut self, tokens: u32, elapsed: Micros) {
        if tokens > 0 && elapsed < 3600 * SECOND {
            self.output.add(seconds(elapsed), tokens.into());
        }
    }

    /// Starts from what an earlier Router had learned, as if from the fewest samples that count.
    pub fn inherit(&mut self, prefill_tokens_per_second: f64) {
        if prefill_tokens_per_second > 0.0 && self.learned().is_none() {
            self.log_slowdown = invert(prefill_tokens_per_second).clamp(SLOWDOWNS.0, SLOWDOWNS.1).ln();
            self.samples = ENOUGH_SAMPLES;
        }
    }

    /// The pod's own slowdown, once that is known.
    pub fn learned(&self) -> Option<f64> {
        if self.samples >= ENOUGH_SAMPLES {
            return Some(self.log_slowdown.exp());
        }
        self.under_load.seconds_for_work().map(|slowdown| slowdown.clamp(SLOWDOWNS.0, SLOWDOWNS.1))
    }

    pub fn output_tokens_per_second(&self) -> Option<f64> {
        self.output.seconds_for_work().map(f64::recip)
    }

    /// `usual` is the median slowdown of the pod's pool.
    pub fn set_usual(&mut self, usual: f64) {
        self.slowdown =
            self.learned().filter(|own| (own / usual).max(usual / own) >= NOTICEABLE).unwrap_or(usual);
    }
}
