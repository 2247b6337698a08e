//! Moving down the list, and who gets the credit.

use podpick_harness::client::chat;
use podpick_harness::podpick::{EXT_PROC, module_under_test};
use podpick_harness::{eventually, pods};
use podpick_sim::Fault;

use crate::*;

/// Three pods that are listed in their own order.
async fn ranked(args: &[&str]) -> (Vec<Pod>, Podpick) {
    let pods = pods(3);
    rank_in_order(&pods);
    let podpick =
        podpick().pools(pool_of(&pods)).args(["--scrape-interval", "1h"]).args(args).run(WORKERS).await;
    until_listed_in_order(&podpick, &pods).await;
    (pods, podpick)
}

#[tokio::test]
async fn after_a_refusal_and_a_503_the_third_pod_serves_and_alone_is_credited() {
    let (mut pods, podpick) = ranked(&[]).await;
    let before = podpick.status().await.each("served");
    pods[0].kill().await;
    pods[1].set_fault(Fault::Status(503));
    let reply = podpick.send(chat("otters", 1)).await.ok();
    assert_eq!((list_seen_by(&pods[1]), reply.pod()), (addresses(&pods), pods[2].address()));
    assert_eq!(reply.header(SERVED), Some(reply.pod().to_string().as_str()));
    let status = podpick.until(|status| status.total("fallbacks") > 0 && status.total("inFlight") == 0).await;
    assert_eq!(status.each("served"), [before[0], before[1], before[2] + 1]);
    assert_eq!((status.each("failed"), status.each("fallbacks")), (vec![1, 1, 0], vec![0, 0, 1]));
}

#[tokio::test]
async fn a_conversation_follows_the_pod_that_really_served_it() {
    let pods = pods(3);
    let podpick = run(&pods).await;
    let home = podpick.send(chat("otters", 1)).await.ok().pod();
    pod_at(&pods, home).set_fault(Fault::Status(503));
    let fallback = podpick.send(chat("otters", 5)).await.ok().pod();
    pod_at(&pods, home).set_fault(Fault::None);
    assert_ne!(fallback, home);
    assert_eq!(podpick.send(chat("otters", 6)).await.ok().pod(), fallback);
}

#[tokio::test]
async fn with_all_pods_down_or_all_answering_503_nobody_is_credited() {
    let mut pods = pods(3);
    let podpick = run_unscraped(&pods).await;
    for pod in &pods {
        pod.set_fault(Fault::Status(503));
    }
    let from_a_pod = podpick.send(chat("otters", 1)).await;
    for pod in &mut pods {
        pod.kill().await;
    }
    for reply in [from_a_pod, podpick.send(chat("otters", 1)).await] {
        assert_eq!((reply.status, reply.header(SERVED)), (503, None));
    }
    let status = podpick.until(|status| status.each("failed") == [2, 2, 2]).await;
    assert_eq!((status.total("served"), status.total("inFlight")), (0, 0));
}

#[tokio::test]
async fn an_empty_pool_gives_503_with_its_cause() {
    let reply = run(&[]).await.send(chat("otters", 1)).await;
    assert_eq!((reply.status, reply.header("content-type")), (503, Some("application/json")));
    assert_eq!(reply.json()["error"]["message"], "podpick: the pool `llama` has no ready endpoints");
}

#[tokio::test]
async fn a_pod_that_keeps_failing_drops_to_the_end_until_it_recovers() {
    let (pods, podpick) = ranked(&[]).await;
    pods[0].set_fault(Fault::Status(503));
    let last_to_first = [1, 2, 0].map(|index| pods[index].address());
    eventually(async || {
        assert_eq!(podpick.send(chat("otters", 1)).await.ok().pod(), pods[1].address());
        let is_failing = podpick.status().await.endpoint(pods[0].address())["failing"] == true;
        let is_last = list_seen_by(&pods[1]) == last_to_first;
        if is_failing && is_last { Ok(()) } else { Err(format!("failing: {is_failing}, last: {is_last}")) }
    })
    .await;
    pods[0].set_fault(Fault::None);
    eventually(async || {
        let pod = podpick.send(chat("otters", 1)).await.ok().pod();
        if pod == pods[0].address() { Ok(()) } else { Err("the first pod still rests".into()) }
    })
    .await;
    until_listed_in_order(&podpick, &pods).await;
    podpick.until(|status| status.endpoint(pods[0].address())["failing"] == false).await;
}

#[tokio::test]
async fn a_request_that_a_pod_took_is_retried_behind_the_picker_only_on_request() {
    let (by_default, retries) = if module_under_test() == EXT_PROC { (503, 0) } else { (200, 1) };
    for (args, status, reached_second) in [(&[][..], by_default, retries), (&["--retry-taken"], 200, 1)] {
        let (pods, podpick) = ranked(args).await;
        let before = pods[1].received();
        pods[0].set_fault(Fault::Reset);
        assert_eq!(podpick.send(chat("otters", 1)).await.status, status);
        assert_eq!(pods[1].received() - before, reached_second);
    }
}

#[tokio::test]
async fn a_burst_for_a_dead_pod_all_falls_back() {
    let (mut pods, podpick) = ranked(&[]).await;
    pods[0].kill().await;
    let replies = futures::future::join_all((0..200).map(|topic| podpick.send(chat(topic, 1)))).await;
    assert!(replies.iter().all(|reply| reply.status == 200));
}
