//! The EnvoyFilter of `podpick render istio`: on an Envoy in Istio's shape, and on one that istiod configures.
//!
//! Both have the same routes. `/a` leads to `pool-a`, `/split` to it and `pool-b` in equal parts, and `/site` to a
//! plain Service.

mod connections;
mod mesh;
mod patching;
mod real;
mod shaped;
mod upgrade;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use podpick_harness::client::{CHAT, chat_body, post, send, with_header};
use podpick_harness::kube::gateway_api;
use podpick_sim::Fault;
use serde_json::{Value, json};

pub use self::shaped::list_policy;
use crate::*;

const CONTROLLER: &str = "podpick.podpick.svc.cluster.local";
const SERVICE_A: &str = "pool-a-ip-8934303d";
const SERVICE_B: &str = "pool-b-ip-574c3c50";
const EXT_PROC: &str = "envoy.filters.http.ext_proc";
const ALLOW_ALL: &str = "type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC";

fn envoy_filter() -> Value {
    rendered(&[])
}

fn envoy_filter_under_test(controller: &Podpick) -> Value {
    if podpick_harness::podpick::module_under_test() == "wasm" {
        return envoy_filter();
    }
    rendered(&["--module=native", "--module-path", controller.module_file().to_str().unwrap()])
}

fn rendered(args: &[&str]) -> Value {
    let args = [&["render", "istio", "--gateway=gw", "--namespace=a"], args].concat();
    podpick_harness::envoy::parse_yaml(&podpick().output(args).ok())
}

/// What Istio's agent makes of the EnvoyFilter when it cannot fetch the module.
fn bypassed(mut filter: Value) -> Value {
    let patches = filter["spec"]["configPatches"].as_array_mut().unwrap();
    for patch in patches.iter_mut().filter(|patch| patch["applyTo"] == "EXTENSION_CONFIG") {
        patch["patch"]["value"]["typed_config"] = json!({"@type": ALLOW_ALL});
    }
    filter
}

fn chat_at(
    prefix: &str,
    topic: impl std::fmt::Display,
    turns: usize,
) -> http::Request<podpick_harness::client::Body> {
    post(&format!("{prefix}{CHAT}"), chat_body(topic, turns).to_string())
}

/// A topic that has been used may be in several caches, and would then have no one pod to return to.
fn new_topic() -> String {
    static TOPICS: AtomicU32 = AtomicU32::new(0);
    format!("walrus number {}", TOPICS.fetch_add(1, Relaxed))
}

/// The first three pods are `pool-a`, and the fourth is `pool-b` and the site.
async fn check_routing(gateway: SocketAddr, pods: &[Pod], controller: &Podpick) {
    let home = send(gateway, chat_at("/a", "otters", 1)).await.ok().pod();
    let elsewhere = pods[..3].iter().map(Pod::address).find(|&pod| pod != home).unwrap();
    for turns in 2..8 {
        assert_eq!(
            send(gateway, with_header(chat_at("/a", "otters", turns), DESTINATION, elsewhere.to_string()))
                .await
                .ok()
                .pod(),
            home
        );
    }
    let seen = pod_at(pods, home).last_request().unwrap();
    assert!(
        seen.headers.keys().all(|name| !["x-gateway", "x-envoy-retr", "x-envoy-max"]
            .iter()
            .any(|start| name.as_str().starts_with(start))),
        "{seen:?}"
    );

    pod_at(pods, home).set_fault(Fault::Status(503));
    let mut large = chat_body("otters", 8);
    large["user"] = json!("x".repeat(3 << 20));
    let fallback = send(gateway, post(&format!("/a{CHAT}"), large.to_string())).await.ok().pod();
    controller
        .until(|status| status.endpoint(fallback)["fallbacks"] == 1 && status.endpoint(home)["failed"] == 1)
        .await;
    pod_at(pods, home).set_fault(Fault::None);

    let mut reached = BTreeSet::new();
    for turns in 1..30 {
        reached.insert(send(gateway, chat_at("/split", "comets", turns)).await.ok().pod());
    }
    assert!(reached.len() == 2 && reached.contains(&pods[3].address()), "{reached:?}");

    pods[3].set_fault(Fault::Status(503));
    let before = pods[3].received();
    assert_eq!(
        (send(gateway, chat_at("/site", "otters", 1)).await.status, pods[3].received() - before),
        (503, 1),
        "other routes get no retries"
    );
    pods[3].set_fault(Fault::None);
}

async fn check_gate(gateway: SocketAddr, pods: &[Pod], controller: &Podpick) {
    for fault in [Fault::ResetAfterHeaders, Fault::EmptyStream, Fault::Status(500)] {
        let topic = new_topic();
        let request =
            |turns| with_header(chat_at("/a", &topic, turns), "authorization", format!("{fault:?}"));
        let home = pod_at(pods, send(gateway, request(1)).await.ok().pod());
        let before = home.received();
        home.set_fault(fault.clone());
        assert_ne!(send(gateway, request(2)).await.ok().pod(), home.address());
        assert!(home.received() > before, "{fault:?} was not met");
        home.set_fault(Fault::None);
    }
    let status = controller.status().await;
    assert!(!status.pool("pool-a")["warnings"].to_string().contains("no gate"), "{status:?}");
}

/// With `pool-b` empty.
async fn check_empty_share(gateway: SocketAddr) {
    let mut statuses = BTreeSet::new();
    for topic in 0..30 {
        let reply = send(gateway, chat_at("/split", topic, 1)).await;
        assert!(reply.status == 200 || reply.text().contains("pool-b` has no ready endpoints"), "{reply:?}");
        statuses.insert(reply.status);
    }
    assert_eq!(Vec::from_iter(statuses), [200, 503]);
}

/// Whether requests go by round robin although the client names a pod.
async fn is_round_robin(gateway: SocketAddr, pods: &[Pod]) -> bool {
    let mut reached = BTreeSet::new();
    for _ in 0..24 {
        reached.insert(
            send(
                gateway,
                with_header(chat_at("/a", "otters", 1), DESTINATION, pods[0].address().to_string()),
            )
            .await
            .ok()
            .pod(),
        );
    }
    reached.len() == 3
}

/// A body-based router as its chart installed it up to v1.4, and a filter that goes before the EPP's.
fn users_filters() -> [Value; 2] {
    [
        gateway_api::envoy_filter("a/guard", "INSERT_BEFORE", EXT_PROC, "guard"),
        gateway_api::envoy_filter("a/body-router", "INSERT_FIRST", "", EXT_PROC),
    ]
}

/// A filter that came after podpick would not see its refusal of an admin path.
async fn check_users_filters(gateway: SocketAddr) {
    let reply = send(gateway, post("/a/sleep", "")).await;
    // Istio orders the two by the second in which each was made.
    let mut passed: Vec<_> = reply.headers.get_all("x-passed").iter().collect();
    passed.sort();
    assert!(reply.text().contains("path_not_allowed") && passed == ["body-router", "guard"], "{reply:?}");
}
