//! A CPU limit stops a whole process for the rest of each period in which it has used its share.

use std::time::Duration;

use nix::sys::signal::Signal;
use podpick_harness::envoy::real_pid;
use podpick_harness::pods;
use podpick_harness::process::send_signal;
use podpick_harness::traffic::Traffic;
use serde_json::json;

use crate::*;

/// How long the process is stopped each time. The longest are above podpick's deadlines for a pick, for the owner VM,
/// and for loads.
const STOPS_MS: [u64; 12] = [80, 80, 80, 150, 80, 80, 400, 80, 1300, 80, 2100, 80];
const RUNS_FOR: Duration = Duration::from_millis(20);

async fn throttle(pid: u32) {
    for stop in STOPS_MS {
        send_signal(pid, Signal::SIGSTOP);
        tokio::time::sleep(Duration::from_millis(stop)).await;
        send_signal(pid, Signal::SIGCONT);
        tokio::time::sleep(RUNS_FOR).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_throttled_envoy_or_controller_fails_no_request_blames_no_pod_and_loses_no_count() {
    let pods = pods(3);
    let podpick = run(&pods).await;
    let envoy = real_pid(podpick.status().await.envoy().unwrap().1);
    let traffic = Traffic::start(podpick.address);
    for pid in [envoy, podpick.process.pid()] {
        traffic.advance(20).await;
        throttle(pid).await;
    }
    traffic.advance(20).await;
    let sent = traffic.stop().await;

    let status =
        podpick.until(|status| status.total("served") == sent && status.total("inFlight") == 0).await;
    assert_eq!((status.total("failed"), status.total("fallbacks")), (0, 0));
    podpick.until(|status| status.endpoints().all(|endpoint| endpoint["state"] == "ok")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_model_moves_to_a_new_pool_without_a_failure_although_envoy_stalls_for_seconds() {
    let pods = pods(2);
    let pools = |name: &str| {
        let other = json!({"name": "other", "models": ["other"], "endpoints": []});
        json!({"pools": [other, {"name": name, "models": ["sim"], "endpoints": addresses(&pods)}]})
    };
    let podpick = podpick().pools(pools("old")).run(WORKERS).await;
    let envoy = real_pid(podpick.status().await.envoy().unwrap().1);
    let traffic = Traffic::start(podpick.address);
    traffic.advance(20).await;

    // Its main thread alone can stall for this long, while it compiles a module on a busy machine.
    send_signal(envoy, Signal::SIGSTOP);
    podpick.write("pools.yaml", pools("new"));
    tokio::time::sleep(Duration::from_secs(6)).await;
    send_signal(envoy, Signal::SIGCONT);

    podpick.until(|status| status.pool("new")["totals"]["served"].as_u64() > Some(20)).await;
    traffic.stop().await;
}
