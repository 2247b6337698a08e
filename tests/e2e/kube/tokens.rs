//! The chart's tokens: what a tenant's opens, and how they are replaced.

use podpick_harness::client::{Connection, chat, post, send, with_header};
use podpick_harness::kube::objects::{object, pod, pool_behind};
use podpick_harness::netns::{ipv4, isolated};

use super::*;
use crate::picker::{Gateway, ISTIO};
use crate::podpick;

/// Each of the namespaces `a` and `b` has a pool `llama` with one pod, behind its Service `picker`.
async fn cluster_of_two_tenants() -> (Cluster, Vec<Pod>) {
    let cluster = Cluster::start().await;
    cluster.install_crds();
    for (number, namespace) in (1..).zip(["a", "b"]) {
        cluster.apply(pool_behind(&format!("{namespace}/llama"), "picker")).await;
        cluster.apply_with_status(pod(&format!("{namespace}/llama"), "llama", ipv4(number))).await;
    }
    (cluster, vec![server(ipv4(1), PORT), server(ipv4(2), PORT)])
}

fn warnings_of(status: &Status, namespace: &str) -> String {
    let pools = status.0["pools"].as_array().unwrap();
    pools
        .iter()
        .filter(|pool| pool["namespace"] == namespace)
        .map(|pool| pool["warnings"].to_string())
        .collect()
}

#[test]
fn a_tenants_picker_has_its_pools_alone_its_token_opens_nothing_else_and_its_loss_shows() {
    isolated(async {
        let (cluster, pods) = cluster_of_two_tenants().await;
        cluster.install_chart("picker.services={a/picker,b/picker}").ok();
        let secret = cluster.get(&object("v1", "Secret", "b/podpick-token")).await;
        assert_eq!(Vec::from_iter(secret["data"].as_object().unwrap().keys()), ["pickerToken"]);
        assert_eq!(cluster.kubectl(&["get", "secrets", "-ndefault", "-oname"]).ok(), "");
        let token = cluster.secret("b/podpick-token", "pickerToken");
        let for_all = podpick().env("PODPICK_TOKEN", cluster.secret("podpick/podpick-token", "token"));
        assert_eq!(for_all.output(["render", "tenant-token", "b"]).ok().trim(), token);

        let controller = cluster.start_release_pod(podpick(), ipv4(40)).await;
        let _of_a = cluster.start_release_picker(podpick(), "a", controller.address).await;
        let mut of_b = cluster.start_release_picker(podpick(), "b", controller.address).await;
        controller.until(|status| status.gateways().len() == 2 && status.is_current()).await;
        let (_envoy, own) = Gateway { service: "picker.b:9002", ..ISTIO }.start(&of_b, &pods).await;
        assert_eq!(send(own, chat("otters", 1)).await.ok().pod(), pods[1].address());
        let (_envoy, foreign) = Gateway { service: "picker.a:9002", ..ISTIO }.start(&of_b, &pods).await;
        send(foreign, chat("otters", 1)).await;
        let status =
            controller.until(|status| status.total("served") == 1 && status.total("inFlight") == 0).await;
        assert!(!status.0["warnings"].to_string().contains("a/llama"), "{status:?}");
        let explained = controller.folder().join("request.json");
        std::fs::write(&explained, podpick_harness::client::chat_body("otters", 2).to_string()).unwrap();
        let answer = controller.ask(&["explain", "--pool=b/llama", explained.to_str().unwrap()]).ok();
        assert!(answer.contains(&pods[1].address().to_string()), "{answer}");
        assert_eq!(crate::picker::health(&of_b, "pools/a/llama").await, None);

        let bearing = |request, token: &str| with_header(request, "authorization", format!("Bearer {token}"));
        assert_eq!(send(controller.admin, bearing(get("/status"), &token)).await.status, 401);
        for (path, token) in [
            ("/envoy.service.endpoint.v3.EndpointDiscoveryService/StreamEndpoints", token.clone()),
            ("/podpick.v1.Controller/Sync", token.replace(":b:", ":a:")),
        ] {
            let mut connection = Connection::open(controller.address, true).await.unwrap();
            let reply = connection.send(bearing(post(path, ""), &token)).await.unwrap();
            assert_eq!(reply.header("grpc-status"), Some("16"), "{path}");
        }

        of_b.process.signal(nix::sys::signal::Signal::SIGKILL);
        let status = controller
            .until(|status| warnings_of(status, "b").contains("no picker behind its Service picker.b:9002"))
            .await;
        assert_eq!(warnings_of(&status, "a"), "[]");
        let metrics = send(controller.admin, get("/metrics")).await.text();
        assert!(metrics.contains(r#"podpick_picker_lost{pool="llama",namespace="b"} 1"#), "{metrics}");
    });
}

#[test]
fn a_new_token_restarts_every_deployment_and_the_old_one_works_until_it_is_revoked() {
    isolated(async {
        let (cluster, pods) = cluster_of_two_tenants().await;
        let templates = async || {
            let mut templates = Vec::new();
            for place in ["podpick/podpick", "a/podpick-picker"] {
                templates.push(
                    cluster.get(&object("apps/v1", "Deployment", place)).await["spec"]["template"].take(),
                );
            }
            templates
        };
        let install =
            |more: &str| cluster.install_chart(&format!("picker.services={{a/picker}},{more}")).ok();
        install("replicas=2");
        let (first, old_token) = (templates().await, cluster.secret("podpick/podpick-token", "token"));
        let service = podpick_harness::free_address();
        let picker = cluster.start_release_picker(podpick(), "a", service).await;
        install("replicas=2");
        assert_eq!(templates().await, first, "an upgrade by itself restarts nothing");

        assert!(install("auth.token=second-token").contains("Previous tokens still work"));
        assert!(templates().await.iter().zip(&first).all(|(new, old)| new != old));
        install("auth.token=third-token");
        let mut controller = cluster.start_release_pod(podpick(), ipv4(40)).await;
        let cable = podpick_harness::cable::Cable::between(service, controller.address).await;
        controller
            .until(|status| {
                status.is_current() && status.0["warnings"].to_string().contains("still has a previous token")
            })
            .await;
        let (_envoy, gateway) = ISTIO.start(&picker, &pods).await;
        send(gateway, chat("otters", 1)).await.ok();
        let as_before = || with_header(get("/status"), "authorization", format!("Bearer {old_token}"));
        send(controller.admin, as_before()).await.ok();

        install("auth.revokePreviousTokens=true");
        controller.process.stop();
        drop(cable);
        let controller = cluster.start_release_pod(podpick(), ipv4(41)).await;
        assert_eq!(send(controller.admin, as_before()).await.status, 401);
        let _new = cluster.start_release_picker(podpick(), "a", controller.address).await;
        controller.until(|status| status.is_current() && status.0["warnings"] == serde_json::json!([])).await;
    });
}
