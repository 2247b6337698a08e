//! `/metrics`. It is made from the status on each scrape, so series leave with their pod.

use std::fmt;
use std::sync::Arc;

use podpick_wire::counters::{Count, Counters, FIRST_TOKEN_BUCKETS_MS};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;

use super::document::{EndpointStatus, GatewayStatus, LoadStatus, MissingGateway, PoolStatus, Status};

/// A metric's names, separated by spaces, its type, its help text, and how to read it from a `T`.
type Metric<T> = (&'static str, MetricType, &'static str, fn(&T) -> Option<f64>);
type Labels<'a> = Vec<(&'static str, &'a str)>;

const CONTROLLER: &[Metric<Status>] = &[
    ("podpick_state_version", Gauge, "The current version", |status| status.version.as_ref()?.parse().ok()),
    ("podpick_state_age_seconds", Gauge, "The time since the pools last changed", |status| {
        Some(status.state_age_ms as f64 / 1e3)
    }),
    ("podpick_gateways", Gauge, "Gateways that are connected", |status| Some(status.gateways.len() as f64)),
    ("podpick_gateways_behind", Gauge, "Gateways that do not hold the current version", |status| {
        Some(status.gateways.iter().filter(|gateway| !gateway.current).count() as f64)
    }),
    ("podpick_leader", Gauge, "1 if this replica holds the Lease, or there is none", |status| {
        Some(status.leader.into())
    }),
    ("podpick_errors", Gauge, "Errors now shown in /status", |status| Some(status.errors.len() as f64)),
];

const GATEWAY: &[Metric<GatewayStatus>] =
    &[("podpick_gateway_lag_seconds", Gauge, "How long it has been behind", |gateway| {
        Some(gateway.lag_ms as f64 / 1e3)
    })];

const MISSING_GATEWAY: &[Metric<MissingGateway>] =
    &[("podpick_gateway_missing", Gauge, "1 for a gateway pod that does not run the current module", |_| {
        Some(1.0)
    })];

/// The EPP's dashboards know a pool by the label `name`.
const NAMED_POOL: &[Metric<PoolStatus>] = &[
    ("inference_pool_ready_pods llm_d_epp_ready_endpoints", Gauge, "Ready endpoints", |pool| {
        Some(pool.ready as f64)
    }),
    (
        "inference_pool_average_queue_size llm_d_epp_average_queue_size",
        Gauge,
        "The mean of the pods' queues",
        |pool| mean(pool, |load| load.waiting.into()),
    ),
    (
        "inference_pool_average_running_requests llm_d_epp_average_running_requests",
        Gauge,
        "The mean of their batches",
        |pool| mean(pool, |load| load.running.into()),
    ),
    (
        "inference_pool_average_kv_cache_utilization llm_d_epp_average_kv_cache_utilization",
        Gauge,
        "The mean of their KV usage",
        |pool| mean(pool, |load| load.kv_usage.into()),
    ),
    ("podpick_pool_healthy", Gauge, "0 if a parser does not suit the pool's protocol", |pool| {
        Some(pool.errors.is_empty().into())
    }),
];

/// The EPP's flow-control dashboards know a pool by the label `inference_pool`.
const FLOW_CONTROL: &[Metric<PoolStatus>] = &[(
    "inference_extension_flow_control_queue_size llm_d_epp_flow_control_queue_size",
    Gauge,
    "Requests that wait in gateways",
    |pool| Some(pool.queued as f64),
)];

const POOL: &[Metric<PoolStatus>] = &[
    ("podpick_usable_endpoints", Gauge, "Ready endpoints that are neither absent nor failing", |pool| {
        Some(pool.usable as f64)
    }),
    ("podpick_queue_length", Gauge, "Requests that wait in gateways", |pool| Some(pool.queued as f64)),
    ("podpick_queued", Counter, "Requests that waited and were then sent", |pool| {
        count(&pool.totals.counters, Count::Queued)
    }),
    ("podpick_queued_seconds", Counter, "The sum of their waits", |pool| {
        Some(count(&pool.totals.counters, Count::QueuedMicros)? / 1e6)
    }),
    ("podpick_saturated", Gauge, "1 if some gateway finds every pod full", |pool| {
        Some(pool.saturated.into())
    }),
    ("podpick_sessions_live", Gauge, "Sessions that have a turn running, or just had one", |pool| {
        Some(pool.sessions.live.into())
    }),
    ("podpick_sessions_waiting", Gauge, "Sessions that wait for room in a cache", |pool| {
        Some(pool.sessions.waiting.into())
    }),
    ("podpick_sessions_displaced", Gauge, "Sessions that have had to give up their room", |pool| {
        Some(pool.sessions.displaced.into())
    }),
    ("podpick_sessions_needed_tokens", Gauge, "The cache that live and waiting sessions need", |pool| {
        Some(pool.sessions.needed_tokens as f64)
    }),
    ("podpick_sessions_capacity_tokens", Gauge, "The cache that the pods have for sessions", |pool| {
        Some(pool.sessions.capacity_tokens as f64)
    }),
    ("podpick_picks_ignored", Gauge, "1 if Envoy does not follow the lists", |pool| {
        Some(pool.picks_ignored.into())
    }),
    ("podpick_request_errors", Counter, "Requests that no pod accepted", |pool| {
        count(&pool.totals.counters, Count::Errors)
    }),
];

