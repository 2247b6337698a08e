//! For each request, two pods of three fail before the first token in every way, while some clients leave.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use futures::{StreamExt, stream};
use podpick_sim::{FAULTS_HEADER, Fault, Pod};
use serde_json::json;
use tokio::time::timeout;

use super::run;
use crate::client::{Reply, chat_body, post, try_send, with_header};
use crate::podpick::Setup;
use crate::pods;

const CLIENTS: usize = 40;
const LEAVING_IN_100: u32 = 15;
const TOKENS: usize = 4;
/// The pod takes the request, and fails it.
const TAKING: [Fault; 7] = [
    Fault::Status(500),
    Fault::Status(401),
    Fault::ErrorEvent(500),
    Fault::Reset,
    Fault::ResetAfterHeaders,
    Fault::EmptyStream,
    Fault::WebPage,
];
const NOT_TAKING: [Fault; 4] = [Fault::Status(503), Fault::Status(429), Fault::ErrorEvent(503), Fault::None];

pub async fn mixed_faults(setup: Setup, requests: usize) -> String {
    let pods = pods(3);
    for pod in &pods {
        pod.set_fault(Fault::AsAsked);
    }
    let podpick = run(setup, &pods).await;
    let (envoy, mut rng) = (podpick.status().await.envoy(), Rng::with_seed(1));
    let clients = (0..requests).map(|number| client(podpick.address, &pods, number, rng.fork()));
    let replies: Vec<_> = stream::iter(clients).buffer_unordered(CLIENTS).collect().await;
    let stayed = replies.iter().flatten().count();

    let status = podpick
        .until(|status| status.total("inFlight") == 0 && status.total("served") >= stayed as u64)
        .await;
    let served = pods.iter().map(Pod::served).sum::<u64>();
    assert!(status.total("served") <= served, "a request was credited twice: {status:?}");
    assert_eq!(status.envoy(), envoy, "Envoy has restarted");
    let failed = status.total("failed");
    assert!(failed as usize >= requests / 4, "only {failed} attempts met a fault");
    format!(
        "{stayed} of {requests} clients stayed, and each got one whole answer, after {failed} failed attempts"
    )
}

/// `None` if the client has left. Two pods may take a request, so only one of them takes and fails it.
async fn client(address: SocketAddr, pods: &[Pod], number: usize, mut rng: Rng) -> Option<Reply> {
    // If they were always the same two, the gateway would soon avoid them, and few requests would meet a fault.
    let mut faults = [
        TAKING[rng.usize(..TAKING.len())].clone(),
        NOT_TAKING[rng.usize(..NOT_TAKING.len())].clone(),
        Fault::None,
    ];
    rng.shuffle(&mut faults);
    let faults: HashMap<_, _> = pods.iter().map(Pod::address).zip(faults).collect();
    // The Responses API opens its stream before the first token.
    let (path, mut body, last_event) = if rng.bool() {
        (
            "/v1/responses",
            json!({"input": format!("topic {number}"), "max_output_tokens": TOKENS}),
            "response.completed",
        )
    } else {
        ("/v1/chat/completions", chat_body(number, 1), "data: [DONE]")
    };
    body["stream"] = json!(true);
    body["max_completion_tokens"] = json!(TOKENS);
    let request = with_header(post(path, body.to_string()), FAULTS_HEADER, json!(faults).to_string());
    let request = with_header(request, "authorization", format!("Bearer {number}"));
    let reply = try_send(address, request);
    let reply = if rng.u32(..100) < LEAVING_IN_100 {
        timeout(Duration::from_micros(rng.u64(..30_000)), reply).await.ok()?
    } else {
        reply.await
    };
    let reply = reply.unwrap_or_else(|error| panic!("{error:#} under {faults:?}"));
    let text = reply.text();
    let events =
        |name: &str| text.lines().filter(|line| line.starts_with("data:") && line.contains(name)).count();
    let is_whole = reply.status == 200 && events(last_event) == 1 && events("response.created") <= 1;
    assert!(is_whole && !text.contains("simulated fault"), "{reply:?} under {faults:?}");
    Some(reply)
}
