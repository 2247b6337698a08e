//! The last minutes of each pod's traffic, so that the page opens with its plots drawn.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use podpick_controller::Controller;
use podpick_controller::publish::Published;
use podpick_wire::report::Subject;
use serde::Serialize;

use super::document::Totals;

pub const PERIOD: Duration = Duration::from_secs(2);
/// page.html plots this long a time.
const SPAN: Duration = Duration::from_secs(180);

/// The names are those of an endpoint in `/status`.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    #[serde(rename = "ageMs", serialize_with = "age_ms")]
    at: Instant,
    in_flight: u64,
    #[serde(flatten)]
    totals: Totals,
}

fn age_ms<S: serde::Serializer>(at: &Instant, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(at.elapsed().as_millis() as u64)
}

/// By a pool's id and an endpoint's address, with a space between them. Only changes are kept.
#[derive(Default)]
pub struct History(pub Mutex<BTreeMap<String, VecDeque<Sample>>>);

impl History {
    pub fn add_samples(&self, controller: &Controller, published: &Published) {
        let mut pods = self.0.lock();
        let mut before = std::mem::take(&mut *pods);
        for (id, pool) in published.directory.pools() {
            for endpoint in &pool.endpoints {
                let (key, gateways) = (
                    (id.to_owned(), Subject::Endpoint(endpoint.address.clone())),
                    controller.gateways.lock(),
                );
                let in_flight = gateways.levels(&key).map(|levels| u64::from(levels.in_flight)).sum();
                let totals = Totals { counters: Default::default(), ..gateways.totals.get(&key).into() };
                let name = format!("{id} {}", endpoint.address);
                let mut samples = before.remove(&name).unwrap_or_default();
                if samples.back().is_none_or(|last| last.in_flight != in_flight || last.totals != totals) {
                    samples.push_back(Sample { at: Instant::now(), in_flight, totals });
                }
                // The last change before the span gives the numbers at its start.
                while samples.get(1).is_some_and(|sample| sample.at.elapsed() > SPAN) {
                    samples.pop_front();
                }
                pods.insert(name, samples);
            }
        }
    }
}
