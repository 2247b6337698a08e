//! When something is full, the client that holds the most of it loses first.

use std::io::Write;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use futures::future::select_all;
use podpick_harness::client::{CHAT, Reply, chat, post, send, with_header};
use podpick_harness::pods;
use podpick_harness::raw::{self, read_head};
use podpick_sim::Fault;
use podpick_wire::config::MIB;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::*;

async fn begin_upload(podpick: &Podpick, key: &str, length: usize, start: &str) -> TcpStream {
    let head =
        format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\nx-api-key: {key}\r\ncontent-length: {length}\r\n\r\n");
    raw::begin(podpick.address, &(head + start)).await
}

fn chat_of_size(size: usize) -> String {
    json!({"model": "sim", "messages": ["hello"], "user": "x".repeat(size)}).to_string()
}

fn error_code(reply: &Reply) -> String {
    reply.json()["error"]["code"].as_str().unwrap_or_default().to_owned()
}

#[tokio::test(flavor = "multi_thread")]
async fn stalled_uploads_that_fill_the_budget_make_room_for_other_requests_on_any_worker() {
    let pods = pods(1);
    // With the 64 MiB that are kept for small bodies, 272 uploads fill it.
    let config = json!({"bodyBudgetBytes": 4 * MIB, "uploadTimeoutMs": 600_000});
    let podpick = podpick().pools(pool_of(&pods)).config(config).run(WORKERS).await;
    let mut stalled = Vec::new();
    for upload in 0..300 {
        stalled.push(begin_upload(&podpick, &upload.to_string(), MIB, &" ".repeat(70_000)).await);
    }
    podpick.until(|status| status.0["refused"]["body_budget_exhausted"] == 28).await;
    for _ in 0..10 {
        let body = chat_of_size(600_000);
        let mut socket = begin_upload(&podpick, "modest", body.len(), &body[..400_000]).await;
        // A body that comes at once needs no budget.
        tokio::time::sleep(Duration::from_millis(50)).await;
        socket.write_all(&body.as_bytes()[400_000..]).await.unwrap();
        assert!(read_head(&mut socket).await.starts_with("HTTP/1.1 200"));
    }
    let (answer, ..) = select_all(stalled.iter_mut().map(|socket| Box::pin(read_head(socket)))).await;
    assert!(answer.starts_with("HTTP/1.1 503"), "{answer}");
}

#[tokio::test(flavor = "multi_thread")]
async fn large_bodies_that_wait_for_a_pod_give_way_to_another_clients() {
    let pods = pods(1);
    pods[0].set_fault(Fault::Hang);
    let mut pools = pool_of(&pods);
    pools["pools"][0]["rewrites"] = json!([{"targets": [{"modelRewrite": "real"}]}]);
    let podpick = podpick().pools(pools).config(json!({"bodyBudgetBytes": 16 * MIB})).run(WORKERS).await;
    let large = |key| with_header(post(CHAT, chat_of_size(4 * MIB - 1000)), "x-api-key", key);
    let mut greedy = JoinSet::new();
    for _ in 0..4 {
        greedy.spawn(send(podpick.address, large("greedy")));
    }
    eventually(async || (pods[0].received() == 4).then_some(()).ok_or("they have not arrived".into())).await;
    pods[0].set_fault(Fault::None);
    podpick.send(large("modest")).await.ok();
    assert_eq!(error_code(&greedy.join_next().await.unwrap().unwrap()), "body_budget_exhausted");
}

#[tokio::test]
async fn a_client_that_fills_the_queue_under_many_fairness_ids_loses_its_own_requests() {
    let pods = pods(1);
    pods[0].set_extra_load(1000, 0);
    let podpick =
        podpick().pools(pool_of(&pods)).config(json!({"flowControl": {"maxRequests": 8}})).run(WORKERS).await;
    eventually(async || {
        let ranked = send(podpick.admin, post("/explain", "{}")).await.json();
        if ranked["saturated"] == true { Ok(()) } else { Err(format!("the Router sees {ranked}")) }
    })
    .await;
    let (mut greedy, mut modest) = (JoinSet::new(), JoinSet::new());
    for number in 0..8 {
        let request = with_header(chat(number, 1), "x-llm-d-inference-fairness-id", number.to_string());
        greedy.spawn(send(podpick.address, with_header(request, "x-api-key", "greedy")));
    }
    podpick.until(|status| status.pool("llama")["queued"] == 8).await;
    for number in 0..3 {
        modest.spawn(send(podpick.address, with_header(chat(number, 1), "x-api-key", "modest")));
        assert_eq!(error_code(&greedy.join_next().await.unwrap().unwrap()), "queue_full");
    }
    pods[0].set_extra_load(0, 0);
    assert!(modest.join_all().await.iter().all(|reply| reply.status == 200));
}

#[tokio::test]
async fn a_body_that_inflates_far_beyond_its_size_is_not_read() {
    let pods = pods(1);
    let mut bomb = GzEncoder::new(Vec::new(), Compression::default());
    bomb.write_all(format!(r#"{{"model": "alias", "prompt": [{}1]}}"#, "1,".repeat(MIB)).as_bytes()).unwrap();
    let bomb = bytes::Bytes::from(bomb.finish().unwrap());
    let request = || with_header(post("/v1/completions", bomb.clone()), "content-encoding", "gzip");

    let podpick = podpick().pools(pool_of(&pods)).run(1).await;
    assert_eq!(podpick.send(request()).await.pod(), pods[0].address());
    assert!(pods[0].last_request().unwrap().body == bomb);

    let mut pools = pool_of(&pods);
    pools["pools"][0]["rewrites"] = json!([{"targets": [{"modelRewrite": "real"}]}]);
    let reply = crate::podpick().pools(pools).run(1).await.send(request()).await;
    assert!(reply.status == 413 && reply.text().contains("Send it uncompressed"), "{reply:?}");
}

#[tokio::test]
async fn made_up_model_names_do_not_keep_a_real_model_out_of_the_metrics() {
    let pods = pods(1);
    let podpick = run(&pods).await;
    podpick.until(|status| status.endpoint(pods[0].address())["models"][0] == "sim").await;
    let ask = async |model: &str, key: &str| {
        let body = json!({"model": model, "messages": ["hello"], "max_tokens": 1}).to_string();
        podpick.send(with_header(post(CHAT, body), "x-api-key", key)).await.ok();
    };
    for number in 0..120 {
        ask(&format!("made-up-{number}"), "greedy").await;
    }
    ask("alias", "modest").await;
    ask("sim", "modest").await;
    let status = podpick.until(|status| status.total("served") == 122).await;
    let served =
        ["alias", "sim", "other"].map(|model| status.pool("llama")["byModel"][model]["served"].clone());
    assert_eq!(served, [1, 1, 20].map(|count| json!(count)));
}
