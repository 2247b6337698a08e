//! Caches that go on beyond the GPU, the order of a prompt's parts, and the policy that ignores all that.

use podpick_harness::client::{Body, CHAT, chat, post};
use podpick_harness::{pods, pods_with};
use podpick_sim::engine::Shape;
use podpick_sim::{Flavor, Options};
use serde_json::{Value, json};

use crate::*;

const CONVERSATIONS: usize = 40;
const GPU_TOKENS: usize = 20_000;
const HOST_TOKENS: usize = 400_000;

/// A conversation of about 5,000 tokens. Ten of them are too many for one GPU.
fn long_chat(number: usize, turns: usize) -> http::Request<Body> {
    let mut messages = vec![json!({"role": "user", "content": format!("{number:03} ").repeat(5000)})];
    for turn in 1..turns {
        messages.push(json!({"role": "assistant", "content": " sim"}));
        messages.push(json!({"role": "user", "content": format!("Go on, part {turn}.")}));
    }
    post(CHAT, json!({"model": "sim", "messages": messages, "max_tokens": 1}).to_string())
}

/// How many conversations keep their pod for a second turn, on four pods with a host tier.
async fn kept_follow_ups(flavor: Flavor, config: Value) -> usize {
    let shape = Shape { blocks: GPU_TOKENS / 16, host_blocks: HOST_TOKENS / 16, ..Shape::DEFAULT };
    let pods = pods_with(4, Options { shape, flavor, ..Options::default() });
    let podpick = podpick().pools(pool_of(&pods)).config(config).run(WORKERS).await;
    podpick.until(|status| status.endpoints().all(|pod| pod["load"]["capacityTokens"] == GPU_TOKENS)).await;
    let mut homes = Vec::new();
    for number in 0..CONVERSATIONS {
        homes.push(podpick.send(long_chat(number, 1)).await.ok().pod());
    }
    let mut kept = 0;
    // A stride that is prime to the number of pods, so that taking turns keeps no more than chance would.
    for number in (0..CONVERSATIONS).map(|place| place * 7 % CONVERSATIONS) {
        kept += usize::from(podpick.send(long_chat(number, 2)).await.ok().pod() == homes[number]);
    }
    kept
}

#[tokio::test]
async fn conversations_return_to_a_host_tier_whose_size_is_in_the_metrics_or_a_setting() {
    assert_eq!(kept_follow_ups(Flavor::Sglang { loads: false }, json!({})).await, CONVERSATIONS);
    assert_eq!(kept_follow_ups(Flavor::Vllm, json!({"offloadTokens": HOST_TOKENS})).await, CONVERSATIONS);
}

#[tokio::test]
async fn a_host_tier_that_nothing_tells_of_is_learned() {
    let kept = kept_follow_ups(Flavor::Vllm, json!({})).await;
    assert!(kept >= CONVERSATIONS * 3 / 4, "{kept} conversations kept their pod");
}

/// All have the same long list of tools, and a system prompt of their own.
fn with_tools(number: usize) -> http::Request<Body> {
    let tool = json!({"name": "search", "description": "It finds things. ".repeat(400)});
    let messages = json!([
        {"role": "system", "content": format!("You work for customer {number}. ").repeat(10)},
        {"role": "user", "content": "Hello"},
    ]);
    let tools = [json!({"type": "function", "function": tool})];
    post(CHAT, json!({"model": "sim", "tools": tools, "messages": messages, "max_tokens": 1}).to_string())
}

#[tokio::test]
async fn status_warns_of_a_wrong_prompt_order_and_the_pools_setting_corrects_it() {
    for (order, is_wrong) in [("toolsFirst", true), ("systemFirst", false)] {
        let pods = pods_with(1, Options { system_first: true, ..Options::default() });
        let mut pools = pool_of(&pods);
        pools["pools"][0]["routing"] = json!({"promptOrder": order});
        let podpick = podpick().pools(pools).run(WORKERS).await;
        for number in 0..20 {
            podpick.send(with_tools(number)).await.ok();
        }
        let status = podpick.until(|status| status.total("outputTokens") == 20).await;
        assert_eq!(status.total("predictedCachedTokens") > 20_000, is_wrong, "{status:?}");
        assert_eq!(status.pool("llama")["warnings"].to_string().contains("promptOrder"), is_wrong);
    }
}

#[tokio::test]
async fn round_robin_gives_each_pod_a_turn_whatever_its_cache_and_load() {
    let pods = pods(3);
    pods[0].set_extra_load(3, 50);
    let podpick = podpick().pools(pool_of(&pods)).config("policy: round-robin").run(WORKERS).await;
    podpick.until(|status| status.endpoints().all(|pod| pod["load"].is_object())).await;
    for turns in 1..=12 {
        podpick.send(chat("one topic", turns)).await.ok();
    }
    assert_eq!(pods.iter().map(Pod::served).collect::<Vec<_>>(), [4, 4, 4]);
}
