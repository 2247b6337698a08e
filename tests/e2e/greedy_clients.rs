//! Clients that take more than their share, and what is left for the others. docs/access.md states the bounds.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Frame;
use podpick_harness::client::{Body, CHAT, Connection, chat, post, post_frames, send, try_send};
use podpick_harness::process::{cpu_time, memory_mib};
use podpick_harness::raw::{self, RawPod};
use podpick_harness::{envoy, pods, pods_with};
use podpick_sim::{Fault, Options};
use podpick_wire::config::MIB;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::*;

/// A pool whose requests cannot go unread, since it has a rule.
fn with_rule(pods: &[Pod]) -> Value {
    let mut pools = pool_of(pods);
    pools["pools"][0]["rewrites"] = json!([{"targets": [{"modelRewrite": "real"}]}]);
    pools
}

fn padded(size: usize) -> Bytes {
    format!(r#"{{"model": "alias", "stream": true, "messages": ["hello"], "pad": "{}"}}"#, "x".repeat(size))
        .into()
}

fn frames(body: &Bytes) -> impl futures::Stream<Item = Frame<Bytes>> + use<> {
    let chunks: Vec<_> = body.chunks(64 << 10).map(|chunk| Frame::data(body.slice_ref(chunk))).collect();
    stream::iter(chunks)
}

fn unfinished(path: &str, body: &Bytes) -> http::Request<Body> {
    post_frames(path, frames(body).chain(stream::pending()))
}

async fn envoy_pid(podpick: &Podpick) -> u32 {
    envoy::real_pid(podpick.status().await.envoy().unwrap().1)
}

#[tokio::test]
async fn uploads_that_only_declare_a_size_cost_nothing_and_stalled_ones_time_out() {
    let pods = pods(1);
    let podpick =
        podpick().pools(with_rule(&pods)).config(json!({"uploadTimeoutMs": 3000})).run(WORKERS).await;
    let mut idle = Vec::new();
    for (path, content_type) in
        [(CHAT, "application/json"), ("/v1/audio/transcriptions", "audio/wav")].repeat(9)
    {
        let head = format!(
            "POST {path} HTTP/1.1\r\nhost: a\r\ncontent-type: {content_type}\r\ncontent-length: 33554432\r\n\r\n"
        );
        idle.push(raw::begin(podpick.address, &head).await);
    }
    idle[0].write_all(&padded(2 * MIB)).await.unwrap();
    podpick.send(post(CHAT, padded(2 * MIB))).await.ok();
    for socket in &mut idle {
        assert!(raw::read_head(socket).await.starts_with("HTTP/1.1 408"));
    }
    let status = podpick.until(|status| status.total("inFlight") == 0 && status.total("served") == 1).await;
    assert!(status.total("failed") == 0 && status.endpoints().all(|pod| pod["state"] == "ok"), "{status:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn bodies_whose_answers_are_streaming_take_neither_budget_nor_memory() {
    let pods = pods(2);
    for pod in &pods {
        pod.set_fault(Fault::OneToken);
    }
    let podpick = podpick().pools(with_rule(&pods)).config(json!({"bodyBudgetBytes": 16 * MIB})).run(2).await;
    let pid = envoy_pid(&podpick).await;
    let (idle, body, mut open) = (memory_mib(pid, "VmRSS"), padded(2 * MIB), Vec::new());
    for _ in 0..96 {
        let mut connection = Connection::open(podpick.address, false).await.unwrap();
        let response = connection.begin(post_frames(CHAT, frames(&body))).await.unwrap();
        assert_eq!(response.status(), 200);
        open.push((connection, response));
    }
    assert!(pods.iter().all(|pod| pod.last_request().unwrap().body.starts_with(br#"{"model": "real""#)));
    let growth = memory_mib(pid, "VmHWM") - idle;
    assert!(growth < 64.0, "Envoy grew by {growth} MiB for 192 MiB of bodies");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_unfinished_uploads_on_one_connection_stay_within_its_share() {
    let pods = pods_with(2, Options { hollow: true, ..Options::default() });
    for path in [CHAT, "/v1/audio/transcriptions"] {
        let config = json!({"bodyBudgetBytes": 64 * MIB});
        let podpick = podpick().pools(pool_of(&pods)).config(config).run(2).await;
        let pid = envoy_pid(&podpick).await;
        let (idle, body) = (memory_mib(pid, "VmRSS"), padded(1_000_000));
        let connection = Connection::open(podpick.address, true).await.unwrap();
        let mut uploads: stream::FuturesUnordered<_> =
            (0..1000).map(|_| connection.spawn(unfinished(path, &body))).collect();
        for _ in 0..940 {
            let (head, text) = uploads.next().await.unwrap().unwrap().unwrap().into_parts();
            let text = text.collect().await.unwrap().to_bytes();
            assert!(
                head.status == 503 && String::from_utf8_lossy(&text).contains("body_budget_exhausted"),
                "{path}: {head:?} {text:?}"
            );
        }
        podpick.send(post(CHAT, body)).await.ok();
        let growth = memory_mib(pid, "VmHWM") - idle;
        assert!(growth < 320.0, "Envoy grew by {growth} MiB on {path}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_that_do_not_read_hold_about_a_mebibyte_each_or_meet_the_heap_limit() {
    const CLIENTS: usize = 16;
    let pod = RawPod::start().await;
    let podpick =
        podpick().args([format!("--endpoint={}", pod.address), "--heap-limit-mib=128".into()]).run(2).await;
    let pid = envoy_pid(&podpick).await;
    let (idle, mut clients) = (memory_mib(pid, "VmRSS"), Vec::new());
    let mut add_client = async || {
        let mut socket =
            raw::begin(podpick.address, "GET /v1/videos/flood/content HTTP/1.1\r\nhost: a\r\n\r\n").await;
        let is_served = raw::read_head(&mut socket).await.starts_with("HTTP/1.1 200");
        eventually(async || {
            let before = pod.flooded();
            tokio::time::sleep(Duration::from_millis(20)).await;
            if pod.flooded() == before { Ok(()) } else { Err("the flood goes on".into()) }
        })
        .await;
        clients.push(socket);
        is_served
    };
    // Envoy 1.36 cannot hold a large request without letting responses fill as much.
    if !envoy::is_oldest() {
        for _ in 0..CLIENTS {
            assert!(add_client().await);
        }
        let each = (memory_mib(pid, "VmHWM") - idle) / CLIENTS as f64;
        assert!(each < 3.0, "each client took {each} MiB");
    }
    let mut more = 0;
    while add_client().await {
        more += 1;
        assert!(more < 200, "Envoy never refuses");
    }
    let growth = memory_mib(pid, "VmHWM") - idle;
    assert!(growth < 128.0 + 128.0, "Envoy grew by {growth} MiB");
}

/// Each shape is compared with one of the same size and as many keys, by CPU time.
#[tokio::test]
async fn no_shape_of_body_costs_much_more_for_each_byte_than_a_plain_one() {
    let pods = pods_with(1, Options { hollow: true, ..Options::default() });
    let podpick = podpick().pools(with_rule(&pods)).run(1).await;
    let pid = envoy_pid(&podpick).await;
    let cost = async |open: &str, repeated: &str, close: &str| {
        let body = format!("{{{open}{}{close}}}", repeated.repeat(4 * MIB / repeated.len()));
        let before = cpu_time(pid);
        podpick.send(post(CHAT, body)).await.ok();
        cpu_time(pid) - before
    };
    let plain = cost(r#""messages":[{"#, r#""name":"a","#, r#""x":1}]"#).await;
    let turn = format!(r#""messages":[{{{}"x":1}}],"#, r#""text":"a","#.repeat(16_000));
    let nested = r#"{"content":"#.repeat(40) + r#""a""# + &r#","text":"a"}"#.repeat(40) + ",";
    for (open, repeated, close) in [
        (r#""messages":[{"#, r#""text":"a","#, r#""x":1}]"#),
        ("", &turn, r#""x":1"#),
        (r#""messages":["#, &nested, "1]"),
        ("", r#""model":"a","#, r#""x":1"#),
        (r#""messages":[""#, r"\ud83d", r#""]"#),
    ] {
        let cost = cost(open, repeated, close).await;
        assert!(
            cost < 5 * plain + Duration::from_millis(50),
            "{cost:?} against {plain:?}, for {repeated:.40}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_request_skips_the_queue_while_workers_are_busy_or_the_config_is_reloaded() {
    let pods = pods(1);
    pods[0].set_fault(Fault::NoTokens);
    let config = |reloads: usize| {
        let flow_control = json!({"maxBytes": 512 * MIB});
        json!({"saturation": {"maxRequests": 2}, "flowControl": flow_control, "pickTimeoutMs": 1, "maxEndpoints": 1 + reloads})
    };
    let podpick = podpick().pools(pool_of(&pods)).config(config(0)).run(WORKERS).await;
    let large = Bytes::from(format!(r#"{{"messages": [{}1]}}"#, "1,".repeat(2 * MIB)));
    let mut clients = tokio::task::JoinSet::new();
    for reloads in 1..=3 {
        for topic in 0..40 {
            let request = if topic % 10 == 5 { post(CHAT, large.clone()) } else { chat(topic, 1) };
            clients.spawn(try_send(podpick.address, request));
        }
        let waiting = 40 * reloads - 2;
        podpick.until(|status| status.pool("llama")["queued"] == waiting || pods[0].received() > 2).await;
        podpick.write("config.json", config(reloads));
    }
    tokio::time::sleep(Duration::from_secs(2)).await;
    podpick.until(|status| status.pool("llama")["queued"] == 118 || pods[0].received() > 2).await;
    assert_eq!(pods[0].received(), 2);
    drop(clients);
    pods[0].set_fault(Fault::None);
    send(podpick.address, chat("after", 1)).await.ok();
}
