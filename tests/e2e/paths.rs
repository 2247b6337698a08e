//! Clients reach only the inference paths, and operators reach the others on every pod with `podpick send`.

use podpick_harness::client::{CHAT, chat, post, send, with_header};
use podpick_harness::raw::{self, read_head};
use podpick_harness::{PATIENCE, free_address, pods, pods_with};
use podpick_sim::{Fault, Options};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::*;

/// The status for a request whose `METHOD PATH` is sent just as it is spelt.
async fn status_of(podpick: &Podpick, request: &str) -> String {
    let head = format!("{request} HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\n{{}}");
    read_head(&mut raw::begin(podpick.address, &head).await).await[9..12].to_owned()
}

#[tokio::test]
async fn no_admin_path_reaches_a_pod_however_it_is_spelt_until_the_operator_opens_it() {
    let pods = pods(1);
    let podpick = podpick().pools(pool_of(&pods)).config("{}").run(WORKERS).await;
    let closed = [
        "DELETE /api/delete",
        "POST /sleep?level=1",
        "GET /slots",
        "GET /flush_cache",
        "POST /lora-adapters",
        "POST /v1/load_lora_adapter",
        "DELETE /v1/models",
        "POST /%73leep/",
        "POST //sleep",
        "POST /v1/chat/completions/../../../sleep",
        "GET /v1/models/..%2F..%2Fslots",
        "POST /sleep%3F/v1/completions",
        "POST /sleep;/v1/completions",
        "GET /metrics/v1/models",
        "POST http://a/sleep",
    ];
    for request in closed {
        assert_eq!(status_of(&podpick, request).await, "404", "{request}");
    }
    assert_eq!((pods[0].received(), pods[0].probes("/slots")), (0, 0));
    podpick.until(|status| status.0["refused"]["path_not_allowed"] == closed.len()).await;
    let metric = format!("podpick_gateway_refused_total{{reason=\"path_not_allowed\"}} {}\n", closed.len());
    assert!(send(podpick.admin, get("/metrics")).await.text().contains(&metric));

    podpick.write("config.json", "allowPaths: [GET /slots]");
    eventually(async || match status_of(&podpick, "GET /slots").await.as_str() {
        "200" => Ok(()),
        status => Err(format!("the path that was opened gives {status}")),
    })
    .await;
    assert_eq!(status_of(&podpick, "POST /slots").await, "404");
}

#[tokio::test]
async fn a_refusal_has_the_format_of_the_clients_api_and_names_the_setting() {
    let pods = pods(1);
    let podpick = run(&pods).await;
    let from_anthropic = with_header(get("/v1/files"), "anthropic-version", "2023-06-01");
    for (request, message_at, type_at, kind) in [
        (get("/v1/files"), "/error/message", "/error/type", "invalid_request_error"),
        (from_anthropic, "/error/message", "/error/type", "not_found_error"),
        (post("/api/pull", "{}"), "/error", "/code", "path_not_allowed"),
    ] {
        let error = podpick.send(request).await.json();
        let text = |pointer| error.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        assert!(text(message_at).contains("allowPaths") && text(type_at) == kind, "{error}");
    }
    let mut call = post("/vllm.grpc.engine.VllmEngine/FlushCache", "");
    call.headers_mut().insert("content-type", "application/grpc".parse().unwrap());
    let mut http2 = podpick_harness::client::Connection::open(podpick.address, true).await.unwrap();
    let reply = http2.send(call).await.unwrap();
    assert_eq!(reply.header("grpc-status"), Some("5"));
    assert!(reply.header("grpc-message").unwrap().contains("allowPaths"), "{reply:?}");
}

