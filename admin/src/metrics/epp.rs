//! The EPP's metrics, for dashboards and autoscalers that were set up for it. Many have a former and a present name.

use podpick_wire::counters::Count;
use podpick_wire::report::Flow;

use super::page::{Page, labels};
use super::{FIRST_TOKEN_HELP, first_tokens};
use crate::status::{LoadStatus, PoolStatus};

/// The EPP's names for the plugin that counts open requests, and for requests without a fairness id.
const PRODUCER: &str = "inflight-load-producer";
const DEFAULT_TENANT: &str = "default-flow";

pub fn add(page: &mut Page, pool: &PoolStatus) {
    add_pool(page, pool);
    for (model, totals) in &pool.by_model {
        let (labels, counters) =
            (&labels("pool", pool, &[("model_name", model), ("target_model_name", model)]), &totals.counters);
        for prefix in ["inference_objective", "llm_d_epp"] {
            page.count(&format!("{prefix}_request"), "Requests that pods served", labels, totals.served);
            let errors = counters.get(Count::Errors);
            page.count(&format!("{prefix}_request_error"), "Requests that no pod accepted", labels, errors);
        }
        page.times("llm_d_epp_request_ttft_seconds", FIRST_TOKEN_HELP, labels, first_tokens(counters));
        // An idle model or pod has a series too, so that a sum gives 0 and not nothing.
        add_open_of_model(page, pool, &Flow { model: model.clone(), ..Flow::default() });
    }
    for pod in &pool.endpoints {
        if let Some(load) = &pod.load {
            let labels = labels("name", pool, &[("model_server_pod", &pod.name), ("address", &pod.address)]);
            page.level("inference_pool_per_pod_queue_size", "The pod's own queue", &labels, load.waiting);
        }
        add_open_on_pod(page, pool, &pod.name, &Flow::default());
        for flow in &pod.flows {
            add_open_on_pod(page, pool, &pod.name, flow);
            add_open_of_model(page, pool, flow);
        }
    }
}

fn add_pool(page: &mut Page, pool: &PoolStatus) {
    let mean = |read: fn(&LoadStatus) -> f64| {
        let values: Vec<_> = pool.endpoints.iter().filter_map(|pod| pod.load.as_ref().map(read)).collect();
        Some(values.iter().sum::<f64>() / values.len().max(1) as f64)
    };
    let named = &labels("name", pool, &[]);
    page.level("inference_pool_ready_pods", "Ready endpoints", named, pool.ready);
    page.level("llm_d_epp_ready_endpoints", "Ready endpoints", named, pool.ready);
    for (name, help, value) in [
        ("queue_size", "The mean of the pods' queues", mean(|load| load.waiting.into())),
        ("running_requests", "The mean of their batches", mean(|load| load.running.into())),
        ("kv_cache_utilization", "The mean of their KV usage", mean(|load| load.kv_usage.into())),
    ] {
        page.fraction(&format!("inference_pool_average_{name}"), help, named, value);
        page.fraction(&format!("llm_d_epp_average_{name}"), help, named, value);
    }
    for prefix in ["inference_extension_flow_control", "llm_d_epp_flow_control"] {
        let of_pool = labels("inference_pool", pool, &[]);
        page.level(&format!("{prefix}_queue_size"), "Requests that wait in gateways", &of_pool, pool.queued);
        for (stage, &value) in &pool.saturation {
            let of_stage = labels("inference_pool", pool, &[("stage", stage)]);
            let help = "The mean of how full the pods are, where 1 is full";
            page.fraction(&format!("{prefix}_pool_saturation"), help, &of_stage, Some(value));
        }
    }
}

fn add_open_on_pod(page: &mut Page, pool: &PoolStatus, pod: &str, flow: &Flow) {
    let priority = &flow.priority.to_string();
    let own = [
        ("endpoint_name", pod),
        ("producer_name", PRODUCER),
        ("fairness_id", tenant(flow)),
        ("priority", priority),
    ];
    let labels = &labels("pool", pool, &own);
    page.level("llm_d_epp_inflight_requests", "Generations that are open on the pod", labels, flow.requests);
    let help = "Their uncached prompt tokens, until the first token";
    page.level("llm_d_epp_inflight_tokens", help, labels, flow.uncached_tokens);
}

fn add_open_of_model(page: &mut Page, pool: &PoolStatus, flow: &Flow) {
    let (model, priority) = (flow.model.as_str(), &flow.priority.to_string());
    let own = [
        ("model_name", model),
        ("target_model_name", model),
        ("fairness_id", tenant(flow)),
        ("priority", priority),
    ];
    for name in ["inference_objective_running_requests", "llm_d_epp_request_running"] {
        page.level(
            name,
            "Generations that are open",
            &labels("pool", pool, &own),
            flow.requests.saturating_sub(flow.prefills),
        );
    }
}

fn tenant(flow: &Flow) -> &str {
    if flow.tenant.is_empty() { DEFAULT_TENANT } else { &flow.tenant }
}
