//! `/metrics`. It is made from the status on each scrape, so series leave with their pod.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;

use super::status::{EndpointStatus, PoolStatus, Status};

/// A name, its type, its help text, and how to read it from a `T`.
type Metric<T> = (&'static str, MetricType, &'static str, fn(&T) -> Option<f64>);

const POOL_METRICS: &[Metric<PoolStatus>] = &[
    ("inference_pool_ready_pods", Gauge, "Ready endpoints of the pool", |pool| Some(pool.ready as f64)),
    ("podpick_pool_healthy", Gauge, "0 if a parser does not suit the pool's protocol", |pool| {
        Some(pool.errors.is_empty().into())
    }),
];

const ENDPOINT_METRICS: &[Metric<EndpointStatus>] = &[
    ("podpick_in_flight", Gauge, "Requests charged to the pod", |pod| Some(pod.in_flight as f64)),
    ("podpick_served", Counter, "Requests that the pod served", |pod| Some(pod.served as f64)),
    ("podpick_failed", Counter, "Attempts that the pod failed", |pod| Some(pod.failed as f64)),
    ("podpick_fallbacks", Counter, "Requests served in place of an earlier choice", |pod| {
        Some(pod.fallbacks as f64)
    }),
    ("podpick_silent", Gauge, "1 if the pod does not answer scrapes", |pod| Some(pod.silent.into())),
    ("podpick_waiting", Gauge, "The pod's own queue", |pod| Some(pod.load.as_ref()?.waiting.into())),
    ("podpick_running", Gauge, "The pod's own batch", |pod| Some(pod.load.as_ref()?.running.into())),
    ("podpick_kv_usage", Gauge, "The share of its KV cache in use", |pod| {
        Some(pod.load.as_ref()?.kv_usage.into())
    }),
];

const CONTROLLER_METRICS: &[Metric<Status>] = &[
    ("podpick_state_version", Gauge, "The current version", |status| status.version.as_ref()?.parse().ok()),
    ("podpick_gateways", Gauge, "Gateways that are connected", |status| Some(status.gateways.len() as f64)),
    ("podpick_gateways_behind", Gauge, "Gateways that do not hold the current version", |status| {
        Some(status.gateways.iter().filter(|gateway| !gateway.current).count() as f64)
    }),
    ("podpick_errors", Gauge, "Errors now shown in /status", |status| Some(status.errors.len() as f64)),
];

pub fn page(status: Status) -> String {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Snapshot(status)));
    let mut page = String::new();
    text::encode(&mut page, &registry).expect("writing to a String cannot fail");
    page
}

struct Snapshot(Status);

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Snapshot")
    }
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let pools = &self.0.pools;
        encode(&mut encoder, CONTROLLER_METRICS, &[(&self.0, Vec::new())])?;
        // The EPP's dashboards know a pool by `name`.
        let rows = pools.iter().map(|pool| (pool, pool_labels("name", pool)));
        encode(&mut encoder, POOL_METRICS, &rows.collect::<Vec<_>>())?;
        let rows = pools.iter().flat_map(|pool| {
            pool.endpoints.iter().map(|pod| {
                let mut labels = pool_labels("pool", pool);
                labels.extend([("pod", pod.name.as_str()), ("address", pod.address.as_str())]);
                (pod, labels)
            })
        });
        encode(&mut encoder, ENDPOINT_METRICS, &rows.collect::<Vec<_>>())
    }
}

type Labels<'a> = Vec<(&'static str, &'a str)>;

fn pool_labels<'a>(key: &'static str, pool: &'a PoolStatus) -> Labels<'a> {
    let namespace = (!pool.namespace.is_empty()).then_some(("namespace", pool.namespace.as_str()));
    [(key, pool.name.as_str())].into_iter().chain(namespace).collect()
}

fn encode<T>(encoder: &mut DescriptorEncoder, metrics: &[Metric<T>], rows: &[(&T, Labels)]) -> fmt::Result {
    for &(name, kind, help, read) in metrics {
        let mut family = encoder.encode_descriptor(name, help, None, kind)?;
        for (value, labels) in rows.iter().filter_map(|(row, labels)| Some((read(row)?, labels))) {
            match kind {
                _ if labels.is_empty() => family.encode_gauge(&(value as i64))?,
                Counter => {
                    family.encode_family(labels)?.encode_counter::<Labels, _, u64>(&(value as u64), None)?
                }
                _ if value.fract() == 0.0 => family.encode_family(labels)?.encode_gauge(&(value as i64))?,
                _ => family.encode_family(labels)?.encode_gauge(&value)?,
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostile_name_stays_inside_its_label() {
        let pod = EndpointStatus {
            name: "a\"} 1\nevil\\".into(),
            address: "x".into(),
            served: 3,
            ..Default::default()
        };
        let pool = PoolStatus { name: "p".into(), ready: 1, endpoints: vec![pod], ..PoolStatus::default() };
        let page = page(Status { pools: vec![pool], ..Status::default() });
        assert!(page.contains("inference_pool_ready_pods{name=\"p\"} 1\n"), "{page}");
        assert!(
            page.contains(r#"podpick_served_total{pool="p",pod="a\"} 1\nevil\\",address="x"} 3"#),
            "{page}"
        );
    }
}
