//! The limits of docs/access.md, crossed one after another under one cap on memory. `make chaos` crosses that of a
//! state message.

use futures::StreamExt;
use podpick_harness::client::{CHAT, chat, post, send, with_header};
use podpick_harness::envoy::real_pid;
use podpick_harness::pods;
use podpick_harness::process::memory_mib;
use podpick_sim::Fault;
use serde_json::{Value, json};

use crate::*;

const CAP_MIB: f64 = 512.0;

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
async fn each_limit_gives_a_clear_refusal_and_memory_stays_under_a_cap() {
    let pods = pods(2);
    let config = json!({"flowControl": {"maxRequests": 50, "timeoutMs": 30_000}});
    let podpick = podpick().pools(pool_of(&pods)).config(config).run(WORKERS).await;
    let until_error = async |words: &str| {
        drop(podpick.until(|status| status.0["errors"].to_string().contains(words)).await)
    };

    let huge = podpick.send(with_header(post(CHAT, ""), "content-length", (1_u64 << 40).to_string())).await;
    assert_eq!((huge.status, &huge.json()["error"]["code"]), (413, &json!("body_too_large")));
    let nested = format!("{{\"messages\": {}{}}}", "[".repeat(4 << 20), "]".repeat(4 << 20));
    assert_eq!(podpick.send(post(CHAT, nested)).await.status, 400, "the pod judges it");

    let pools: Value = (0..1025).map(|n| json!({"name": format!("p{n}"), "endpoints": []})).collect();
    podpick.write("pools.yaml", json!({"pools": pools}));
    until_error("pool p1024 is left out: there may be at most 1024 pools").await;
    let endpoints: Value = (1..=32_769).map(|port| format!("127.0.0.2:{port}")).collect();
    podpick.write("pools.yaml", json!({"pools": [{"name": "llama", "endpoints": endpoints}]}));
    until_error("32769 endpoints are over the limit").await;
    podpick.write("pools.yaml", " ".repeat(17 << 20));
    until_error("16 MiB").await;
    podpick.send(chat("otters", 1)).await.ok();

    pods[0].set_fault(Fault::MetricsPage("# padding\n".repeat(1 << 20)));
    podpick
        .until(|status| status.endpoint(pods[0].address())["scrapeError"].to_string().contains("8 MiB"))
        .await;
    pods[0].set_fault(Fault::None);

    for pod in &pods {
        pod.set_extra_load(1000, 0);
    }
    podpick
        .until(|status| {
            status.pool("llama")["saturated"] == true
                && status.endpoints().all(|pod| pod["load"]["waiting"] == 1000)
        })
        .await;
    // The controller has those numbers before the gateway does.
    eventually(async || {
        let ranked = send(podpick.admin, post("/explain", "{}")).await.ok().json();
        let is_known = (0..2).all(|place| ranked["pods"][place]["requests"].as_u64() > Some(500));
        if is_known { Ok(()) } else { Err(format!("the Router sees {ranked}")) }
    })
    .await;
    let of_tenant = |tenant: usize| {
        with_header(chat("otters", 1), "x-llm-d-inference-fairness-id", tenant.to_string().repeat(500))
    };
    let mut replies =
        futures::stream::iter(0..2000).map(|tenant| podpick.send(of_tenant(tenant))).buffer_unordered(100);
    for _ in 0..1950 {
        let reply = replies.next().await.unwrap();
        assert_eq!(reply.json()["error"]["code"], "queue_full", "{reply:?}");
    }
    let status = podpick.until(|status| status.pool("llama")["queued"] == 50).await;

    for (name, pid) in
        [("Envoy", real_pid(status.envoy().unwrap().1)), ("the controller", podpick.process.pid())]
    {
        let peak = memory_mib(pid, "VmHWM");
        assert!(peak < CAP_MIB, "{name} grew to {peak} MiB");
    }
}
