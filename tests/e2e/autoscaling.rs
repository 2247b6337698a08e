//! The gauges that llm-d's autoscalers read, and the counts of each pod's responses.

use podpick_harness::client::{chat, send, streamed_chat, try_send, with_header};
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
