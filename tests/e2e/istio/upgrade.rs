//! An upgrade from an earlier release's chart and binary, on a real istiod.

use podpick_harness::given;
use podpick_harness::netns::{ipv4, isolated};
use podpick_harness::traffic::Traffic;
use tempfile::TempDir;

use super::real::{GatewayPod, TOKEN, mesh_with_an_epp, serve, until_on_its_module};
use super::*;

#[test]
#[ignore = "needs istiod and an earlier release: make test-upgrade ISTIOD=path ISTIO_AGENT=path RELEASE=folder"]
fn no_request_fails_and_the_gateway_gets_a_gate() {
    isolated(async {
        let (folder, release) = (TempDir::new().unwrap(), given("RELEASE"));
        let (cluster, pods, _istiod) = mesh_with_an_epp(folder.path()).await;
        let gateway = GatewayPod::start(&cluster, 1).await;
        let values = format!("envoyFilter.gateways={{a/gw}},auth.token={TOKEN}");
        let chart = release.join("deploy/helm/podpick");
        cluster.helm(&["install", "podpick", chart.to_str().unwrap(), "--set", &values]).ok();
        let mut old =
            cluster.start_release_pod(Setup::new(release.join("target/debug/podpick")), ipv4(40)).await;
        let service = serve(&cluster, &old).await;
        until_on_its_module(&old, 1).await;
        gateway.check_affinity().await;

        let traffic = Traffic::start(gateway.address);
        traffic.advance(100).await;
        cluster.install_chart(&values).ok();
        let new = cluster.start_release_pod(podpick(), ipv4(41)).await;
        drop(service);
        let _service = serve(&cluster, &new).await;
        old.process.stop();
        until_on_its_module(&new, 1).await;
        new.until(|status| status.total("served") > 100 && status.pool("pool-a")["warnings"] == json!([]))
            .await;
        println!("{} requests, and none failed", traffic.stop().await);
        check_gate(gateway.address, &pods, &new).await;
    });
}
