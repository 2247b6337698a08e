//! The page while servers, podpick or the network come and go.

use std::time::Duration;

use nix::sys::signal::Signal;
use podpick_harness::client::{Connection, Reply};
use podpick_harness::pods_with;
use podpick_sim::Options;

use super::*;

const GREEN: &str = "[...document.querySelectorAll('main .good')].filter(node =>
    getComputedStyle(node).color !== getComputedStyle(document.querySelector('.dim')).color).length";

/// As the page would show it.
fn cached_share_of(reply: Reply) -> String {
    let usage = reply.json()["usage"].take();
    let cached = usage["prompt_tokens_details"]["cached_tokens"].as_f64().unwrap();
    format!("{}%", (100.0 * cached / usage["prompt_tokens"].as_f64().unwrap()).round())
}

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn a_server_that_stops_leaves_the_count_and_is_back_without_any_traffic() {
    let mut pods = pods(3);
    let podpick = run(&pods).await;
    let mut tab = open(&podpick).await;
    tab.until_it_shows("3 of 3 ready").await;
    let address = podpick.send(chat("otters", 9)).await.ok().pod();
    pod_at(&pods, address).set_fault(Fault::Reset);
    podpick.send(chat("otters", 10)).await.ok();
    pods.retain(|pod| pod.address() != address);
    tab.until(&column("pool llama", "State"), |states| starts_with(&states[0], "silent")).await;
    tab.until_it_shows("2 of 3 ready").await;
    let _again = Pod::start(Options { listen: address, ..Options::default() }).unwrap();
    tab.until(&column("pool llama", "State"), |states| *states == json!(["ok", "ok", "ok"])).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium: make test-monitoring"]
async fn a_drain_and_an_outage_are_plain_to_see_and_leave_a_gap_and_sound_figures() {
    let pods = pods_with(1, Options { time_scale: 1.0, ..Options::default() });
    let mut podpick = run(&pods).await;
    let mut tab = open(&podpick).await;
    let cached = column("pool llama", "Cached");
    for topic in 0..20 {
        podpick.send(chat(topic, 1)).await.ok();
    }
    tab.until(&cached, |shares| shares.to_string().contains('%')).await;
    assert_ne!(tab.evaluate(GREEN).await, 0);
    let mut connection = Connection::open(podpick.address, false).await.unwrap();
    let stream = connection.begin(streamed_chat("otters", 100_000)).await.unwrap();
    podpick.process.signal(Signal::SIGTERM);
    tab.until_it_shows("podpick is draining").await;
    assert_eq!(tab.evaluate(GREEN).await, 0);

    drop((stream, connection));
    // A point of a plot stands for three seconds.
    tab.until("document.querySelector('#notice').innerText.match(/from (\\d+) s ago/)?.[1] > 3", |is_old| {
        *is_old == true
    })
    .await;
    assert_eq!(tab.evaluate(GREEN).await, 0);
    podpick.restart().await;
    podpick.until_ok("/readyz").await;
    let share = cached_share_of(podpick.send(chat(0, 2)).await.ok());
    tab.until(&cached, |shares| *shares == json!([share])).await;
    let lines = tab.evaluate("document.querySelector('path').getAttribute('d').match(/M/g).length").await;
    assert_eq!(
        (lines, tab.evaluate("document.querySelector('#notice').hidden").await),
        (json!(2), json!(true))
    );
}

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn the_means_of_a_server_that_joins_or_returns_start_with_its_first_request() {
    let pods = pods(2);
    let podpick = run(&pods[..1]).await;
    let mut tab = open(&podpick).await;
    for (turns, pod) in [(1, &pods[1]), (1, &pods[0]), (2, &pods[1]), (3, &pods[0])] {
        podpick.write("pools.yaml", pool_of([pod]));
        podpick.until(|status| status.addresses("llama") == [pod.address()] && status.is_current()).await;
        let share = cached_share_of(podpick.send(chat("otters", turns)).await.ok());
        tab.until_it_shows(&pod.address().to_string()).await;
        tab.until(&column("pool llama", "Cached"), |shares| *shares == json!([share])).await;
    }
}

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn fallbacks_from_while_the_browser_was_offline_have_their_own_times() {
    let pods = pods(3);
    // Taking turns, a round of requests is sure to meet the faulty pod. Affinity would depend on the pods' speeds.
    let podpick = podpick().pools(pool_of(&pods)).config("policy: round-robin").run(WORKERS).await;
    let mut tab = open(&podpick).await;
    let network = |offline: bool| json!({"offline": offline, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1});
    tab.call("Network.enable", json!({})).await;
    tab.call("Network.emulateNetworkConditions", network(true)).await;
    tab.until_it_shows("podpick gives no status").await;
    for faulty in &pods[..2] {
        let before = faulty.received();
        faulty.set_fault(Fault::Status(500));
        for _ in 0..2 * pods.len() {
            if faulty.received() == before {
                podpick.send(chat("otters", 1)).await.ok();
            }
        }
        assert_eq!(faulty.received(), before + 1);
        faulty.set_fault(Fault::None);
        // The page shows whole seconds.
        tokio::time::sleep(Duration::from_millis(1500)).await;
    }
    tab.call("Network.emulateNetworkConditions", network(false)).await;
    let shown = tab.until(&column("fallbacks", "Ended"), |times| times[1].is_string()).await;
    let actual = "fetch('requests').then(response => response.json()).then(all =>
        all.filter(request => request.failed.length).map(request => new Date(request.endedAt).toLocaleTimeString()))";
    assert_eq!(shown, tab.evaluate(actual).await);
    assert_ne!(shown[0], shown[1]);
}
