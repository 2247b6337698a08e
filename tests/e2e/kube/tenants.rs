//! What a tenant can do to the controller and to other tenants.

use futures::StreamExt;
use podpick_harness::client::{chat, with_header};
use podpick_harness::kube::objects::{annotated_service, pod, pool, slice};
use podpick_harness::netns::{ipv4, isolated};
use podpick_harness::raw::read_head;
use serde_json::json;
use tokio::net::TcpListener;

use super::*;

#[test]
fn the_metrics_token_goes_only_where_the_operator_allows() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        cluster.apply(annotated_service("b/theirs")).await;
        cluster.apply(slice("b/theirs-1", "theirs", PORT, &[("one", ipv4(1), json!({}))])).await;
        for (flag, is_allowed) in [
            ("--namespace=b", false),
            ("--metrics-token-namespace=a", false),
            ("--metrics-token-namespace=b", true),
            ("--service=b/theirs", true),
        ] {
            let listener = TcpListener::bind((ipv4(1), PORT)).await.unwrap();
            let setup =
                following(&cluster).file("token", "s3cret").args(["--metrics-token-file=token", flag]);
            let controller = setup.controller().await;
            for _ in 0..2 {
                let accepted = tokio::time::timeout(podpick_harness::PATIENCE, listener.accept()).await;
                let head = read_head(&mut accepted.unwrap().unwrap().0).await;
                assert_eq!(head.contains("s3cret"), is_allowed, "{flag}: {head}");
            }
            let warnings = controller.status().await.pool("theirs")["warnings"].to_string();
            assert_eq!(warnings.contains("--metrics-token-namespace b"), !is_allowed);
        }
    });
}

#[test]
fn no_other_namespace_gets_a_pools_prompts_by_claiming_its_model_or_through_a_search() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let ours = server(ipv4(1), PORT);
        let options =
            Options { listen: (ipv4(2), PORT).into(), model: Some("tiny".into()), ..Options::default() };
        let theirs = Pod::start(options).unwrap();
        // The rival is older, and sorts first.
        let mut rival = pool("a/rival", "rival", &[PORT]);
        cluster.apply(rival.clone()).await;
        cluster.apply_with_status(pod("a/rival", "rival", ipv4(2))).await;
        cluster.apply(pool("b/llama", "llama", &[PORT])).await;
        cluster.apply_with_status(pod("b/llama", "llama", ipv4(1))).await;
        let check = async |podpick: &Podpick| {
            let conflict = "the model sim go to the pool b/llama";
            podpick
                .until(|status| {
                    status.pool("rival")["warnings"].to_string().contains(conflict) && status.is_current()
                })
                .await;
            assert_eq!(podpick.send(chat("secrets", 1)).await.ok().pod(), ours.address());
            let search = with_header(get("/v1/responses/resp_1"), "x-api-key", "ours");
            assert!(podpick.send(search).await.text().contains("Add ?model=NAME"));
            assert_eq!(theirs.received(), 0);
        };
        let podpick = following(&cluster).run(2).await;
        rival["metadata"]["annotations"] = json!({"podpick/models": "sim"});
        cluster.apply(rival).await;
        check(&podpick).await;
        check(&following(&cluster).run(2).await).await;
    });
}

#[test]
fn surplus_services_are_left_out_and_other_pools_go_on_changing() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        cluster.apply(annotated_service("b/llama")).await;
        let controller = following(&cluster).controller().await;
        controller.until(|status| status.pool("llama").is_object()).await;
        let create = async |n| {
            let mut object = annotated_service(&format!("a/junk-{n}"));
            object["spec"]["clusterIP"] = json!("None");
            cluster.apply(object).await;
        };
        futures::stream::iter(0..1025).for_each_concurrent(8, create).await;
        controller.until(|status| status.0["errors"].to_string().contains("at most 1024 pools")).await;
        cluster.apply(slice("b/llama-1", "llama", PORT, &[("one", ipv4(1), json!({}))])).await;
        controller.until(|status| status.pool("llama")["ready"] == 1).await;
    });
}
