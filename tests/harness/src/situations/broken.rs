//! Pods that answer scrapes and fail requests.

use std::time::{Duration, Instant};

use podpick_sim::{Fault, POISON, Pod};
use serde_json::json;
use tokio::time::timeout;

use super::{WORKERS, failures_among, is_whole, run, until_state};
use crate::client::{chat, post, streamed_chat, try_send, with_header};
use crate::podpick::{Podpick, Setup, pool_of};
use crate::{eventually, pods};

pub async fn error_events(setup: Setup) -> String {
    one_of_four_fails(setup, &[(Fault::ErrorEvent(500), "500")]).await
}

pub async fn broken_streams(setup: Setup) -> String {
    one_of_four_fails(setup, &[(Fault::BreakStream, "broke off"), (Fault::CutStream, "broke off")]).await
}

/// Each fault comes with what status must say of it.
async fn one_of_four_fails(setup: Setup, faults: &[(Fault, &str)]) -> String {
    let pods = crate::pods_with(4, podpick_sim::Options { time_scale: 0.2, ..Default::default() });
    let podpick = run(setup, &pods).await;
    let mut findings = Vec::new();
    for (fault, words) in faults {
        pods[0].set_fault(fault.clone());
        let failed_before = podpick.status().await.total("failed");
        let failed = failures_among(podpick.address, &format!("{fault:?}"), 200).await;
        assert!((1..=20).contains(&failed), "{failed} of 200 requests failed under {fault:?}");
        assert!(until_state(&podpick, &pods[0], "failing").await.contains(words));
        podpick.until(|status| status.each("failed") == [failed_before + failed as u64, 0, 0, 0]).await;
        let back = recover(&podpick, &pods[0]).await;
        findings.push(format!("{failed} of 200 failed, back in {:.1} s", back.as_secs_f64()));
    }
    findings.join("; ")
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
    let early = failures_among(podpick.address, "early", 20).await;
    let late = failures_among(podpick.address, "late", 100).await;
    assert!(early < 10 && late <= 10, "{early} of the first 20 requests failed, and {late} of the next 100");
    assert!(until_state(&podpick, &pods[0], "failing").await.contains("401"));
    assert!(podpick.ask(&["status"]).ok().contains("failing: answered 401"));
    format!("{early} of the first 20 failed, and {late} of the next 100")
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
    let mut given_up = 0;
    for &topic in &theirs {
        let attempt = || timeout(Duration::from_millis(1500), podpick.send(streamed_chat(topic, 4)));
        let reply = match attempt().await {
            Ok(reply) => reply,
            Err(_) => {
                given_up += 1;
                // A client pauses before it retries.
                podpick.until(|status| status.total("failed") == given_up).await;
                attempt().await.expect("the retry went back to the pod")
            }
        };
        assert!(is_whole(&reply));
    }
    assert!(given_up <= 4, "{given_up} requests waited on the pod");
    assert!(until_state(&podpick, &pods[0], "failing").await.contains("no token"));
    format!("{given_up} of its {} conversations waited on it, and no retry", theirs.len())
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
    let failed = failures_among(podpick.address, "slow", 40).await;
    assert!(failed <= 5, "{failed} of 40 requests failed");
    assert!(pods[..2].iter().all(|pod| pod.served() >= 10));
    assert_eq!(podpick.send(in_session(1)).await.ok().pod(), home);
    let next = json!({"input": "and?", "previous_response_id": stored.json()["id"]});
    assert_eq!(respond(next).await.pod(), stored.pod());
    format!("{failed} of 40 failed, all on the third")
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
    podpick.until(|status| status.total("failed") == 30).await;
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