const ENDPOINT: &[Metric<EndpointStatus>] = &[
    ("podpick_in_flight", Gauge, "Requests charged to the pod", |pod| Some(pod.in_flight as f64)),
    ("podpick_silent", Gauge, "1 if the pod does not answer scrapes", |pod| Some(pod.silent.into())),
    ("podpick_cordoned", Gauge, "1 if it gets no new conversations", |pod| Some(pod.cordoned.into())),
    ("podpick_failing", Gauge, "1 if it keeps failing requests", |pod| Some(pod.failing.into())),
    ("podpick_usable", Gauge, "1 if it is neither absent nor failing", |pod| {
        Some(pod.state.is_usable().into())
    }),
    ("podpick_prefill_tokens_per_second", Gauge, "Its learned prefill speed", |pod| {
        pod.prefill_tokens_per_second.map(f64::from)
    }),
    ("podpick_output_tokens_per_second", Gauge, "Its learned output speed, for one request", |pod| {
        pod.output_tokens_per_second.map(f64::from)
    }),
    ("podpick_waiting", Gauge, "The pod's own queue", |pod| Some(pod.load.as_ref()?.waiting.into())),
    ("podpick_running", Gauge, "The pod's own batch", |pod| Some(pod.load.as_ref()?.running.into())),
    ("podpick_kv_usage", Gauge, "The share of its KV cache in use", |pod| {
        Some(pod.load.as_ref()?.kv_usage.into())
    }),
];

const ENDPOINT_TOTALS: &[Metric<Counters>] = &[
    ("podpick_served", Counter, "Requests that the pod served", |all| count(all, Count::Served)),
    ("podpick_failed", Counter, "Attempts that the pod failed", |all| count(all, Count::Failed)),
    ("podpick_fallbacks", Counter, "Requests served in place of an earlier choice", |all| {
        count(all, Count::Fallbacks)
    }),
    ("podpick_unexpected", Counter, "Requests served although another pod was due", |all| {
        count(all, Count::Unexpected)
    }),
    ("podpick_prefills", Counter, "Requests for which it was the prefill pod", |all| {
        count(all, Count::Prefills)
    }),
    ("podpick_prompt_tokens", Counter, "Prompt tokens, by the pod's count", |all| {
        count(all, Count::PromptTokens)
    }),
    ("podpick_output_tokens", Counter, "Output tokens, by the pod's count", |all| {
        count(all, Count::OutputTokens)
    }),
    ("podpick_cached_tokens", Counter, "Cached prompt tokens, by the pod's count", |all| {
        count(all, Count::CachedTokens)
    }),
    ("podpick_predicted_cached_tokens", Counter, "What the index expected those to be", |all| {
        count(all, Count::PredictedCachedTokens)
    }),
    ("podpick_estimated_prompt_tokens", Counter, "Prompt tokens of responses without a count", |all| {
        count(all, Count::EstimatedPromptTokens)
    }),
    ("podpick_estimated_output_tokens", Counter, "Output tokens of responses without a count", |all| {
        count(all, Count::EstimatedOutputTokens)
    }),
];

const PER_POD_QUEUE: &[Metric<EndpointStatus>] =
    &[("inference_pool_per_pod_queue_size", Gauge, "The pod's own queue", |pod| {
        Some(pod.load.as_ref()?.waiting.into())
    })];

const MODEL: &[Metric<Counters>] = &[
    (
        "inference_objective_request_total llm_d_epp_request_total",
        Counter,
        "Requests that pods served",
        |all| count(all, Count::Served),
    ),
    (
        "inference_objective_request_error_total llm_d_epp_request_error_total",
        Counter,
        "Requests that no pod accepted",
        |all| count(all, Count::Errors),
    ),
    ("podpick_model_prompt_tokens", Counter, "Prompt tokens, by the pods' count", |all| {
        count(all, Count::PromptTokens)
    }),
    ("podpick_model_output_tokens", Counter, "Output tokens, by the pods' count", |all| {
        count(all, Count::OutputTokens)
    }),
    ("podpick_model_cached_tokens", Counter, "Cached prompt tokens, by the pods' count", |all| {
        count(all, Count::CachedTokens)
    }),
];

const REFUSED: &[Metric<u64>] =
    &[("podpick_refused", Counter, "Requests that podpick refused", |&count| Some(count as f64))];

fn count(counters: &Counters, count: Count) -> Option<f64> {
    Some(counters.get(count) as f64)
}

fn mean(pool: &PoolStatus, read: fn(&LoadStatus) -> f64) -> Option<f64> {
    let values: Vec<_> = pool.endpoints.iter().filter_map(|pod| pod.load.as_ref().map(read)).collect();
    Some(values.iter().sum::<f64>() / values.len().max(1) as f64)
}

