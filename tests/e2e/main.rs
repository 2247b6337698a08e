//! End-to-end tests: the real binary and a real Envoy with several workers, in front of simulated pods.

mod access;
mod affinity;
mod agentgateway;
mod autoscaling;
mod bodies;
mod caches;
mod clients;
mod commands;
mod compare;
mod engines;
mod envoy_gateway;
mod failover;
mod fair_shares;
mod fallback;
mod fallback_pools;
mod files;
mod formats;
mod gateways;
mod generated;
mod greedy_clients;
mod health;
mod hosts;
mod image;
mod import;
mod install;
mod istio;
mod keys;
mod kube;
mod learning;
mod ledger;
mod limits;
mod loops;
mod membership;
mod models;
mod monitoring;
mod native;
mod nginx_gateway;
mod ollama;
mod one_file;
mod ordinary;
mod outages;
mod overload;
mod packages;
mod page;
mod paths;
mod picker;
mod plain_envoy;
mod pool_routing;
mod prefill;
mod prometheus;
mod ranks;
mod recent;
mod recordings;
mod released;
mod reloads;
mod restarts;
mod running;
mod scraping;
mod seeing;
mod server_keys;
mod sessions;
mod sglang;
mod telemetry;
mod tenants;
mod throttled;
mod tls;
mod token_budget;
mod versions;
mod whole_api;

use std::net::SocketAddr;

use podpick_harness::client::get;
use podpick_harness::eventually;
use podpick_harness::podpick::{Podpick, Setup, pool_of};
use podpick_sim::Pod;

const WORKERS: usize = 4;
const DESTINATION: &str = "x-gateway-destination-endpoint";
const SERVED: &str = "x-gateway-destination-endpoint-served";

fn podpick() -> Setup {
    Setup::new(env!("CARGO_BIN_EXE_podpick"))
}

/// `podpick run` with one pool of these pods.
async fn run(pods: &[Pod]) -> Podpick {
    podpick().pools(pool_of(pods)).run(WORKERS).await
}

/// Like [`run`], but pods are scraped only once. A dead pod then stays in the lists, however slow the test.
async fn run_unscraped(pods: &[Pod]) -> Podpick {
    let podpick = podpick().pools(pool_of(pods)).args(["--scrape-interval", "1h"]).run(WORKERS).await;
    podpick.until(|status| status.endpoints().all(|endpoint| endpoint["load"].is_object())).await;
    podpick
}

/// Gives the pods queues that make the Router list them in their own order.
fn rank_in_order(pods: &[Pod]) {
    pods.iter().enumerate().for_each(|(place, pod)| pod.set_extra_load(place * 100_000, 0));
}

/// The list that came with the last request to reach `pod`.
fn list_seen_by(pod: &Pod) -> Vec<SocketAddr> {
    let headers = pod.last_request().expect("no request reached the pod").headers;
    assert_eq!(headers.get_all(DESTINATION).iter().count(), 1);
    headers[DESTINATION].to_str().unwrap().split(',').map(|entry| entry.parse().unwrap()).collect()
}

fn addresses(pods: &[Pod]) -> Vec<SocketAddr> {
    pods.iter().map(Pod::address).collect()
}

fn pod_at(pods: &[Pod], address: SocketAddr) -> &Pod {
    pods.iter().find(|pod| pod.address() == address).unwrap()
}

/// Waits until scrapes have carried [`rank_in_order`] to the Router, and the status has caught up.
async fn until_listed_in_order(podpick: &Podpick, pods: &[Pod]) {
    let mut in_a_row = 0;
    eventually(async || {
        let list = list_seen_by(pod_at(pods, podpick.send(get("/v1/models")).await.ok().pod()));
        in_a_row = if list == addresses(pods) { in_a_row + 1 } else { 0 };
        if in_a_row > pods.len() { Ok(()) } else { Err(format!("the list is {list:?}")) }
    })
    .await;
    podpick.until(|status| status.total("served") == pods.iter().map(Pod::served).sum::<u64>()).await;
}

fn sorted(pods: &[Pod]) -> Vec<SocketAddr> {
    let mut addresses = addresses(pods);
    addresses.sort();
    addresses
}
