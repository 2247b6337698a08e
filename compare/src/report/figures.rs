//! The figures of one trial, and their intervals over the rounds.

use std::fmt;
use std::time::Duration;

use podpick_measure::stats::{mean_and_margin, quantile};
use serde::Serialize;

use crate::client::Outcome;
use crate::trial::Played;

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub requests: usize,
    pub failed: usize,
    pub first_failure: Option<String>,
    /// The mean. A request that failed counts as having waited for as long as any may, so failing fast gains nothing.
    pub first_token_ms: f64,
    pub first_token_p90_ms: f64,
    /// The mean over the answers of their time for each token after the first.
    pub token_ms: Option<f64>,
    /// The mean of an answer.
    pub output_tokens: f64,
    /// Of those that succeeded.
    pub requests_per_second: f64,
    /// `None` if no answer told.
    pub cached_percent: Option<f64>,
}

impl Figures {
    pub fn of(played: &Played, patience: Duration) -> Self {
        let outcomes = &played.outcomes;
        let wait = |outcome: &Outcome| 1e3 * outcome.first_token.unwrap_or(patience.as_secs_f64());
        let waits: Vec<_> = outcomes.iter().map(wait).collect();
        let token_times: Vec<_> = outcomes.iter().filter_map(Outcome::seconds_per_token).collect();
        let failed = outcomes.iter().filter(|outcome| outcome.failure.is_some()).count();
        let total = |count: fn(&Outcome) -> Option<u64>| {
            outcomes.iter().filter_map(count).map(|count| count as f64).reduce(|a, b| a + b)
        };
        let tokens = total(|outcome| outcome.cached_tokens).zip(total(|outcome| outcome.prompt_tokens));
        Self {
            requests: outcomes.len(),
            failed,
            first_failure: played.first_failure().map(String::from),
            first_token_ms: mean_and_margin(&waits).0,
            first_token_p90_ms: quantile(&waits, 0.9),
            token_ms: (!token_times.is_empty()).then(|| 1e3 * mean_and_margin(&token_times).0),
            output_tokens: total(|outcome| Some(outcome.output_tokens)).unwrap_or(0.0)
                / (outcomes.len() - failed).max(1) as f64,
            requests_per_second: (outcomes.len() - failed) as f64 / played.seconds,
            cached_percent: tokens.map(|(cached, prompt)| 100.0 * cached / prompt.max(1.0)),
        }
    }
}

/// A mean over the rounds.
#[derive(Clone, Copy, Serialize)]
pub struct Interval {
    pub mean: f64,
    /// Half the width of its 95% interval. `None` for a single round.
    pub margin: Option<f64>,
}

impl Interval {
    pub fn of(samples: impl Iterator<Item = f64>) -> Option<Self> {
        let samples: Vec<_> = samples.collect();
        let (mean, margin) = mean_and_margin(&samples);
        (!samples.is_empty()).then_some(Self { mean, margin: (samples.len() > 1).then_some(margin) })
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let decimals = usize::from(self.mean < 100.0);
        write!(f, "{:.decimals$}", self.mean)?;
        self.margin.map_or(Ok(()), |margin| write!(f, " ± {margin:.decimals$}"))
    }
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub first_token_ms: Option<Interval>,
    pub first_token_p90_ms: Option<Interval>,
    pub token_ms: Option<Interval>,
    pub requests_per_second: Option<Interval>,
    pub cached_percent: Option<Interval>,
    pub requests: usize,
    pub failed: usize,
}

impl Summary {
    pub fn of(rounds: &[Figures]) -> Self {
        let over_rounds =
            |figure: fn(&Figures) -> Option<f64>| Interval::of(rounds.iter().filter_map(figure));
        Self {
            first_token_ms: over_rounds(|round| Some(round.first_token_ms)),
            first_token_p90_ms: over_rounds(|round| Some(round.first_token_p90_ms)),
            token_ms: over_rounds(|round| round.token_ms),
            requests_per_second: over_rounds(|round| Some(round.requests_per_second)),
            cached_percent: over_rounds(|round| round.cached_percent),
            requests: rounds.iter().map(|round| round.requests).sum(),
            failed: rounds.iter().map(|round| round.failed).sum(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_fails_at_once_counts_as_the_longest_wait_and_as_no_work() {
        let mut served = Outcome::default();
        (served.first_token, served.last_token, served.output_tokens) = (Some(1.0), 2.0, 11);
        (served.prompt_tokens, served.cached_tokens) = (Some(200), Some(50));
        let played =
            Played { outcomes: vec![served, Outcome::failed("503")], seconds: 4.0, was_given_up: false };
        let figures = Figures::of(&played, Duration::from_secs(21));
        assert_eq!(
            (figures.first_token_ms, figures.requests_per_second, figures.failed),
            (11_000.0, 0.25, 1)
        );
        assert_eq!((figures.token_ms, figures.cached_percent), (Some(100.0), Some(25.0)));
    }
}
