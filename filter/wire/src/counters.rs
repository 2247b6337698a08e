//! Running totals that gateways report. Being totals, they survive a lost message.

pub use crate::proto::{Count, Counters, Histogram, Measure};

/// The upper bounds of the buckets for time to first token, in milliseconds. One more takes the rest.
pub const FIRST_TOKEN_BUCKETS_MS: [u64; 12] =
    [10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 120_000];
/// The same for the mean time between the tokens of one stream.
pub const OUTPUT_TOKEN_BUCKETS_MS: [u64; 12] = [2, 5, 10, 15, 20, 30, 50, 75, 100, 200, 500, 2000];

impl Measure {
    /// The upper bounds of its buckets, in microseconds or tokens.
    pub fn bounds(self) -> &'static [u64] {
        const MS: u64 = 1000;
        const S: u64 = 1000 * MS;
        match self {
            Self::Duration => &[
                25 * MS,
                100 * MS,
                200 * MS,
                400 * MS,
                S,
                2 * S,
                5 * S,
                10 * S,
                20 * S,
                60 * S,
                120 * S,
                300 * S,
                900 * S,
            ],
            Self::PromptTokens | Self::OutputTokens | Self::CachedTokens => &[
                1, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16_384, 32_768, 65_536, 131_072, 1_048_576,
            ],
            Self::DurationPerToken | Self::TimePerToken => &[
                MS,
                2 * MS,
                5 * MS,
                10 * MS,
                20 * MS,
                50 * MS,
                100 * MS,
                200 * MS,
                500 * MS,
                S,
                2 * S,
                10 * S,
            ],
            Self::WaitUntilSent | Self::WaitUntilExpired => &[
                MS,
                10 * MS,
                50 * MS,
                100 * MS,
                250 * MS,
                500 * MS,
                S,
                2500 * MS,
                5 * S,
                10 * S,
                30 * S,
                60 * S,
            ],
        }
    }
}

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

    pub fn observe(&mut self, measure: Measure, value: u64) {
        if self.histograms.len() <= measure as usize {
            self.histograms.resize_with(measure as usize + 1, Histogram::default);
        }
        if let Some(Histogram { buckets, sum }) = self.histograms.get_mut(measure as usize) {
            add_at(buckets, measure.bounds().partition_point(|&bound| bound < value), 1);
            *sum = sum.saturating_add(value);
        }
    }

    /// `None` until it has been observed.
    pub fn histogram(&self, measure: Measure) -> Option<&Histogram> {
        self.histograms.get(measure as usize).filter(|histogram| !histogram.buckets.is_empty())
    }

    /// How much its model or class of requests has been used. The least used is the first to lose its series.
    pub fn uses(&self) -> u64 {
        let observed = self.histograms.iter().flat_map(|histogram| &histogram.buckets);
        observed.fold(self.get(Count::Served), |sum, &count| sum.saturating_add(count))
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
        let none = Histogram::default();
        let histogram = |index: usize| {
            let [ours, theirs]: [&Histogram; 2] =
                [self, other].map(|counters| counters.histograms.get(index).unwrap_or(&none));
            Histogram { buckets: zip(&ours.buckets, &theirs.buckets), sum: merge(ours.sum, theirs.sum) }
        };
        Self {
            histograms: (0..self.histograms.len().max(other.histograms.len()).min(MOST))
                .map(histogram)
                .collect(),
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
