//! How many times longer than [the model engine](super::model_engine) each pod takes, as learned from its requests.

use super::model_engine::invert;
use crate::learned::{Fading, Learned};
use crate::{MILLISECOND, Micros, SECOND, seconds};

/// A first token that takes less than this, and should by the model, shows mostly the network and the batch.
const SHORTEST_SAMPLE: Micros = 150 * MILLISECOND;
/// A first token also waits for about one step of the batch.
const STEP_SECONDS: f64 = 0.01;
/// An answer that should take less than [`SHORTEST_SAMPLE`] shows mostly the network, unless it takes this long.
const LONG_ANSWER: Micros = SECOND;
/// A pod counts as its pool's usual one unless it differs by this factor. Noise must not break ties.
const NOTICEABLE: f64 = 1.16;
/// The same for first tokens alone, which vary more.
const NOTICEABLE_IN_PREFILL: f64 = 1.3;
/// An answer takes far longer than a first token, so chance shows less in it. It counts as this many of those.
const ANSWER_WEIGHT: f64 = 3.0;
/// The guess that a pod is like the others counts as one first token.
const GUESS_WEIGHT: f64 = 1.0;
/// Answers move a pod's slowdown by at most this factor. A client that reads slowly stretches them, and hardware that
/// is slow in prefill may be less so in decoding.
const MOST_BY_ANSWERS: f64 = 3.0;
/// From a small model on the newest GPU to a large one on a CPU.
const SLOWDOWNS: (f64, f64) = (0.05, 5000.0);

/// One pod's speed, as its requests have shown it.
pub struct Speed {
    /// How many times longer than the model engine the pod is taken to be.
    slowdown: f64,
    /// The same by first tokens alone. An idle pool goes by this, so that one long answer does not decide its ties.
    prefill_slowdown: f64,
    /// A mean of logarithms, since one wrong guess about the cache would swamp a plain one.
    log_slowdown: Learned,
    /// The same by whole answers.
    pub log_answers: Learned,
    /// When its last first token came.
    sampled_at: Option<Micros>,
    seconds_per_output_token: Learned,
}

impl Default for Speed {
    fn default() -> Self {
        let (log_slowdown, log_answers, seconds_per_output_token) = Default::default();
        Self {
            slowdown: 1.0,
            prefill_slowdown: 1.0,
            log_slowdown,
            log_answers,
            sampled_at: None,
            seconds_per_output_token,
        }
    }
}

impl Speed {
    pub fn slowdown(&self) -> f64 {
        self.slowdown
    }

    pub fn prefill_slowdown(&self) -> f64 {
        self.prefill_slowdown
    }

    /// A request that was sent at `sent_at` has just had its first token, after `elapsed`. The model engine needs `nominal`
    /// seconds for its prefill and those ahead of it.
    pub fn observe_prefill(&mut self, now: Micros, sent_at: Micros, nominal: f64, elapsed: Micros) {
        // An engine compiles kernels during its first request.
        let Some(last) = self.sampled_at.replace(now) else { return };
        let mut sample = seconds(elapsed) / (nominal + STEP_SECONDS);
        if nominal.max(seconds(elapsed)) < seconds(SHORTEST_SAMPLE) {
            // It only shows that the pod is no slower than this.
            sample = sample.max(1.0);
            if sample >= self.slowdown {
                return;
            }
        }
        // One stall delays all the requests that wait through it. So a slow sample counts only by the share of its time
        // that no earlier one has covered.
        let is_covered = sent_at < last && sample > self.slowdown;
        let weight = if is_covered {
            seconds(now.saturating_sub(last)) / seconds(now.max(last) - sent_at)
        } else {
            1.0
        };
        self.log_slowdown.add(sample.clamp(SLOWDOWNS.0, SLOWDOWNS.1).ln() * weight, weight);
    }

    /// An answer has taken `elapsed`, for which the model engine needs `nominal` seconds.
    pub fn observe_answer(&mut self, nominal: f64, elapsed: Micros) {
        if nominal < seconds(SHORTEST_SAMPLE) && elapsed < LONG_ANSWER {
            return;
        }
        self.log_answers.add((seconds(elapsed) / nominal).clamp(SLOWDOWNS.0, SLOWDOWNS.1).ln(), 1.0);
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
        self.log_answers.fade(fading);
        self.seconds_per_output_token.fade(fading);
    }

    pub fn set_usual(&mut self, usual: Usual) {
        let excess = |samples: Learned, usual: f64| samples.mean().map_or(0.0, |mean| mean - usual.ln());
        let (first_tokens, answers) = (self.log_slowdown.weight(), self.log_answers.weight() * ANSWER_WEIGHT);
        let by_first_tokens = excess(self.log_slowdown, usual.slowdown()) * first_tokens;
        let by_answers = excess(self.log_answers, usual.by_answers) * answers;
        let alone = (by_first_tokens / (first_tokens + GUESS_WEIGHT)).exp();
        let together = ((by_first_tokens + by_answers) / (first_tokens + answers + GUESS_WEIGHT)).exp();
        let multiple = together.max(alone / MOST_BY_ANSWERS).min(alone * MOST_BY_ANSWERS);
        let beyond =
            |noise: f64, multiple: f64| if multiple.max(multiple.recip()) >= noise { multiple } else { 1.0 };
        self.slowdown = usual.slowdown() * beyond(NOTICEABLE, multiple);
        self.prefill_slowdown = usual.slowdown() * beyond(NOTICEABLE_IN_PREFILL, alone);
    }
}

/// The slowdown of a pool as a whole.
#[derive(Clone, Copy)]
pub struct Usual {
    /// `None` if that has been neither set nor measured.
    by_first_tokens: Option<f64>,
    by_answers: f64,
}

impl Usual {
    /// `configured` counts as one first token.
    pub fn of<'a>(speeds: impl Iterator<Item = &'a Speed> + Clone, configured: Option<f64>) -> Self {
        let first_tokens: Learned = speeds.clone().map(|speed| speed.log_slowdown).sum();
        let answers: Learned = speeds.map(|speed| speed.log_answers).sum();
        let is_known = configured.is_some() || first_tokens.mean().is_some();
        Self {
            by_first_tokens: is_known
                .then(|| first_tokens.mean_from(configured.map_or(0.0, f64::ln), 1.0).exp()),
            by_answers: answers.mean().map_or(1.0, f64::exp),
        }
    }

    /// What costs are scaled by.
    fn slowdown(self) -> f64 {
        self.by_first_tokens.unwrap_or(1.0)
    }

    /// For comparing work with the time that has passed. Where no client streams, only whole answers show it.
    pub fn best_estimate(self) -> f64 {
        self.by_first_tokens.unwrap_or(self.by_answers)
    }
}
