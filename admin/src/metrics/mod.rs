//! `/metrics`. It is made from the status on each scrape, so series leave with their pod.

mod epp;
mod page;

use podpick_wire::counters::{Count, Counters, FIRST_TOKEN_BUCKETS_MS, OUTPUT_TOKEN_BUCKETS_MS};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use self::page::{Buckets, Page, labels};
use crate::status::{EndpointStatus, MissingGateway, PoolStatus, Status, TeamStatus};

const FIRST_TOKEN_HELP: &str = "Time to first token, or to a response that does not stream";
const POD_COUNTS: [(&str, &str, Count); 11] = [
    ("podpick_served", "Requests that the pod served", Count::Served),
    ("podpick_failed", "Attempts that the pod failed", Count::Failed),
    ("podpick_fallbacks", "Requests served in place of an earlier choice", Count::Fallbacks),
    ("podpick_unexpected", "Requests served although another pod was due", Count::Unexpected),
    ("podpick_prefills", "Requests for which it was the prefill pod", Count::Prefills),
    ("podpick_prompt_tokens", "Prompt tokens, by the pod's count", Count::PromptTokens),
    ("podpick_output_tokens", "Output tokens, by the pod's count", Count::OutputTokens),
    ("podpick_cached_tokens", "Cached prompt tokens, by the pod's count", Count::CachedTokens),
    ("podpick_predicted_cached_tokens", "What the index expected those to be", Count::PredictedCachedTokens),
    ("podpick_estimated_prompt_tokens", "Prompt tokens without a count", Count::EstimatedPromptTokens),
    ("podpick_estimated_output_tokens", "Output tokens without a count", Count::EstimatedOutputTokens),
];
const MODEL_COUNTS: [(&str, &str, Count); 3] = [
    ("podpick_model_prompt_tokens", "Prompt tokens, by the pods' count", Count::PromptTokens),
    ("podpick_model_output_tokens", "Output tokens, by the pods' count", Count::OutputTokens),
    ("podpick_model_cached_tokens", "Cached prompt tokens, by the pods' count", Count::CachedTokens),
];
const TEAM_COUNTS: [(&str, &str, Count); 7] = [
    ("podpick_team_served", "The team's requests that pods served", Count::Served),
    ("podpick_team_errors", "Those that no pod accepted", Count::Errors),
    ("podpick_team_prompt_tokens", "Prompt tokens, by the pods' count", Count::PromptTokens),
    ("podpick_team_output_tokens", "Output tokens, by the pods' count", Count::OutputTokens),
    ("podpick_team_cached_tokens", "Cached prompt tokens, by the pods' count", Count::CachedTokens),
    ("podpick_team_estimated_prompt_tokens", "Prompt tokens without a count", Count::EstimatedPromptTokens),
    ("podpick_team_estimated_output_tokens", "Output tokens without a count", Count::EstimatedOutputTokens),
];
const RESPONSE_CLASSES: [(&str, Count); 4] = [
    ("2xx", Count::Responses2xx),
    ("3xx", Count::Responses3xx),
    ("4xx", Count::Responses4xx),
    ("5xx", Count::Responses5xx),
];

pub fn text(status: &Status) -> String {
    let mut page = Page::default();
    add_controller(&mut page.registry, status);
    add_gateways(&mut page, status);
    for (name, team) in status.teams.iter().flatten().filter(|_| status.leader) {
        add_team(&mut page, name, team);
    }
    // A standby knows the pools too, and its series would double every sum.
    for pool in status.pools.iter().filter(|_| status.leader) {
        let help = "1 if its requests seem to go to the EPP. It has no other series then";
        page.level("podpick_on_epp", help, &labels("pool", pool, &[]), pool.on_epp);
        if pool.on_epp {
            continue;
        }
        add_pool(&mut page, pool);
        for pod in &pool.endpoints {
            add_pod(&mut page, pool, pod);
        }
        epp::add(&mut page, pool);
    }
    page.into_text()
}

