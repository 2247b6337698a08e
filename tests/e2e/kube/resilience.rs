use podpick_harness::free_address;
use podpick_harness::kube::objects::{pod, pool};
use podpick_harness::netns::{ipv4, isolated};
use podpick_harness::podpick::Status;
use podpick_harness::traffic::Traffic;
use podpick_sim::Fault;
use serde_json::json;

use super::*;

fn members(numbers: impl IntoIterator<Item = u16>) -> Vec<(IpAddr, u16)> {
    numbers.into_iter().map(|number| (ipv4(number), PORT)).collect()
}

fn numbered(number: u16) -> serde_json::Value {
    pod(&format!("a/pod-{number}"), "llama", ipv4(number))
}

/// A pool of pods 1 to 3 under `podpick run`, with servers for pods 1 to 6.
async fn three_pods(cluster: &Cluster) -> (Vec<Pod>, Podpick) {
    let servers = (1..=6).map(|number| server(ipv4(number), PORT)).collect();
    cluster.apply(pool("a/llama", "llama", &[PORT])).await;
    for number in 1..=3 {
        cluster.apply_with_status(numbered(number)).await;
    }
    let podpick = following(cluster).run(4).await;
    until_members(&podpick, "llama", &members(1..=3)).await;
    (servers, podpick)
}

#[test]
fn replacing_every_pod_under_load_fails_no_request_and_writes_nothing() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let (mut servers, podpick) = three_pods(&cluster).await;
        let before = cluster.get(&pool("a/llama", "", &[])).await;
        let traffic = Traffic::start(podpick.address);
        let all_serve = |status: &Status| status.each("served").iter().all(|&served| served > 0);
        podpick.until(all_serve).await;
        for old in 1..=3 {
            cluster.apply_with_status(numbered(old + 3)).await;
            cluster.delete(&numbered(old)).await;
            until_members(&podpick, "llama", &members(old + 1..=old + 3)).await;
            // As a real pod does, it finishes what it has before it exits.
            traffic.advance(40).await;
            servers[usize::from(old) - 1].kill().await;
        }
        podpick.until(all_serve).await;
        traffic.stop().await;
        assert!(servers.iter().all(|server| server.served() > 0));

        assert_eq!(cluster.get(&before).await, before);
        let verbs: BTreeSet<_> = cluster.controller_requests().into_iter().map(|(verb, _)| verb).collect();
        assert_eq!(Vec::from_iter(verbs), ["list", "watch"]);

        // A pod on a lost node stays Ready.
        servers[3].set_fault(Fault::Freeze);
        let status = podpick.until(|status| status.endpoint(servers[3].address())["silent"] == true).await;
        assert_eq!(status.pool("llama")["ready"], 3);
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        for _ in 0..10 {
            assert_ne!(podpick.send(get("/version")).await.ok().pod(), servers[3].address());
        }
        servers[3].set_fault(Fault::None);
        until_routed_to(&podpick, "llama", &members(4..=6)).await;
    });
}

#[test]
fn state_converges_after_an_api_server_restart_and_an_expired_watch_and_is_never_emptied() {
    isolated(async {
        let mut cluster = Cluster::start_installed().await;
        let (_servers, podpick) = three_pods(&cluster).await;
        let pod_lists = |cluster: &Cluster| {
            cluster
                .controller_requests()
                .iter()
                .filter(|(verb, kind)| verb == "list" && kind == "pods")
                .count()
        };
        let (lists_before, address) = (pod_lists(&cluster), cluster.address);
        let traffic = Traffic::start(podpick.address);

        // The changes go through an API server that the controller does not know. The next one to start
        // has no history that old, so the controller's watches expire.
        cluster.start_api_server(free_address()).await;
        podpick.until(|status| status.0["errors"].to_string().contains("cannot watch pods")).await;
        cluster.delete(&numbered(1)).await;
        cluster.apply_with_status(numbered(4)).await;
        until_members(&podpick, "llama", &members(1..=3)).await;
        cluster.start_api_server(address).await;

        let status = until_members(&podpick, "llama", &members(2..=4)).await;
        assert!(pod_lists(&cluster) > lists_before);
        assert_eq!(status.gateways()[0]["history"].as_array().unwrap().len(), 2, "no state came in between");
        cluster.delete(&numbered(2)).await;
        until_members(&podpick, "llama", &members(3..=4)).await;
        podpick.until(|status| status.0["errors"][0].is_null()).await;
        traffic.stop().await;
    });
}

#[test]
fn a_controller_that_starts_while_the_api_server_answers_404_leaves_the_gateways_their_pools() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let _server = server(ipv4(1), PORT);
        cluster.apply(pool("a/llama", "llama", &[PORT])).await;
        cluster.apply_with_status(numbered(1)).await;
        let mut controller = following(&cluster).controller().await;
        let (_envoy, listen) = controller.gateway(2, &[]).await;
        let traffic = Traffic::start(listen);

        // An API server that is starting answers as it does for a version that it does not serve.
        let serve_pools = |is_served: bool| {
            let patch = json!([{"op": "replace", "path": "/spec/versions/0/served", "value": is_served}]);
            let crd = "crd/inferencepools.inference.networking.k8s.io";
            cluster.kubectl(&["patch", crd, "--type=json", "--patch", &patch.to_string()]).ok();
        };
        controller.process.stop();
        serve_pools(false);
        controller.restart().await;
        controller
            .until(|status| status.gateways().iter().any(|gateway| gateway["rejected"].is_object()))
            .await;
        traffic.advance(100).await;

        serve_pools(true);
        let status = until_members(&controller, "llama", &members([1])).await;
        assert_eq!(status.gateways()[0]["history"].as_array().unwrap().len(), 1, "no state came in between");
        traffic.stop().await;
    });
}

#[test]
fn a_new_pod_at_an_old_pods_address_does_not_inherit_its_models() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let server = server(ipv4(1), PORT);
        cluster.apply(pool("a/llama", "llama", &[PORT])).await;
        let old = cluster.apply_with_status(pod("a/old", "llama", ipv4(1))).await;
        let controller = following(&cluster).controller().await;
        controller.until(|status| status.pool("llama")["endpoints"][0]["models"][0] == "sim").await;

        // From now on the list of models cannot be read.
        server.set_fault(Fault::WrongKey);
        cluster.apply_with_status(pod("a/new", "llama", ipv4(1))).await;
        cluster.delete(&old).await;
        let is_new = |status: &Status| status.endpoints().map(|endpoint| &endpoint["name"]).eq(["new"]);
        assert!(controller.until(is_new).await.pool("llama")["endpoints"][0]["models"][0].is_null());
    });
}
