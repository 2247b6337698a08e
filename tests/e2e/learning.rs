//! What podpick learns of pods: their models, their speed, and what their cache really has.

use podpick_harness::client::{CHAT, chat, chat_body, post, send};
use podpick_harness::{free_address, pods, pods_with};
use podpick_sim::{Fault, Flavor, Options};
use serde_json::{Value, json};

use crate::*;

fn serving(model: &str) -> Pod {
    Pod::start(Options { listen: free_address(), model: Some(model.into()), ..Options::default() }).unwrap()
}

fn for_model(model: &str, topic: usize) -> http::Request<podpick_harness::client::Body> {
    let mut body = chat_body(topic, 1);
    body["model"] = json!(model);
    post(CHAT, body.to_string())
}

async fn until_models(podpick: &Podpick, expected: &[&str]) {
    eventually(async || {
        let list = podpick.send(get("/v1/models")).await.json();
        let ids: Vec<_> = list["data"].as_array().into_iter().flatten().map(|card| &card["id"]).collect();
        if json!(ids) == json!(expected) { Ok(()) } else { Err(list.to_string()) }
    })
    .await;
}

#[tokio::test]
async fn requests_go_to_the_pods_that_serve_their_model_or_adapter_and_the_list_is_the_union() {
    let pods = ["llama", "qwen", "qwen"].map(serving);
    let podpick = run(&pods).await;
    until_models(&podpick, &["llama", "qwen"]).await;
    let version = podpick.status().await.0["version"].clone();
    pods[2].load_adapter("sql");
    until_models(&podpick, &["llama", "qwen", "sql"]).await;
    for topic in 0..12 {
        assert_eq!(podpick.send(for_model("llama", topic)).await.ok().pod(), pods[0].address());
        assert_ne!(podpick.send(for_model("qwen", topic)).await.ok().pod(), pods[0].address());
        assert_eq!(podpick.send(for_model("sql", topic)).await.ok().pod(), pods[2].address());
    }
    assert_eq!(podpick.send(for_model("gpt", 0)).await.status, 404);
    let status = podpick.status().await;
    assert_eq!(
        (&status.0["version"], &status.endpoint(pods[2].address())["adapters"]),
        (&version, &json!(["sql"]))
    );
    assert!(status.pool("llama")["warnings"].to_string().contains("serve different models"));
}

#[tokio::test]
async fn pools_that_list_no_models_get_those_that_their_pods_serve() {
    let pods = ["llama", "qwen"].map(serving);
    let pool = |name, pod: &Pod| json!({"name": name, "endpoints": [pod.address()]});
    let podpick =
        podpick().pools(json!({"pools": [pool("a", &pods[0]), pool("b", &pods[1])]})).run(WORKERS).await;
    until_models(&podpick, &["llama", "qwen"]).await;
    assert_eq!(podpick.send(for_model("qwen", 0)).await.ok().pod(), pods[1].address());
    assert_eq!(podpick.send(for_model("qwen:sql", 0)).await.pod(), pods[1].address());
}

#[tokio::test]
async fn without_a_model_list_the_404s_show_which_pod_lacks_a_model() {
    let pods = ["llama", "qwen"].map(serving);
    for pod in &pods {
        pod.set_fault(Fault::WrongKey);
    }
    let podpick = run_unscraped(&pods).await;
    for pod in &pods {
        pod.set_fault(Fault::None);
    }
    let mut refused = 0;
    for topic in 0..100 {
        refused += usize::from(podpick.send(for_model("qwen", topic)).await.status == 404);
    }
    assert!(refused <= 10, "{refused} of 100 requests got 404");
    let status = podpick.until(|status| status.endpoint(pods[0].address())["state"] == "refusing").await;
    assert_eq!(status.endpoint(pods[0].address())["reason"], "answered 404 for qwen");
}

