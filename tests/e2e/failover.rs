//! The gate: a pod's failure before the first token does not reach the client.

use std::process::Command;

use http_body_util::BodyExt;
use podpick_harness::client::{Body, Connection, Reply, chat, post, send, streamed_chat, with_header};
use podpick_harness::envoy::remove_gate;
use podpick_harness::netns::{ipv4, isolated};
use podpick_harness::{PATIENCE, pods, pods_with, situations};
use podpick_sim::{Fault, Options};
use serde_json::json;

use crate::*;

/// Three pods that are listed in their own order, and have answered a stream.
async fn ranked(options: Options) -> (Vec<Pod>, Podpick) {
    let pods = pods_with(3, options);
    rank_in_order(&pods);
    let podpick = run(&pods).await;
    until_listed_in_order(&podpick, &pods).await;
    podpick.send(streamed_chat("warm", 1)).await.ok();
    (pods, podpick)
}

/// One client's failures do not steer another's conversation, so this goes to the first pod whatever came before.
fn of_client(request: http::Request<Body>, client: impl std::fmt::Display) -> http::Request<Body> {
    with_header(request, "authorization", format!("Bearer {client}"))
}

fn streamed_response(topic: &str) -> http::Request<Body> {
    post("/v1/responses", json!({"input": topic, "stream": true}).to_string())
}

