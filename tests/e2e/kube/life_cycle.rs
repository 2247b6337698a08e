//! The chart on a real API server: what Helm and the controller do with EnvoyFilters.

use podpick_harness::client::send;
use podpick_harness::envoy::parse_yaml;
use podpick_harness::eventually;
use podpick_harness::kube::gateway_api::{self, gateway, gateway_pod, node_id, route, to_pool, to_service};
use podpick_harness::kube::objects::{object, pool_behind};
use podpick_harness::netns::{ipv4, isolated};
use serde_json::{Value, json};

use super::*;
use crate::podpick;

/// The Gateway `a/gw`, without pods. Its second rule leads to the pool `a/llama`.
pub async fn cluster_with_a_gateway() -> Cluster {
    let cluster = Cluster::start().await;
    cluster.install_crds();
    cluster.install_minimal_crds(&gateway_api::CRDS);
    cluster.apply(gateway("a/gw", "istio")).await;
    cluster.apply(pool_behind("a/llama", "epp")).await;
    cluster.apply(route("a/llm", &[("/site", &[to_service("site")]), ("/", &[to_pool("llama")])])).await;
    cluster
}

async fn live_filter(cluster: &Cluster) -> Value {
    cluster.get(&object("networking.istio.io/v1alpha3", "EnvoyFilter", "a/podpick-gw")).await
}

/// Waits until the live EnvoyFilter has what `podpick render istio` gives for this plugin_config and these rules.
pub async fn until_rendered_as(cluster: &Cluster, config: &str, rules: &[&str]) {
    let args = [&["render", "istio", "--gateway=gw", "--namespace=a", "--config=c"], rules].concat();
    let expected = parse_yaml(&podpick().file("c", config).output(args).ok());
    eventually(async || {
        let spec = live_filter(cluster).await["spec"].take();
        if spec == expected["spec"] { Ok(()) } else { Err(spec.to_string()) }
    })
    .await;
}

#[test]
fn one_command_installs_upgrades_rolls_back_and_removes_the_envoy_filter() {
    isolated(async {
        let cluster = cluster_with_a_gateway().await;
        let mut without_token = gateway_pod("a/gw-0", ipv4(50));
        without_token["spec"]["containers"][0]["env"] = json!([]);
        cluster.apply_with_status(without_token.clone()).await;
        assert!(cluster.install_chart("envoyFilter.gateways={a/gw}").ok().contains("patch gateway gw"));
        let token = cluster.secret("a/podpick-token", "token");
        let controller = cluster.start_release_pod(podpick(), ipv4(40)).await;
        controller.until(|status| status.0["errors"].to_string().contains("gw-0 has no PODPICK_TOKEN")).await;
        assert!(live_filter(&cluster).await["spec"]["configPatches"].is_null());

        cluster.delete(&without_token).await;
        until_rendered_as(&cluster, "{}", &["--rule=a.llm.1"]).await;
        cluster.apply(route("a/more", &[("/more", &[to_pool("llama")])])).await;
        let rules = ["--rule=a.llm.1", "--rule=a.more.0"];
        until_rendered_as(&cluster, "{}", &rules).await;
        cluster.install_chart("envoyFilter.gateways={a/gw},envoyFilter.pluginConfig.maxEndpoints=2").ok();
        assert!(live_filter(&cluster).await["spec"]["configPatches"].is_array());
        until_rendered_as(&cluster, "maxEndpoints: 2", &rules).await;

        cluster
            .kubectl(&[
                "annotate",
                "--overwrite",
                "-na",
                "envoyfilter/podpick-gw",
                "podpick/plugin-config=maxEndpoint: 1",
            ])
            .ok();
        controller
            .until(|status| status.0["errors"].to_string().contains("unknown field `maxEndpoint`"))
            .await;
        until_rendered_as(&cluster, "maxEndpoints: 2", &rules).await;
        cluster.helm(&["rollback", "podpick", "1", "--force-conflicts"]).ok();
        until_rendered_as(&cluster, "{}", &rules).await;
        assert!(!controller.process.log().contains("forbidden"), "{}", controller.process.log());
        for (verb, what) in
            [("patch", "envoyfilter/other"), ("create", "envoyfilters"), ("delete", "envoyfilter/podpick-gw")]
        {
            assert!(!cluster.kubectl(&["auth", "can-i", verb, what, "-na", "--as", CONTROLLER]).success);
        }

        cluster.helm(&["uninstall", "podpick"]).ok();
        assert_eq!(cluster.kubectl(&["get", "envoyfilters", "-A", "-oname"]).ok(), "");
        cluster.kubectl(&["get", "-na", "configmap/podpick-gateway-defaults"]).ok();
        cluster.install_chart("envoyFilter.gateways={a/gw}").ok();
        assert_eq!(cluster.secret("a/podpick-token", "token"), token);
    });
}

