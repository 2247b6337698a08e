//! How podpick has done in one scenario, beside the better of the plain balancers.

use std::fmt;

use super::Scenario;
use super::play::{Figures, Plan};
use super::scenario::Admission;
use crate::rules::Rule;

/// podpick may take this many times as long in nearly all scenarios, and never more than the second.
pub const ALLOWED_RATIO: f64 = 1.1;
pub const WORST_RATIO: f64 = 1.5;
/// A smaller difference, in seconds, does not count.
const NOTICEABLE: f64 = 0.02;
/// The index is a model, and may lose track of this share of prefixes by itself.
const FORGIVABLE_SHARE: f64 = 0.03;

pub struct Verdict {
    ours: Figures,
    /// Each figure is that of the better balancer.
    plain: Figures,
    /// Admission delays first tokens on purpose.
    judges_first_token: bool,
}

impl Verdict {
    pub fn of(scenario: &Scenario) -> Self {
        let plan = Plan::new(scenario);
        let [in_turn, least, ours] =
            [Rule::RoundRobin, Rule::LeastRequest, Rule::Podpick].map(|rule| plan.play(rule));
        let plain = Figures {
            first_token: in_turn.first_token.min(least.first_token),
            end: in_turn.end.min(least.end),
            failures: in_turn.failures.min(least.failures),
            forgotten: 0.0,
        };
        Self { ours, plain, judges_first_token: scenario.admission == Admission::Off }
    }

    /// The worse of its mean times, as a multiple of the better balancer's.
    pub fn ratio(&self) -> f64 {
        let ratio = |ours: f64, plain: f64| {
            if ours - plain < NOTICEABLE { (ours / plain).min(1.0) } else { ours / plain }
        };
        let first_token = ratio(self.ours.first_token, self.plain.first_token);
        ratio(self.ours.end, self.plain.end).max(if self.judges_first_token { first_token } else { 0.0 })
    }

    /// The two mean times as shares of the better balancer's, however small the difference.
    pub fn shares(&self) -> [f64; 2] {
        [self.ours.first_token / self.plain.first_token, self.ours.end / self.plain.end]
    }

    /// Whether it has failed over a tenth as many requests as a balancer that knows no context limit, or let one client
    /// spoil what it knows of the others' caches.
    pub fn has_fault(&self) -> bool {
        self.ours.failures * 10 > self.plain.failures || self.ours.forgotten > FORGIVABLE_SHARE
    }

    /// Whether this is the same kind of loss as `first`, and goes at least half as far beyond the allowed ratio.
    pub fn is_like(&self, first: &Self) -> bool {
        if first.has_fault() {
            self.has_fault()
        } else {
            self.ratio() >= first.ratio().midpoint(ALLOWED_RATIO)
        }
    }

    pub fn is_loss(&self) -> bool {
        self.has_fault() || self.ratio() > ALLOWED_RATIO
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { ours, plain, .. } = self;
        write!(
            f,
            "{:.2} times: first token {:.3} s against {:.3}, ",
            self.ratio(),
            ours.first_token,
            plain.first_token
        )?;
        write!(f, "end {:.3} s against {:.3}", ours.end, plain.end)?;
        if ours.failures > 0 {
            write!(f, ", {} failed against {}", ours.failures, plain.failures)?;
        }
        if ours.forgotten > FORGIVABLE_SHARE {
            write!(f, ", {:.0}% of cached conversations forgotten", ours.forgotten * 100.0)?;
        }
        Ok(())
    }
}
