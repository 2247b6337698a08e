//! Pods that answer scrapes and fail requests.

use std::time::{Duration, Instant};

use podpick_sim::{Fault, POISON, Pod};
use serde_json::json;

use super::{WORKERS, failures_among, is_whole, run, until_state};
use crate::client::{chat, post, streamed_chat, try_send, with_header};
use crate::podpick::{Podpick, Setup, pool_of};
use crate::{eventually, pods};

pub async fn error_events(setup: Setup) -> String {
    let (pods, podpick) = four_pods(setup).await;
    pods[0].set_fault(Fault::ErrorEvent(500));
    assert_eq!(failures_among(podpick.address, "event", 200).await, 0);
    assert!(until_state(&podpick, &pods[0], "failing").await.contains("500"));
    let attempts = pods[0].received();
    assert!((1..=20).contains(&attempts), "the pod got {attempts} of 200 requests");
    podpick.until(|status| status.each("failed") == [attempts, 0, 0, 0]).await;
    let back = recover(&podpick, &pods[0]).await;
    format!("0 of 200 failed, {attempts} tried it, back in {:.1} s", back.as_secs_f64())
}

pub async fn broken_streams(setup: Setup) -> String {
    let (pods, podpick) = four_pods(setup).await;
    let mut findings = Vec::new();
    for fault in [Fault::BreakStream, Fault::CutStream] {
        pods[0].set_fault(fault.clone());
        let before = pods[0].received();
        let failed = failures_among(podpick.address, &format!("{fault:?}"), 200).await;
        let attempts = pods[0].received() - before;
        assert!((1..=20).contains(&attempts), "the pod got {attempts} of 200 requests under {fault:?}");
        assert!(failed as u64 <= attempts, "{failed} failed");
        let status = podpick.until(|status| status.endpoint(pods[0].address())["state"] != "ok").await;
        assert_eq!(status.endpoint(pods[0].address())["reason"], "broke off its response");
        let back = recover(&podpick, &pods[0]).await;
        findings.push(format!("{failed} of 200 failed, back in {:.1} s", back.as_secs_f64()));
    }
    findings.join("; ")
}

async fn four_pods(setup: Setup) -> (Vec<Pod>, Podpick) {
    let pods = crate::pods_with(4, podpick_sim::Options { time_scale: 0.2, ..Default::default() });
    let podpick = run(setup, &pods).await;
    (pods, podpick)
}

/// Mends the pod, and returns how long it takes to be trusted again.
async fn recover(podpick: &Podpick, pod: &Pod) -> Duration {
    pod.set_fault(Fault::None);
    let start = Instant::now();
    eventually(async || {
        assert_eq!(failures_among(podpick.address, &format!("{:?}", start.elapsed()), 4).await, 0);
        let state = podpick.status().await.endpoint(pod.address())["state"].clone();
        if state == "ok" { Ok(()) } else { Err(format!("the pod is {state}")) }
    })
    .await;
    start.elapsed()
}

pub async fn wrong_key(setup: Setup) -> String {
    let pods = pods(2);
    pods[0].set_fault(Fault::WrongKey);
    let podpick = run(setup, &pods).await;
    assert_eq!(failures_among(podpick.address, "key", 120).await, 0);
    let attempts = pods[0].received();
    assert!(attempts <= 20, "the pod got {attempts} of 120 requests");
    assert!(until_state(&podpick, &pods[0], "failing").await.contains("401"));
    assert!(podpick.ask(&["status"]).ok().contains("failing: answered 401"));
    format!("0 of 120 failed, and {attempts} tried it")
}

pub async fn no_tokens(setup: Setup) -> String {
    let pods = pods(3);
    let podpick = run(setup, &pods).await;
    // Its conversations are what draws each retry back to it.
    let mut theirs = Vec::new();
    for topic in 0..18 {
        if podpick.send(chat(topic, 1)).await.ok().pod() == pods[0].address() {
            theirs.push(topic);
        }
    }
    assert!(theirs.len() >= 5, "the pod has only the conversations {theirs:?}");
    pods[0].set_fault(Fault::NoTokens);
    let before = pods[0].received();
    for &topic in &theirs {
        assert!(is_whole(&podpick.send(streamed_chat(topic, 4)).await));
    }
    let waited = pods[0].received() - before;
    assert!(waited <= 2, "{waited} requests waited on the pod");
    assert!(until_state(&podpick, &pods[0], "failing").await.contains("no token"));
    format!("{waited} of its {} conversations waited on it, and none failed", theirs.len())
}

