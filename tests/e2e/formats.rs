//! Affinity and usage, for every request format.

use std::collections::BTreeSet;

use podpick_harness::client::{Body, CHAT, Connection, chat_body, post, streamed_chat, with_header};
use podpick_harness::podpick::Status;
use podpick_harness::{pods, pods_with};
use podpick_sim::{Options, grpc};
use prost::Message;
use serde_json::{Value, json};

use crate::*;

fn text(topic: &str, turns: usize) -> String {
    (0..turns * 40).map(|n| format!("{topic} {n}. ")).collect()
}

fn token_ids(topic: &str, turns: usize) -> Vec<u32> {
    text(topic, turns).bytes().map(u32::from).collect()
}

/// Sends three conversations of three turns, checks that each keeps its own pod, and that the usage credited
/// to each pod is what that pod counted.
async fn converse(
    podpick: &Podpick,
    pods: &[Pod],
    name: &str,
    http2: bool,
    request: impl Fn(&str, usize) -> http::Request<Body>,
) -> Status {
    let mut homes = BTreeSet::new();
    for (turns, topics) in [(1, ["a", "b", "c"]), (2, ["c", "b", "a"]), (3, ["b", "c", "a"])] {
        for topic in topics {
            let mut connection = Connection::open(podpick.address, http2).await.unwrap();
            homes.insert((
                topic,
                connection.send(request(&format!("{topic} {name}"), turns)).await.unwrap().ok().pod(),
            ));
        }
    }
    assert!(
        homes.len() == 3 && homes.iter().map(|(_, pod)| pod).collect::<BTreeSet<_>>().len() > 1,
        "{name}: {homes:?}"
    );
    let counted: Vec<_> = pods.iter().map(|pod| pod.prompt_tokens().0).collect();
    podpick.until(|status| status.each("promptTokens") == counted && status.total("inFlight") == 0).await
}

