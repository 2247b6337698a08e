//! How many tokens a pool's prompts have to the byte, as learned from the pods' own counts.

use std::ops::RangeInclusive;

use crate::learned::{Fading, Learned};
use crate::request::prompt::{BYTES_PER_TOKEN, Prompt};
use crate::shared::PoolTraffic;

/// The starting guess weighs as much as a prompt of this many bytes, so the first real one mostly replaces it.
const PRIOR_BYTES: f64 = 400.0;
/// Until pods have counted some prompts, counting by bytes is taken to be off by this share of a prompt.
pub const COUNTING_ERROR: f64 = 0.2;
/// Hardly any prompt is off by more than this many times the mean error.
const ERRORS_OF_MARGIN: f64 = 4.0;
/// However well the estimates have done, a chat template may add this share.
const LEAST_MARGIN: f64 = 0.03;
/// A shorter prompt is mostly chat template.
const FEWEST_BYTES: f64 = 256.0;
/// No text is outside this range, so a count that says so is of something else, such as an image.
const PLAUSIBLE_BYTES_PER_TOKEN: RangeInclusive<f64> = 1.0..=16.0;

pub struct Calibration {
    learned: Learned,
    /// By what share the estimates have been off.
    error: Learned,
    /// It is needed several times for each pod in each pick.
    tokens_per_byte: f64,
}

impl Default for Calibration {
    fn default() -> Self {
        Self {
            learned: Learned::default(),
            error: Learned::default(),
            tokens_per_byte: f64::from(BYTES_PER_TOKEN).recip(),
        }
    }
}

impl Calibration {
    pub fn observe(&mut self, prompt: &Prompt, tokens: u32) {
        let (bytes, tokens) = (f64::from(prompt.bytes), f64::from(tokens));
        let was_read = !prompt.hashes.is_empty();
        if was_read && bytes >= FEWEST_BYTES && PLAUSIBLE_BYTES_PER_TOKEN.contains(&(bytes / tokens)) {
            self.error.add((tokens / self.tokens_per_byte - bytes).abs(), bytes);
            self.learned.add(tokens, bytes);
            self.update();
        }
    }

    pub fn fade(&mut self, fading: Fading) {
        self.learned.fade(fading);
        self.error.fade(fading);
        self.update();
    }

    /// As many as a prompt of this size may well have.
    pub fn most_tokens(&self, bytes: u32) -> f64 {
        let error = self.error.mean_from(COUNTING_ERROR, PRIOR_BYTES);
        self.tokens(bytes) * (1.0 + (ERRORS_OF_MARGIN * error).max(LEAST_MARGIN))
    }

    pub fn tokens(&self, bytes: u32) -> f64 {
        f64::from(bytes) * self.tokens_per_byte
    }

    pub fn bytes(&self, tokens: u64) -> u64 {
        (tokens as f64 / self.tokens_per_byte) as u64
    }

    pub fn export(&self, saved: &mut PoolTraffic) {
        saved.tokens_per_byte = self.learned.export();
        saved.counting_error = self.error.export();
    }

    pub fn import(&mut self, saved: &PoolTraffic) {
        self.learned.import(saved.tokens_per_byte);
        self.error.import(saved.counting_error);
        self.update();
    }

    fn update(&mut self) {
        self.tokens_per_byte = self.learned.mean_from(f64::from(BYTES_PER_TOKEN).recip(), PRIOR_BYTES);
    }
}
