use podpick_harness::kube::objects::{service, slice};
use podpick_harness::netns::{ipv4, ipv6, isolated};
use serde_json::json;

use super::*;

#[test]
fn an_annotated_service_is_resolved_through_its_slices_without_any_crd() {
    isolated(async {
        let cluster = Cluster::start().await;
        cluster.install_rbac();
        let podpick = following(&cluster).run(2).await;
        let members = [(ipv4(1), PORT), (ipv4(2), PORT), (ipv4(3), PORT + 1), (ipv6(4), PORT)];
        let _servers = members.map(|(ip, port)| server(ip, port));
        let (unset, ready) = (json!({}), json!({"ready": true, "serving": true, "terminating": false}));
        let (draining, starting) =
            (json!({"ready": false, "serving": true, "terminating": true}), json!({"ready": false}));

        let mut llama = service("a/llama");
        cluster.apply(service("a/not-annotated")).await;
        let first = slice(
            "a/s1",
            "llama",
            PORT,
            &[("one", ipv4(1), unset), ("two", ipv4(2), ready.clone()), ("x", ipv4(8), starting)],
        );
        let others = [
            slice(
                "a/s2",
                "llama",
                PORT,
                &[("two", ipv4(2), ready.clone()), ("y", ipv4(9), draining.clone())],
            ),
            slice("a/s3", "llama", PORT + 1, &[("three", ipv4(3), ready.clone())]),
            slice(
                "a/s4",
                "llama",
                PORT,
                &[("one", ipv6(1), ready.clone()), ("four", ipv6(4), ready.clone())],
            ),
        ];
        cluster.apply(slice("b/s1", "llama", PORT, &[("far", ipv4(7), ready.clone())])).await;
        for slice in others.iter().chain([&first]) {
            cluster.apply(slice.clone()).await;
        }
        llama["metadata"]["annotations"] = json!({"podpick/pool": "true"});
        cluster.apply(llama).await;
        until_routed_to(&podpick, "llama", &members).await;

        for slice in &others {
            cluster.delete(slice).await;
        }
        let gone = json!({"ready": false, "serving": false, "terminating": true});
        cluster
            .apply(slice(
                "a/s1",
                "llama",
                PORT,
                &[("one", ipv4(1), draining.clone()), ("two", ipv4(2), gone)],
            ))
            .await;
        until_routed_to(&podpick, "llama", &members[..1]).await;
        until_warned(&podpick, "llama", "terminating ones that still serve").await;
        cluster
            .apply(slice("a/s1", "llama", PORT, &[("one", ipv4(1), draining), ("two", ipv4(2), ready)]))
            .await;
        until_routed_to(&podpick, "llama", &members[1..2]).await;

        cluster.apply(service("a/llama")).await;
        podpick.until(|status| status.0["pools"] == json!([])).await;
    });
}

#[test]
fn a_flag_names_a_service_and_its_port_before_either_exists() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let podpick = following(&cluster).args(["--service", "a/llama:9090"]).run(2).await;
        until_warned(&podpick, "llama", "there is no such Service").await;
        let mut llama = service("a/llama");
        llama["spec"]["ipFamilyPolicy"] = json!("RequireDualStack");
        llama["spec"]["ipFamilies"] = json!(["IPv6", "IPv4"]);
        cluster.apply(llama).await;
        cluster.apply(slice("a/v4", "llama", PORT, &[("one", ipv4(1), json!({}))])).await;
        cluster.apply(slice("a/v6", "llama", PORT, &[("one", ipv6(1), json!({}))])).await;
        let _server = server(ipv6(1), 9090);
        until_routed_to(&podpick, "llama", &[(ipv6(1), 9090)]).await;
    });
}
