//! A pool that names another to take its requests.

use podpick_harness::client::{CHAT, chat, chat_body, post, send, with_header};
use podpick_harness::pods;
use podpick_sim::Fault;
use serde_json::{Value, json};

use crate::*;

const FALLBACK: &str = "x-podpick-fallback-pool";

/// The first pod is the pool `llama`, and the second a hosted API.
fn pools(pods: &[Pod], fallback: Value) -> Value {
    let hosted = format!("localhost:{}", pods[1].address().port());
    json!({"pools": [
        {"name": "hosted", "endpoints": [hosted], "apiKeyEnv": "HOSTED_KEY"},
        {"name": "llama", "endpoints": [pods[0].address()], "fallback": fallback, "objectives": {"batch": -1}},
    ]})
}

async fn start(pods: &[Pod], fallback: Value) -> Podpick {
    pods[1].set_fault(Fault::ApiKey("the-operators".into()));
    let setup = podpick().pools(pools(pods, fallback)).env("HOSTED_KEY", "the-operators");
    setup.config(json!({"trustClients": true})).args(["--access-log"]).run(WORKERS).await
}

#[tokio::test]
async fn requests_go_there_only_while_the_pool_is_down_with_its_model_and_without_the_clients_key() {
    let mut pods = pods(2);
    let podpick = start(&pods, json!({"pool": "hosted", "model": "big"})).await;
    let request = |model: &str| {
        let mut body = chat_body("otters", 1);
        body["model"] = json!(model);
        let headers = ["authorization", "x-api-key", "cookie"].into_iter();
        headers.fold(post(CHAT, body.to_string()), |request, name| with_header(request, name, "the-clients"))
    };
    for model in ["sim", "big", "hosted"] {
        let reply = podpick.send(request(model)).await.ok();
        assert_eq!((reply.pod(), reply.header(FALLBACK)), (pods[0].address(), None));
    }

    pods[0].kill().await;
    podpick.until(|status| status.pool("llama")["usable"] == 0).await;
    let reply = podpick.send(with_header(request("sim"), "x-llm-d-model-name-rewrite", "dear")).await.ok();
    assert_eq!((reply.header(FALLBACK), &reply.json()["model"]), (Some("hosted"), &json!("big")));
    let seen = pods[1].last_request().unwrap();
    assert!(seen.headers.values().all(|value| value != "the-clients"), "{seen:?}");
    assert_eq!(serde_json::from_slice::<Value>(&seen.body).unwrap()["model"], "big");
    assert_eq!(seen.headers["host"], format!("localhost:{}", pods[1].address().port()));
    eventually(async || {
        let metrics = send(podpick.admin, get("/metrics")).await.text();
        let is_counted = metrics.contains("podpick_sent_to_fallback_pool_total{pool=\"llama\"} 1\n");
        let is_logged = podpick.process.log().contains(r#""fell_back_from":"llama""#);
        if is_counted && is_logged {
            Ok(())
        } else {
            Err(format!("counted: {is_counted}, logged: {is_logged}"))
        }
    })
    .await;

    let unreadable = with_header(request("dear"), "content-encoding", "unknown");
    let pretending = with_header(post(CHAT, "{\"model\": \"dear\", "), FALLBACK, "hosted");
    for request in [unreadable, pretending] {
        assert_eq!((podpick.send(request).await.status, pods[1].received()), (503, 1));
    }

    pods[0].restart().unwrap();
    podpick.until(|status| status.pool("llama")["usable"] == 1).await;
    assert_eq!(podpick.send(request("sim")).await.ok().pod(), pods[0].address());
}

#[tokio::test]
async fn a_request_that_would_be_shed_goes_there_only_if_the_operator_chooses() {
    for (when_shed, status) in [(false, 429), (true, 200)] {
        let pods = pods(2);
        pods[0].set_extra_load(9, 0);
        let podpick = start(&pods, json!({"pool": "hosted", "whenShed": when_shed})).await;
        podpick.until(|status| status.pool("llama")["saturated"] == true).await;
        let reply =
            podpick.send(with_header(chat("otters", 1), "x-llm-d-inference-objective", "batch")).await;
        assert_eq!((reply.status, pods[1].received()), (status, when_shed.into()));
    }
}

#[tokio::test]
async fn a_request_that_waits_in_the_queue_leaves_when_the_pool_goes_down_and_can_pass_a_second_pool() {
    let mut pods = pods(2);
    pods[0].set_extra_load(9, 0);
    let pools = json!({"pools": [
        {"name": "llama", "endpoints": [pods[0].address()], "models": ["sim"]},
        {"name": "empty", "endpoints": [], "models": ["none"]},
        {"name": "last", "endpoints": [pods[1].address()], "models": ["small"]},
    ]});
    let config = json!({"flowControl": {}, "pools": {
        "llama": {"fallback": {"pool": "empty", "model": "none"}},
        "empty": {"fallback": {"pool": "last", "model": "small"}},
    }});
    let podpick = podpick().pools(pools).config(config).run(WORKERS).await;
    podpick.until(|status| status.pool("llama")["saturated"] == true).await;
    let client = tokio::spawn(send(podpick.address, chat("otters", 1)));
    podpick.until(|status| status.pool("llama")["queued"] == 1).await;
    pods[0].kill().await;
    let reply = client.await.unwrap().ok();
    assert_eq!((reply.header(FALLBACK), &reply.json()["model"]), (Some("last"), &json!("small")));
}

#[test]
fn check_refuses_a_cycle_an_unknown_pool_and_a_key_that_any_client_could_spend() {
    let pool = |name: &str, rest: &str| format!("  - {{name: {name}, endpoints: [], {rest}}}\n");
    let to = |name: &str, other: &str| pool(name, &format!("fallback: {{pool: {other}}}"));
    for (file, cause) in [
        (format!("pools:\n{}{}{}", to("a", "b"), to("b", "c"), to("c", "b")), "a cycle: b -> c -> b"),
        (format!("pools:\n{}", to("a", "a")), "a cycle: a -> a"),
        ("pools: {a: {fallback: {pool: b}}, b: {fallback: {pool: a}}}".to_owned(), "a cycle: a -> b -> a"),
        (format!("pools:\n{}", to("a", "b")), "line 2: the fallback pool \"b\" is not in this file"),
        (format!("pools:\n{}", pool("a", "apiKeyEnv: KEY")), "only for a pool that is another's fallback"),
        (
            format!("pools:\n{}{}", to("a", "b"), pool("b", "apiKeyEnv: sk-secret")),
            "the name of an environment variable",
        ),
        (format!("pools:\n{}", pool("a", "routing: {fallback: {pool: a}}")), "beside `routing`"),
    ] {
        let error = podpick().file("file.yaml", &file).output(["check", "file.yaml"]).error();
        assert!(error.contains(cause) && !error.contains("sk-secret"), "{file}: {error}");
    }
}
