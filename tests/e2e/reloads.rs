//! plugin_config is reloaded again and again, while other things change and clients wait.

use std::time::Duration;

use podpick_harness::client::{chat, send};
use podpick_harness::pods;
use podpick_harness::traffic::Traffic;
use serde_json::{Value, json};

use crate::*;

/// The pool `v{deploy}` serves the model. The many others make each update of Envoy's clusters slow.
fn pools(pods: &[Pod], deploy: usize) -> Value {
    let other = |n| json!({"name": format!("p{n}"), "models": [format!("m{n}")], "endpoints": []});
    let mut pools: Vec<_> = (0..100).map(other).collect();
    pools.push(json!({"name": format!("v{deploy}"), "models": ["sim"], "endpoints": addresses(pods)}));
    json!({"pools": pools})
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deploy_that_adds_a_pool_and_reloads_fails_no_request_and_no_readiness_probe() {
    let pods = pods(2);
    let podpick = podpick().pools(pools(&pods, 0)).config("{}").run(WORKERS).await;
    let traffic = Traffic::start(podpick.address);
    for deploy in 1..=10 {
        let (pool, length) = (format!("v{deploy}"), 2 - deploy % 2);
        podpick.write("pools.yaml", pools(&pods, deploy));
        // The reload meets each stage of the pools' update in turn.
        tokio::time::sleep(Duration::from_millis(15 * deploy as u64)).await;
        podpick.write("config.json", json!({"maxEndpoints": length}));
        eventually(async || {
            send(podpick.admin, get("/readyz")).await.ok();
            let pod = podpick.send(chat(deploy, 1)).await.ok().pod();
            let has_served = podpick.status().await.pool(&pool)["totals"]["served"].as_u64() > Some(0);
            let is_done = has_served && list_seen_by(pod_at(&pods, pod)).len() == length;
            if is_done { Ok(()) } else { Err(format!("deploy {deploy} has not taken effect")) }
        })
        .await;
    }
    traffic.stop().await;
}

#[tokio::test]
async fn a_queued_request_times_out_although_reloads_never_stop() {
    let config = |reload: u32| json!({"flowControl": {"timeoutMs": 3000, "maxRequests": 100 + reload}});
    let podpick = podpick().pools(pool_of(&[])).config(config(0)).run(WORKERS).await;
    let keep_reloading = async {
        for reload in 1..=40 {
            tokio::time::sleep(Duration::from_millis(700)).await;
            podpick.write("config.json", config(reload));
        }
    };
    tokio::select! {
        reply = podpick.send(chat("otters", 1)) => assert_eq!(reply.status, 503, "{}", reply.text()),
        () = keep_reloading => panic!("the request outlasted all the reloads"),
    }
}
