//! The EPP's way: a weighted sum of scores from 0 to 1.

use podpick_wire::routing::Scorers;

use super::{Candidate, Policy};
use crate::router::adapters::Fit;

impl Policy for Scorers {
    fn price(&self, candidates: &mut [Candidate]) {
        let queues = || candidates.iter().map(|candidate| candidate.pod.gauges.waiting());
        let (shortest, longest) = (queues().min().unwrap_or(0), queues().max().unwrap_or(0));
        let busiest = candidates.iter().map(|candidate| candidate.pod.requests()).max().unwrap_or(0);
        let share = |part: u32, whole: u32| f64::from(part) / f64::from(whole.max(1));
        for candidate in candidates {
            let pod = candidate.pod;
            let lora = match candidate.fit {
                Fit::Ready => 1.0,
                Fit::Room => 0.8,
                Fit::Full => 0.0,
            };
            let scores = [
                (self.queue, 1.0 - share(pod.gauges.waiting() - shortest, longest - shortest)),
                (self.kv, 1.0 - pod.gauges.kv_usage()),
                (
                    self.prefix,
                    if candidate.is_home { 1.0 } else { (candidate.cached / candidate.tokens).min(1.0) },
                ),
                (self.lora, lora),
                (self.active_requests, 1.0 - share(pod.requests(), busiest)),
                (self.session, f64::from(candidate.has_session)),
            ];
            // The cost is what the score falls short of a perfect one.
            candidate.cost = scores.iter().map(|(weight, score)| weight * (1.0 - score)).sum();
        }
    }
}
