//! One page of metrics, in prometheus-client's families. A family is registered when it gets its first series.

use std::collections::HashMap;
use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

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

    pub fn times(&mut self, name: &str, help: &str, labels: &Labels, times: Times) {
        family(&mut self.registry, &mut self.histograms, name, help)
            .get_or_create(labels)
            .0
            .get_or_init(|| times);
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

/// Times that gateways have put in buckets. The library's histogram takes only single observations.
#[derive(Debug)]
pub struct Times {
    pub bounds_ms: &'static [u64],
    pub counts: Vec<u64>,
    pub sum_micros: u64,
}

#[derive(Debug, Default)]
struct Histogram(OnceLock<Times>);

impl TypedMetric for Histogram {
    const TYPE: MetricType = MetricType::Histogram;
}

impl EncodeMetric for Histogram {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let Some(Times { bounds_ms, counts, sum_micros }) = self.0.get() else { return Ok(()) };
        let bounds = bounds_ms.iter().map(|&bound| bound as f64 / 1e3).chain([f64::INFINITY]);
        // A broken gateway must not make the total overflow.
        let counts = counts.iter().map(|&count| count.min(1 << 56)).chain(std::iter::repeat(0));
        let buckets: Vec<_> = bounds.zip(counts).collect();
        let total = buckets.iter().map(|(_, count)| count).sum();
        encoder.encode_histogram::<Labels>(*sum_micros as f64 / 1e6, total, &buckets, None)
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
