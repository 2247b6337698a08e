//! Pods that cannot take requests at all.

use podpick_sim::Fault;

use super::{failures_among, run, until_state};
use crate::client::{chat, get, send};
use crate::podpick::Setup;
use crate::{eventually, pods};

pub async fn loading(setup: Setup) -> String {
    let pods = pods(8);
    for pod in &pods[..6] {
        pod.set_fault(Fault::Loading);
    }
    let podpick = run(setup, &pods).await;
    assert_eq!(failures_among(podpick.address, "early", 16).await, 0);
    assert!(until_state(&podpick, &pods[0], "loading").await.contains("503"));
    assert!(pods[..6].iter().all(|pod| pod.received() == 0));
    assert_eq!(podpick.status().await.pool("llama")["usable"], 2);

    pods[0].set_fault(Fault::None);
    eventually(async || {
        assert_eq!(failures_among(podpick.address, &pods[7].served().to_string(), 4).await, 0);
        if pods[0].served() > 0 { Ok(()) } else { Err("the pod that has loaded gets nothing".into()) }
    })
    .await;
    "0 of 16 failed, and none went to them".to_owned()
}

pub async fn asleep(setup: Setup) -> String {
    let pods = pods(3);
    pods[0].set_fault(Fault::Asleep);
    let podpick = run(setup, &pods).await;
    until_state(&podpick, &pods[0], "asleep").await;
    assert_eq!((failures_among(podpick.address, "night", 30).await, pods[0].received()), (0, 0));
    pods[0].set_fault(Fault::None);
    until_state(&podpick, &pods[0], "ok").await;
    "0 of 30 failed, and none went to it".to_owned()
}

pub async fn mass_death(setup: Setup) -> String {
    let mut pods = pods(8);
    // Their queues put the five first in every list, and without scrapes only requests can find them dead.
    for pod in &pods[5..] {
        pod.set_extra_load(0, 3);
    }
    let podpick = run(setup.args(["--scrape-interval", "1h"]), &pods).await;
    podpick.until(|status| status.endpoints().all(|pod| pod["load"].is_object())).await;
    futures::future::join_all(pods[..5].iter_mut().map(|pod| pod.kill())).await;
    assert_eq!(failures_among(podpick.address, "after", 60).await, 0);
    "0 of 60 failed".to_owned()
}

pub async fn all_refuse(setup: Setup) -> String {
    let mut pods = pods(2);
    let podpick = run(setup, &pods).await;
    podpick.until(|status| status.pool("llama")["usable"] == 2).await;
    for pod in &mut pods {
        pod.kill().await;
    }
    podpick.until(|status| status.pool("llama")["usable"] == 0).await;
    let (text, metrics) = (podpick.ask(&["status"]).ok(), send(podpick.admin, get("/metrics")).await.text());
    assert!(text.contains("0 of 2 ready") && text.contains("none of its 2 endpoints"), "{text}");
    assert!(metrics.contains("podpick_usable_endpoints{pool=\"llama\"} 0\n"), "{metrics}");
    let reply = podpick.send(chat("otters", 1)).await;
    assert_eq!((reply.status, reply.json()["error"]["code"].as_str()), (503, Some("no_pod_answered")));
    "status and the gauge say 0 usable, and clients get JSON".to_owned()
}
