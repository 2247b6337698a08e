use podpick_harness::client::{chat, with_header};
use podpick_harness::kube::objects::{object, pod, pool};
use podpick_harness::netns::{ipv4, isolated};
use serde_json::{Value, json};

use super::*;

fn attached(group: &str, kind: &str, name: &str, pool: &str, (key, value): (&str, Value)) -> Value {
    let mut object = object(&format!("{group}/v1alpha2"), kind, &format!("a/{name}"));
    object["spec"] = json!({"poolRef": {"name": pool}, key: value});
    object
}

#[test]
fn objectives_and_rewrites_of_both_api_groups_apply_to_their_pool() {
    isolated(async {
        let (current, former) = ("llm-d.ai", "inference.networking.x-k8s.io");
        let cluster = Cluster::start_installed().await;
        let server = server(ipv4(1), PORT);
        server.set_extra_load(9, 0);
        cluster.apply(pool("a/llama", "llama", &[PORT])).await;
        cluster.apply_with_status(pod("a/one", "llama", ipv4(1))).await;
        for (group, name, pool) in
            [(current, "new", "llama"), (former, "old", "llama"), (current, "elsewhere", "other")]
        {
            cluster.apply(attached(group, "InferenceObjective", name, pool, ("priority", json!(-1)))).await;
        }
        let podpick = following(&cluster).run(2).await;
        podpick.until(|status| status.pool("llama")["saturated"] == true).await;
        for (name, status) in [("new", 429), ("old", 429), ("elsewhere", 200)] {
            assert_eq!(
                podpick
                    .send(with_header(chat("otters", 1), "x-llm-d-inference-objective", name))
                    .await
                    .status,
                status
            );
        }

        let rewrite = |group, name: &str, matches: Value| {
            let rules = json!([{"matches": matches, "targets": [{"modelRewrite": name}]}]);
            attached(group, "InferenceModelRewrite", name, "llama", ("rules", rules))
        };
        let until_sent_as = async |expected: &str| {
            podpick_harness::eventually(async || {
                assert_eq!(podpick.send(chat("otters", 1)).await.ok().json()["model"], "sim");
                let body: Value = serde_json::from_slice(&server.last_request().unwrap().body).unwrap();
                if body["model"] == expected {
                    Ok(())
                } else {
                    Err(format!("it was sent as {}", body["model"]))
                }
            })
            .await;
        };
        let exact = json!([{"model": {"value": "sim"}}]);
        cluster.apply(rewrite(current, "catch-all", json!([]))).await;
        until_sent_as("catch-all").await;
        let older = cluster.apply(rewrite(former, "older", exact.clone())).await;
        until_sent_as("older").await;
        // Creation times are in seconds.
        tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
        let version = podpick.status().await.0["version"].clone();
        cluster.apply(rewrite(current, "a-newer", exact)).await;
        podpick.until(|status| status.0["version"] != version && status.is_current()).await;
        until_sent_as("older").await;
        cluster.delete(&older).await;
        until_sent_as("a-newer").await;
    });
}
