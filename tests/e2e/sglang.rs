//! Where SGLang differs from vLLM: its readiness, and its two pages.

use podpick_harness::client::chat;
use podpick_harness::pods_with;
use podpick_sim::{Fault, Flavor, Options};

use crate::*;

fn sglangs(count: usize) -> Vec<Pod> {
    pods_with(count, Options { flavor: Flavor::Sglang { loads: true }, ..Options::default() })
}

async fn until_probed(pod: &Pod, path: &str, times: u64) {
    eventually(async || if pod.probes(path) >= times { Ok(()) } else { Err(format!("{path} is not read")) })
        .await;
}

#[tokio::test]
async fn a_server_that_is_not_ready_gets_no_request() {
    let pods = sglangs(2);
    let podpick = run(&pods).await;
    pods[0].set_fault(Fault::Paused);
    podpick.until(|status| status.endpoint(pods[0].address())["state"] == "loading").await;
    for topic in 0..6 {
        assert_eq!(podpick.send(chat(topic, 1)).await.ok().pod(), pods[1].address());
    }
    pods[0].set_fault(Fault::None);
    podpick.until(|status| status.endpoint(pods[0].address())["state"] == "ok").await;
}

#[tokio::test]
async fn a_queue_that_stands_still_on_the_load_page_is_still_a_queue() {
    let pods = sglangs(1);
    pods[0].set_extra_load(40, 0);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    // These readings take longer than gauges are believed on /metrics.
    until_probed(&pods[0], "/v1/loads", 16).await;
    assert_eq!(controller.status().await.endpoint(pods[0].address())["load"]["waiting"], 40);
}

#[tokio::test]
async fn the_size_of_hicache_is_read_once_the_server_has_warmed_up_and_again_after_a_restart() {
    let mut pods = sglangs(1);
    pods[0].set_fault(Fault::MetricsPage("sglang:max_total_num_tokens 500000\n".into()));
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    until_probed(&pods[0], "/v1/loads", 2).await;
    for tokens in [1_000_000, 3_000_000] {
        let page = format!("sglang:num_queue_reqs 0\nsglang:hicache_host_total_tokens {tokens}\n");
        pods[0].set_fault(Fault::MetricsPage(page));
        controller.until(|status| status.endpoints().all(|pod| pod["load"]["offloadTokens"] == tokens)).await;
        pods[0].kill().await;
        controller.until(|status| status.endpoints().all(|pod| pod["state"] == "silent")).await;
        pods[0].restart().unwrap();
    }
}
