//! One page of metrics, in prometheus-client's families. A family is registered when it gets its first series.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, text};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::{MetricType, TypedMetric};
use prometheus_client::registry::{Metric, Registry};

pub type Labels = Vec<(&'static str, String)>;

type Families<M> = HashMap<String, Family<Labels, M>>;

#[derive(Default)]
pub struct Page {
    pub registry: Registry,
    levels: Families<Gauge>,
    fractions: Families<Gauge<f64, AtomicU64>>,
    counts: Families<Counter>,
    sums: Families<Counter<f64, AtomicU64>>,
    histograms: Families<Histogram>,
}

impl Page {
    /// Adds to a gauge of whole numbers.
    pub fn level(&mut self, name: &str, help: &str, labels: &Labels, value: impl TryInto<i64>) {
        let family = family(&mut self.registry, &mut self.levels, name, help);
        family.get_or_create(labels).inc_by(value.try_into().unwrap_or(i64::MAX));
    }

    /// Sets a gauge, if there is a value.
    pub fn fraction(&mut self, name: &str, help: &str, labels: &Labels, value: Option<impl Into<f64>>) {
        if let Some(value) = value {
            family(&mut self.registry, &mut self.fractions, name, help)
                .get_or_create(labels)
                .set(value.into());
        }
    }

    /// The name of a counter gets `_total` added.
    pub fn count(&mut self, name: &str, help: &str, labels: &Labels, value: u64) {
        family(&mut self.registry, &mut self.counts, name, help).get_or_create(labels).inc_by(value);
    }

    pub fn seconds(&mut self, name: &str, help: &str, labels: &Labels, micros: u64) {
        family(&mut self.registry, &mut self.sums, name, help)
            .get_or_create(labels)
            .inc_by(micros as f64 / 1e6);
    }

    pub fn histogram(&mut self, name: &str, help: &str, labels: &Labels, buckets: Buckets) {
        let family = family(&mut self.registry, &mut self.histograms, name, help);
        family.get_or_create(labels).0.lock().add(buckets);
    }

    pub fn into_text(self) -> String {
        let mut page = String::new();
        text::encode(&mut page, &self.registry).expect("writing to a String cannot fail");
        page
    }
}

fn family<'a, M>(
    registry: &mut Registry,
    known: &'a mut Families<M>,
    name: &str,
    help: &str,
) -> &'a Family<Labels, M>
where
    M: Default,
    Family<Labels, M>: Metric,
{
    if !known.contains_key(name) {
        let family = Family::default();
        registry.register(name, help, family.clone());
        known.insert(name.to_owned(), family);
    }
    &known[name]
}

/// What gateways have put in buckets. The library's histogram takes only single observations.
#[derive(Debug, Default)]
pub struct Buckets {
    pub bounds: Vec<f64>,
    pub counts: Vec<u64>,
    pub sum: f64,
}

impl Buckets {
    /// Two classes of requests can have the same labels, as when a client sends the default's name as its fairness id.
    fn add(&mut self, other: Self) {
        self.counts.resize(self.counts.len().max(other.counts.len()), 0);
        for (count, more) in self.counts.iter_mut().zip(other.counts) {
            *count = count.saturating_add(more);
        }
        self.bounds = other.bounds;
        self.sum += other.sum;
    }

    pub fn of_times(bounds_ms: &[u64], counts: &[u64], sum_micros: u64) -> Self {
        let bounds = bounds_ms.iter().map(|&bound| bound as f64 / 1e3).collect();
        Self { bounds, counts: counts.to_vec(), sum: sum_micros as f64 / 1e6 }
    }
}

#[derive(Debug, Default)]
struct Histogram(Mutex<Buckets>);

impl TypedMetric for Histogram {
    const TYPE: MetricType = MetricType::Histogram;
}

impl EncodeMetric for Histogram {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let Buckets { bounds, counts, sum } = &*self.0.lock();
        let bounds = bounds.iter().copied().chain([f64::INFINITY]);
        // A broken gateway must not make the total overflow.
        let counts = counts.iter().map(|&count| count.min(1 << 56)).chain(std::iter::repeat(0));
        let buckets: Vec<_> = bounds.zip(counts).collect();
        let total = buckets.iter().map(|(_, count)| count).sum();
        encoder.encode_histogram::<Labels>(*sum, total, &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        Self::TYPE
    }
}

/// A pool's labels, with its name under `key`, and then `more`.
pub fn labels(key: &'static str, pool: &crate::status::PoolStatus, more: &[(&'static str, &str)]) -> Labels {
    let mut labels = vec![(key, pool.name.clone())];
    if !pool.namespace.is_empty() {
        labels.push(("namespace", pool.namespace.clone()));
    }
    labels.extend(more.iter().map(|&(name, value)| (name, value.to_owned())));
    labels
}
