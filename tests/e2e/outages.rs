//! The controller is frozen, away, or swamped.

use std::time::Duration;

use nix::sys::signal::Signal;
use podpick_harness::client::{chat, send, try_send};
use podpick_harness::envoy::static_cluster;
use podpick_harness::netns::isolated;
use podpick_harness::traffic::Traffic;
use podpick_harness::{pods, raw};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use crate::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_is_current_again_after_a_long_freeze_and_stays_so() {
    let pods = pods(2);
    let mut podpick = run(&pods[..1]).await;
    let traffic = Traffic::start(podpick.address);
    podpick.process.signal(Signal::SIGSTOP);
    tokio::time::sleep(Duration::from_secs(9)).await;
    podpick.write("pools.yaml", pool_of(&pods));
    podpick.process.signal(Signal::SIGCONT);
    podpick.until(|status| status.is_current() && status.each("served").get(1) > Some(&0)).await;
    // Longer than a gateway without a stream is still listed.
    tokio::time::sleep(Duration::from_secs(4)).await;
    let status = podpick.status().await;
    assert!(status.gateways()[0]["connected"] == true && status.0["errors"][0].is_null(), "{status:?}");
    send(podpick.admin, get("/readyz")).await.ok();
    traffic.stop().await;
}

#[tokio::test]
async fn under_fail_open_envoy_chooses_for_a_pool_that_was_empty_when_the_controller_left() {
    let pods = pods(1);
    for config in [
        json!({"failureMode": "FailOpen"}),
        json!({"failureMode": "FailOpen", "flowControl": {"timeoutMs": 100}}),
    ] {
        let mut controller = podpick().pools(pool_of(&[])).file("open.json", config).controller().await;
        let (mut bootstrap, listen) = controller.render_envoy(&["--config", "open.json"]);
        // As under Istio, Envoy hears of pods by another way.
        bootstrap["static_resources"]["clusters"][0] = static_cluster("podpick", &addresses(&pods), false);
        let _envoy = controller.start_gateway(&bootstrap, 2).await;
        assert_eq!(send(listen, chat("otters", 1)).await.json()["error"]["code"], "no_endpoints");
        controller.process.stop();
        eventually(async || {
            let reply = send(listen, chat("otters", 1)).await;
            if reply.status == 200 { Ok(()) } else { Err(reply.text()) }
        })
        .await;
    }
}

#[tokio::test]
async fn idle_admin_connections_and_a_low_limit_on_files_starve_neither_probes_nor_scrapes() {
    let pods = pods(40);
    let controller = podpick().pools(pool_of(&pods)).open_files(64).controller().await;
    controller.until(|status| status.endpoints().filter(|pod| pod["load"].is_object()).count() == 40).await;
    let mut idle = Vec::new();
    for _ in 0..400 {
        idle.push(raw::begin(controller.admin, "").await);
    }
    send(controller.admin, get("/healthz")).await.ok();
    // The first made room for others, and the last runs out of time.
    for place in [0, 399] {
        let closed = tokio::time::timeout(podpick_harness::PATIENCE, idle[place].read_u8()).await;
        assert!(closed.unwrap().is_err());
    }
}

#[test]
fn ten_thousand_endpoints_that_refuse_connections_cost_the_live_ones_nothing() {
    isolated(async {
        let pods = pods(4);
        let podpick = run(&pods).await;
        podpick.until(|status| status.endpoints().all(|pod| pod["load"].is_object())).await;
        let traffic = Traffic::start(podpick.address);
        let mut pools = pool_of(&pods);
        let dead = (0..10_000).map(|n| Value::from(format!("127.1.{}.{}:9", n / 250, 1 + n % 250)));
        pools["pools"][0]["endpoints"].as_array_mut().unwrap().extend(dead);
        podpick.write("pools.yaml", pools);
        let status = eventually(async || {
            // A status of this size costs more than the scrapes do, so none is asked for until they are done.
            let found_dead = podpick.process.log().matches("Connection refused").count();
            if found_dead < 10_000 {
                tokio::time::sleep(Duration::from_millis(200)).await;
                return Err(format!("{found_dead} endpoints are known to be dead"));
            }
            let status = podpick.status().await;
            let [ready, usable] = ["ready", "usable"].map(|count| status.pool("llama")[count].clone());
            if ready == 10_004 && usable == 4 {
                Ok(status)
            } else {
                Err(format!("{usable} of {ready} are usable"))
            }
        })
        .await;
        assert_eq!(status.0["scrapeIntervalMs"], 250);
        pods[0].set_extra_load(7, 0);
        podpick
            .until(|status| status.endpoint(pods[0].address())["load"]["waiting"].as_u64() >= Some(7))
            .await;
        traffic.stop().await;
    });
}

#[test]
fn a_port_alone_takes_ipv4_and_ipv6() {
    isolated(async {
        let pods = pods(1);
        let _podpick =
            podpick().pools(pool_of(&pods)).args(["--listen=:8080", "--allow-any-client"]).run(1).await;
        for address in ["127.0.0.1:8080", "[::1]:8080"] {
            try_send(address.parse().unwrap(), chat("otters", 1)).await.unwrap().ok();
        }
    });
}
