//! Any request that names a model reaches that model's pool with its rewrite, or is refused with the cause.

use std::io::Write;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use podpick_core::request::parser::select;
use podpick_core::request::url::Url;
use podpick_harness::client::{Body, CHAT, Reply, chat, post, with_header};
use podpick_harness::podpick::Finished;
use podpick_harness::raw::{self, RawPod};
use podpick_harness::{envoy, pods, repository};
use podpick_wire::config::ParserName;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::*;

const FORM: &str = "multipart/form-data; boundary=b";

/// The second pool serves `alias` as `real`.
fn two_pools(first: &[SocketAddr], second: &[SocketAddr]) -> Value {
    let rule = json!({"matches": [{"model": {"value": "alias"}}], "targets": [{"modelRewrite": "real"}]});
    json!({"pools": [
        {"name": "first", "models": ["one"], "endpoints": first},
        {"name": "second", "models": ["real"], "endpoints": second, "rewrites": [rule]},
    ]})
}

async fn one_pod_each() -> (Vec<Pod>, Podpick) {
    let pods = pods(2);
    let podpick =
        podpick().pools(two_pools(&addresses(&pods[..1]), &addresses(&pods[1..]))).run(WORKERS).await;
    (pods, podpick)
}

fn typed(path: &str, content_type: &str, body: impl Into<bytes::Bytes>) -> http::Request<Body> {
    let mut request = post(path, body);
    request.headers_mut().insert("content-type", content_type.parse().unwrap());
    request
}

fn encoded(path: &str, encoding: &str, body: &str) -> http::Request<Body> {
    let mut bytes = Vec::new();
    match encoding {
        "gzip" => GzEncoder::new(&mut bytes, Compression::fast()).write_all(body.as_bytes()).unwrap(),
        "deflate" => ZlibEncoder::new(&mut bytes, Compression::fast()).write_all(body.as_bytes()).unwrap(),
        "zstd" => ruzstd::encoding::compress(
            body.as_bytes(),
            &mut bytes,
            ruzstd::encoding::CompressionLevel::Fastest,
        ),
        _ => bytes.extend(body.as_bytes()),
    }
    with_header(post(path, bytes), "content-encoding", encoding)
}

fn refusal(reply: &Reply) -> (u16, String) {
    (reply.status, reply.json()["error"]["code"].as_str().unwrap().to_owned())
}