#[tokio::test]
async fn a_request_cannot_ride_behind_an_upgrade_that_the_pod_turns_down() {
    let address = free_address();
    let listener = TcpListener::bind(address).await.unwrap();
    let podpick = podpick().args([format!("--endpoint={address}")]).run(1).await;
    let upgrade = "GET /v1/realtime HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
    let _client =
        raw::begin(podpick.address, &format!("{upgrade}POST /sleep HTTP/1.1\r\nhost: a\r\n\r\n")).await;
    let rest = async {
        loop {
            let (mut socket, _) = listener.accept().await.unwrap();
            if read_head(&mut socket).await.starts_with("GET /v1/realtime") {
                socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await.unwrap();
                let mut rest = String::new();
                socket.read_to_string(&mut rest).await.unwrap();
                return rest;
            }
        }
    };
    assert_eq!(tokio::time::timeout(PATIENCE, rest).await.unwrap(), "");
}

#[tokio::test]
async fn headers_for_priority_rank_and_rewrite_count_only_for_trusted_clients() {
    let pods = pods_with(1, Options { ranks: 2, ..Options::default() });
    let headers = ["x-vllm-priority", "x-data-parallel-rank", "x-override-priority"];
    for is_trusted in [false, true] {
        let config = json!({"trustClients": is_trusted, "routeToRanks": false});
        let podpick = podpick().pools(pool_of(&pods)).config(config).run(1).await;
        let request = with_header(chat("otters", 1), "x-llm-d-model-name-rewrite", "chosen");
        let request = headers.into_iter().fold(request, |request, name| with_header(request, name, "1"));
        podpick.send(request).await.ok();
        let seen = pods[0].last_request().unwrap();
        assert_eq!(headers.map(|name| seen.headers.contains_key(name)), [is_trusted; 3]);
        assert_eq!(String::from_utf8_lossy(&seen.body).contains("chosen"), is_trusted);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn send_reaches_every_pod_of_one_pool_once_and_fails_if_any_pod_does() {
    let mut pods = pods(3);
    pods.extend(pods_with(1, Options { http2_only: true, ..Options::default() }));
    let pools = json!({"pools": [
        {"name": "llama", "endpoints": addresses(&pods[..3])},
        {"name": "grpc", "appProtocol": "kubernetes.io/h2c", "endpoints": addresses(&pods[3..])},
    ]});
    let setup =
        podpick().pools(pools).env("PODPICK_TOKEN", "correct-horse").file("body", r#"{"lora_name": "a"}"#);
    let controller = setup.controller().await;
    controller.until(|status| status.endpoints().filter(|pod| pod["load"].is_object()).count() == 4).await;
    let load = ["send", "--pool=llama", "post", "/v1/load_lora_adapter?x=1", "-d@body", "-HX-Team: a"];
    let printed = controller.ask(&load).ok();
    for pod in &pods[..3] {
        let seen = pod.last_request().unwrap();
        assert_eq!((&*seen.path, seen.query.as_deref()), ("/v1/load_lora_adapter", Some("x=1")));
        assert!(seen.body == r#"{"lora_name": "a"}"# && seen.headers["x-team"] == "a");
        assert!(!format!("{:?}", seen.headers).contains("correct-horse"));
        assert!(printed.contains(&format!("{}: 200 {{}}\n", pod.address())), "{printed}");
    }
    controller.ask(&["send", "--pool=grpc", "POST", "/sleep"]).ok();

    pods[0].set_fault(Fault::Reset);
    pods[1].set_fault(Fault::Status(500));
    let failure = controller.ask(&load);
    assert!(failure.stdout.contains(": no answer") && failure.stdout.contains(": 500 "), "{failure:?}");
    assert!(failure.error().contains("2 of 3 pods failed"));
    assert_eq!(Vec::from_iter(pods.iter().map(Pod::received)), [2, 2, 2, 1]);

    pods[3].set_fault(Fault::Hang);
    let hung = controller.ask(&["send", "--pool=grpc", "--timeout=100ms", "POST", CHAT]);
    assert!(!hung.success && hung.stdout.contains("took too long"), "{hung:?}");
    assert!(controller.ask(&["send", "POST", "/sleep"]).error().contains("one of the pools: llama, grpc"));
}
