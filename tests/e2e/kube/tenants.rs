//! What a tenant can do to the controller by annotating Services.

use futures::StreamExt;
use podpick_harness::kube::objects::{annotated_service, slice};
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
