//! Pods that are full, and pods that only look it.

use http_body_util::BodyExt;
use podpick_sim::{Fault, Flavor, Options};
use serde_json::json;

use super::{WORKERS, is_whole, until_state};
use crate::client::{Connection, chat, send, streamed_chat, with_header};
use crate::podpick::{Podpick, Setup, pool_of};
use crate::pods_with;

/// A stream that goes on until it is dropped.
async fn open_stream(podpick: &Podpick, topic: String) -> impl Sized + use<> {
    let mut connection = Connection::open(podpick.address, false).await.unwrap();
    let mut events = connection.begin(streamed_chat(topic, 100_000)).await.unwrap().into_body();
    events.frame().await.unwrap().unwrap();
    (connection, events)
}

pub async fn full_queues(setup: Setup) -> String {
    let pods = pods_with(3, Options { time_scale: 1.0, ..Options::default() });
    for pod in &pods {
        pod.set_fault(Fault::QueueLimit(1));
    }
    let mut pools = pool_of(&pods);
    pools["pools"][0]["objectives"] = json!({"batch": -1});
    let podpick = setup.pools(pools).config("{}").run(WORKERS).await;
    let mut streams = Vec::new();
    for topic in 0..3 {
        streams.push(open_stream(&podpick, topic.to_string()).await);
    }
    // Their gauges show an empty queue, so only the engines' own word says that they are full.
    let is_shed = async || {
        assert_eq!(podpick.send(chat("plain", 1)).await.status, 503);
        let reply = podpick.send(with_header(chat("batch", 1), "x-llm-d-inference-objective", "batch")).await;
        if reply.status == 429 { Ok(()) } else { Err(reply.text()) }
    };
    for _ in 0..4 {
        crate::eventually(is_shed).await;
    }
    assert!(podpick.status().await.endpoints().all(|pod| pod["failing"] == false));

    podpick.write("config.json", json!({"flowControl": {}}));
    let mut clients = Vec::new();
    crate::eventually(async || {
        clients.retain(|client: &tokio::task::JoinHandle<_>| !client.is_finished());
        clients
            .push(tokio::spawn(send(podpick.address, streamed_chat(format!("held {}", clients.len()), 4))));
        let queued = podpick.status().await.pool("llama")["queued"].as_u64();
        if queued >= Some(4) { Ok(()) } else { Err("nothing is held".into()) }
    })
    .await;
    until_state(&podpick, &pods[0], "full").await;
    drop(streams);
    let replies = futures::future::try_join_all(clients).await.unwrap();
    let served = replies.iter().filter(|reply| is_whole(reply)).count();
    assert!(served >= 3, "{served} of {} held requests were served", replies.len());
    "sheddable requests got 429, and under flow control others waited and were served".to_owned()
}

pub async fn held_gauges(setup: Setup) -> String {
    let flavor = Flavor::Sglang { loads: false };
    let pods = pods_with(1, Options { time_scale: 1.0, flavor, ..Options::default() });
    let config = json!({"saturation": {"kvUsage": 0.04}, "flowControl": {"timeoutMs": 20_000}});
    let podpick = setup.pools(pool_of(&pods)).config(config).run(WORKERS).await;
    let until_saturated = async || {
        podpick.until(|status| status.pool("llama")["saturated"] == true).await;
    };

    // The gauges are left over from our own requests.
    // Each prompt takes 3% of the cache.
    let streams =
        [open_stream(&podpick, "a".repeat(5500)).await, open_stream(&podpick, "b".repeat(5500)).await];
    until_saturated().await;
    drop(streams);
    assert!(is_whole(&podpick.send(streamed_chat("next", 4)).await));

    // They are left over from requests that went around the gateway.
    pods[0].set_extra_load(9, 1);
    podpick.until(|status| status.endpoint(pods[0].address())["load"]["waiting"] == 9).await;
    pods[0].set_extra_load(0, 0);
    assert!(is_whole(&podpick.send(streamed_chat("last", 4)).await));
    assert!(send(pods[0].address(), crate::client::get("/metrics")).await.text().contains("running_reqs 1"));
    "requests were served while the page still showed a queue".to_owned()
}