pub async fn slow_pages(setup: Setup) -> String {
    let pods = pods(3);
    pods[2].set_fault(Fault::Status(500));
    let podpick = run(setup, &pods).await;
    let in_session = |topic| with_header(chat(topic, 1), "x-session-id", "one");
    let respond = async |body: serde_json::Value| {
        eventually(async || {
            let reply = podpick.send(post("/v1/responses", body.to_string())).await;
            if reply.status == 200 { Ok(reply) } else { Err(reply.text()) }
        })
        .await
    };
    let stored = respond(json!({"input": "hello"})).await;
    let home = eventually(async || {
        let reply = podpick.send(in_session(0)).await;
        if reply.status == 200 { Ok(reply.pod()) } else { Err(reply.text()) }
    })
    .await;

    let before = pods[0].probes("/metrics");
    for pod in &pods[..2] {
        pod.set_fault(Fault::SlowMetrics(1500));
    }
    eventually(async || {
        assert!(podpick.status().await.endpoints().all(|pod| pod["silent"] == false));
        if pods[0].probes("/metrics") >= before + 2 { Ok(()) } else { Err("no slow page yet".into()) }
    })
    .await;
    assert_eq!(failures_among(podpick.address, "slow", 40).await, 0);
    assert!(pods[..2].iter().all(|pod| pod.served() >= 10));
    assert_eq!(podpick.send(in_session(1)).await.ok().pod(), home);
    let next = json!({"input": "and?", "previous_response_id": stored.json()["id"]});
    assert_eq!(respond(next).await.pod(), stored.pod());
    "0 of 40 failed".to_owned()
}

pub async fn poison(setup: Setup) -> String {
    let pods = pods(4);
    let mut pools = pool_of(&pods);
    pools["pools"][0]["objectives"] = json!({"batch": -1});
    let podpick = setup.pools(pools).run(WORKERS).await;
    let mut homes = Vec::new();
    for topic in 0..8 {
        homes.push(podpick.send(chat(topic, 2)).await.ok().pod());
    }
    for pod in &pods {
        pod.set_fault(Fault::Poison);
    }
    // The same request again and again, different ones in turn, and a burst.
    let poisoned = |n: usize| try_send(podpick.address, chat(format!("{POISON} {n}"), 1));
    for n in [0; 6].into_iter().chain(1..13) {
        assert_eq!(poisoned(n).await.unwrap().status, 500);
    }
    futures::future::join_all((13..25).map(poisoned)).await;
    podpick.until(|status| status.total("failed") == 60).await;
    assert!(podpick.status().await.endpoints().all(|pod| pod["failing"] == false));

    for pod in &pods {
        pod.set_extra_load(20, 0);
    }
    podpick.until(|status| status.pool("llama")["saturated"] == true).await;
    let sheddable = with_header(chat("batch", 1), "x-llm-d-inference-objective", "batch");
    assert_eq!(podpick.send(sheddable).await.status, 429);
    for pod in &pods[1..] {
        pod.set_extra_load(0, 0);
    }
    podpick.until(|status| status.pool("llama")["saturated"] == false).await;
    // The first conversation's pod drains last, so it is routed right only if status is not ahead of the gateway.
    pods[0].set_extra_load(0, 0);
    podpick.until(|status| status.endpoints().all(|pod| pod["load"]["waiting"] == 0)).await;
    for (topic, home) in homes.iter().enumerate() {
        assert_eq!(podpick.send(chat(topic, 3)).await.ok().pod(), *home);
    }
    "after 30 such requests, 8 of 8 conversations kept their pod, and shedding worked".to_owned()
}