#[test]
fn a_gateway_pod_without_the_module_is_named_and_has_its_filter_sent_again() {
    isolated(async {
        let cluster = cluster_with_a_gateway().await;
        cluster.apply_with_status(gateway_pod("a/gw-0", ipv4(50))).await;
        cluster.install_chart("envoyFilter.gateways={a/gw}").ok();
        let controller = cluster.start_release_pod(podpick(), ipv4(40)).await;
        controller.until(|status| status.0["missingGateways"][0]["pod"] == "gw-0").await;
        assert!(
            controller.ask(&["status"]).ok().contains("the pod gw-0 of the Gateway a/gw is not connected")
        );
        let metrics = send(controller.admin, get("/metrics")).await.ok().text();
        assert!(metrics.contains(r#"podpick_gateway_missing{namespace="a",gateway="gw",pod="gw-0"} 1"#));
        assert!(live_filter(&cluster).await["metadata"]["annotations"]["podpick/sent-again-at"].is_string());

        let (mut bootstrap, _) = controller.render_envoy(&[]);
        bootstrap["node"]["id"] = json!(node_id("gw-0", ipv4(50)));
        let node = bootstrap["node"]["id"].as_str().unwrap().to_owned();
        let _envoy = podpick_harness::envoy::Envoy::start_with(&bootstrap.to_string(), 1, |command, _| {
            command
                .env("PODPICK_TOKEN", cluster.secret("a/podpick-token", "token"))
                .env("PODPICK_NODE", node);
        })
        .await;
        controller
            .until(|status| status.0["missingGateways"][0]["cause"].to_string().contains("another module"))
            .await;
    });
}

#[test]
fn pinning_unpinning_and_adopting_a_filter_need_no_force_and_never_leave_it_empty() {
    isolated(async {
        let cluster = cluster_with_a_gateway().await;
        let by_hand = podpick().output(["render", "istio", "--gateway=gw", "--namespace=a"]).ok();
        cluster.apply_manifests(&by_hand, &[]).ok();
        let patches = async || live_filter(&cluster).await["spec"]["configPatches"].take();
        let (before, kept) = (patches().await, "envoyFilter.gateways={a/gw}");
        cluster.helm(&["install", "podpick", "deploy/helm/podpick", "--take-ownership", "--set", kept]).ok();
        assert_eq!(patches().await, before);

        let mut controller = cluster.start_release_pod(podpick(), ipv4(40)).await;
        until_rendered_as(&cluster, "{}", &["--rule=a.llm.1"]).await;
        controller.until(|status| status.pool("llama")["onEpp"] == false).await;
        eventually(async || {
            let owners = live_filter(&cluster).await["metadata"]["managedFields"].to_string();
            if owners.contains(r#""manager":"podpick""#) { Err(owners) } else { Ok(()) }
        })
        .await;
        let sha256 = "0a".repeat(32);
        cluster.install_chart(&format!("{kept},envoyFilter.sha256={sha256}")).ok();
        let pinned = patches().await;
        assert!(pinned.to_string().contains(&sha256));

        controller.process.stop();
        for _ in 0..2 {
            cluster.install_chart(kept).ok();
            assert_eq!(patches().await, pinned);
        }
        let _controller = cluster.start_release_pod(podpick(), ipv4(41)).await;
        until_rendered_as(&cluster, "{}", &["--rule=a.llm.1"]).await;
    });
}
