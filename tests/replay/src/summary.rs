//! What became of each request, and the figures that follow from that.

use crate::call::Call;
use podpick_measure::stats::{mean_and_margin, quantile};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Class {
    pub priority: i32,
    pub tenant: Option<u64>,
}

/// Times are in simulated seconds.
#[derive(Clone)]
pub struct Outcome {
    pub class: Class,
    pub arrival: f64,
    /// `None` if it was refused.
    pub first_token: Option<f64>,
    pub end: f64,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    pub cached_tokens: usize,
    /// The engine that it was sent to.
    pub engine: Option<usize>,
    /// It went to a pod that should not have got it: one that is too small, or is cordoned.
    pub is_misrouted: bool,
    /// podpick had lost track of a cached prefix of it. This is known only for requests that are watched.
    pub was_forgotten: bool,
}

impl Outcome {
    pub fn new(arrival: f64, call: &Call) -> Self {
        let Call { prompt_tokens, output_tokens, .. } = *call;
        Self {
            class: Class::default(),
            arrival,
            first_token: None,
            end: 0.0,
            prompt_tokens,
            output_tokens,
            cached_tokens: 0,
            engine: None,
            is_misrouted: false,
            was_forgotten: false,
        }
    }
}

/// The first tenth is warm-up.
pub fn measured<T>(all: &[T]) -> &[T] {
    &all[all.len() / 10..]
}

/// Times are in milliseconds.
#[derive(Clone, Copy, Default)]
pub struct Summary {
    pub mean: f64,
    /// Half the 95% interval of `mean` over several runs. 0 for one run.
    pub margin: f64,
    pub p90: f64,
    pub p99: f64,
    pub per_token: f64,
    pub hits: f64,
}

impl Summary {
    pub fn of<'a>(outcomes: impl IntoIterator<Item = &'a Outcome>) -> Self {
        let served: Vec<_> =
            outcomes.into_iter().filter_map(|outcome| Some((outcome, outcome.first_token?))).collect();
        let waits: Vec<_> = served.iter().map(|(outcome, first)| (first - outcome.arrival) * 1e3).collect();
        let paces = served.iter().filter(|(outcome, _)| outcome.output_tokens > 1);
        let paces: Vec<_> = paces
            .map(|(outcome, first)| (outcome.end - first) * 1e3 / (outcome.output_tokens - 1) as f64)
            .collect();
        let sum = |tokens: fn(&Outcome) -> usize| {
            served.iter().map(|(outcome, _)| tokens(outcome)).sum::<usize>() as f64
        };
        let mean = |all: &[f64]| all.iter().sum::<f64>() / all.len() as f64;
        Self {
            mean: mean(&waits),
            margin: 0.0,
            p90: quantile(&waits, 0.9),
            p99: quantile(&waits, 0.99),
            per_token: mean(&paces),
            hits: 100.0 * sum(|outcome| outcome.cached_tokens) / sum(|outcome| outcome.prompt_tokens),
        }
    }

    pub fn mean_of(all: &[Self]) -> Self {
        let mean = |field: fn(&Self) -> f64| all.iter().map(field).sum::<f64>() / all.len() as f64;
        Self {
            mean: mean(|one| one.mean),
            margin: mean_and_margin(&all.iter().map(|one| one.mean).collect::<Vec<_>>()).1,
            p90: mean(|one| one.p90),
            p99: mean(|one| one.p99),
            per_token: mean(|one| one.per_token),
            hits: mean(|one| one.hits),
        }
    }

    pub fn mean_cell(&self) -> String {
        if self.margin > 0.0 {
            format!("{:.0} ± {:.0}", self.mean, self.margin)
        } else {
            format!("{:.0}", self.mean)
        }
    }

    /// The cells under [`HEADING`].
    pub fn cells(&self) -> String {
        format!(
            "{} / {:.0} / {:.0} | {:.1} | {:.1}%",
            self.mean_cell(),
            self.p90,
            self.p99,
            self.per_token,
            self.hits
        )
    }
}

pub const HEADING: &str = "first token, mean / p90 / p99 | per token | hits";
