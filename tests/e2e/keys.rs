//! Client keys: who gets in, what each key allows, and whose requests they are.

use http::Request;
use podpick_harness::client::{
    Body, CHAT, Connection, chat, chat_body, post, send, streamed_chat, with_header,
};
use podpick_harness::{pods, pods_with};
use podpick_sim::Options;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::*;

/// An entry of `keys`, with these further members.
pub fn entry(team: &str, key: &str, mut more: Value) -> Value {
    more["team"] = team.into();
    more["sha256"] = format!("{:x}", Sha256::digest(key)).into();
    more
}

pub fn with_keys(mut file: Value, keys: impl IntoIterator<Item = Value>) -> Value {
    file["keys"] = keys.into_iter().collect();
    file
}

pub fn bearing(key: &str, request: Request<Body>) -> Request<Body> {
    with_header(request, "authorization", format!("Bearer {key}"))
}

pub fn chat_with(model: &str) -> Request<Body> {
    let mut body = chat_body("otters", 1);
    body["model"] = model.into();
    post(CHAT, body.to_string())
}

#[tokio::test]
async fn a_request_needs_a_key_in_either_header_and_no_server_sees_it() {
    let pods = pods(1);
    let podpick =
        podpick().pools(with_keys(pool_of(&pods), [entry("search", "right", json!({}))])).run(WORKERS).await;
    for request in
        [chat("otters", 1), bearing("wrong", chat("otters", 1)), get("/v1/models"), get("/v1/models/health")]
    {
        let reply = podpick.send(request).await;
        assert_eq!((reply.status, &reply.json()["error"]["code"]), (401, &json!("invalid_api_key")));
        assert_eq!(reply.header("www-authenticate"), Some("Bearer"));
    }
    let anthropic = podpick.send(post("/v1/messages", "{}")).await.json();
    assert_eq!([&anthropic["type"], &anthropic["error"]["type"]], ["error", "authentication_error"]);
    assert!(podpick.send(post("/api/chat", "{}")).await.json()["error"].is_string());
    assert_eq!(pods[0].received(), 0);

    let by_api_key = || with_header(chat("otters", 1), "x-api-key", "right");
    let in_lower_case = with_header(chat("otters", 1), "authorization", "bearer  right");
    for request in
        [bearing("right", chat("otters", 1)), by_api_key(), bearing("unused", by_api_key()), in_lower_case]
    {
        podpick.send(request).await.ok();
        let seen = format!("{:?}", pods[0].last_request().unwrap().headers);
        assert!(!seen.contains("right") && !seen.contains("unused"), "{seen}");
    }
    podpick.send(get("/health")).await.ok();
    podpick.until(|status| status.0["refused"]["invalid_api_key"] == 6).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_is_made_by_the_command_works_at_once_and_is_never_shown_again() {
    let pods = pods(1);
    let file = format!("# ours\npools:\n  - {{name: llama, endpoints: ['{}']}}\n", pods[0].address());
    let podpick = podpick().pools(file).args(["--access-log"]).run(WORKERS).await;
    let key = podpick.output(&["key", "--file=pools.yaml", "--team=search"]).ok().trim().to_owned();
    podpick.ask(&["wait"]).ok();
    assert_eq!(podpick.send(chat("otters", 1)).await.status, 401);
    let as_another_team = with_header(chat("otters", 1), "x-gateway-inference-fairness-id", "billing");
    let usage = podpick.send(bearing(&key, as_another_team)).await.ok().json()["usage"].take();

    let status = podpick.until(|status| status.0["teams"]["search"]["outputTokens"] == 4).await;
    assert_eq!(status.0["teams"]["search"]["promptTokens"], usage["prompt_tokens"]);
    let has_line =
        async || podpick.process.log().contains(r#""tenant":"search""#).then_some(()).ok_or("no line".into());
    eventually(has_line).await;
    let metrics = send(podpick.admin, get("/metrics")).await.text();
    assert!(metrics.contains("podpick_team_served_total{team=\"search\"} 1\n"), "{metrics}");
    let stored = std::fs::read_to_string(podpick.folder().join("pools.yaml")).unwrap();
    assert!(stored.starts_with("# ours\n"));
    for shown in [
        podpick.ask(&["status"]).ok(),
        podpick.ask(&["requests"]).ok(),
        metrics,
        podpick.process.log(),
        stored,
    ] {
        assert!(shown.contains("search") && !shown.contains(&key) && !shown.contains("billing"), "{shown}");
    }
    podpick.write("body.json", chat_body("otters", 1));
    podpick.ask(&["explain", "body.json"]).ok();
}

#[tokio::test]
async fn a_key_reaches_only_its_own_models_however_it_names_another() {
    let pods = pods(2);
    let pools = json!({"pools": [
        {"name": "open", "models": ["sim"], "aliases": {"coder": "sim"}, "endpoints": [pods[0].address()]},
        {"name": "closed", "models": ["secret"], "endpoints": [pods[1].address()]},
    ]});
    let keys = [entry("a", "some", json!({"models": ["coder"]})), entry("b", "all", json!({}))];
    let podpick = podpick().pools(with_keys(pools, keys)).run(WORKERS).await;
    podpick.send(bearing("some", chat_with("coder"))).await.ok();
    for (key, model, choices) in
        [("some", "secret", "coder"), ("some", "sim", "coder"), ("all", "typo", "coder, secret, sim")]
    {
        let reply = podpick.send(bearing(key, chat_with(model))).await;
        let message = reply.json()["error"]["message"].to_string();
        assert!(reply.status == 404 && message.ends_with(&format!("It may use: {choices}\"")), "{message}");
    }
    let listed = podpick.send(bearing("some", get("/v1/models"))).await.ok().json();
    assert_eq!((listed["data"].as_array().unwrap().len(), &listed["data"][0]["id"]), (1, &json!("coder")));
    assert!(!podpick.send(get("/health?model=typo")).await.text().contains("secret"));

    for (path, body) in [
        ("/api/chat", r#"{"model": "coder", "Model": "secret"}"#),
        ("/api/chat?model=coder", r#"{"model": "secret", "model": null}"#),
        ("/v1/completions?model=coder", r#"{"prompt": "otters"}"#),
        ("/v1/completions?model=coder", r#"{"model": "secret"}"#),
        ("/v1/completions", r#"{"model": "coder", "lora_path": "secret"}"#),
    ] {
        let reply = podpick.send(bearing("some", post(path, body))).await;
        assert!(matches!(reply.status, 400 | 404) && reply.text().contains("podpick: "), "{body}: {reply:?}");
    }
    for path in ["/models", "/api/ps"] {
        assert_eq!(podpick.send(bearing("some", get(path))).await.status, 400, "{path}");
    }
    assert_eq!([pods[0].received(), pods[1].received()], [1, 0]);
}

#[tokio::test]
async fn a_key_whose_model_no_pool_has_is_not_given_another_in_its_place() {
    let pods = pods(1);
    let file = with_keys(pool_of(&pods), [entry("a", "some", json!({"models": ["gone"]}))]);
    let podpick = podpick().pools(file).run(1).await;
    podpick.until(|status| status.endpoint(pods[0].address())["models"] == json!(["sim"])).await;
    podpick.ask(&["wait"]).ok();
    assert_eq!(podpick.send(bearing("some", chat_with("gone"))).await.status, 404);
    assert_eq!(pods[0].received(), 0);
}

#[tokio::test]
async fn the_last_key_can_be_taken_away_and_keys_come_once_the_config_allows_them() {
    let pods = pods(1);
    let podpick = podpick().pools(pool_of(&pods)).config("failureMode: FailOpen").run(1).await;
    let without_entries = format!("pools: {}\nkeys:\n", pool_of(&pods)["pools"]);
    podpick.write("pools.yaml", format!("{without_entries}- {}\n", entry("a", "last", json!({}))));
    assert!(podpick.ask(&["wait"]).error().contains("FailOpen"));
    podpick.write("config.json", "{}");
    eventually(async || match podpick.send(chat("otters", 1)).await.status {
        401 => Ok(()),
        status => Err(format!("a client without a key got {status}")),
    })
    .await;
    podpick.send(bearing("last", chat("otters", 1))).await.ok();
    podpick.write("pools.yaml", without_entries);
    podpick.ask(&["wait"]).ok();
    assert_eq!(podpick.send(bearing("last", chat("otters", 1))).await.status, 401);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_is_held_to_its_limits_and_gets_its_place_back_at_once() {
    let pods = pods_with(2, Options { time_scale: 0.1, ..Options::default() });
    let keys =
        [entry("a", "two", json!({"maxRequests": 2})), entry("a", "poor", json!({"tokensPerMinute": 10}))];
    let podpick = podpick().pools(with_keys(pool_of(&pods), keys)).run(WORKERS).await;
    let mut held = Vec::new();
    for is_refused in [false, true] {
        let mut connection = Connection::open(podpick.address, false).await.unwrap();
        let response = connection.begin(bearing("two", streamed_chat("otters", 100_000))).await.unwrap();
        assert_eq!(response.status(), 200);
        held.push((connection, response));
        for _ in 0..10 {
            let reply = podpick.send(bearing("two", chat("otters", 1))).await;
            let expected = if is_refused { (429, Some("1")) } else { (200, None) };
            assert_eq!((reply.status, reply.header("retry-after")), expected, "{reply:?}");
        }
    }

    podpick.send(bearing("poor", chat("otters", 1))).await.ok();
    let reply = podpick.send(bearing("poor", post("/v1/messages", chat_body("otters", 1).to_string()))).await;
    assert_eq!((reply.status, &reply.json()["error"]["type"]), (429, &json!("rate_limit_error")));
    assert!(reply.header("retry-after").unwrap().parse::<u32>().unwrap() > 60, "{reply:?}");
    podpick.send(bearing("poor", get("/v1/models"))).await.ok();
    let refused = json!({"key_request_limit": 10, "key_token_limit": 1});
    podpick.until(|status| status.0["teams"]["a"]["refused"] == refused).await;
}

#[tokio::test]
async fn a_keys_priority_holds_whatever_objective_its_client_names() {
    let pods = pods(1);
    let mut file = pool_of(&pods);
    file["pools"][0]["objectives"] = json!({"urgent": 10, "later": -1});
    let keys = [entry("batch", "low", json!({"priority": -1})), entry("chat", "usual", json!({}))];
    let podpick = podpick().pools(with_keys(file, keys)).run(WORKERS).await;
    pods[0].set_extra_load(100, 0);
    podpick.until(|status| status.pool("llama")["saturated"] == true).await;
    for (key, objective, status) in
        [("low", "urgent", 429), ("usual", "urgent", 200), ("usual", "later", 429)]
    {
        let request = with_header(chat("otters", 1), "x-gateway-inference-objective", objective);
        assert_eq!(podpick.send(bearing(key, request)).await.status, status, "{key} as {objective}");
    }
}

#[test]
fn run_refuses_to_let_the_network_in_without_keys_or_to_fail_open_with_them() {
    let open = podpick().output(["run", "--endpoint=127.0.0.1:1", "--listen=:0"]).error();
    assert!(open.contains("--allow-any-client") && open.contains("podpick key"), "{open}");
    let setup = podpick().file("a.yaml", "pools: []\nkeys: []\nsettings: {failureMode: FailOpen}");
    assert!(
        setup.output(["run", "--file=a.yaml"]).error().contains("cannot go with `failureMode: FailOpen`")
    );
}
