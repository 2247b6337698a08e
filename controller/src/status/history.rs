//! The last minutes of each pod's traffic, so that the page opens with its plots drawn.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use podpick_wire::counters::Count;
use podpick_wire::report::Subject;
use serde::Serialize;

use crate::lock::lock;
use crate::model::States;
use crate::sync::{SharedGateways, Traffic};

const PERIOD: Duration = Duration::from_secs(2);
/// page.html plots this long a time.
const SPAN: Duration = Duration::from_secs(180);

/// The names are those of an endpoint in `/status`.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Numbers {
    in_flight: u64,
    failed: u64,
    fallbacks: u64,
    prompt_tokens: u64,
    cached_tokens: u64,
    first_tokens: u64,
    mean_first_token_ms: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    age_ms: u64,
    #[serde(flatten)]
    numbers: Numbers,
}

/// A pod's numbers are kept only when they change, so an idle pod takes next to no memory.
type Changes = VecDeque<(Instant, Numbers)>;

/// By a pool's id and an endpoint's address, with a space between them.
#[derive(Clone, Default)]
pub struct History(Arc<Mutex<BTreeMap<String, Changes>>>);

impl History {
    pub fn samples(&self) -> BTreeMap<String, Vec<Sample>> {
        let sample =
            |&(at, numbers): &(Instant, _)| Sample { age_ms: at.elapsed().as_millis() as u64, numbers };
        lock(&self.0)
            .iter()
            .map(|(key, changes)| (key.clone(), changes.iter().map(sample).collect()))
            .collect()
    }

    pub async fn record(self, states: States, gateways: SharedGateways) -> anyhow::Result<()> {
        loop {
            let mut latest = Vec::new();
            for spec in states.current().iter().flat_map(|published| &published.specs) {
                let id = spec.pool.id();
                for endpoint in &spec.pool.endpoints {
                    let key = (id.clone(), Subject::Endpoint(endpoint.address.clone()));
                    let traffic = gateways.with(|gateways| gateways.traffic(&key));
                    latest.push((format!("{id} {}", endpoint.address), Numbers::from(traffic)));
                }
            }
            self.add(latest);
            tokio::time::sleep(PERIOD).await;
        }
    }

    fn add(&self, latest: Vec<(String, Numbers)>) {
        let mut pods = lock(&self.0);
        let mut before = std::mem::take(&mut *pods);
        for (key, numbers) in latest {
            let mut changes = before.remove(&key).unwrap_or_default();
            if changes.back().is_none_or(|(_, last)| *last != numbers) {
                changes.push_back((Instant::now(), numbers));
            }
            // The last change before the span gives the numbers at its start.
            while changes.get(1).is_some_and(|(at, _)| at.elapsed() > SPAN) {
                changes.pop_front();
            }
            pods.insert(key, changes);
        }
    }
}

impl From<Traffic> for Numbers {
    fn from(Traffic { in_flight, counters, .. }: Traffic) -> Self {
        let first_tokens = counters.first_token_count();
        Self {
            in_flight,
            failed: counters.get(Count::Failed),
            fallbacks: counters.get(Count::Fallbacks),
            prompt_tokens: counters.get(Count::PromptTokens),
            cached_tokens: counters.get(Count::CachedTokens),
            first_tokens,
            mean_first_token_ms: counters.get(Count::FirstTokenMicros) as f64
                / 1e3
                / first_tokens.max(1) as f64,
        }
    }
}
