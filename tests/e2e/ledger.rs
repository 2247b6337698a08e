//! In-flight counts return to zero however a request ends, and through reloads.

use futures::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Frame;
use podpick_harness::client::{CHAT, Connection, chat, post_frames, send, streamed_chat, try_send};
use podpick_harness::envoy::{Envoy, MANAGER};
use podpick_harness::traffic::Traffic;
use podpick_harness::{pods, pods_with};
use podpick_sim::{Fault, Options};
use serde_json::json;

use crate::*;

#[tokio::test]
async fn in_flight_returns_to_zero_after_completions_errors_and_aborts() {
    let pods = pods_with(1, Options { time_scale: 1.0, ..Options::default() });
    let podpick = run(&pods).await;
    let in_flight = async |count: u64| podpick.until(|status| status.total("inFlight") == count).await;

    // Stays open throughout, so that a release too many would show as well.
    let mut streaming = Connection::open(podpick.address, false).await.unwrap();
    let mut events = streaming.begin(streamed_chat("long", 100_000)).await.unwrap().into_body();
    events.frame().await.unwrap().unwrap();
    in_flight(1).await;

    podpick.send(chat("otters", 1)).await.ok();
    for fault in [Fault::Status(400), Fault::Status(500), Fault::Reset, Fault::BreakStream] {
        pods[0].set_fault(fault);
        let outcome = try_send(podpick.address, streamed_chat("otters", 9)).await;
        assert!(!outcome.is_ok_and(|reply| reply.status == 200));
    }
    pods[0].set_fault(Fault::Hang);
    let half_sent = post_frames(CHAT, stream::iter([Frame::data("{".into())]).chain(stream::pending()));
    let waiting = [chat("a", 1), chat("b", 1), half_sent]
        .map(|request| tokio::spawn(try_send(podpick.address, request)));
    in_flight(3).await;
    for client in &waiting {
        client.abort();
    }
    in_flight(1).await;
    drop((events, streaming));
    in_flight(0).await;
}

#[tokio::test]
async fn a_timeout_releases_the_request_and_is_charged_to_the_pod() {
    let pods = pods(1);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let (mut bootstrap, listen) = controller.render_envoy(&[]);
    bootstrap.pointer_mut(MANAGER).unwrap()["route_config"]["virtual_hosts"][0]["routes"][1]["route"]["timeout"] =
        json!("0.3s");
    let _envoy = Envoy::start(&bootstrap, WORKERS).await;
    controller.until(|status| status.is_current()).await;
    pods[0].set_fault(Fault::Hang);
    assert_eq!(send(listen, chat("otters", 1)).await.status, 504);
    let status = controller.until(|status| status.total("failed") == 1).await;
    assert_eq!((status.total("inFlight"), status.total("served")), (0, 0));
}

#[tokio::test]
async fn a_plugin_config_reload_under_load_fails_no_request_and_keeps_homes_and_counts() {
    let pods = pods_with(4, Options { time_scale: 0.5, ..Options::default() });
    let podpick = podpick().pools(pool_of(&pods)).config("{}").run(WORKERS).await;
    let mut homes = Vec::new();
    for topic in 0..6 {
        homes.push(podpick.send(chat(topic, 40)).await.ok().pod());
    }
    let mut streaming = Connection::open(podpick.address, false).await.unwrap();
    let mut events = streaming.begin(streamed_chat("long", 100_000)).await.unwrap().into_body();
    let traffic = Traffic::start(podpick.address);
    for length in [2, 4, 1, 3] {
        podpick.write("config.json", json!({"maxEndpoints": length}));
        eventually(async || {
            traffic.advance(20).await;
            let lengths: Vec<_> = pods.iter().map(|pod| list_seen_by(pod).len()).collect();
            if lengths == [length; 4] { Ok(()) } else { Err(format!("the lists have lengths {lengths:?}")) }
        })
        .await;
    }
    podpick.write("config.json", "{\n\"maxEndpoint\": 2}");
    podpick
        .until(|status| {
            status.0["errors"][0].as_str().is_some_and(|error| error.contains("config.json: line 2"))
        })
        .await;
    traffic.advance(20).await;
    let sent = traffic.stop().await;

    events.frame().await.unwrap().unwrap();
    podpick.until(|status| status.total("inFlight") == 1 && status.gateways().len() == 1).await;
    drop((events, streaming));
    podpick.until(|status| status.total("inFlight") == 0 && status.total("served") == sent + 7).await;
    for (topic, home) in homes.into_iter().enumerate() {
        assert_eq!(podpick.send(chat(topic, 41)).await.ok().pod(), home);
    }
}
