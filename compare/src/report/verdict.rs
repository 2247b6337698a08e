//! How podpick did against one other contender. Each round is compared with itself, since both had the same script.

use std::fmt;

use podpick_measure::stats::mean_and_margin;
use serde::Serialize;

use super::figures::Figures;

/// A report has dozens of comparisons, so some would pass at 95% by chance. A difference counts only if its whole
/// interval is beyond this factor.
const NEGLIGIBLE: f64 = 1.03;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Wins,
    Loses,
    WithinNoise,
}

/// podpick's figure as a multiple of the other's, with its 95% interval.
#[derive(Clone, Copy, Serialize)]
pub struct Ratio {
    pub ratio: f64,
    pub low: f64,
    pub high: f64,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, PartialEq)]
enum Better {
    Less,
    More,
}

impl Ratio {
    /// `None` with fewer than three pairs.
    fn of(pairs: impl Iterator<Item = (f64, f64)>, better: Better) -> Option<Self> {
        let logs: Vec<_> =
            pairs.map(|(ours, theirs)| (ours / theirs).ln()).filter(|log| log.is_finite()).collect();
        if logs.len() < 3 {
            return None;
        }
        let (mean, margin) = mean_and_margin(&logs);
        let (low, high) = ((mean - margin).exp(), (mean + margin).exp());
        let verdict = match (high < 1.0 / NEGLIGIBLE, low > NEGLIGIBLE, better) {
            (true, _, Better::Less) | (_, true, Better::More) => Verdict::Wins,
            (true, _, Better::More) | (_, true, Better::Less) => Verdict::Loses,
            (false, false, _) => Verdict::WithinNoise,
        };
        Some(Self { ratio: mean.exp(), low, high, verdict })
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [change, low, high] =
            [self.ratio, self.low, self.high].map(|ratio| (100.0 * (ratio - 1.0)).round() as i64);
        write!(f, "{change:+}% ({low:+} to {high:+})")
    }
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Versus {
    pub first_token: Option<Ratio>,
    pub token: Option<Ratio>,
    pub requests_per_second: Option<Ratio>,
    /// podpick's failed requests, less the other's.
    pub more_failures: i64,
}

impl Versus {
    pub fn of(podpick: &[Figures], other: &[Figures]) -> Self {
        let ratio = |figure: fn(&Figures) -> Option<f64>, better| {
            Ratio::of(
                podpick.iter().zip(other).filter_map(|(ours, theirs)| figure(ours).zip(figure(theirs))),
                better,
            )
        };
        let failures = |rounds: &[Figures]| rounds.iter().map(|round| round.failed as i64).sum::<i64>();
        Self {
            first_token: ratio(|round| Some(round.first_token_ms), Better::Less),
            token: ratio(|round| round.token_ms, Better::Less),
            requests_per_second: ratio(|round| Some(round.requests_per_second), Better::More),
            more_failures: failures(podpick) - failures(other),
        }
    }

    /// The time to the first token is always told, and the other figures where they differ.
    pub fn sentence(&self, other: &str) -> String {
        let Some(first_token) = self.first_token else {
            return format!("Against {other}: too few rounds to tell.");
        };
        let tell = |ratio: Ratio, figure: &str| match ratio.verdict {
            Verdict::Wins => format!("podpick wins on {figure}, {ratio}"),
            Verdict::Loses => format!("podpick LOSES on {figure}, {ratio}"),
            Verdict::WithinNoise => format!("{figure} is within noise, {ratio}"),
        };
        let mut parts = vec![tell(first_token, "time to first token")];
        for (ratio, figure) in
            [(self.token, "time for each token"), (self.requests_per_second, "requests a second")]
        {
            parts.extend(
                ratio.filter(|ratio| ratio.verdict != Verdict::WithinNoise).map(|ratio| tell(ratio, figure)),
            );
        }
        if self.more_failures > 0 {
            parts.push(format!("podpick LOSES on failures, with {} more", self.more_failures));
        }
        format!("Against {other}: {}.", parts.join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sentence(ours: &[f64], theirs: &[f64]) -> String {
        let rounds = |times: &[f64]| {
            let round =
                |&first_token_ms| Figures { first_token_ms, requests_per_second: 1.0, ..Figures::default() };
            Vec::from_iter(times.iter().map(round))
        };
        Versus::of(&rounds(ours), &rounds(theirs)).sentence("x")
    }

    #[test]
    fn a_steady_difference_shows_through_rounds_of_different_weight() {
        let (less, more) = ([50.0, 500.0, 5000.0], [100.0, 1000.0, 10_000.0]);
        assert_eq!(
            sentence(&less, &more),
            "Against x: podpick wins on time to first token, -50% (-50 to -50)."
        );
        assert_eq!(
            sentence(&more, &less),
            "Against x: podpick LOSES on time to first token, +100% (+100 to +100)."
        );
    }

    #[test]
    fn an_unsteady_or_negligible_difference_is_noise() {
        for ours in [[40.0, 110.0, 70.0], [102.0; 3]] {
            assert!(sentence(&ours, &[100.0; 3]).contains("is within noise"));
        }
        assert_eq!(sentence(&[1.0; 2], &[100.0; 2]), "Against x: too few rounds to tell.");
    }

    #[test]
    fn between_equals_few_comparisons_find_a_difference() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut rounds = || [(); 5].map(|()| 100.0 + 30.0 * rng.f64());
        let found = (0..1000).filter(|_| !sentence(&rounds(), &rounds()).contains("within noise")).count();
        assert!(found < 20, "{found}");
    }
}