#[tokio::test]
async fn each_json_format_keeps_its_pod_and_is_credited_its_usage() {
    let pods = pods(4);
    let podpick = podpick()
        .pools(pool_of(&pods))
        .config(r#"{"parsers": ["openai", "anthropic", "sglang"]}"#)
        .run(WORKERS)
        .await;
    let turns = |topic: &str, turns| json!(chat_body(topic, turns)["messages"].as_array().unwrap()[1..]);
    type MakeBody<'a> = &'a dyn Fn(&str, usize) -> Value;
    let formats: [(&str, u64, MakeBody); 10] = [
        ("/team/v1/chat/completions/?v=1", 4, &|topic, n| json!({"messages": turns(topic, n)})),
        ("/v1/completions", 4, &|topic, n| json!({"prompt": text(topic, n)})),
        ("/v1/completions", 4, &|topic, n| json!({"prompt": [token_ids(topic, n)]})),
        ("/v1/responses", 4, &|topic, n| json!({"input": turns(topic, n)})),
        ("/v1/messages", 4, &|topic, n| json!({"messages": turns(topic, n)})),
        ("/generate", 4, &|topic, n| json!({"text": text(topic, n)})),
        ("/generate", 4, &|topic, n| json!({"input_ids": token_ids(topic, n)})),
        ("/v1/embeddings", 0, &|topic, n| json!({"input": [text(topic, n)]})),
        ("/v1/rerank", 0, &|topic, n| json!({"query": text(topic, 1), "documents": [n.to_string()]})),
        ("/v1/score", 0, &|topic, n| json!({"text_1": text(topic, 1), "text_2": [n.to_string()]})),
    ];
    let mut expected_output = 0;
    for (index, (path, output, body)) in formats.into_iter().enumerate() {
        for stream in [false, true].into_iter().take(if output > 0 { 2 } else { 1 }) {
            let request = |topic: &str, turns| {
                let mut body = body(topic, turns);
                (body["stream"], body["stream_options"]) = (json!(stream), json!({"include_usage": true}));
                post(path, body.to_string())
            };
            let status = converse(&podpick, &pods, &format!("{index} {stream}"), false, request).await;
            expected_output += 9 * output;
            assert_eq!(
                ["outputTokens", "estimatedOutputTokens", "estimatedPromptTokens"]
                    .map(|field| status.total(field)),
                [expected_output, 0, 0],
                "{path}"
            );
            assert!(
                output == 0
                    || status.each("cachedTokens")
                        == pods.iter().map(|pod| pod.prompt_tokens().1).collect::<Vec<_>>(),
                "{path}"
            );
        }
    }
}

fn grpc_request(path: &str, message: impl Message) -> http::Request<Body> {
    let mut request = post(path, grpc::frame(&message.encode_to_vec()));
    request.headers_mut().insert("content-type", "application/grpc".parse().unwrap());
    request
}

#[tokio::test]
async fn both_grpc_services_keep_their_pod_over_h2c_and_are_refused_in_grpc() {
    let pods = pods_with(4, Options { http2_only: true, ..Options::default() });
    let h2c = |pods: &[Pod]| json!({"pools": [{"name": "llama", "appProtocol": "kubernetes.io/h2c", "endpoints": addresses(pods)}]});
    let podpick = podpick().pools(h2c(&pods)).config(r#"{"parsers": ["vllm-grpc"]}"#).run(WORKERS).await;
    let engine = |topic: &str, turns: usize| {
        let tokenized = grpc::Tokenized { input_ids: token_ids(topic, turns) };
        grpc_request(
            grpc::ENGINE,
            grpc::EngineRequest { request_id: turns.to_string(), tokenized, stream: true },
        )
    };
    converse(&podpick, &pods, "engine", true, engine).await;
    let inference = |topic: &str, turns: usize| {
        grpc_request(
            grpc::INFERENCE,
            grpc::InferenceRequest {
                request_id: turns.to_string(),
                model: "sim".into(),
                text: text(topic, turns),
            },
        )
    };
    let status = converse(&podpick, &pods, "inference", true, inference).await;
    assert_eq!(
        (status.total("outputTokens"), status.total("cachedTokens")),
        (18 * 4, pods.iter().map(|pod| pod.prompt_tokens().1).sum())
    );

    podpick.write("pools.yaml", h2c(&[]));
    podpick.until(|status| status.pool("llama")["ready"] == 0 && status.is_current()).await;
    let refused = Connection::open(podpick.address, true).await.unwrap().send(engine("a", 1)).await.unwrap();
    assert!(
        refused.header("grpc-status") == Some("14")
            && refused.header("grpc-message").unwrap().contains("no ready"),
        "{refused:?}"
    );
}

#[tokio::test]
async fn a_stream_without_usage_is_estimated_apart_from_the_counts_and_its_first_token_is_timed() {
    let pods = pods_with(1, Options { time_scale: 1.0, ..Options::default() });
    let podpick = run(&pods).await;
    podpick.send(streamed_chat("otters", 20)).await.ok();
    let status = podpick.until(|status| status.total("estimatedOutputTokens") == 20).await;
    assert_eq!((status.total("promptTokens"), status.total("outputTokens")), (0, 0));
    assert!(status.total("estimatedPromptTokens").abs_diff(pods[0].prompt_tokens().0) < 20);
    assert!(
        status.endpoint(pods[0].address())["meanFirstTokenMs"].as_f64().unwrap() >= 6.0,
        "one step takes that long"
    );
}

#[tokio::test]
async fn stored_responses_and_sessions_go_back_to_their_pod() {
    let pods = pods(4);
    let podpick = run(&pods).await;
    for stream in [false, true] {
        let mut previous = None;
        for turn in 0..5 {
            let body = json!({"input": text(&format!("{stream} {turn}"), 1), "stream": stream, "previous_response_id": previous.as_ref().map(|(id, _)| id)});
            let reply = podpick.send(post("/v1/responses", body.to_string())).await.ok();
            assert!(previous.is_none_or(|(_, pod)| pod == reply.pod()));
            let id =
                format!("resp_{}", reply.text().split("\"resp_").nth(1).unwrap().split('"').next().unwrap());
            assert_eq!(
                podpick.send(get(&format!("/v1/responses/{id}/input_items"))).await.pod(),
                reply.pod()
            );
            previous = Some((id, reply.pod()));
        }
    }
    let mut homes = BTreeSet::new();
    for session in ["x", "y", "y", "x", "x", "y"] {
        let unread = with_header(post("/v1/audio/speech", r#"{"input": "Hello"}"#), "x-session-id", session);
        homes.insert((session, podpick.send(unread).await.ok().pod()));
    }
    assert_eq!(homes.len(), 2);
    podpick.send(post(CHAT, r#"{"previous_response_id": {"a": []}, "messages": []}"#)).await.ok();
}
