//! What only the native module does.

use podpick_harness::client::chat;
use podpick_harness::envoy::{real_pid, stat};
use podpick_harness::pods;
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
