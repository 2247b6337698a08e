//! Writes tables of metrics, and histograms, in Prometheus's format.

use std::fmt;

use podpick_wire::counters::{Count, Counters, FIRST_TOKEN_BUCKETS_MS, OUTPUT_TOKEN_BUCKETS_MS};
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::{self, Counter, Histogram};

/// A metric's names, separated by spaces, its type, its help text, and how to read it from a `T`.
pub(super) type Metric<T> = (&'static str, MetricType, &'static str, fn(&T) -> Option<f64>);
pub(super) type Labels<'a> = Vec<(&'static str, &'a str)>;

/// A histogram of times, and where it is in [`Counters`].
pub(super) struct Times {
    help: &'static str,
    bounds_ms: &'static [u64],
    buckets: fn(&Counters) -> &[u64],
    sum: Count,
}

pub(super) const FIRST_TOKEN: Times = Times {
    help: "Time to first token, or to a response that does not stream",
    bounds_ms: &FIRST_TOKEN_BUCKETS_MS,
    buckets: |counters| &counters.first_tokens,
    sum: Count::FirstTokenMicros,
};

pub(super) const OUTPUT_TOKEN: Times = Times {
    help: "A stream's mean time for each token after its first",
    bounds_ms: &OUTPUT_TOKEN_BUCKETS_MS,
    buckets: |counters| &counters.output_tokens,
    sum: Count::OutputTokenMicros,
};

pub(super) fn encode<'a, T: 'a>(
    encoder: &mut DescriptorEncoder,
    metrics: &[Metric<T>],
    rows: impl Iterator<Item = (&'a T, Labels<'a>)>,
) -> fmt::Result {
    let rows: Vec<_> = rows.collect();
    for (name, &(_, kind, help, read)) in
        metrics.iter().flat_map(|metric| metric.0.split(' ').map(move |name| (name, metric)))
    {
        // The encoder adds a counter's suffix.
        let mut family = encoder.encode_descriptor(name.trim_end_matches("_total"), help, None, kind)?;
        for (value, labels) in rows.iter().filter_map(|(row, labels)| Some((read(row)?, labels))) {
            match (kind, value.fract() == 0.0) {
                (_, true) if labels.is_empty() => family.encode_gauge(&(value as i64))?,
                (_, false) if labels.is_empty() => family.encode_gauge(&value)?,
                (Counter, true) => {
                    family.encode_family(labels)?.encode_counter::<Labels, _, u64>(&(value as u64), None)?
                }
                (Counter, false) => {
                    family.encode_family(labels)?.encode_counter::<Labels, _, u64>(&value, None)?
                }
                (_, true) => family.encode_family(labels)?.encode_gauge(&(value as i64))?,
                (_, false) => family.encode_family(labels)?.encode_gauge(&value)?,
            }
        }
    }
    Ok(())
}

pub(super) fn encode_times<'a>(
    encoder: &mut DescriptorEncoder,
    name: &str,
    times: &Times,
    rows: impl Iterator<Item = (&'a Counters, Labels<'a>)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, times.help, None, Histogram)?;
    for (counters, labels) in rows {
        let bounds = times.bounds_ms.iter().map(|&bound| bound as f64 / 1e3).chain([f64::INFINITY]);
        let counts = (times.buckets)(counters).iter().map(|&count| count.min(1 << 56));
        let buckets: Vec<_> = bounds.zip(counts.chain(std::iter::repeat(0))).collect();
        let (sum, count) =
            (counters.get(times.sum) as f64 / 1e6, buckets.iter().map(|(_, count)| count).sum());
        family.encode_family(&labels)?.encode_histogram::<Labels>(sum, count, &buckets, None)?;
    }
    Ok(())
}
