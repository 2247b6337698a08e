//! Model rewrites, several pools behind one address, and LoRA adapters.

use std::collections::BTreeSet;

use podpick_harness::client::{CHAT, chat_body, post, with_header};
use podpick_harness::pods;
use podpick_sim::Fault;
use serde_json::json;

use crate::*;

fn for_model(model: &str, topic: impl std::fmt::Display) -> http::Request<podpick_harness::client::Body> {
    let mut body = chat_body(topic, 1);
    body["model"] = json!(model);
    post(CHAT, body.to_string())
}

#[tokio::test]
async fn a_rewrite_changes_only_the_models_bytes_and_the_client_gets_its_own_name_back() {
    let pods = pods(1);
    let mut pools = pool_of(&pods);
    pools["pools"][0]["rewrites"] = json!([
        {"matches": [{"model": {"value": "llama"}}], "targets": [{"modelRewrite": "llama-3-8b"}]},
        {"matches": [{"model": {"type": "Exact", "value": "split"}}], "targets": [{"modelRewrite": "a", "weight": 1}, {"modelRewrite": "b", "weight": 1}]},
    ]);
    let podpick = podpick().pools(pools).config("trustClients: true").run(WORKERS).await;
    let padding: String = (0..200_000).map(|n| format!("{n},")).collect();
    for (path, stream) in [(CHAT, false), (CHAT, true), ("/v1/messages", true), ("/v1/responses", true)] {
        for (before, after) in [("", ""), (&*padding, ""), (&*padding, &*padding)] {
            let body = |model| {
                format!(
                    r#"{{ "user": "{before}", "n":1.0e0, "model" : "{model}","stream":{stream}, "x": "{after}"}}"#
                )
            };
            let reply = podpick
                .send(with_header(post(path, body("ll\\u0061ma")), "accept-encoding", "gzip"))
                .await
                .ok()
                .text();
            assert!(reply.contains(r#""model":"llama""#) && !reply.contains("llama-3-8b"), "{reply}");
            let seen = pods[0].last_request().unwrap();
            assert!(seen.body == body("llama-3-8b") && !seen.headers.contains_key("accept-encoding"));
            assert_eq!(seen.headers["content-length"], seen.body.len().to_string());
        }
    }

    let sent_as = async |model, header| {
        let reply =
            podpick.send(with_header(for_model(model, 1), "x-gateway-model-name-rewrite", header)).await.ok();
        assert_eq!(reply.json()["model"], model);
        serde_json::from_slice::<serde_json::Value>(&pods[0].last_request().unwrap().body).unwrap()["model"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert_eq!(
        [sent_as("other", "by \"header").await, sent_as("llama", "loses").await],
        ["by \"header", "llama-3-8b"]
    );
    let mut drawn = BTreeSet::new();
    for _ in 0..40 {
        drawn.insert(sent_as("split", "").await);
    }
    assert_eq!(Vec::from_iter(drawn), ["a", "b"]);
}

#[tokio::test]
async fn several_pools_share_an_address_by_model() {
    let pods = pods(2);
    let rewrites =
        json!([{"matches": [{"model": {"value": "small"}}], "targets": [{"modelRewrite": "qwen"}]}]);
    let pools = json!({"pools": [
        {"name": "a", "models": ["llama", "org/llama"], "endpoints": [pods[0].address()]},
        {"name": "b", "models": ["qwen"], "endpoints": [pods[1].address()], "rewrites": rewrites},
    ]});
    let podpick = podpick().pools(pools).run(WORKERS).await;
    for (model, pod) in [("llama", 0), ("qwen", 1), ("org/llama", 0), ("small", 1)] {
        assert_eq!(podpick.send(for_model(model, 1)).await.ok().pod(), pods[pod].address());
        assert_eq!(podpick.send(get(&format!("/v1/models/{model}"))).await.pod(), pods[pod].address());
    }
    let list = podpick.send(get("/v1/models")).await.ok().json();
    let ids: Vec<_> =
        list["data"].as_array().unwrap().iter().map(|model| model["id"].as_str().unwrap()).collect();
    assert_eq!(ids, ["llama", "org/llama", "qwen", "small"]);
    let refused = podpick.send(for_model("gpt\"\n", 1)).await;
    assert_eq!(
        (refused.status, &refused.json()["error"]["message"]),
        (
            404,
            &json!(
                "podpick: no pool serves the model `gpt\"\n` to this client. It may use: llama, org/llama, qwen, small"
            )
        )
    );
}

#[tokio::test]
async fn a_request_for_an_adapter_goes_to_the_pod_that_has_it_and_then_to_one_with_room() {
    let pods = pods(3);
    for (pod, adapters) in pods.iter().zip(["a,b", "a", "c, sql"]) {
        let info = |adapters, time| {
            format!(
                "vllm:lora_requests_info{{max_lora=\"2\",running_lora_adapters=\"{adapters}\",waiting_lora_adapters=\"\"}} {time}\n"
            )
        };
        pod.set_fault(Fault::MetricsPage(format!(
            "vllm:num_requests_running{{model_name=\"sim\"}} 0\n{}{}",
            info(adapters, 2e9),
            info("sql", 1e9)
        )));
    }
    let podpick = run_unscraped(&pods).await;
    let expected = [2, 1, 0].map(|index| pods[index].address());
    let (mut topic, mut in_a_row) = (0, 0);
    eventually(async || {
        topic += 1;
        let list = list_seen_by(pod_at(&pods, podpick.send(for_model("sql", topic)).await.ok().pod()));
        in_a_row = if list == expected { in_a_row + 1 } else { 0 };
        if in_a_row == 6 { Ok(()) } else { Err(format!("the list is {list:?}")) }
    })
    .await;
}
