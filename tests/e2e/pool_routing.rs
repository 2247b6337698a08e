//! The routing that a pool's owner sets on the pool.

use podpick_harness::client::{chat, try_send};
use podpick_harness::kube::objects::{annotated_service, pool};
use podpick_harness::kube::{CONTROLLER, Cluster};
use podpick_harness::netns::isolated;
use podpick_harness::pods;
use serde_json::{Value, json};

use crate::*;

fn pools(pods: &[Pod], routing: Value) -> Value {
    let endpoint = |n: usize| json!({"address": pods[n].address(), "labels": {"number": n.to_string()}});
    json!({"pools": [{"name": "llama", "endpoints": [endpoint(0), endpoint(1)], "routing": routing}]})
}

fn only(number: &str) -> Value {
    json!({"selector": {"matchLabels": {"number": number}}})
}

async fn reached(podpick: &Podpick) -> Vec<SocketAddr> {
    let mut reached = Vec::new();
    for topic in 0..6 {
        reached.push(podpick.send(chat(topic, 1)).await.ok().pod());
    }
    reached.sort();
    reached.dedup();
    reached
}

#[tokio::test]
async fn it_takes_effect_at_once_and_a_bad_value_leaves_the_last_good_one() {
    let pods = pods(2);
    let podpick = podpick().pools(pools(&pods, only("1"))).run(WORKERS).await;
    assert_eq!(reached(&podpick).await, [pods[1].address()]);

    for (bad, cause) in [
        (json!({"polcy": "weighted"}), "unknown field `polcy`"),
        (json!({"clusters": ["*"]}), "only in plugin_config"),
    ] {
        podpick.write("pools.yaml", pools(&pods, bad));
        podpick.until(|status| status.pool("llama")["warnings"].to_string().contains(cause)).await;
        assert_eq!(reached(&podpick).await, [pods[1].address()]);
        let file = podpick.folder().join("pools.yaml");
        assert!(crate::podpick().output(["check", file.to_str().unwrap()]).error().contains(cause));
    }

    let version = podpick.status().await.0["version"].take();
    podpick.write("pools.yaml", pools(&pods, json!({"flowControl": {}, "saturation": {"maxRequests": 1}})));
    podpick.until(|status| status.0["version"] != version && status.is_current()).await;
    for pod in &pods {
        pod.set_fault(podpick_sim::Fault::NoTokens);
    }
    let _clients: tokio::task::JoinSet<_> =
        (0..5).map(|topic| try_send(podpick.address, chat(topic, 1))).collect();
    podpick.until(|status| status.pool("llama")["queued"] == 3).await;
}

#[tokio::test]
async fn the_operator_can_overrule_it_for_one_pool_or_forbid_it_for_all() {
    let pods = pods(2);
    let overruled =
        podpick().pools(pools(&pods, only("1"))).config(json!({"pools": {"llama": only("0")}})).run(1).await;
    assert_eq!(reached(&overruled).await, [pods[0].address()]);
    let forbidden = podpick().pools(pools(&pods, only("1"))).args(["--no-pool-routing"]).run(1).await;
    forbidden.until(|status| status.endpoints().all(|pod| pod["load"].is_object())).await;
    assert_eq!(reached(&forbidden).await, sorted(&pods));
    assert!(forbidden.ask(&["status"]).ok().contains("its own routing is ignored"));
}

#[test]
fn in_kubernetes_it_is_an_annotation_and_a_bad_one_is_that_pools_problem_alone() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let (mut good, mut bad) = (pool("a/good", "good", &[8000]), annotated_service("a/bad"));
        good["metadata"]["annotations"] = json!({"podpick/routing": "flowControl: {timeoutMs: 100}\n"});
        bad["metadata"]["annotations"]["podpick/routing"] = json!("{flowControl: {timeoutMs: 0}}");
        cluster.apply(good).await;
        cluster.apply(bad).await;
        let podpick = podpick()
            .args(["--kube"])
            .env("KUBECONFIG", cluster.kubeconfig(CONTROLLER).display())
            .run(1)
            .await;
        let status =
            podpick.until(|status| status.pool("bad")["warnings"].to_string().contains("from 1 to")).await;
        assert_eq!(status.0["errors"], json!([]));
        let request = podpick_harness::client::post("/v1/completions", r#"{"model": "good", "prompt": "a"}"#);
        let start = std::time::Instant::now();
        assert_eq!(podpick.send(request).await.status, 503);
        assert!(start.elapsed().as_millis() >= 100, "it did not wait for a pod");
    });
}
