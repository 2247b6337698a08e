//! Pods are judged by what they deliver.

use std::time::Duration;

use podpick_harness::client::{CHAT, chat, chat_body, post, streamed_chat, with_header};
use podpick_harness::{pods, pods_with, situations};
use podpick_sim::{Fault, Options};
use serde_json::json;

use crate::*;

#[tokio::test]
async fn a_pod_that_answers_200_and_then_an_error_is_failing_until_it_recovers() {
    situations::error_events(podpick()).await;
}

#[tokio::test]
async fn a_pod_whose_streams_break_is_avoided_until_it_recovers() {
    situations::broken_streams(podpick()).await;
}

#[tokio::test]
async fn a_pod_with_another_api_key_is_avoided_and_status_names_the_code() {
    situations::wrong_key(podpick()).await;
}

#[tokio::test]
async fn a_pod_that_gives_no_token_is_avoided_and_fails_no_request() {
    situations::no_tokens(podpick()).await;
}

#[tokio::test]
async fn a_slow_metrics_page_costs_a_pod_nothing_but_its_numbers() {
    situations::slow_pages(podpick()).await;
}

#[tokio::test]
async fn pods_that_are_loading_get_no_request() {
    situations::loading(podpick()).await;
}

#[tokio::test]
async fn a_pod_that_is_asleep_gets_no_request() {
    situations::asleep(podpick()).await;
}

#[tokio::test]
async fn no_request_fails_when_most_pods_die_together() {
    situations::mass_death(podpick()).await;
}

#[tokio::test]
async fn requests_that_fail_on_any_pod_cost_other_clients_nothing() {
    situations::poison(podpick()).await;
}

#[tokio::test]
async fn engines_that_answer_503_are_full_and_not_sick() {
    situations::full_queues(podpick()).await;
}

#[tokio::test]
async fn gauges_that_an_idle_engine_keeps_hold_no_request() {
    situations::held_gauges(podpick()).await;
}

#[tokio::test]
async fn status_says_when_no_pod_is_usable() {
    situations::all_refuse(podpick()).await;
}

#[tokio::test]
async fn errors_inside_a_200_count_on_every_api_and_model_lists_do_not_clear_them() {
    let pods = pods(2);
    let podpick = run(&pods).await;
    pods[0].set_fault(Fault::ErrorEvent(500));
    for (round, path) in ["/v1/messages", "/v1/responses", "/v1/completions"].into_iter().enumerate() {
        let mut topic = 0;
        eventually(async || {
            topic += 1;
            let text = format!("{path} {topic}");
            let body = json!({"stream": true, "input": text, "prompt": text, "messages": [text]});
            podpick.send(post(path, body.to_string())).await.ok();
            podpick.send(get("/v1/models")).await.ok();
            let failed = podpick.status().await.each("failed");
            if failed[0] > round as u64 { Ok(()) } else { Err(format!("{path} failed {failed:?} times")) }
        })
        .await;
    }
    podpick.until(|status| status.endpoint(pods[0].address())["state"] == "failing").await;
}

#[tokio::test]
async fn a_client_with_a_wrong_key_or_a_bad_request_condemns_no_pod() {
    let pods = pods(3);
    let podpick = run(&pods).await;
    for topic in 0..30 {
        assert_eq!(podpick.send(post(CHAT, format!("{{{topic}"))).await.status, 400);
        podpick.send(chat("steady", 1)).await.ok();
    }
    for pod in &pods {
        pod.set_fault(Fault::WrongKey);
    }
    for topic in 0..30 {
        assert_eq!(podpick.send(with_header(chat(topic, 1), "authorization", "Bearer x")).await.status, 401);
    }
    let status = podpick.until(|status| status.total("served") == 90).await;
    assert!(status.endpoints().all(|pod| pod["failing"] == false), "{status:?}");
}

#[tokio::test]
async fn a_long_honest_prefill_is_no_stall_even_if_its_client_leaves() {
    let pods = pods_with(2, Options { time_scale: 1.0, ..Options::default() });
    let podpick = run(&pods).await;
    podpick.send(streamed_chat("short", 4)).await.ok();
    for topic in 0..3 {
        // About twelve seconds of prefill.
        let mut body = chat_body(format!("{topic} ").repeat(25_000), 1);
        body["stream"] = json!(true);
        let reply = podpick.send(post(CHAT, body.to_string()));
        assert!(tokio::time::timeout(Duration::from_millis(1500), reply).await.is_err());
    }
    let status = podpick.until(|status| status.total("inFlight") == 0).await;
    assert!(status.total("failed") == 0 && status.endpoints().all(|pod| pod["state"] == "ok"), "{status:?}");
}
