//! The gauges that llm-d's autoscalers read, and the counts of each pod's responses.

use podpick_harness::client::{CHAT, chat, chat_body, post, send, streamed_chat, try_send, with_header};
use podpick_harness::{pods, pods_with};
use podpick_sim::{Fault, Options};
use serde_json::json;

use crate::*;

/// Waits until the samples that have each of a line's words add up to its number.
async fn until_sums(podpick: &Podpick, expected: &[(&str, std::ops::RangeInclusive<f64>)]) {
    eventually(async || {
        let page = send(podpick.admin, get("/metrics")).await.text();
        for (words, range) in expected {
            let samples = page
                .lines()
                .filter(|line| !line.starts_with('#') && words.split(' ').all(|word| line.contains(word)));
            let sum = samples
                .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
                .reduce(|a, b| a + b);
            if sum.is_none_or(|sum| !range.contains(&sum)) {
                return Err(format!("{words} adds up to {sum:?} in {page}"));
            }
        }
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn open_requests_their_tokens_and_saturation_have_the_epps_names_and_labels() {
    let pods = pods(2);
    let mut pools = pool_of(&pods);
    pools["pools"][0]["objectives"] = json!({"chat": 10});
    let podpick = podpick().pools(pools).run(WORKERS).await;
    podpick.send(chat("first", 1)).await.ok();
    for pod in &pods {
        pod.set_fault(Fault::NoTokens);
    }
    let of_red = |topic| with_header(streamed_chat(topic, 4), "x-llm-d-inference-fairness-id", "red");
    let requests =
        [with_header(of_red("a"), "x-llm-d-inference-objective", "chat"), of_red("b"), streamed_chat("c", 4)];
    let clients: tokio::task::JoinSet<_> =
        requests.into_iter().map(|one| try_send(podpick.address, one)).collect();
    pods[0].set_extra_load(15, 0);
    let open = [
        (r#"llm_d_epp_inflight_requests{ producer_name="inflight-load-producer" endpoint_name="#, 3.0..=3.0),
        (r#"llm_d_epp_inflight_requests{ fairness_id="red" priority="10""#, 1.0..=1.0),
        (r#"llm_d_epp_inflight_tokens{ fairness_id="red""#, 100.0..=300.0),
        (r#"llm_d_epp_request_running{ model_name="sim" fairness_id="default-flow" priority="0""#, 1.0..=1.0),
        (r#"llm_d_epp_flow_control_pool_saturation{inference_pool="llama" stage="effective""#, 1.5..=1.5),
    ];
    until_sums(&podpick, &open).await;
    drop(clients);
    let idle = ["inflight_requests{", "inflight_tokens{", "request_running{"].map(|name| (name, 0.0..=0.0));
    until_sums(&podpick, &idle).await;
}

#[tokio::test]
async fn a_pods_responses_and_pace_are_counted_for_generations_alone() {
    let pods = pods_with(1, Options { time_scale: 1.0, ..Options::default() });
    let podpick = run(&pods).await;
    for path in ["/v1/models", "/health"] {
        podpick.send(get(path)).await.ok();
    }
    podpick.send(streamed_chat("otters", 100)).await.ok();
    for status in [400, 404, 500] {
        pods[0].set_fault(Fault::Status(status));
        assert_eq!(podpick.send(chat(status, 1)).await.status, status);
    }
    let expected = [
        (r#"podpick_responses_total{ class="2xx""#, 1.0..=1.0),
        (r#"podpick_responses_total{ class="4xx""#, 2.0..=2.0),
        (r#"podpick_responses_total{ class="5xx""#, 1.0..=1.0),
        ("podpick_first_token_seconds_count{", 1.0..=1.0),
        ("podpick_output_token_seconds_count{", 1.0..=1.0),
        // The simulated engine takes 7 ms over a step.
        ("podpick_output_token_seconds_sum{", 0.001..=0.5),
    ];
    until_sums(&podpick, &expected).await;
}

#[tokio::test]
async fn durations_and_tokens_have_the_epps_histograms_by_model_tenant_and_priority() {
    let pods = pods_with(1, Options { time_scale: 1.0, ..Options::default() });
    let mut pools = pool_of(&pods);
    pools["pools"][0]["objectives"] = json!({"chat": 10});
    let podpick = podpick().pools(pools).config("flowControl: {}").run(1).await;
    let mut body = chat_body("otters", 1);
    (body["stream"], body["stream_options"], body["max_tokens"]) =
        (json!(true), json!({"include_usage": true}), json!(40));
    let request = with_header(post(CHAT, body.to_string()), "x-llm-d-inference-fairness-id", "red");
    podpick.send(with_header(request, "x-llm-d-inference-objective", "chat")).await.ok();
    let prompt =
        podpick.until(|status| status.total("outputTokens") == 40).await.total("promptTokens") as f64;
    let expected = [
        (
            r#"llm_d_epp_request_duration_seconds_sum{ target_model_name="sim" fairness_id="red" priority="10""#,
            0.1..=40.0,
        ),
        (r#"inference_objective_request_duration_seconds_count{ model_name="sim""#, 1.0..=1.0),
        ("llm_d_epp_request_input_tokens_sum{", prompt..=prompt),
        ("inference_objective_output_tokens_sum{", 40.0..=40.0),
        (r#"llm_d_epp_request_output_tokens_bucket{ le="16.0""#, 0.0..=0.0),
        (r#"llm_d_epp_request_output_tokens_bucket{ le="64.0""#, 1.0..=1.0),
        ("llm_d_epp_request_cached_tokens_count{", 1.0..=1.0),
        ("llm_d_epp_request_ntpot_seconds_sum{", 0.001..=1.0),
        ("llm_d_epp_request_streaming_tpot_seconds_sum{", 0.001..=1.0),
        (
            r#"llm_d_epp_flow_control_request_queue_duration_seconds_count{ inference_pool="llama" outcome="Dispatched""#,
            1.0..=1.0,
        ),
    ];
    until_sums(&podpick, &expected).await;
}

#[tokio::test]
async fn the_queue_of_a_pool_without_pods_is_counted_by_model_and_so_is_a_wait_in_vain() {
    let podpick = podpick().pools(pool_of(&[])).config("flowControl: {}").run(1).await;
    let clients: tokio::task::JoinSet<_> =
        (0..3).map(|topic| try_send(podpick.address, chat(topic, 1))).collect();
    let of_model =
        r#"llm_d_epp_flow_control_queue_size{ model_name="sim" fairness_id="default-flow" priority="0""#;
    until_sums(&podpick, &[(of_model, 3.0..=3.0), ("llm_d_epp_flow_control_queue_size{", 3.0..=3.0)]).await;
    drop(clients);
    let hasty = crate::podpick().pools(pool_of(&[])).config("flowControl: {timeoutMs: 200}").run(1).await;
    assert_eq!(hasty.send(chat("otters", 1)).await.status, 503);
    let expired = r#"llm_d_epp_flow_control_request_queue_duration_seconds_sum{ outcome="EvictedTTL""#;
    until_sums(&hasty, &[(expired, 0.2..=0.2), ("llm_d_epp_flow_control_queue_size{", 0.0..=0.0)]).await;
}

#[tokio::test]
async fn a_request_stays_in_the_gauges_when_its_pod_leaves_the_pool() {
    let pods = pods_with(2, Options { time_scale: 1.0, ..Options::default() });
    let podpick = podpick().pools(pool_of(&pods[..1])).run(1).await;
    let client = tokio::spawn(try_send(podpick.address, streamed_chat("otters", 100_000)));
    podpick.until(|status| status.total("inFlight") == 1).await;
    podpick.write("pools.yaml", pool_of(&pods[1..]));
    let departed = r#"llm_d_epp_inflight_requests{ endpoint_name="departed""#;
    until_sums(&podpick, &[(departed, 1.0..=1.0), ("llm_d_epp_request_running{", 1.0..=1.0)]).await;
    client.abort();
    until_sums(&podpick, &[("llm_d_epp_inflight_requests{", 0.0..=0.0)]).await;
}