#[tokio::test]
async fn a_model_in_any_kind_of_body_chooses_the_pool_and_is_rewritten() {
    let (pods, podpick) = one_pod_each().await;
    let part = |name: &str, content: &str| {
        format!("--b\r\nContent-Disposition: form-data; {name}\r\n\r\n{content}\r\n")
    };
    let file = part(r#"name="file"; filename="a.wav""#, &"\r\n-".repeat(1 << 20));
    let form = format!("{file}{}--b--\r\n", part(r#"name="model""#, "alias"));
    let json = r#"{"user": "\ud83d", "messages": ["\ude00 \ud83d\n"], "t": NaN, "model": "alias"}"#;
    let mut cases = vec![
        (typed("/v1/audio/transcriptions", FORM, form.clone()), form.as_str()),
        (typed("/tokenize", "application/x-www-form-urlencoded", json), json),
        (
            typed("/v1/images/edits", "application/x-www-form-urlencoded", "a=b&model=alias"),
            "a=b&model=alias",
        ),
        (encoded(CHAT, "gzip", json), json),
        (encoded(CHAT, "zstd", json), json),
        (encoded("/pooling", "deflate", json), json),
    ];
    let paths =
        [CHAT, "/v1/chat/%63ompletions", "/v1/messages/count_tokens", "/tokenize", "/v1/audio/speech"];
    cases.extend(paths.map(|path| (post(path, json), json)));
    for (request, body) in cases {
        let path = request.uri().to_string();
        assert_eq!(podpick.send(request).await.pod(), pods[1].address(), "{path}");
        let seen = pods[1].last_request().unwrap();
        assert!(
            seen.body == body.replace("alias", "real") && !seen.headers.contains_key("content-encoding"),
            "{path}"
        );
    }
    podpick.send(encoded("/tokenize", "gzip", r#"{"model": "real"}"#)).await.ok();
    assert_eq!(pods[1].last_request().unwrap().headers["content-encoding"], "gzip");
    podpick.send(typed("/v1/audio/transcriptions?x=1&model=alias", "audio/wav", "RIFF")).await.ok();
    assert_eq!(pods[1].last_request().unwrap().query.unwrap(), "x=1&model=real");
    podpick.send(get("/v1/models/alias")).await.ok();
    assert_eq!(pods[1].last_request().unwrap().path, "/v1/models/real");
    assert_eq!(pods[0].received(), 0);
}

#[tokio::test]
async fn a_request_whose_pool_or_rewrite_cannot_be_told_is_refused_with_the_cause() {
    let (pods, podpick) = one_pod_each().await;
    let bomb = format!(r#"{{"model": "one", "x": "{}"}}"#, " ".repeat(33 << 20));
    for (request, status, code) in [
        (post(CHAT, r#"{"messages": []}"#), 400, "model_required"),
        (typed("/v1/audio/transcriptions", "audio/wav", "RIFF"), 400, "model_required"),
        (post("/tokenize", r#"{"model": "real""#), 400, "unreadable_body"),
        (post(CHAT, "{\0\"\0m\0"), 400, "unreadable_body"),
        (typed("/v1/audio/transcriptions", FORM, "--b\r\n"), 400, "unreadable_body"),
        (encoded(CHAT, "br", "{}"), 415, "unsupported_encoding"),
        (encoded(CHAT, "gzip", &bomb), 413, "body_too_large"),
    ] {
        assert_eq!(refusal(&podpick.send(request).await), (status, code.to_owned()));
    }
    assert_eq!(pods[0].received() + pods[1].received(), 0);
    podpick.send(get("/version")).await.ok();

    // With one pool, only the rule is at stake.
    let mut pools = two_pools(&[], &addresses(&pods[1..]));
    pools["pools"].as_array_mut().unwrap().remove(0);
    let podpick = crate::podpick().pools(pools).run(1).await;
    assert_eq!(refusal(&podpick.send(post(CHAT, r#"{"model": "alias""#)).await).1, "unreadable_body");
}

#[tokio::test]
async fn a_stored_response_is_found_in_any_pool_and_after_a_restart() {
    let pods = pods(7);
    let pools = two_pools(&addresses(&pods[..2]), &addresses(&pods[2..]));
    let mut stored = Vec::new();
    let first = podpick().pools(&pools).run(WORKERS).await;
    for topic in 0..5 {
        let reply = first
            .send(post("/v1/responses", json!({"model": "real", "input": topic}).to_string()))
            .await
            .ok();
        stored.push((reply.json()["id"].as_str().unwrap().to_owned(), reply.pod()));
    }
    let received = || pods.iter().map(Pod::received).sum::<u64>();
    let restarted = podpick().pools(&pools).run(WORKERS).await;
    for (podpick, must_search) in [(&first, false), (&restarted, true)] {
        let before = received();
        for (id, home) in &stored {
            let go_on = json!({"model": "real", "input": "more", "previous_response_id": id});
            let (path, cancel) = (format!("/v1/responses/{id}"), format!("/v1/responses/{id}/cancel"));
            for request in [get(&path), post("/v1/responses", go_on.to_string()), post(&cancel, "")] {
                assert_eq!(podpick.send(request).await.ok().pod(), *home);
            }
        }
        assert_eq!(received() - before > 15, must_search);
    }
    assert_eq!(restarted.send(get("/v1/responses/resp_unknown")).await.status, 404);
    let status = restarted.until(|status| status.total("served") >= 10).await;
    assert!(status.total("failed") == 0 && status.endpoints().all(|pod| pod["state"] == "ok"), "{status:?}");
}

#[tokio::test]
async fn a_websocket_reaches_its_models_pool_and_carries_bytes_both_ways() {
    let (first, second) = (pods(1), RawPod::start().await);
    let podpick = podpick().pools(two_pools(&addresses(&first), &[second.address])).run(WORKERS).await;
    let upgrade = "GET /v1/realtime?model=alias HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
    let mut socket = raw::begin(podpick.address, upgrade).await;
    assert!(raw::read_head(&mut socket).await.starts_with("HTTP/1.1 101"));
    assert!(raw::read_head(&mut socket).await.starts_with("GET /v1/realtime?model=real "));
    socket.write_all(b"a frame\r\n\r\n").await.unwrap();
    assert_eq!(raw::read_head(&mut socket).await, "a frame\r\n\r\n");
    podpick.until(|status| status.total("inFlight") == 1).await;
    drop(socket);
    podpick.until(|status| status.total("inFlight") == 0 && status.total("failed") == 0).await;
}

#[tokio::test]
async fn http_1_0_works_and_a_client_that_expects_100_continue_gets_it() {
    let pods = pods(1);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let body = r#"{"model": "sim", "messages": ["hello"]}"#;
    let length = body.len();
    // Istio leaves `100 Continue` to the pod.
    for is_left_to_the_pod in [false, true] {
        let (mut bootstrap, address) = controller.render_envoy(&[]);
        let manager = "/static_resources/listeners/0/filter_chains/0/filters/0/typed_config";
        bootstrap.pointer_mut(manager).unwrap()["proxy_100_continue"] = is_left_to_the_pod.into();
        let _envoy = controller.start_gateway(&bootstrap, 2).await;

        let mut old =
            raw::begin(address, &format!("POST {CHAT} HTTP/1.0\r\ncontent-length: {length}\r\n\r\n{body}"))
                .await;
        let mut answer = String::new();
        old.read_to_string(&mut answer).await.unwrap();
        assert!(answer.starts_with("HTTP/1.0 200") && answer.contains("choices"), "{answer}");

        let head = format!(
            "POST {CHAT} HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: {length}\r\n\r\n"
        );
        let mut waiting = raw::begin(address, &head).await;
        assert!(raw::read_head(&mut waiting).await.starts_with("HTTP/1.1 100"));
        waiting.write_all(body.as_bytes()).await.unwrap();
        assert!(raw::read_head(&mut waiting).await.starts_with("HTTP/1.1 200"));
    }
}

#[tokio::test]
async fn a_pod_is_not_asked_to_compress_what_we_read_and_token_ids_keep_their_pod() {
    let pods = pods(4);
    let podpick = run(&pods).await;
    for (request, is_kept) in [(chat("otters", 1), false), (get("/v1/audio/voices"), true)] {
        let pod = podpick.send(with_header(request, "accept-encoding", "gzip")).await.ok().pod();
        assert_eq!(
            pod_at(&pods, pod).last_request().unwrap().headers.contains_key("accept-encoding"),
            is_kept
        );
    }
    let mut homes = Vec::new();
    for length in [1000, 1100, 1200] {
        let body = json!({"token_ids": Vec::from_iter(0..length)}).to_string();
        homes.push(podpick.send(post("/inference/v1/generate", body)).await.ok().pod());
    }
    assert_eq!(homes, [homes[0]; 3]);
}

#[tokio::test]
async fn each_subagent_is_a_session_of_its_own() {
    let pods = pods(4);
    let podpick = run(&pods).await;
    let send = async |agent: usize, round: usize| {
        let request =
            with_header(chat(format!("{agent} in round {round}"), 1), "x-claude-code-session-id", "parent");
        podpick.send(with_header(request, "x-claude-code-agent-id", agent.to_string())).await.ok().pod()
    };
    let mut homes = Vec::new();
    for agent in 0..16 {
        homes.push(send(agent, 0).await);
    }
    assert!(addresses(&pods).iter().all(|pod| homes.contains(pod)), "{homes:?}");
    for (agent, home) in homes.into_iter().enumerate().rev() {
        assert_eq!(send(agent, 1).await, home);
    }
}

#[tokio::test]
async fn two_listeners_of_one_envoy_each_go_by_their_own_config() {
    let (pods, others) = (pods(2), pods(1));
    let labelled = |pod: &Pod, gpu| json!({"address": pod.address(), "labels": {"gpu": gpu}});
    let pools = json!({"pools": [{"name": "llama", "endpoints": [labelled(&pods[0], "a"), labelled(&pods[1], "b")]}]});
    let controller = podpick().pools(pools).controller().await;
    let other = podpick().pools(pool_of(&others)).controller().await;
    let render = |controller: &Podpick, config: Value| {
        controller.write("config.json", config);
        controller.render_envoy(&["--config", controller.folder().join("config.json").to_str().unwrap()])
    };
    let selecting = |gpu| json!({"selector": {"matchLabels": {"gpu": gpu}}});
    let mut queueing = selecting("a");
    queueing["flowControl"] = json!({"timeoutMs": 300});
    let (mut bootstrap, first) = render(&controller, queueing);
    let (second_bootstrap, second) = render(&controller, selecting("b"));
    // The third has a controller of its own, and so clusters of its own.
    let config = json!({"controller": {"cluster": "other"}, "pools": {"llama": {"clusters": ["theirs"]}}});
    let (mut third_bootstrap, third) = render(&other, config);
    let resources = &mut third_bootstrap["static_resources"];
    let routes = "/listeners/0/filter_chains/0/filters/0/typed_config/route_config/virtual_hosts/0/routes";
    *resources.pointer_mut(routes).unwrap() =
        json!([{"match": {"prefix": "/"}, "route": {"cluster": "theirs"}}]);
    // One process must load one file of the native module.
    let module =
        |bootstrap: &mut Value| envoy::filters(bootstrap)[0]["typed_config"]["dynamic_module_config"].clone();
    let clusters =
        [resources["clusters"][1].clone(), envoy::static_cluster("theirs", &addresses(&others), false)];
    if !module(&mut bootstrap).is_null() {
        envoy::filters(&mut third_bootstrap)[0]["typed_config"]["dynamic_module_config"] =
            module(&mut bootstrap);
    }
    bootstrap["static_resources"]["clusters"].as_array_mut().unwrap().extend(clusters);
    for (name, mut source) in [("second", second_bootstrap), ("third", third_bootstrap)] {
        let mut listener = source["static_resources"]["listeners"][0].take();
        listener["name"] = name.into();
        bootstrap["static_resources"]["listeners"].as_array_mut().unwrap().push(listener);
    }
    let _envoy = controller.start_gateway(&bootstrap, 2).await;
    other.until(|status| status.gateways().len() == 1 && status.is_current()).await;

    let send = podpick_harness::client::send;
    for topic in 0..10 {
        for (listener, pod) in [(first, &pods[0]), (second, &pods[1]), (third, &others[0])] {
            assert_eq!(send(listener, chat(topic, 1)).await.ok().pod(), pod.address());
            assert_eq!(list_seen_by(pod), [pod.address()]);
        }
    }
    for pod in &pods {
        pod.set_extra_load(9, 0);
    }
    eventually(async || match send(first, chat("waits", 1)).await.status {
        429 => Ok(()),
        status => Err(format!("the listener with a queue answered {status}")),
    })
    .await;
    send(second, chat("does not wait", 1)).await.ok();
}

#[test]
fn whatever_python_accepts_is_read_with_the_same_model() {
    let script = repository().join("tests/clients/json_cases.py");
    let cases = Finished::from(std::process::Command::new("python3").arg(script).output().unwrap()).ok();
    let bytes = |hex: &str| -> Vec<u8> {
        (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
    };
    let api = select(&[ParserName::Openai], &Url::new(CHAT.as_bytes())).unwrap();
    assert!(cases.lines().count() > 5000);
    for (body, model) in cases.lines().map(|line| line.split_once(' ').unwrap()) {
        let (body, model) = (bytes(body), (model != "-").then(|| bytes(model)));
        let read = api.read(&body.as_slice()).map(|request| request.model.map(String::into_bytes));
        assert_eq!(read, Ok(model), "{}", String::from_utf8_lossy(&body));
    }
}