#[tokio::test]
async fn speed_is_learned_from_one_burst_and_starts_from_the_pools_setting() {
    // Twenty times slower than the model engine's 35,700 tokens a second.
    let pods = pods_with(2, Options { time_scale: 20.0, ..Options::default() });
    let config = json!({"pools": {"llama": {"prefillTokensPerSecond": 10}}});
    let podpick = podpick().pools(pool_of(&pods)).config(config).run(WORKERS).await;
    let cost = async || explain(&podpick, chat_body("unseen", 9)).await[0]["cost"].as_f64().unwrap();
    assert!(cost().await > 100.0);
    let streams = (0..40).map(|topic| {
        let mut body = chat_body(topic, 5);
        body["stream"] = json!(true);
        podpick.send(post(CHAT, body.to_string()))
    });
    futures::future::join_all(streams).await;
    let is_learned = |pod: &Value| {
        let speed = |name| pod[name].as_f64().unwrap_or(0.0);
        (600.0..3600.0).contains(&speed("prefillTokensPerSecond")) && speed("outputTokensPerSecond") > 0.0
    };
    podpick.until(|status| status.endpoints().all(is_learned)).await;
    assert!(cost().await < 10.0);
}

async fn explain(podpick: &Podpick, body: Value) -> Value {
    eventually(async || {
        let reply = send(podpick.admin, post("/explain", body.to_string())).await;
        if reply.status == 200 { Ok(reply.json()["pods"].take()) } else { Err(reply.text()) }
    })
    .await
}

#[tokio::test]
async fn long_prompts_go_to_the_pods_whose_model_list_shows_room_for_them() {
    let start = |context_tokens| pods_with(2, Options { context_tokens, ..Options::default() });
    let pods: Vec<_> = [Some(2048), Some(32_768)].into_iter().flat_map(start).collect();
    let podpick = run(&pods).await;
    let long = |topic: usize| json!({"model": "sim", "max_tokens": 1, "messages": [{"role": "user", "content": format!("{topic:03} ").repeat(4000)}]});
    eventually(async || {
        let rows = explain(&podpick, long(0)).await;
        let too_small =
            rows.as_array().unwrap().iter().filter(|row| row["note"] == "has too small a context");
        if too_small.count() == 2 { Ok(()) } else { Err(rows.to_string()) }
    })
    .await;
    for topic in 0..12 {
        podpick.send(chat(topic, 1)).await.ok();
        podpick.send(post(CHAT, long(topic).to_string())).await.ok();
    }
    assert!(pods.iter().all(|pod| pod.served() > 0));
    assert_eq!(send(pods[0].address(), post(CHAT, long(0).to_string())).await.status, 400);
}

#[tokio::test]
async fn sglang_is_read_at_its_cheap_page_where_that_can_be_had() {
    let start =
        |loads| pods_with(1, Options { flavor: Flavor::Sglang { loads }, ..Options::default() }).remove(0);
    let pods = [true, false].map(start);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    for waiting in 1..4 {
        for pod in &pods {
            pod.set_extra_load(waiting, 1);
        }
        controller.until(|status| status.endpoints().all(|pod| pod["load"]["waiting"] == waiting)).await;
    }
    assert_eq!([pods[0].probes("/metrics"), pods[1].probes("/v1/loads")], [1, 1]);
    assert!(pods.iter().all(|pod| pod.probes("/health") == 0), "SGLang's /health may generate");
}

#[tokio::test]
async fn scrapes_adapt_to_traffic_and_to_a_slow_page_unless_the_interval_is_set() {
    let pods = pods(3);
    pods[1].set_extra_load(0, 1);
    pods[2].set_fault(Fault::SlowMetrics(150));
    let adaptive = podpick().pools(pool_of(&pods)).controller().await;
    adaptive
        .until(|status| matches!(status.each("scrapeIntervalMs")[..], [(1000..), 250..1000, (15_000..)]))
        .await;
    let fixed = podpick().pools(pool_of(&pods)).args(["--scrape-interval=70ms"]).controller().await;
    fixed.until(|status| status.each("scrapeIntervalMs") == [70; 3]).await;
}
