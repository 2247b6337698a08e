//! Running totals that gateways report. Being totals, they survive a lost message.

pub use crate::proto::{Count, Counters};

/// The upper bounds of the buckets for time to first token, in milliseconds. One more takes the rest.
pub const FIRST_TOKEN_BUCKETS_MS: [u64; 12] =
    [10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 120_000];
/// The same for the mean time between the tokens of one stream.
pub const OUTPUT_TOKEN_BUCKETS_MS: [u64; 12] = [2, 5, 10, 15, 20, 30, 50, 75, 100, 200, 500, 2000];

impl Counters {
    pub fn get(&self, count: Count) -> u64 {
        self.values.get(count as usize).copied().unwrap_or(0)
    }

    pub fn add(&mut self, count: Count, amount: u64) {
        add_at(&mut self.values, count as usize, amount);
    }

    pub fn add_first_token(&mut self, micros: u64) {
        self.add(Count::FirstTokenMicros, micros);
        add_at(
            &mut self.first_tokens,
            FIRST_TOKEN_BUCKETS_MS.partition_point(|&bound| bound * 1000 < micros),
            1,
        );
    }

    pub fn add_output_token(&mut self, micros: u64) {
        self.add(Count::OutputTokenMicros, micros);
        add_at(
            &mut self.output_tokens,
            OUTPUT_TOKEN_BUCKETS_MS.partition_point(|&bound| bound * 1000 < micros),
            1,
        );
    }

    /// The requests that have had a first token.
    pub fn first_token_count(&self) -> u64 {
        self.first_tokens.iter().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// Applies `merge` to each pair of totals.
    pub fn zip(&self, other: &Self, merge: fn(u64, u64) -> u64) -> Self {
        /// Bounds what a newer or broken gateway can make the controller keep.
        const MOST: usize = 64;
        let zip = |ours: &[u64], theirs: &[u64]| {
            let at = |values: &[u64], index| values.get(index).copied().unwrap_or(0);
            (0..ours.len().max(theirs.len()).min(MOST))
                .map(|index| merge(at(ours, index), at(theirs, index)))
                .collect()
        };
        Self {
            values: zip(&self.values, &other.values),
            first_tokens: zip(&self.first_tokens, &other.first_tokens),
            output_tokens: zip(&self.output_tokens, &other.output_tokens),
        }
    }
}

fn add_at(values: &mut Vec<u64>, index: usize, amount: u64) {
    if values.len() <= index {
        values.resize(index + 1, 0);
    }
    if let Some(value) = values.get_mut(index) {
        *value = value.saturating_add(amount);
    }
}
