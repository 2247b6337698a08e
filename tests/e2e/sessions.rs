//! Session admission: agents whose contexts outgrow the pods' caches.

use podpick_harness::client::{Body, CHAT, chat, post, send};
use podpick_harness::podpick::Status;
use podpick_harness::pods_with;
use podpick_sim::Options;
use podpick_sim::engine::Shape;
use serde_json::{Value, json};

use crate::*;

/// A pod with room for three agents.
fn small_pod() -> Vec<Pod> {
    pods_with(1, Options { shape: Shape { blocks: 1280, ..Shape::DEFAULT }, ..Options::default() })
}

/// A turn of an agent whose context is about 5,000 tokens.
fn turn(agent: usize, turns: usize) -> http::Request<Body> {
    let mut messages = vec![json!({"role": "user", "content": format!("{agent:03} ").repeat(5000)})];
    for turn in 1..turns {
        messages.push(json!({"role": "assistant", "content": " sim"}));
        messages.push(json!({"role": "user", "content": format!("The output of tool {turn}.")}));
    }
    post(CHAT, json!({"model": "sim", "messages": messages, "max_tokens": 2}).to_string())
}

fn counts(status: &Status) -> [Option<u64>; 3] {
    ["live", "waiting", "displaced"].map(|name| status.pool("llama")["sessions"][name].as_u64())
}

async fn until_counts(podpick: &Podpick, expected: [u64; 3]) {
    podpick.until(|status| counts(status) == expected.map(Some)).await;
}

async fn until_capacity_is_known(podpick: &Podpick) {
    podpick.until(|status| status.pool("llama")["sessions"]["capacityTokens"] == 20_480).await;
}

fn with_admission(pods: &[Pod], max_wait_ms: u64) -> Value {
    let mut pools = pool_of(pods);
    let sessions = json!({"maxWaitMs": max_wait_ms, "idleMs": 600_000});
    // Sessions wait only for pods that could not keep up without their cache.
    pools["pools"][0]["routing"] =
        json!({"prefillTokensPerSecond": 10, "flowControl": {"sessions": sessions}});
    pools
}

#[tokio::test]
async fn a_new_agent_waits_at_another_gateway_while_the_live_ones_keep_their_cache() {
    let pods = small_pod();
    let controller = podpick().pools(with_admission(&pods, 600_000)).controller().await;
    let (_first_envoy, first) = controller.gateway(2, &[]).await;
    let (_second_envoy, second) = controller.gateway(2, &[]).await;
    until_capacity_is_known(&controller).await;
    // No session waits until one has come back.
    for agent in [0, 0, 1, 2] {
        send(first, turn(agent, 1)).await.ok();
    }
    until_counts(&controller, [3, 0, 0]).await;

    let newcomer = tokio::spawn(send(second, turn(3, 1)));
    until_counts(&controller, [3, 1, 0]).await;
    for agent in 0..3 {
        let usage = send(second, turn(agent, 2)).await.ok().json()["usage"].take();
        assert!(usage["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(4900), "{usage}");
    }
    send(second, chat("a short question", 1)).await.ok();
    assert_eq!(pods[0].received(), 8);
    assert!(controller.ask(&["status"]).ok().contains("sessions: 3 live, 1 waiting, 0 displaced"));
    let metrics = send(controller.admin, get("/metrics")).await.text();
    assert!(metrics.contains("podpick_sessions_waiting{pool=\"llama\"} 1\n"), "{metrics}");

    let more: Vec<_> = pods.into_iter().chain(small_pod()).collect();
    controller.write("pools.yaml", with_admission(&more, 600_000));
    newcomer.await.unwrap().ok();
    until_counts(&controller, [4, 0, 0]).await;
}

#[tokio::test]
async fn at_the_bound_the_new_agent_is_served_and_the_oldest_is_displaced() {
    let pods = small_pod();
    let podpick = podpick().pools(with_admission(&pods, 1000)).run(WORKERS).await;
    until_capacity_is_known(&podpick).await;
    let queued = async || send(podpick.admin, get("/metrics")).await.text();
    for agent in [0, 0, 1, 2, 3] {
        podpick.send(turn(agent, 1)).await.ok();
    }
    until_counts(&podpick, [3, 0, 1]).await;
    assert!(queued().await.contains("podpick_queued_total{pool=\"llama\"} 1\n"));
    podpick.send(turn(1, 2)).await.ok();
    podpick.send(turn(0, 2)).await.ok();
    podpick.until(|status| status.total("served") == 7).await;
    assert!(queued().await.contains("podpick_queued_total{pool=\"llama\"} 2\n"));
}

#[tokio::test]
async fn status_names_the_setting_when_agents_evict_each_other() {
    let pods = small_pod();
    let podpick = run(&pods).await;
    until_capacity_is_known(&podpick).await;
    for turns in 1..3 {
        for agent in 0..6 {
            podpick.send(turn(agent, turns)).await.ok();
        }
    }
    podpick
        .until(|status| status.pool("llama")["warnings"].to_string().contains("flowControl.sessions"))
        .await;
}
