//! What only the native module does.

use podpick_harness::client::chat;
use podpick_harness::envoy::{real_pid, stat};
use podpick_harness::traffic::Traffic;
use podpick_harness::{pods, pods_with};
use podpick_sim::Options;
use serde_json::json;

use crate::*;

#[tokio::test]
async fn stats_have_labels_and_reloads_leave_no_thread_behind() {
    let pods = pods(2);
    let podpick = podpick().module("native").pools(pool_of(&pods)).config("{}").run(WORKERS).await;
    let (admin, pid) = podpick.status().await.envoy().unwrap();
    podpick.send(chat("otters", 1)).await.ok();
    let picks =
        eventually(async || stat(admin, "picks.pool.llama.reason.Load").await.ok_or("no stat".into())).await;
    assert_eq!(picks, 1);
    for length in [1, 2, 1, 2, 1] {
        podpick.write("config.json", json!({"maxEndpoints": length}));
        eventually(async || {
            let list = list_seen_by(pod_at(&pods, podpick.send(chat("otters", 1)).await.ok().pod()));
            if list.len() == length { Ok(()) } else { Err(format!("the list is {list:?}")) }
        })
        .await;
    }
    eventually(async || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", real_pid(pid))).unwrap().flatten();
        let names = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("comm")).ok());
        let count = names.filter(|name| name == "podpick\n").count();
        if count == 1 { Ok(()) } else { Err(format!("it has {count} threads")) }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_outlives_its_config_leaves_no_stream_for_its_worker_to_reset() {
    // Some request is open at each reload, and ends a few milliseconds after it.
    let pods = pods_with(2, Options { time_scale: 0.1, ..Options::default() });
    let podpick = podpick().module("native").pools(pool_of(&pods)).config("{}").run(WORKERS).await;
    let traffic = Traffic::start(podpick.address);
    for reload in 1..=20 {
        podpick.write("config.json", json!({"uploadTimeoutMs": 1000 + reload}));
        eventually(async || {
            let reloads = podpick.process.log().matches("reloading plugin_config").count();
            if reloads == reload { Ok(()) } else { Err(format!("{reloads} reloads")) }
        })
        .await;
        traffic.advance(20).await;
    }
    traffic.stop().await;
    assert_eq!(podpick.process.log().matches("wrong thread").count(), 0);
}
