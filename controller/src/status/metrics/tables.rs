//! The name and meaning of each gauge and counter, and where it is in the status.

use podpick_wire::counters::{Count, Counters};
use prometheus_client::metrics::MetricType::{Counter, Gauge};

use super::encoding::Metric;
use crate::status::{EndpointStatus, GatewayStatus, LoadStatus, MissingGateway, PoolStatus, Status};

pub(super) const CONTROLLER: &[Metric<Status>] = &[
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

pub(super) const GATEWAY: &[Metric<GatewayStatus>] =
    &[("podpick_gateway_lag_seconds", Gauge, "How long it has been behind", |gateway| {
        Some(gateway.lag_ms as f64 / 1e3)
    })];

pub(super) const MISSING_GATEWAY: &[Metric<MissingGateway>] =
    &[("podpick_gateway_missing", Gauge, "1 for a gateway pod that does not run the current module", |_| {
        Some(1.0)
    })];

/// The EPP's dashboards know a pool by the label `name`.
pub(super) const NAMED_POOL: &[Metric<PoolStatus>] = &[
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
pub(super) const FLOW_CONTROL: &[Metric<PoolStatus>] = &[(
    "inference_extension_flow_control_queue_size llm_d_epp_flow_control_queue_size",
    Gauge,
    "Requests that wait in gateways",
    |pool| Some(pool.queued as f64),
)];

pub(super) const POOL: &[Metric<PoolStatus>] = &[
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

pub(super) const ENDPOINT: &[Metric<EndpointStatus>] = &[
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

pub(super) const ENDPOINT_TOTALS: &[Metric<Counters>] = &[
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

pub(super) const PER_POD_QUEUE: &[Metric<EndpointStatus>] =
    &[("inference_pool_per_pod_queue_size", Gauge, "The pod's own queue", |pod| {
        Some(pod.load.as_ref()?.waiting.into())
    })];

pub(super) const MODEL: &[Metric<Counters>] = &[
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

pub(super) const REFUSED: &[Metric<u64>] =
    &[("podpick_refused", Counter, "Requests that podpick refused", |&count| Some(count as f64))];

pub(super) const GATEWAY_REFUSED: &[Metric<u64>] = &[(
    "podpick_gateway_refused",
    Counter,
    "Requests that gateways refused for their path or body",
    |&count| Some(count as f64),
)];

pub(super) const RESPONSES: &[Metric<u64>] =
    &[("podpick_responses", Counter, "The pod's responses to generations", |&count| Some(count as f64))];

pub(super) const SATURATION: &[Metric<f64>] = &[(
    "inference_extension_flow_control_pool_saturation llm_d_epp_flow_control_pool_saturation",
    Gauge,
    "The mean of how full the pods are, where 1 is full",
    |&value| Some(value),
)];

fn count(counters: &Counters, count: Count) -> Option<f64> {
    Some(counters.get(count) as f64)
}

fn mean(pool: &PoolStatus, read: fn(&LoadStatus) -> f64) -> Option<f64> {
    let values: Vec<_> = pool.endpoints.iter().filter_map(|pod| pod.load.as_ref().map(read)).collect();
    Some(values.iter().sum::<f64>() / values.len().max(1) as f64)
}
