//! The last minutes of each pod's traffic, from which the page draws its plots.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use podpick_controller::Controller;
use podpick_controller::publish::Published;
use podpick_wire::counters::Count;
use podpick_wire::report::Subject;
use serde::Serialize;

pub const PERIOD: Duration = Duration::from_secs(2);
/// The page plots this long a time.
const SPAN_MS: u64 = 180_000;

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    /// The controller's uptime when it was taken.
    at_ms: u64,
    #[serde(flatten)]
    figures: Figures,
}

#[derive(Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Figures {
    in_flight: u64,
    prompt_tokens: u64,
    cached_tokens: u64,
    streams: u64,
    /// The sum of the streams' times to their first token.
    stream_first_token_ms: u64,
}

/// By a pool's id and an endpoint's address, with a space between them. Only changes are kept.
#[derive(Default)]
pub struct History(Mutex<BTreeMap<String, VecDeque<Sample>>>);

impl History {
    pub fn add_samples(&self, controller: &Controller, published: &Published, uptime: Duration) {
        let (mut pods, at_ms) = (self.0.lock(), uptime.as_millis() as u64);
        let mut before = std::mem::take(&mut *pods);
        for (id, pool) in published.directory.pools() {
            for endpoint in &pool.endpoints {
                let name = format!("{id} {}", endpoint.address);
                let mut samples = before.remove(&name).unwrap_or_default();
                add_sample(&mut samples, at_ms, figures(controller, id, &endpoint.address));
                pods.insert(name, samples);
            }
        }
    }

    /// The samples from this uptime on.
    pub fn since(&self, at_ms: u64) -> BTreeMap<String, Vec<Sample>> {
        let newer = |(name, samples): (&String, &VecDeque<Sample>)| {
            let newer: Vec<_> = samples.iter().filter(|sample| sample.at_ms >= at_ms).cloned().collect();
            (!newer.is_empty()).then(|| (name.clone(), newer))
        };
        self.0.lock().iter().filter_map(newer).collect()
    }
}

fn add_sample(samples: &mut VecDeque<Sample>, at_ms: u64, figures: Figures) {
    // A pod's counts start from zero whenever it joins, and it may have served before its first sample.
    let has_joined = samples.back().is_none_or(|last| figures.prompt_tokens < last.figures.prompt_tokens);
    if has_joined {
        samples.push_back(Sample { at_ms, figures: Figures::default() });
    }
    if samples.back().is_some_and(|last| last.figures != figures) {
        samples.push_back(Sample { at_ms, figures });
    }
    // The last change before the span gives the numbers at its start.
    while samples.get(1).is_some_and(|sample| sample.at_ms + SPAN_MS < at_ms) {
        samples.pop_front();
    }
}

fn figures(controller: &Controller, pool_id: &str, address: &str) -> Figures {
    let (key, gateways) =
        ((pool_id.to_owned(), Subject::Endpoint(address.to_owned())), controller.gateways.lock());
    let counters = gateways.totals.get(&key);
    Figures {
        in_flight: gateways.levels(&key).map(|levels| u64::from(levels.in_flight)).sum(),
        prompt_tokens: counters.get(Count::PromptTokens),
        cached_tokens: counters.get(Count::CachedTokens),
        streams: counters.get(Count::Streams),
        stream_first_token_ms: counters.get(Count::StreamFirstTokenMicros) / 1000,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept_of(prompt_tokens: &[u64]) -> Vec<u64> {
        let mut samples = VecDeque::new();
        for (at_ms, &prompt_tokens) in (0..).zip(prompt_tokens) {
            add_sample(&mut samples, at_ms, Figures { prompt_tokens, ..Figures::default() });
        }
        samples.iter().map(|sample| sample.figures.prompt_tokens).collect()
    }

    #[test]
    fn counts_start_from_zero_each_time_that_a_pod_joins() {
        assert_eq!(kept_of(&[0, 0, 7, 7]), [0, 7]);
        assert_eq!(kept_of(&[7, 9]), [0, 7, 9]);
        assert_eq!(kept_of(&[7, 9, 3]), [0, 7, 9, 0, 3]);
    }
}
