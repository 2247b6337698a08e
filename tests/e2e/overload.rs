//! Shedding, the queue, and trust in headers.

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use podpick_harness::client::{Body, Connection, Reply, chat, send, try_send, with_header};
use podpick_harness::pods;
use podpick_sim::Fault;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::*;

const OBJECTIVE: &str = "x-llm-d-inference-objective";
const FAIRNESS: &str = "x-gateway-inference-fairness-id";

fn with_objectives(pods: &[Pod]) -> Value {
    let mut pools = pool_of(pods);
    pools["pools"][0]["objectives"] = json!({"chat": 10, "batch": -1});
    pools
}

fn as_objective(name: &str) -> http::Request<Body> {
    with_header(chat(name, 1), OBJECTIVE, name)
}

pub fn refusal(reply: &Reply) -> (u16, Option<&str>, Option<&str>) {
    (reply.status, reply.header("x-llm-d-request-dropped-reason"), reply.header("retry-after"))
}

/// A simulated pod numbers its replies in the order in which the requests came.
fn arrival(reply: Reply) -> u64 {
    reply.ok().json()["id"].as_str().unwrap().rsplit('_').next().unwrap().parse().unwrap()
}

async fn until_queued(podpick: &Podpick, count: usize) {
    podpick.until(|status| status.pool("llama")["queued"] == count).await;
}

fn in_background(podpick: &Podpick, request: http::Request<Body>) -> JoinHandle<Reply> {
    tokio::spawn(send(podpick.address, request))
}

/// One saturated pod that takes one request at a time.
async fn saturated(flow_control: Value) -> (Vec<Pod>, Podpick) {
    let pods = pods(1);
    pods[0].set_extra_load(9, 0);
    let config = json!({"saturation": {"maxRequests": 1}, "flowControl": flow_control});
    let podpick = podpick().pools(with_objectives(&pods)).config(config).run(WORKERS).await;
    podpick.until(|status| status.pool("llama")["saturated"] == true).await;
    (pods, podpick)
}

#[tokio::test]
async fn negative_priority_gets_429_only_from_a_pool_that_is_known_to_be_full() {
    let pods = pods(2);
    for pod in &pods {
        pod.set_extra_load(9, 0);
    }
    let podpick = podpick().pools(with_objectives(&pods)).run(WORKERS).await;
    podpick.until(|status| status.pool("llama")["saturated"] == true).await;
    for header in [OBJECTIVE, "x-gateway-inference-objective"] {
        let reply = podpick.send(with_header(chat("otters", 1), header, "batch")).await;
        assert_eq!(refusal(&reply), (429, Some("rejected-saturated"), Some("1")));
    }
    for name in ["chat", "unknown"] {
        podpick.send(as_objective(name)).await.ok();
    }

    for pod in &pods {
        pod.set_fault(Fault::MetricsPage(String::new()));
    }
    podpick
        .until(|status| {
            status.pool("llama")["saturated"] == false && status.pool("llama")["refused"]["saturated"] == 2
        })
        .await;
    podpick.send(as_objective("batch")).await.ok();
    podpick.write("pools.yaml", with_objectives(&[]));
    podpick.until(|status| status.pool("llama")["ready"] == 0 && status.is_current()).await;
    assert_eq!(
        refusal(&podpick.send(as_objective("batch")).await),
        (503, Some("rejected-no-endpoints"), None)
    );
}

#[tokio::test]
async fn waiting_requests_go_by_priority_and_one_that_leaves_frees_its_place() {
    let (pods, podpick) = saturated(json!({"maxRequests": 4})).await;
    let mut clients = Vec::new();
    for name in ["batch", "batch", "plain", "chat"] {
        clients.push(in_background(&podpick, as_objective(name)));
        until_queued(&podpick, clients.len()).await;
    }
    let leaving = tokio::spawn(try_send(podpick.address, as_objective("chat")));
    assert_eq!(refusal(&clients.remove(1).await.unwrap()), (429, Some("rejected-saturated"), Some("1")));
    assert_eq!(podpick.send(as_objective("batch")).await.json()["error"]["code"], "queue_full");
    leaving.abort();
    until_queued(&podpick, 3).await;

    pods[0].set_extra_load(0, 0);
    let replies = futures::future::try_join_all(clients).await.unwrap();
    assert_eq!(replies.into_iter().map(arrival).collect::<Vec<_>>(), [3, 2, 1]);
    podpick
        .until(|status| {
            status.total("served") == 3
                && status.total("inFlight") == 0
                && status.pool("llama")["queued"] == 0
        })
        .await;
}

