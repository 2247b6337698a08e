//! The EPP's metrics, for dashboards and autoscalers that were set up for it. Many have a former and a present name.

use podpick_wire::counters::{Count, Counters, Measure};
use podpick_wire::report::{Class, Flow};

use super::page::{Buckets, Labels, Page, labels};
use super::{FIRST_TOKEN_HELP, first_tokens};
use crate::status::{LoadStatus, PoolStatus};

/// The EPP's names for the plugin that counts open requests, and for requests without a fairness id.
const PRODUCER: &str = "inflight-load-producer";
const DEFAULT_TENANT: &str = "default-flow";
/// In place of the name of a pod that has left its pool, and still has requests.
const DEPARTED: &str = "departed";

const FLOW_CONTROL: [&str; 2] = ["inference_extension_flow_control", "llm_d_epp_flow_control"];
const MICROS_PER_SECOND: f64 = 1e6;
/// Each has its name after `llm_d_epp_request_`, any former one after `inference_objective_`, and its help.
const HISTOGRAMS: [(Measure, &str, Option<&str>, &str); 6] = [
    (Measure::Duration, "duration_seconds", Some("request_duration_seconds"), "A generation's whole time"),
    (Measure::PromptTokens, "input_tokens", Some("input_tokens"), "Its prompt tokens"),
    (Measure::OutputTokens, "output_tokens", Some("output_tokens"), "Its output tokens"),
    (Measure::CachedTokens, "cached_tokens", Some("prompt_cached_tokens"), "Its cached prompt tokens"),
    (
        Measure::DurationPerToken,
        "ntpot_seconds",
        Some("normalized_time_per_output_token_seconds"),
        "Its whole time, divided by its output tokens",
    ),
    (
        Measure::TimePerToken,
        "streaming_tpot_seconds",
        None,
        "A stream's mean time for each token after its first",
    ),
];
const WAITS: [(Measure, &str); 2] =
    [(Measure::WaitUntilSent, "Dispatched"), (Measure::WaitUntilExpired, "EvictedTTL")];

pub fn add(page: &mut Page, pool: &PoolStatus) {
    add_pool(page, pool);
    add_queue(page, pool);
    for (class, counters) in &pool.classes.measured {
        add_histograms(page, pool, class, counters);
    }
    for flow in &pool.classes.on_departed_pods {
        add_open_on_pod(page, pool, DEPARTED, flow);
        add_open_of_model(page, pool, flow);
    }
    for (model, totals) in &pool.by_model {
        let (labels, counters) =
            (&labels("pool", pool, &[("model_name", model), ("target_model_name", model)]), &totals.counters);
        for prefix in ["inference_objective", "llm_d_epp"] {
            page.count(&format!("{prefix}_request"), "Requests that pods served", labels, totals.served);
            let errors = counters.get(Count::Errors);
            page.count(&format!("{prefix}_request_error"), "Requests that no pod accepted", labels, errors);
        }
        page.histogram("llm_d_epp_request_ttft_seconds", FIRST_TOKEN_HELP, labels, first_tokens(counters));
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
    for prefix in FLOW_CONTROL {
        for (stage, &value) in &pool.saturation {
            let of_stage = labels("inference_pool", pool, &[("stage", stage)]);
            let help = "The mean of how full the pods are, where 1 is full";
            page.fraction(&format!("{prefix}_pool_saturation"), help, &of_stage, Some(value));
        }
    }
}

fn add_queue(page: &mut Page, pool: &PoolStatus) {
    let (help, queued) = ("Requests that wait in gateways", &pool.classes.queued);
    // A model or a pool without a queue has a series too, so that an autoscaler finds 0 and not nothing.
    let models = pool.by_model.keys().chain(&pool.model_names);
    let idle: Vec<_> = models.map(|model| Flow { model: model.clone(), ..Flow::default() }).collect();
    let without_class = pool.queued.saturating_sub(queued.iter().map(|flow| u64::from(flow.requests)).sum());
    for name in FLOW_CONTROL.map(|prefix| format!("{prefix}_queue_size")) {
        page.level(&name, help, &labels("inference_pool", pool, &[]), without_class);
        for flow in queued.iter().chain(&idle) {
            page.level(&name, help, &class_labels("inference_pool", pool, &class_of(flow)), flow.requests);
        }
    }
}

fn add_histograms(page: &mut Page, pool: &PoolStatus, class: &Class, counters: &Counters) {
    let own = class_labels("pool", pool, class);
    for (measure, name, former, help) in HISTOGRAMS {
        let former = former.map(|name| format!("inference_objective_{name}"));
        for name in former.into_iter().chain([format!("llm_d_epp_request_{name}")]) {
            add_histogram(page, &name, help, &own, counters, measure);
        }
    }
    for (measure, outcome) in WAITS {
        let mut own = class_labels("inference_pool", pool, class);
        own.push(("outcome", outcome.to_owned()));
        for name in FLOW_CONTROL.map(|prefix| format!("{prefix}_request_queue_duration_seconds")) {
            add_histogram(page, &name, "A request's wait in the gateway", &own, counters, measure);
        }
    }
}

fn add_histogram(
    page: &mut Page,
    name: &str,
    help: &str,
    labels: &Labels,
    counters: &Counters,
    measure: Measure,
) {
    let Some(histogram) = counters.histogram(measure) else { return };
    let unit = if name.ends_with("_seconds") { MICROS_PER_SECOND } else { 1.0 };
    let bounds = measure.bounds().iter().map(|&bound| bound as f64 / unit).collect();
    let buckets = Buckets { bounds, counts: histogram.buckets.clone(), sum: histogram.sum as f64 / unit };
    page.histogram(name, help, labels, buckets);
}

fn add_open_on_pod(page: &mut Page, pool: &PoolStatus, pod: &str, flow: &Flow) {
    let priority = &flow.priority.to_string();
    let own = [
        ("endpoint_name", pod),
        ("producer_name", PRODUCER),
        ("fairness_id", fairness_id(&flow.tenant)),
        ("priority", priority),
    ];
    let labels = &labels("pool", pool, &own);
    page.level("llm_d_epp_inflight_requests", "Generations that are open on the pod", labels, flow.requests);
    let help = "Their uncached prompt tokens, until the first token";
    page.level("llm_d_epp_inflight_tokens", help, labels, flow.uncached_tokens);
}

fn add_open_of_model(page: &mut Page, pool: &PoolStatus, flow: &Flow) {
    let own = class_labels("pool", pool, &class_of(flow));
    for name in ["inference_objective_running_requests", "llm_d_epp_request_running"] {
        page.level(name, "Generations that are open", &own, flow.requests.saturating_sub(flow.prefills));
    }
}

fn class_of(flow: &Flow) -> Class {
    Class { model: flow.model.clone(), tenant: flow.tenant.clone(), priority: flow.priority }
}

fn class_labels(pool_key: &'static str, pool: &PoolStatus, class: &Class) -> Labels {
    let (model, priority) = (class.model.as_str(), &class.priority.to_string());
    let own = [
        ("model_name", model),
        ("target_model_name", model),
        ("fairness_id", fairness_id(&class.tenant)),
        ("priority", priority),
    ];
    labels(pool_key, pool, &own)
}

fn fairness_id(tenant: &str) -> &str {
    if tenant.is_empty() { DEFAULT_TENANT } else { tenant }
}
