//! The EPP's gauges of open requests, by tenant and priority.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::Gauge;

use super::encoding::{Metric, encode};
use super::labels;
use crate::status::PoolStatus;

/// The EPP's names for the plugin that counts these, and for requests without a fairness id.
const PRODUCER: &str = "inflight-load-producer";
const DEFAULT_TENANT: &str = "default-flow";

#[derive(Default)]
struct Open {
    requests: u64,
    uncached_tokens: u64,
}

const BY_POD: &[Metric<Open>] = &[
    ("llm_d_epp_inflight_requests", Gauge, "Generations that are open on the pod", |open| {
        Some(open.requests as f64)
    }),
    ("llm_d_epp_inflight_tokens", Gauge, "Their uncached prompt tokens, until the first token", |open| {
        Some(open.uncached_tokens as f64)
    }),
];

const BY_MODEL: &[Metric<Open>] = &[(
    "inference_objective_running_requests llm_d_epp_request_running",
    Gauge,
    "Generations that are open",
    |open| Some(open.requests as f64),
)];

/// A pool's place, the name of a pod or a model, a tenant, and a priority.
type Key<'a> = (usize, &'a str, &'a str, String);

pub(super) fn encode_flows(encoder: &mut DescriptorEncoder, pools: &[PoolStatus]) -> fmt::Result {
    let (mut by_pod, mut by_model) = (BTreeMap::<Key, Open>::new(), BTreeMap::<Key, Open>::new());
    for (place, pool) in pools.iter().enumerate() {
        // An idle pod or model has a series too, so that a sum gives 0 and not nothing.
        for model in pool.by_model.keys() {
            by_model.entry((place, model, DEFAULT_TENANT, "0".to_owned())).or_default();
        }
        for pod in &pool.endpoints {
            by_pod.entry((place, &pod.name, DEFAULT_TENANT, "0".to_owned())).or_default();
            for flow in &pod.flows {
                let tenant = if flow.tenant.is_empty() { DEFAULT_TENANT } else { &flow.tenant };
                let on_pod = by_pod.entry((place, &pod.name, tenant, flow.priority.to_string())).or_default();
                on_pod.requests += u64::from(flow.requests);
                on_pod.uncached_tokens = on_pod.uncached_tokens.saturating_add(flow.uncached_tokens);
                let of_model =
                    by_model.entry((place, &flow.model, tenant, flow.priority.to_string())).or_default();
                of_model.requests += u64::from(flow.requests.saturating_sub(flow.prefills));
            }
        }
    }
    let pod_rows = by_pod.iter().map(|((place, pod, tenant, priority), open)| {
        let own = [
            ("endpoint_name", *pod),
            ("producer_name", PRODUCER),
            ("fairness_id", tenant),
            ("priority", priority),
        ];
        (open, labels("pool", &pools[*place], own))
    });
    encode(encoder, BY_POD, pod_rows)?;
    let model_rows = by_model.iter().map(|((place, model, tenant, priority), open)| {
        let own = [
            ("model_name", *model),
            ("target_model_name", model),
            ("fairness_id", tenant),
            ("priority", priority),
        ];
        (open, labels("pool", &pools[*place], own))
    });
    encode(encoder, BY_MODEL, model_rows)
}