#[tokio::test]
async fn tenants_share_by_tokens_across_workers() {
    let (pods, podpick) = saturated(json!({})).await;
    let from =
        |tenant: &str, turns, n| in_background(&podpick, with_header(chat(n, turns), FAIRNESS, tenant));
    let large: Vec<_> = (0..12).map(|n| from("large", 8, n)).collect();
    until_queued(&podpick, 12).await;
    let small: Vec<_> = (0..12).map(|n| from("small", 1, n)).collect();
    until_queued(&podpick, 24).await;
    pods[0].set_extra_load(0, 0);
    futures::future::try_join_all(large).await.unwrap().into_iter().for_each(|reply| drop(reply.ok()));
    let last_small =
        futures::future::try_join_all(small).await.unwrap().into_iter().map(arrival).max().unwrap();
    assert!((14..=16).contains(&last_small), "a large one costs nearly five small ones, yet {last_small}");
}

#[tokio::test]
async fn the_queue_is_bounded_in_bytes_and_time() {
    let (_pods, podpick) = saturated(json!({"maxBytes": 5000, "timeoutMs": 300})).await;
    assert_eq!(podpick.send(chat("long", 20)).await.json()["error"]["code"], "queue_full");
    assert_eq!(
        refusal(&podpick.send(chat("short", 1)).await),
        (429, Some("rejected-ttl-expired"), Some("1"))
    );
    podpick.send(get("/v1/models")).await.ok();
}

#[tokio::test]
async fn an_empty_pool_holds_requests_through_a_reload_until_it_has_a_pod() {
    let pods = pods(1);
    let podpick = podpick().pools(pool_of(&[])).config(r#"{"flowControl": {}}"#).run(WORKERS).await;
    let mut clients: FuturesUnordered<_> =
        (0..8).map(|topic| in_background(&podpick, chat(topic, 1))).collect();
    until_queued(&podpick, 8).await;
    let metrics = send(podpick.admin, get("/metrics")).await.text();
    let labels = r#"inference_pool="llama",model_name="sim",target_model_name="sim",fairness_id="default-flow",priority="0""#;
    assert!(
        metrics.contains(&format!("inference_extension_flow_control_queue_size{{{labels}}} 8\n")),
        "{metrics}"
    );
    podpick.write("config.json", r#"{"flowControl": {"maxRequests": 7}}"#);
    assert_eq!(refusal(&clients.next().await.unwrap().unwrap()), (503, Some("rejected-no-endpoints"), None));
    podpick.write("pools.yaml", pool_of(&pods));
    clients.for_each(async |reply| drop(reply.unwrap().ok())).await;
}

#[tokio::test]
async fn hundreds_of_requests_can_leave_the_queue_at_once() {
    let pods = pods(1);
    let config = |most: usize| json!({"flowControl": {"maxRequests": most}});
    let podpick = podpick().pools(pool_of(&[])).config(config(1000)).run(1).await;
    let connection = Connection::open(podpick.address, true).await.unwrap();
    let mut clients: FuturesUnordered<_> = (0..1000).map(|topic| connection.spawn(chat(topic, 1))).collect();
    until_queued(&podpick, 1000).await;
    podpick.write("config.json", config(400));
    for _ in 0..600 {
        let response = clients.next().await.unwrap().unwrap().unwrap();
        assert!(response.status() == 503 && response.headers().contains_key("content-type"), "{response:?}");
    }
    podpick.write("pools.yaml", pool_of(&pods));
    clients.for_each(async |response| assert_eq!(response.unwrap().unwrap().status(), 200)).await;
}

#[tokio::test]
async fn control_headers_can_be_ignored_and_never_reach_a_pod() {
    let pods = pods(1);
    pods[0].set_extra_load(9, 0);
    let config = json!({"ignoreHeaders": ["objective", "fairness", "rewrite"]});
    let podpick = podpick().pools(with_objectives(&pods)).config(config).run(WORKERS).await;
    podpick.until(|status| status.pool("llama")["saturated"] == true).await;
    let names = [
        OBJECTIVE,
        FAIRNESS,
        "x-prefiller-host-port",
        SERVED,
        "x-llm-d-model-name-rewrite",
        "x-slo-ttft-ms",
        "x-encoder-hosts-ports",
    ];
    let request = names
        .iter()
        .chain(&names)
        .fold(chat("otters", 1), |request, name| with_header(request, name, "batch"));
    assert_eq!(podpick.send(request).await.ok().json()["model"], "sim");
    let seen = pods[0].last_request().unwrap();
    assert!(
        names.iter().all(|name| !seen.headers.contains_key(*name))
            && !seen.body.windows(5).any(|part| part == b"batch"),
        "{seen:?}"
    );
}
