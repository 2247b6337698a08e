//! Several gateways in front of one pool, and how load spreads.

use std::collections::BTreeSet;

use podpick_harness::client::{CHAT, Connection, chat, chat_body, post, send, streamed_chat, try_send};
use podpick_harness::traffic::Traffic;
use podpick_harness::{pods, pods_with};
use podpick_sim::{Fault, Options};
use serde_json::json;

use crate::*;

fn slow_pods(count: usize) -> Vec<Pod> {
    pods_with(count, Options { time_scale: 1.0, ..Options::default() })
}

/// Starts streams that last until the result is dropped.
async fn hold(
    address: SocketAddr,
    requests: impl Iterator<Item = http::Request<podpick_harness::client::Body>>,
) -> impl Sized {
    futures::future::join_all(requests.map(async |request| {
        let mut connection = Connection::open(address, false).await.unwrap();
        (connection.begin(request).await.unwrap(), connection)
    }))
    .await
}

#[tokio::test]
async fn a_conversation_keeps_its_pod_on_another_gateway_on_a_new_one_and_without_the_controller() {
    let pods = pods(4);
    let mut controller = podpick().pools(pool_of(&pods)).controller().await;
    let ((first, a), (second, b)) = (controller.gateway(2, &[]).await, controller.gateway(2, &[]).await);
    let turn = async |gateway, topics: std::ops::Range<usize>, turns| {
        let mut homes = Vec::new();
        // In another order each time, so that taking turns would not pass for affinity.
        for topic in topics.clone().map(|n| topics.start + n * (turns * 2 - 1) % 8) {
            homes.push((topic, send(gateway, chat(topic, turns)).await.ok().pod()));
        }
        BTreeSet::from_iter(homes)
    };
    let homes = turn(a, 0..8, 1).await;
    // Events are sent no later than the counts.
    controller.until(|status| status.total("served") == 8).await;
    assert_eq!(turn(b, 0..8, 2).await, homes);
    let (_third, c) = controller.gateway(2, &[]).await;
    assert_eq!(turn(c, 0..8, 3).await, homes);

    controller.process.stop();
    for envoy in [&first, &second] {
        eventually(async || {
            (envoy.stat("controller_connected").await == Some(0))
                .then_some(())
                .ok_or("still connected".into())
        })
        .await;
    }
    let homes = turn(a, 8..16, 1).await;
    assert_eq!(turn(b, 8..16, 2).await, homes);
    assert!(homes.iter().map(|(_, pod)| pod).collect::<BTreeSet<_>>().len() > 1);
}

#[tokio::test]
async fn a_gateway_avoids_anothers_load_until_that_gateway_is_lost() {
    let pods = slow_pods(2);
    let controller = podpick().pools(pool_of(&pods)).args(["--scrape-interval=1h"]).controller().await;
    let ((mut lost, a), (_second, b)) = (controller.gateway(1, &[]).await, controller.gateway(2, &[]).await);
    controller.until(|status| status.endpoints().all(|pod| pod["load"].is_object())).await;
    let _stream = hold(a, [streamed_chat("long", 100_000)].into_iter()).await;
    controller.until(|status| status.total("inFlight") == 1).await;
    let reached = async || {
        BTreeSet::from([
            send(b, get("/version")).await.pod(),
            send(b, get("/version")).await.pod(),
            send(b, get("/version")).await.pod(),
        ])
        .len()
    };
    assert_eq!(reached().await, 1);
    lost.process.stop();
    eventually(async || if reached().await == 2 { Ok(()) } else { Err("its load still counts".into()) })
        .await;
}

#[tokio::test]
async fn a_wave_between_two_scrapes_and_a_burst_with_one_long_prefix_both_spread() {
    // First tokens would teach the gateway each pod's speed, and a busy machine makes those differ.
    let pods = pods(4);
    for pod in &pods {
        pod.set_fault(Fault::Hang);
    }
    let podpick = run_unscraped(&pods).await;
    for (shared, allowed) in [(0, 9..=11), (2000, 4..=16)] {
        let request = |n| {
            let mut body = chat_body(n, 1);
            body["messages"][0]["content"] =
                json!(if shared > 0 { "A long manual. ".repeat(shared) } else { format!("{n:40}") });
            try_send(podpick.address, post(CHAT, body.to_string()))
        };
        let clients: tokio::task::JoinSet<_> = (10..50).map(request).collect();
        let counts = podpick.until(|status| status.total("inFlight") == 40).await.each("inFlight");
        assert!(counts.iter().all(|count| allowed.contains(count)), "{counts:?}");
        drop(clients);
        podpick.until(|status| status.total("inFlight") == 0).await;
    }
}

#[tokio::test]
async fn a_new_pod_gets_traffic_without_being_flooded() {
    let pods = slow_pods(3);
    let podpick = run(&pods[..2]).await;
    let wave = |topics: std::ops::Range<u32>| {
        hold(podpick.address, topics.map(|n| streamed_chat(format!("{n:200}"), 20_000)))
    };
    let _first = wave(0..12).await;
    podpick.write("pools.yaml", pool_of(&pods));
    podpick.until(|status| status.pool("llama")["ready"] == 3 && status.is_current()).await;
    let _second = wave(12..42).await;
    let counts = podpick.until(|status| status.total("inFlight") == 42).await.each("inFlight");
    assert!((6..=18).contains(&counts[2]), "{counts:?}");
}

#[tokio::test]
async fn a_pod_that_fails_fast_attracts_no_traffic_although_it_looks_idle() {
    let pods = slow_pods(3);
    pods[0].set_fault(Fault::Status(503));
    let podpick = run(&pods).await;
    let (traffic, start) = (Traffic::start(podpick.address), std::time::Instant::now());
    traffic.advance(300).await;
    traffic.stop().await;
    // Three failures, those that were under way by then, and at most a probe a second.
    assert!(pods[0].received() <= 3 + 4 + start.elapsed().as_secs(), "{}", pods[0].received());
}
