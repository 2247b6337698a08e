//! Data-parallel ranks behind one port, each with a cache and a queue of its own.

use std::collections::BTreeSet;

use podpick_harness::client::{Body, chat, post, with_header};
use podpick_harness::pods_with;
use podpick_sim::{Fault, Flavor, Options};
use serde_json::{Value, json};

use crate::*;

const RANK: &str = "x-data-parallel-rank";

fn pod_with(ranks: usize, flavor: Flavor) -> Pod {
    pods_with(1, Options { ranks, flavor, ..Options::default() }).remove(0)
}

/// The pod that served a request, and the rank that the request named there.
async fn place_of(
    podpick: &Podpick,
    pods: &[Pod],
    request: http::Request<Body>,
) -> (SocketAddr, Option<u32>) {
    let address = podpick.send(request).await.ok().pod();
    let headers = pod_at(pods, address).last_request().unwrap().headers;
    (address, headers.get(RANK).map(|value| value.to_str().unwrap().parse().unwrap()))
}

/// Returns once the Router names ranks, which it learns of from scrapes.
async fn run_with_ranks(pods: &[Pod], config: Value) -> Podpick {
    let mut pools = pool_of(pods);
    pools["pools"][0]["objectives"] = json!({"batch": -1});
    let podpick = podpick().pools(pools).config(config).run(WORKERS).await;
    podpick.until(|status| status.endpoints().all(|pod| pod["load"].is_object())).await;
    let (mut topic, mut named) = (0, BTreeSet::new());
    eventually(async || {
        topic += 1;
        if let (address, Some(_)) = place_of(&podpick, pods, chat(format!("probe {topic}"), 1)).await {
            named.insert(address);
        }
        if named.len() == pods.len() { Ok(()) } else { Err(format!("ranks were named only on {named:?}")) }
    })
    .await;
    podpick
}

#[tokio::test]
async fn conversations_spread_over_all_ranks_and_each_keeps_its_own() {
    let pods = [pod_with(4, Flavor::Vllm), pod_with(4, Flavor::Sglang { loads: true })];
    let podpick = run_with_ranks(&pods, json!({"trustClients": true})).await;
    let mut homes = Vec::new();
    for topic in 0..32 {
        homes.push(place_of(&podpick, &pods, chat(topic, 6)).await);
    }
    assert_eq!(homes.iter().collect::<BTreeSet<_>>().len(), 8, "{homes:?}");
    for (topic, home) in homes.iter().enumerate().rev() {
        assert_eq!(place_of(&podpick, &pods, chat(topic, 7)).await, *home);
    }
    assert!(podpick.status().await.endpoints().all(|pod| pod["load"]["ranks"] == 4));
    let own_choice = with_header(chat(0, 8), RANK, "3");
    assert_eq!(place_of(&podpick, &pods, own_choice).await.1, Some(3));
}

#[tokio::test]
async fn a_retry_goes_only_to_a_pod_that_has_the_rank() {
    let pods = [4, 2, 4].map(|ranks| pod_with(ranks, Flavor::Vllm));
    let podpick = run_with_ranks(&pods, json!({})).await;
    let mut homes = Vec::new();
    for topic in 0..30 {
        homes.push(place_of(&podpick, &pods, chat(topic, 6)).await);
    }
    let topic = homes.iter().position(|&home| home == (pods[0].address(), Some(3))).unwrap();
    pods[0].set_fault(Fault::Status(503));
    let before = pods[1].received();
    assert_eq!(place_of(&podpick, &pods, chat(topic, 7)).await, (pods[2].address(), Some(3)));
    assert_eq!(list_seen_by(&pods[2]), [pods[0].address(), pods[2].address()]);
    assert_eq!(pods[1].received(), before);
}

#[tokio::test]
async fn one_full_rank_does_not_make_its_pod_full_unless_the_engine_chooses_the_rank() {
    let pods = [pod_with(4, Flavor::Vllm)];
    let batch = |topic: usize| with_header(chat(topic, 1), "x-llm-d-inference-objective", "batch");
    let by_rank = run_with_ranks(&pods, json!({})).await;
    pods[0].set_extra_load(50, 0);
    by_rank.until(|status| status.endpoints().all(|pod| pod["load"]["waiting"] == 50)).await;

    let whole = podpick().pools(pool_of(&pods)).config(json!({"routeToRanks": false})).run(WORKERS).await;
    whole.until(|status| status.pool("llama")["saturated"] == true).await;
    assert_eq!(place_of(&whole, &pods, chat(0, 1)).await.1, None);

    for topic in 0..12 {
        assert!(matches!(place_of(&by_rank, &pods, batch(topic)).await.1, Some(1..4)));
    }
}

#[tokio::test]
async fn sglangs_generate_gets_its_rank_in_the_body_and_only_a_trusted_client_chooses_it() {
    let pods = [pod_with(4, Flavor::Sglang { loads: true })];
    for is_trusted in [false, true] {
        let podpick =
            run_with_ranks(&pods, json!({"parsers": ["openai", "sglang"], "trustClients": is_trusted})).await;
        let generate = async |topic: usize, rank: Value| {
            let body = json!({"text": format!("{is_trusted} {topic} ").repeat(400), "routed_dp_rank": rank});
            let reply = podpick.send(post("/generate", format!("{body}\n"))).await.ok().json();
            let seen: Value = serde_json::from_slice(&pods[0].last_request().unwrap().body).unwrap();
            (seen["routed_dp_rank"].as_u64().unwrap(), reply["meta_info"]["cached_tokens"].as_u64().unwrap())
        };
        for topic in 0..6 {
            let (home, _) = generate(topic, json!(null)).await;
            let (rank, cached) = generate(topic, json!(null)).await;
            assert!(rank == home && cached > 0);
            let other = (home + 1) % 4;
            assert_eq!(generate(topic, json!(other)).await.0, if is_trusted { other } else { home });
        }
    }
}
