//! The API server is there, and the controller cannot use it.

use std::time::Duration;

use podpick_harness::cable::Cable;
use podpick_harness::client::send;
use podpick_harness::envoy::static_cluster;
use podpick_harness::kube::objects::{annotated_service, pod, pool, slice};
use podpick_harness::netns::{ipv4, isolated};
use podpick_harness::traffic::Traffic;
use serde_json::json;

use super::*;

fn through(cable: &Cable, cluster: &Cluster) -> Setup {
    let kubeconfig = cluster.kubeconfig_through(cable.address, CONTROLLER);
    crate::podpick().args(["--kube"]).env("KUBECONFIG", kubeconfig.display())
}

#[test]
fn gateways_leave_a_leader_that_alone_has_lost_the_api_server() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let (cable, _servers) = (Cable::to(cluster.address).await, [1, 2].map(|n| server(ipv4(n), PORT)));
        cluster.apply(pool("a/llama", "llama", &[PORT])).await;
        cluster.apply_with_status(pod("a/one", "llama", ipv4(1))).await;
        let first = through(&cable, &cluster).args(["--lease=podpick/podpick"]).controller().await;
        first.until(|status| status.0["leader"] == true).await;
        let second = following(&cluster).args(["--lease=podpick/podpick"]).controller().await;
        let (mut bootstrap, listen) = first.render_envoy(&[]);
        let controllers =
            bootstrap["static_resources"]["clusters"].as_array_mut().unwrap().last_mut().unwrap();
        controllers["load_assignment"] =
            static_cluster("podpick_controller", &[first.address, second.address], true)["load_assignment"]
                .take();
        let _envoy = first.start_gateway(&bootstrap, 2).await;
        first.ask(&["wait"]).ok();
        let traffic = Traffic::start(listen);

        cable.cut();
        cluster.apply_with_status(pod("a/two", "llama", ipv4(2))).await;
        let serves_on_both =
            |status: &Status| status.each("served").iter().filter(|&&served| served > 0).count() == 2;
        second
            .until(|status| status.0["leader"] == true && status.is_current() && serves_on_both(status))
            .await;
        first
            .until(|status| status.gateways().is_empty() && status.0["errors"].to_string().contains("Lease"))
            .await;
        assert!(send(first.admin, get("/metrics")).await.text().contains("podpick_leader 0"));
        cable.mend();
        first.until(|status| status.0["warnings"].to_string().contains("this is a standby")).await;
        traffic.stop().await;
    });
}

#[test]
fn a_watch_whose_connection_has_gone_silent_is_reopened() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let cable = Cable::to(cluster.address).await;
        cluster.apply(pool("a/llama", "llama", &[PORT])).await;
        cluster.apply_with_status(pod("a/one", "llama", ipv4(1))).await;
        let controller = through(&cable, &cluster).controller().await;
        controller.until(|status| status.pool("llama")["ready"] == 1).await;
        cable.cut();
        cable.mend();
        cluster.apply_with_status(pod("a/two", "llama", ipv4(2))).await;
        controller
            .until(|status| status.pool("llama")["ready"] == 2 && status.0["errors"][0].is_null())
            .await;
        assert!(controller.process.log().contains("cannot watch pods"));
    });
}

#[test]
fn pools_stay_while_rbac_is_withdrawn_and_follow_the_cluster_once_it_is_back() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let _servers = [1, 2].map(|n| server(ipv4(n), PORT));
        let members = |count| {
            Vec::from_iter((1..=count).map(|n| (["one", "two"][usize::from(n) - 1], ipv4(n), json!({}))))
        };
        cluster.apply(annotated_service("a/llama")).await;
        cluster.apply(slice("a/llama-1", "llama", PORT, &members(1))).await;
        let podpick = following(&cluster).run(2).await;
        until_routed_to(&podpick, "llama", &[(ipv4(1), PORT)]).await;

        cluster.kubectl(&["delete", "clusterrolebinding", "podpick-podpick-read"]).ok();
        podpick.until(|status| status.0["errors"].to_string().contains("cannot watch services")).await;
        cluster.apply(slice("a/llama-1", "llama", PORT, &members(2))).await;
        // Longer than a kind that is missing is remembered.
        for _ in 0..33 {
            podpick.send(get("/version")).await.ok();
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        assert!(!send(podpick.admin, get("/metrics")).await.text().contains("podpick_errors 0"));
        cluster.install_rbac();
        until_routed_to(&podpick, "llama", &[(ipv4(1), PORT), (ipv4(2), PORT)]).await;
        podpick.until(|status| status.0["errors"][0].is_null() && status.0["warnings"][0].is_null()).await;
    });
}
