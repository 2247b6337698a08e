//! Finds the current set of adapters in a gauge like `vllm:lora_requests_info`.
//!
//! Each set that there ever was stays on the page as a series, whose value is the time when it was last current.
//! With several API processes, that value is the sum of their times, so the largest need not be the newest.

use std::collections::{BTreeSet, HashMap};
use std::time::UNIX_EPOCH;

use podpick_wire::state::Lora;
use xxhash_rust::xxh3::xxh3_64;

use super::page::{Page, Sample};
use super::series::Series;

const MAX_ADAPTERS: usize = 256;

/// What one pod's earlier pages had.
#[derive(Default)]
pub struct LoraHistory {
    /// By the hash of a series' labels.
    values: HashMap<u64, f64>,
    current: Option<u64>,
}

impl LoraHistory {
    pub fn read(&mut self, page: &Page, gauges: &[Series]) -> Option<Lora> {
        let is_wanted =
            |sample: &&Sample| sample.value.is_finite() && gauges.iter().any(|gauge| gauge.matches(sample));
        let samples: Vec<_> = page.samples.iter().filter(is_wanted).map(|one| (key(one), one)).collect();
        let changed = samples.iter().filter(|(key, sample)| self.values.get(key) != Some(&sample.value));
        let newest = changed.max_by(|(_, a), (_, b)| mean_time(a).total_cmp(&mean_time(b)));
        let current = newest.or_else(|| samples.iter().find(|(key, _)| Some(*key) == self.current)).copied();
        self.values = samples.iter().map(|&(key, sample)| (key, sample.value)).collect();
        self.current = current.map(|(key, _)| key);

        let (_, current) = current?;
        let lists = ["running_lora_adapters", "waiting_lora_adapters"].map(|label| current.label(label));
        let names = lists.into_iter().flatten().flat_map(|list| list.split(',')).map(str::trim);
        let active: BTreeSet<_> = names.filter(|name| !name.is_empty()).take(MAX_ADAPTERS).collect();
        let base_model = page.samples.iter().find_map(|sample| sample.label("model_name"));
        Some(Lora {
            slots: current.label("max_lora")?.parse().ok()?,
            active: active.into_iter().map(|name| xxh3_64(name.as_bytes())).collect(),
            base_model: base_model.map_or(0, |name| xxh3_64(name.as_bytes())),
        })
    }
}

fn key(sample: &Sample) -> u64 {
    let values: Vec<_> = sample.labels.iter().map(|(_, value)| value.as_str()).collect();
    xxh3_64(values.join("\n").as_bytes())
}

/// The value, divided by the number of times that it is the sum of.
fn mean_time(sample: &Sample) -> f64 {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    sample.value / (sample.value / now).round().max(1.0)
}
