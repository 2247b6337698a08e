//! How many tokens a pool's prompts have to the byte, as learned from the pods' own counts.

use std::ops::RangeInclusive;

use crate::request::prompt::{BYTES_PER_TOKEN, Prompt};

/// The starting guess weighs as much as a prompt of this many tokens, so the first real one mostly replaces it.
const PRIOR_TOKENS: f64 = 100.0;
/// Each prompt leaves this much of the sums before it, so they cover about the last fifty.
const DECAY: f64 = 0.98;
/// A shorter prompt is mostly chat template.
const FEWEST_BYTES: f64 = 256.0;
/// No text is outside this range, so a count that says so is of something else, such as an image.
const PLAUSIBLE_BYTES_PER_TOKEN: RangeInclusive<f64> = 1.0..=16.0;

pub struct Calibration {
    bytes: f64,
    tokens: f64,
    /// The ratio of the two. It is needed several times for each pod in each pick.
    tokens_per_byte: f64,
}

impl Default for Calibration {
    fn default() -> Self {
        let bytes = PRIOR_TOKENS * f64::from(BYTES_PER_TOKEN);
        Self { bytes, tokens: PRIOR_TOKENS, tokens_per_byte: PRIOR_TOKENS / bytes }
    }
}

impl Calibration {
    pub fn observe(&mut self, prompt: &Prompt, tokens: u32) {
        let (bytes, tokens) = (f64::from(prompt.bytes), f64::from(tokens));
        let was_read = !prompt.hashes.is_empty();
        if was_read && bytes >= FEWEST_BYTES && PLAUSIBLE_BYTES_PER_TOKEN.contains(&(bytes / tokens)) {
            self.bytes = self.bytes * DECAY + bytes;
            self.tokens = self.tokens * DECAY + tokens;
            self.tokens_per_byte = self.tokens / self.bytes;
        }
    }

    pub fn tokens(&self, bytes: u32) -> f64 {
        f64::from(bytes) * self.tokens_per_byte
    }

    pub fn bytes(&self, tokens: u64) -> u64 {
        (tokens as f64 / self.tokens_per_byte) as u64
    }
}