pub fn page(status: Arc<Status>) -> String {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Snapshot(status)));
    let mut page = String::new();
    text::encode(&mut page, &registry).expect("writing to a String cannot fail");
    page
}

struct Snapshot(Arc<Status>);

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Snapshot")
    }
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (encoder, pools) = (&mut encoder, || self.0.pools.iter());
        encode(encoder, CONTROLLER, [(&*self.0, Vec::new())].into_iter())?;
        encode(
            encoder,
            GATEWAY,
            self.0.gateways.iter().map(|gateway| (gateway, vec![("gateway", gateway.id.as_str())])),
        )?;
        let missing = self.0.missing_gateways.iter().map(|missing| {
            let MissingGateway { namespace, gateway, pod, .. } = missing;
            (missing, vec![("namespace", namespace.as_str()), ("gateway", gateway), ("pod", pod)])
        });
        encode(encoder, MISSING_GATEWAY, missing)?;
        for (key, metrics) in [("name", NAMED_POOL), ("inference_pool", FLOW_CONTROL), ("pool", POOL)] {
            encode(encoder, metrics, pools().map(|pool| (pool, labels(key, pool, []))))?;
        }
        encode(
            encoder,
            REFUSED,
            pools().flat_map(|pool| {
                pool.refused.iter().map(|(code, count)| (count, labels("pool", pool, [("reason", code)])))
            }),
        )?;

        let pods = || pools().flat_map(|pool| pool.endpoints.iter().map(move |pod| (pool, pod)));
        let pod_rows = || {
            pods().map(|(pool, pod)| {
                (pod, labels("pool", pool, [("pod", &pod.name), ("address", &pod.address)]))
            })
        };
        let pod_totals = || pod_rows().map(|(pod, labels)| (&pod.totals.counters, labels));
        encode(encoder, ENDPOINT, pod_rows())?;
        encode(encoder, ENDPOINT_TOTALS, pod_totals())?;
        encode_first_tokens(encoder, "podpick_first_token_seconds", pod_totals())?;
        encode(
            encoder,
            PER_POD_QUEUE,
            pods().map(|(pool, pod)| {
                (pod, labels("name", pool, [("model_server_pod", &pod.name), ("address", &pod.address)]))
            }),
        )?;

        let models = || {
            pools().flat_map(|pool| {
                pool.by_model.iter().map(|(model, totals)| {
                    (
                        &totals.counters,
                        labels("pool", pool, [("model_name", model), ("target_model_name", model)]),
                    )
                })
            })
        };
        encode(encoder, MODEL, models())?;
        encode_first_tokens(encoder, "llm_d_epp_request_ttft_seconds", models())
    }
}

fn labels<'a, const N: usize>(
    key: &'static str,
    pool: &'a PoolStatus,
    more: [(&'static str, &'a String); N],
) -> Labels<'a> {
    let namespace = (!pool.namespace.is_empty()).then_some(("namespace", &pool.namespace));
    [(key, &pool.name)]
        .into_iter()
        .chain(namespace)
        .chain(more)
        .map(|(key, value)| (key, value.as_str()))
        .collect()
}

fn encode<'a, T: 'a>(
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

fn encode_first_tokens<'a>(
    encoder: &mut DescriptorEncoder,
    name: &str,
    rows: impl Iterator<Item = (&'a Counters, Labels<'a>)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(
        name,
        "Time to first token, or to a response that does not stream",
        None,
        Histogram,
    )?;
    for (counters, labels) in rows {
        let bounds = FIRST_TOKEN_BUCKETS_MS.iter().map(|&bound| bound as f64 / 1e3).chain([f64::INFINITY]);
        let buckets: Vec<_> = bounds
            .zip(counters.first_tokens.iter().map(|&count| count.min(1 << 56)).chain(std::iter::repeat(0)))
            .collect();
        let (sum, count) = (
            counters.get(Count::FirstTokenMicros) as f64 / 1e6,
            buckets.iter().map(|(_, count)| count).sum(),
        );
        family.encode_family(&labels)?.encode_histogram::<Labels>(sum, count, &buckets, None)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostile_name_stays_inside_its_label() {
        let mut counters = Counters::default();
        counters.add(Count::Served, 3);
        let pod = EndpointStatus {
            name: "a\"} 1\nevil\\".into(),
            address: "x".into(),
            totals: counters.into(),
            ..Default::default()
        };
        let pool = PoolStatus { name: "p".into(), ready: 1, endpoints: vec![pod], ..PoolStatus::default() };
        let page = page(Arc::new(Status { pools: vec![pool], ..Status::default() }));
        assert!(page.contains("inference_pool_ready_pods{name=\"p\"} 1\n"), "{page}");
        assert!(
            page.contains(r#"podpick_served_total{pool="p",pod="a\"} 1\nevil\\",address="x"} 3"#),
            "{page}"
        );
    }
}