#[track_caller]
fn assert_one_whole_response(reply: &Reply) {
    let count = |kind: &str| reply.text().matches(&format!(r#""type":"response.{kind}""#)).count();
    assert_eq!((reply.status, count("created"), count("completed")), (200, 1, 1), "{reply:?}");
    assert!(
        reply.text().matches("resp_").count()
            == reply.text().matches(&format!("resp_{}_", reply.pod().port())).count()
    );
}

#[tokio::test]
async fn each_failure_before_the_first_token_moves_the_request_and_only_the_second_pod_is_credited() {
    let (pods, podpick) = ranked(Options::default()).await;
    let faults = [
        Fault::Status(500),
        Fault::Status(429),
        Fault::ErrorEvent(500),
        Fault::Reset,
        Fault::ResetAfterHeaders,
        Fault::EmptyStream,
        Fault::WebPage,
    ];
    for (client, fault) in faults.iter().enumerate() {
        // Its session keeps each client on the first pod until that fails it.
        let request = || {
            with_header(of_client(streamed_response("otters"), client), "x-session-id", client.to_string())
        };
        pods[0].set_fault(Fault::None);
        eventually(async || {
            let pod = podpick.send(request()).await.ok().pod();
            if pod == pods[0].address() { Ok(()) } else { Err("the first pod still rests".into()) }
        })
        .await;
        pods[0].set_fault(fault.clone());
        let reply = podpick.send(request()).await;
        assert_one_whole_response(&reply);
        assert_eq!((reply.pod(), reply.header("x-podpick-retry")), (pods[1].address(), None), "{fault:?}");
    }
    let served: Vec<_> = pods.iter().map(Pod::served).collect();
    let status =
        podpick.until(|status| status.each("served") == served && status.total("inFlight") == 0).await;
    assert_eq!(status.each("failed"), [faults.len() as u64, 0, 0]);
}

#[tokio::test]
async fn a_request_that_kills_pods_reaches_two_and_its_client_gets_one_clear_error() {
    let pods = pods(4);
    let podpick = run(&pods).await;
    for (fault, status, words) in [
        (Fault::Reset, 503, "no_pod_answered"),
        (Fault::ResetAfterHeaders, 503, "no_pod_answered"),
        (Fault::EmptyStream, 503, "no_pod_answered"),
        (Fault::Status(500), 500, "a simulated fault"),
        (Fault::ErrorEvent(500), 200, "a simulated fault"),
    ] {
        for pod in &pods {
            pod.set_fault(fault.clone());
        }
        let before: u64 = pods.iter().map(Pod::received).sum();
        let reply = podpick.send(streamed_response(&format!("{fault:?}"))).await;
        assert_eq!((reply.status, reply.text().matches(words).count()), (status, 1), "{fault:?}: {reply:?}");
        assert_eq!(pods.iter().map(Pod::received).sum::<u64>() - before, 2, "{fault:?}");
    }
    let status = podpick.until(|status| status.total("failed") == 10 && status.total("inFlight") == 0).await;
    assert!(status.endpoints().all(|pod| pod["failing"] == false), "{status:?}");
}

#[tokio::test]
async fn a_pod_that_hangs_before_or_after_its_headers_loses_the_request() {
    let hang = async |fault: Fault, request| {
        let (pods, podpick) = ranked(Options::default()).await;
        let before = pods[2].received();
        pods[0].set_fault(fault.clone());
        let reply = podpick.send(request).await.ok();
        assert_eq!((reply.pod(), pods[2].received()), (pods[1].address(), before), "{fault:?}");
        podpick.until(|status| status.each("failed") == [1, 0, 0] && status.total("inFlight") == 0).await;
        reply
    };
    let (after_headers, ..) = tokio::join!(
        hang(Fault::NoTokens, streamed_response("otters")),
        hang(Fault::Hang, chat("otters", 1)),
        hang(Fault::Freeze, streamed_chat("otters", 4)),
    );
    assert_one_whole_response(&after_headers);
}

#[tokio::test]
async fn a_long_prefill_and_a_long_answer_that_does_not_stream_keep_their_pod() {
    let pods = pods_with(3, Options { time_scale: 1.0, ..Options::default() });
    let podpick = run(&pods).await;
    podpick.send(streamed_chat("warm", 1)).await.ok();
    // Each takes about twelve seconds, which is past the time at which a hedge opens.
    let long_prefill = json!({"stream": true, "max_tokens": 1, "prompt": "0 ".repeat(400_000)});
    let long_answer = json!({"max_tokens": 1500, "prompt": "A story"});
    let replies =
        [long_prefill, long_answer].map(|body| podpick.send(post("/v1/completions", body.to_string())));
    futures::future::join_all(replies).await.into_iter().for_each(|reply| drop(reply.ok()));
    let status = podpick.until(|status| status.total("served") == 3).await;
    assert_eq!((pods.iter().map(Pod::received).sum::<u64>(), status.total("failed")), (3, 0));
}

#[tokio::test]
async fn clients_that_stay_get_one_whole_answer_whatever_two_pods_of_three_do() {
    situations::mixed_faults(podpick(), 600).await;
}

#[tokio::test]
async fn status_warns_while_requests_pass_no_gate_and_a_reset_is_then_not_retried() {
    let pods = pods(2);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let (mut bootstrap, listen) = controller.render_envoy(&[]);
    remove_gate(&mut bootstrap);
    let _envoy = controller.start_gateway(&bootstrap, 2).await;
    send(listen, chat("otters", 1)).await.ok();
    controller.until(|status| status.pool("llama")["warnings"].to_string().contains("pass no gate")).await;
    assert!(
        send(controller.admin, get("/metrics"))
            .await
            .text()
            .contains("podpick_ungated_total{pool=\"llama\"} 1\n")
    );
    for pod in &pods {
        pod.set_fault(Fault::Reset);
    }
    assert_eq!(send(listen, chat("otters", 2)).await.status, 503);
    assert_eq!(pods.iter().map(Pod::received).sum::<u64>(), 2);
}

#[tokio::test]
async fn with_flow_control_a_request_waits_while_the_only_pod_loads_its_model() {
    let pods = pods(1);
    pods[0].set_fault(Fault::Loading);
    let podpick = podpick().pools(pool_of(&pods)).config(r#"{"flowControl": {}}"#).run(WORKERS).await;
    podpick.until(|status| status.endpoint(pods[0].address())["state"] == "loading").await;
    let client = tokio::spawn(send(podpick.address, chat("otters", 1)));
    podpick.until(|status| status.pool("llama")["queued"] == 1).await;
    pods[0].set_fault(Fault::None);
    client.await.unwrap().ok();
    assert_eq!(pods[0].received(), 1);
}

#[test]
fn a_stream_ends_with_an_error_when_its_host_vanishes() {
    isolated(async {
        // It sends no event after the first, so nothing but a probe crosses the connection.
        let listen = (ipv4(1), 8000).into();
        let pods = [Pod::start(Options {
            listen,
            time_scale: 1.0,
            tokens_per_event: 1_000_000,
            ..Options::default()
        })
        .unwrap()];
        let podpick = run(&pods).await;
        let mut connection = Connection::open(podpick.address, false).await.unwrap();
        let mut events = connection.begin(streamed_chat("otters", 100_000)).await.unwrap().into_body();
        events.frame().await.unwrap().unwrap();
        let lose_packets =
            format!("PATH=$PATH:/usr/sbin:/sbin; ip route replace table local blackhole {}", ipv4(1));
        assert!(Command::new("sh").args(["-c", &lose_packets]).status().unwrap().success());
        let end = tokio::time::timeout(PATIENCE, events.collect()).await;
        assert!(end.expect("the stream is still open").is_err());
    });
}
