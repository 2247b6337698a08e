//! Ollama's own API, its names for models, and its loading on demand.

use podpick_harness::client::{chat_body, post, send};
use podpick_harness::pods_with;
use podpick_sim::{Flavor, Options};
use serde_json::{Value, json};

use crate::*;

fn ollamas(count: usize, model: &str) -> Vec<Pod> {
    pods_with(count, Options { flavor: Flavor::Ollama, model: Some(model.into()), ..Options::default() })
}

async fn run_until_known(pools: Value) -> Podpick {
    let podpick = podpick().pools(pools).run(WORKERS).await;
    let status = podpick.until(|status| status.endpoints().all(|pod| pod["engine"] == "ollama")).await;
    assert!(status.endpoints().all(|pod| pod["scrapeError"].is_null()), "{status:?}");
    podpick
}

async fn until_tags(podpick: &Podpick, names: Value) {
    eventually(async || {
        let list = podpick.send(get("/api/tags")).await.ok();
        let listed =
            Value::from_iter(list.json()["models"].as_array().unwrap().iter().map(|tag| tag["name"].clone()));
        if listed == names { Ok(()) } else { Err(list.text()) }
    })
    .await;
}

fn native_chat(model: &str, topic: usize, turns: usize) -> http::Request<podpick_harness::client::Body> {
    post("/api/chat", json!({"model": model, "messages": chat_body(topic, turns)["messages"]}).to_string())
}

#[tokio::test]
async fn conversations_on_its_own_api_keep_their_server_and_are_counted() {
    let pods = ollamas(2, "chat:latest");
    for pod in &pods {
        send(pod.address(), native_chat("chat", 99, 1)).await.ok();
    }
    let loading: u64 = pods.iter().map(|pod| pod.prompt_tokens().0).sum();
    let podpick = run_until_known(pool_of(&pods)).await;
    for topic in 0..5 {
        let home = podpick.send(native_chat("chat", topic, 3)).await.ok().pod();
        for turns in 4..7 {
            assert_eq!(podpick.send(native_chat("chat", topic, turns)).await.ok().pod(), home);
        }
    }
    for (path, key) in [("/api/generate", "prompt"), ("/api/embed", "input")] {
        podpick.send(post(path, json!({"model": "chat", key: "Count the otters."}).to_string())).await.ok();
    }
    let prompt = pods.iter().map(|pod| pod.prompt_tokens().0).sum::<u64>() - loading;
    let totals = ["promptTokens", "outputTokens", "firstTokens", "failed"];
    podpick.until(|status| totals.map(|field| status.total(field)) == [prompt, 21 * 4, 22, 0]).await;
}

#[tokio::test]
async fn all_servers_models_are_listed_and_found_without_their_default_tag_in_one_pool_or_many() {
    let (chats, minis) = (ollamas(2, "chat:latest"), ollamas(1, "mini:latest"));
    let many = json!({"pools": [
        {"name": "a", "endpoints": addresses(&chats)},
        {"name": "b", "endpoints": addresses(&minis), "models": ["mini:latest"]},
    ]});
    for pools in [pool_of(chats.iter().chain(&minis)), many] {
        let podpick = run_until_known(pools).await;
        until_tags(&podpick, json!(["chat:latest", "mini:latest"])).await;
        for topic in 0..6 {
            assert_eq!(podpick.send(native_chat("mini", topic, 1)).await.ok().pod(), minis[0].address());
        }
        for show in
            [r#"{"model": "", "name": "mini"}"#, r#"{"model": "mini", "name": ""}"#, r#"{"name": "mini"}"#]
        {
            assert_eq!(podpick.send(post("/api/show", show)).await.ok().pod(), minis[0].address());
        }
        assert_eq!(podpick.send(get("/v1/models")).await.ok().json()["data"].as_array().unwrap().len(), 2);
    }
    assert!(chats.iter().all(|pod| pod.prompt_tokens().0 == 0));
    let podpick = run_until_known(pool_of(chats.iter().chain(&minis))).await;
    podpick.until(|status| status.pool("llama")["warnings"] == json!([])).await;
}

#[tokio::test]
async fn a_name_without_its_default_tag_is_found_before_the_server_is_known_to_be_ollama() {
    let (chats, minis) = (ollamas(1, "chat:latest"), ollamas(1, "mini:latest"));
    // The second heartbeat, which would read the tags, comes after the test.
    let podpick = podpick().args(["--scrape-interval", "1m"]);
    let podpick = podpick.pools(pool_of(chats.iter().chain(&minis))).run(WORKERS).await;
    eventually(async || {
        let body = json!({"model": "mini", "messages": []}).to_string();
        let explanation = send(podpick.admin, post("/explain?path=/api/chat", body)).await.text();
        if explanation.matches("does not serve the model").count() == 1 { Ok(()) } else { Err(explanation) }
    })
    .await;
    assert_eq!(podpick.send(native_chat("mini", 0, 1)).await.ok().pod(), minis[0].address());
}

#[tokio::test]
async fn a_server_that_has_the_model_in_memory_is_preferred() {
    let pods = ollamas(3, "chat:latest");
    send(pods[1].address(), native_chat("chat", 99, 1)).await.ok();
    let podpick = run_until_known(pool_of(&pods)).await;
    eventually(async || {
        let body = json!({"model": "chat", "messages": []}).to_string();
        let explanation = send(podpick.admin, post("/explain?path=/api/chat", body)).await.json();
        // The gateway may hear of each server at another time.
        let notes = Value::from_iter(
            explanation["pods"].as_array().into_iter().flatten().map(|pod| pod["note"].clone()),
        );
        if notes == json!(["", "would have to load the model", "would have to load the model"]) {
            Ok(())
        } else {
            Err(explanation.to_string())
        }
    })
    .await;
    for topic in 0..6 {
        assert_eq!(podpick.send(native_chat("chat", topic, 1)).await.ok().pod(), pods[1].address());
    }
}
