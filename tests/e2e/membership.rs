//! Pods coming and going, by the pools file and by their scrapes.

use podpick_harness::client::chat;
use podpick_harness::traffic::Traffic;
use podpick_harness::{pods, pods_with};
use podpick_sim::{Fault, Options};
use serde_json::json;

use crate::*;

#[tokio::test]
async fn pods_added_to_and_removed_from_the_file_take_effect_without_a_failed_request() {
    let mut pods = pods_with(4, Options { time_scale: 0.5, ..Options::default() });
    let podpick = run(&pods[..1]).await;
    let traffic = Traffic::start(podpick.address);
    for members in [0..3, 1..3, 3..4] {
        podpick.write("pools.yaml", pool_of(&pods[members.clone()]));
        podpick
            .until(|status| {
                status.addresses("llama") == sorted(&pods[members.clone()]) && status.is_current()
            })
            .await;
        traffic.advance(20).await;
        let before: Vec<_> = pods.iter().map(Pod::received).collect();
        traffic.advance(60).await;
        let active: Vec<_> = (0..4).filter(|&index| pods[index].received() > before[index]).collect();
        assert_eq!(active, members.collect::<Vec<_>>());
    }
    pods[0].kill().await;
    traffic.advance(20).await;
    traffic.stop().await;
}

#[tokio::test]
async fn a_broken_file_leaves_the_last_good_state_and_an_error_with_its_line() {
    let pods = pods(2);
    let podpick = run(&pods[..1]).await;
    let version = podpick.status().await.0["version"].clone();
    podpick.write("pools.yaml", "pools:\n  - name: llama\n    endpoints:\n      - 127.0.0.1:http\n");
    let status = podpick.until(|status| status.0["errors"][0].is_string()).await;
    for text in [status.0["errors"][0].to_string(), podpick.ask(&["status"]).ok(), podpick.process.log()] {
        assert!(text.contains("pools.yaml: line 4") && text.contains("the port must be"), "{text}");
    }
    assert_eq!(
        (&status.0["version"], podpick.send(chat("otters", 1)).await.ok().pod()),
        (&version, pods[0].address())
    );

    podpick.write("pools.yaml", pool_of(&pods));
    podpick.until(|status| status.0["errors"] == json!([]) && status.pool("llama")["ready"] == 2).await;
}

#[tokio::test]
async fn a_pod_that_stops_answering_scrapes_leaves_the_lists_and_returns() {
    let pods = pods(2);
    let podpick = run(&pods).await;
    let list_length = async |length: usize| {
        eventually(async || {
            let list = list_seen_by(pod_at(&pods, podpick.send(get("/v1/models")).await.ok().pod()));
            if list.len() == length { Ok(()) } else { Err(format!("the list is {list:?}")) }
        })
        .await;
    };
    // Its queue keeps this test's own requests away from it while it is frozen.
    pods[1].set_extra_load(50, 0);
    until_listed_in_order(&podpick, &pods).await;
    pods[1].set_fault(Fault::Freeze);
    podpick.until(|status| status.endpoint(pods[1].address())["silent"] == true).await;
    list_length(1).await;
    pods[1].set_fault(Fault::None);
    list_length(2).await;
}

#[tokio::test]
async fn without_any_metrics_routing_goes_on_and_status_says_why() {
    let pods = pods(2);
    for pod in &pods {
        pod.set_fault(Fault::MetricsPage("<html>hello</html>".into()));
    }
    let podpick = run(&pods).await;
    let status = podpick.until(|status| status.pool("llama")["warnings"][0].is_string()).await;
    assert!(status.pool("llama")["warnings"][0].to_string().contains("no usable load gauge"));
    let homes =
        [podpick.send(chat("a", 1)).await.ok().pod(), podpick.send(get("/v1/models")).await.ok().pod()];
    assert_ne!(homes[0], homes[1]);
    assert_eq!(podpick.send(chat("a", 2)).await.ok().pod(), homes[0]);
}
