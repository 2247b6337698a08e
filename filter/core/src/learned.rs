//! A mean that the Router learns from traffic. It fades with time, even if no more samples come.

use crate::shared::Mean;
use crate::{Micros, SECOND, seconds};

/// A sample of this age has about a third of its weight left. That is long enough to span the pauses of a quiet pool.
pub const MEMORY: Micros = 300 * SECOND;
/// What weighs less than this is forgotten.
const LEAST_WEIGHT: f64 = 0.01;

/// The share of its weight that a sample keeps over some time.
#[derive(Clone, Copy)]
pub struct Fading(pub f64);

impl Fading {
    pub fn over(span: Micros) -> Self {
        Self((-seconds(span) / seconds(MEMORY)).exp())
    }
}

/// The ratio of two sums. A plain sample has a weight of 1.
#[derive(Clone, Copy, Default)]
pub struct Learned {
    sum: f64,
    weight: f64,
}

impl Learned {
    pub fn add(&mut self, amount: f64, weight: f64) {
        self.sum += amount;
        self.weight += weight;
    }

    pub fn export(self) -> Option<Mean> {
        Some(Mean { sum: self.sum, weight: self.weight })
    }

    /// Adds the samples of an earlier Router.
    pub fn import(&mut self, saved: Option<Mean>) {
        let Mean { sum, weight } = saved.unwrap_or_default();
        self.add(sum, weight);
    }

    pub fn fade(&mut self, Fading(kept): Fading) {
        self.sum *= kept;
        self.weight *= kept;
        if self.weight < LEAST_WEIGHT && self.sum.abs() < LEAST_WEIGHT {
            *self = Self::default();
        }
    }

    pub fn weight(self) -> f64 {
        self.weight
    }

    pub fn mean(self) -> Option<f64> {
        (self.weight >= LEAST_WEIGHT).then(|| self.sum / self.weight)
    }

    /// The mean, with `guess` as one more sample of this weight. So it starts at the guess, and fades back to it.
    pub fn mean_from(self, guess: f64, weight: f64) -> f64 {
        (self.sum + guess * weight) / (self.weight + weight)
    }
}

impl std::iter::Sum for Learned {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |all, part| Self {
            sum: all.sum + part.sum,
            weight: all.weight + part.weight,
        })
    }
}