fn add_controller(registry: &mut Registry, status: &Status) {
    let age = ConstGauge::new(status.state_age_ms as f64 / 1e3);
    registry.register("podpick_state_age_seconds", "The time since the pools last changed", age);
    if let Some(version) = status.version.as_ref().and_then(|version| version.parse::<i64>().ok()) {
        registry.register("podpick_state_version", "The current version", ConstGauge::new(version));
    }
    let behind = status.gateways.iter().filter(|gateway| !gateway.current).count();
    for (name, help, value) in [
        ("podpick_gateways", "Gateways that are connected", status.gateways.len()),
        ("podpick_gateways_behind", "Gateways that do not hold the current version", behind),
        ("podpick_leader", "1 if this replica holds the Lease, or there is none", status.leader.into()),
        ("podpick_errors", "Errors now shown in /status", status.errors.len()),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
}

fn add_gateways(page: &mut Page, status: &Status) {
    for gateway in &status.gateways {
        let (labels, lag) = (vec![("gateway", gateway.id.clone())], gateway.lag_ms as f64 / 1e3);
        page.fraction("podpick_gateway_lag_seconds", "How long it has been behind", &labels, Some(lag));
    }
    for (code, &count) in &status.refused {
        let help = "Requests that gateways refused before they asked for a pod";
        page.count("podpick_gateway_refused", help, &vec![("reason", code.clone())], count);
    }
    for MissingGateway { namespace, gateway, pod, .. } in status.missing_gateways.iter().cloned() {
        let labels = vec![("namespace", namespace), ("gateway", gateway), ("pod", pod)];
        page.level("podpick_gateway_missing", "1 for a gateway pod without the current module", &labels, 1);
    }
}

fn add_team(page: &mut Page, name: &str, team: &TeamStatus) {
    let own = vec![("team", name.to_owned())];
    for (name, help, count) in TEAM_COUNTS {
        page.count(name, help, &own, team.totals.counters.get(count));
    }
    for (code, &count) in &team.refused {
        let with_reason = [own.clone(), vec![("reason", code.clone())]].concat();
        page.count(
            "podpick_team_refused",
            "Requests that were refused at a key's limit",
            &with_reason,
            count,
        );
    }
}

fn add_pool(page: &mut Page, pool: &PoolStatus) {
    let (own, sessions, counters) = (&labels("pool", pool, &[]), &pool.sessions, &pool.totals.counters);
    for (name, help, value) in [
        ("podpick_usable_endpoints", "Endpoints that are neither absent nor failing", pool.usable as u64),
        ("podpick_queue_length", "Requests that wait in gateways", pool.queued),
        ("podpick_saturated", "1 if some gateway finds every pod saturated", pool.saturated.into()),
        ("podpick_picks_ignored", "1 if Envoy does not follow the lists", pool.picks_ignored.into()),
        ("podpick_picker_lost", "1 if no picker behind its Service is connected", pool.picker_lost.into()),
        ("podpick_sessions_live", "Sessions that have a turn, or just had one", sessions.live.into()),
        ("podpick_sessions_waiting", "Sessions that wait for room in a cache", sessions.waiting.into()),
        ("podpick_sessions_displaced", "Sessions that have given up their room", sessions.displaced.into()),
        ("podpick_sessions_needed_tokens", "The cache that sessions need", sessions.needed_tokens),
        (
            "podpick_sessions_capacity_tokens",
            "The cache that the pods have for them",
            sessions.capacity_tokens,
        ),
    ] {
        page.level(name, help, own, value);
    }
    let help = "0 if a parser does not suit the pool's protocol";
    page.level("podpick_pool_healthy", help, &labels("name", pool, &[]), pool.errors.is_empty());
    page.count("podpick_request_errors", "Requests that no pod accepted", own, counters.get(Count::Errors));
    page.count("podpick_queued", "Requests that waited and were then sent", own, counters.get(Count::Queued));
    let help = "Requests that left for its fallback pool";
    page.count("podpick_sent_to_fallback_pool", help, own, counters.get(Count::SentToFallbackPool));
    page.count("podpick_ungated", "Requests that passed no gate", own, counters.get(Count::Ungated));
    page.seconds("podpick_queued_seconds", "The sum of their waits", own, counters.get(Count::QueuedMicros));
    for (code, &count) in &pool.refused {
        page.count(
            "podpick_refused",
            "Requests that podpick refused",
            &labels("pool", pool, &[("reason", code)]),
            count,
        );
    }
    for (model, totals) in &pool.by_model {
        let of_model = labels("pool", pool, &[("model_name", model), ("target_model_name", model)]);
        for (name, help, count) in MODEL_COUNTS {
            page.count(name, help, &of_model, totals.counters.get(count));
        }
    }
}

fn add_pod(page: &mut Page, pool: &PoolStatus, pod: &EndpointStatus) {
    let (own, counters) =
        (&labels("pool", pool, &[("pod", &pod.name), ("address", &pod.address)]), &pod.totals.counters);
    page.level("podpick_in_flight", "Requests charged to the pod", own, pod.in_flight);
    page.level("podpick_silent", "1 if the pod does not answer scrapes", own, pod.silent);
    page.level("podpick_cordoned", "1 if it gets no new conversations", own, pod.cordoned);
    page.level("podpick_failing", "1 if it keeps failing requests", own, pod.failing);
    page.level("podpick_usable", "1 if it is neither absent nor failing", own, pod.state.is_usable());
    let (prefill, output) = (pod.prefill_tokens_per_second, pod.output_tokens_per_second);
    page.fraction("podpick_prefill_tokens_per_second", "Its learned prefill speed", own, prefill);
    page.fraction("podpick_output_tokens_per_second", "Its learned speed for one request", own, output);
    if let Some(load) = &pod.load {
        page.level("podpick_waiting", "The pod's own queue", own, load.waiting);
        page.level("podpick_running", "The pod's own batch", own, load.running);
        page.fraction("podpick_kv_usage", "The share of its KV cache in use", own, Some(load.kv_usage));
    }
    for (name, help, count) in POD_COUNTS {
        page.count(name, help, own, counters.get(count));
    }
    for (class, count) in RESPONSE_CLASSES {
        let of_class = [own.clone(), vec![("class", class.to_owned())]].concat();
        page.count("podpick_responses", "The pod's responses to generations", &of_class, counters.get(count));
    }
    page.histogram("podpick_first_token_seconds", FIRST_TOKEN_HELP, own, first_tokens(counters));
    let times = Buckets::of_times(
        &OUTPUT_TOKEN_BUCKETS_MS,
        &counters.output_tokens,
        counters.get(Count::OutputTokenMicros),
    );
    let help = "A stream's mean time for each token after its first";
    page.histogram("podpick_output_token_seconds", help, own, times);
}

fn first_tokens(counters: &Counters) -> Buckets {
    Buckets::of_times(&FIRST_TOKEN_BUCKETS_MS, &counters.first_tokens, counters.get(Count::FirstTokenMicros))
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
        let page = text(&Status { leader: true, pools: vec![pool], ..Status::default() });
        assert!(page.contains("inference_pool_ready_pods{name=\"p\"} 1\n"), "{page}");
        assert!(
            page.contains(r#"podpick_served_total{pool="p",pod="a\"} 1\nevil\\",address="x"} 3"#),
            "{page}"
        );
    }
}
