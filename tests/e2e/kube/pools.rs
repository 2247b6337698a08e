use podpick_harness::client::{chat, send, with_header};
use podpick_harness::kube::objects::{pod, pool, readiness};
use podpick_harness::netns::{ipv4, ipv6, isolated};
use serde_json::json;

use super::*;

#[test]
fn a_pool_follows_its_pods_selector_and_ports_even_when_its_crd_comes_late() {
    isolated(async {
        let cluster = Cluster::start().await;
        cluster.install_rbac();
        let podpick = following(&cluster).args(["--namespace", "a"]).run(2).await;
        assert!(
            podpick.status().await.0["warnings"].to_string().contains("namespace a has no InferencePool")
        );
        assert_eq!(podpick.send(chat("otters", 1)).await.status, 503);

        cluster.install_crds();
        cluster.apply(pool("b/elsewhere", "llama", &[PORT])).await;
        let stored = cluster.apply(pool("a/llama", "llama", &[PORT])).await;
        until_warned(&podpick, "llama", "the selector app=llama matches no pod in namespace a").await;
        let status = podpick.status().await;
        assert_eq!(status.pool("llama")["resourceVersion"], stored["metadata"]["resourceVersion"]);
        assert!(status.pool("elsewhere").is_null());

        let ips = [ipv4(1), ipv4(2), ipv6(3), ipv4(4), ipv4(5)];
        let _servers: Vec<_> =
            ips.iter().flat_map(|&ip| [PORT, PORT + 1].map(|port| server(ip, port))).collect();
        let places = [
            ("a/one", "llama"),
            ("a/two", "llama"),
            ("a/three", "llama"),
            ("a/other", "qwen"),
            ("b/far", "llama"),
        ];
        let mut pods: Vec<_> = places.iter().zip(ips).map(|((place, app), ip)| pod(place, app, ip)).collect();
        // With a node, a deleted pod stays Ready for its grace period.
        pods[1]["spec"]["nodeName"] = json!("node");
        for pod in &pods {
            cluster.apply_with_status(pod.clone()).await;
        }
        until_routed_to(&podpick, "llama", &[(ips[0], PORT), (ips[1], PORT), (ips[2], PORT)]).await;
        let metrics = send(podpick.admin, get("/metrics")).await.text();
        assert!(
            metrics.contains("inference_pool_ready_pods{name=\"llama\",namespace=\"a\"} 3\n"),
            "{metrics}"
        );

        cluster.set_status(&pods[2], readiness(false)).await;
        cluster.delete(&pods[1]).await;
        assert!(cluster.get(&pods[1]).await["metadata"]["deletionTimestamp"].is_string());
        until_routed_to(&podpick, "llama", &[(ips[0], PORT)]).await;

        cluster.apply(pool("a/llama", "qwen", &[PORT, PORT + 1])).await;
        until_routed_to(&podpick, "llama", &[(ips[3], PORT), (ips[3], PORT + 1)]).await;
        for (annotations, ports) in [
            (json!({"inference.networking.k8s.io/active-ports": " 8000, junk,9"}), &[PORT][..]),
            (
                json!({"inference.networking.k8s.io/active-ports": "8000", "llm-d.ai/active-ports": "8001"}),
                &[PORT + 1],
            ),
            (json!({"llm-d.ai/active-ports": ""}), &[]),
        ] {
            pods[3]["metadata"]["annotations"] = annotations;
            cluster.apply_with_status(pods[3].clone()).await;
            let status = until_members(
                &podpick,
                "llama",
                &ports.iter().map(|&port| (ips[3], port)).collect::<Vec<_>>(),
            )
            .await;
            assert!(
                status
                    .endpoints()
                    .zip(ports)
                    .all(|(endpoint, port)| endpoint["name"] == format!("other-rank-{}", port - PORT))
            );
        }

        cluster.apply(pool("a/llama", "llama", &[8080])).await;
        until_warned(
            &podpick,
            "llama",
            "do the pods listen on another port? Their containers declare [8000]",
        )
        .await;
        cluster.delete(&stored).await;
        podpick.until(|status| status.0["pools"] == json!([]) && status.is_current()).await;
    });
}

#[test]
fn pools_in_all_namespaces_have_their_own_protocol_and_health() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let config = json!({"pools": {"b/grpc": {"parsers": ["vllm-grpc", "passthrough"]}}});
        let mut podpick = following(&cluster).config(config).run(2).await;
        let servers = [server(ipv4(1), PORT), server(ipv4(2), PORT)];
        cluster.apply_with_status(pod("a/one", "x", ipv4(1))).await;
        cluster.apply_with_status(pod("b/two", "x", ipv4(2))).await;
        let mut llama = pool("a/llama", "x", &[PORT]);
        llama["metadata"]["annotations"] = json!({"podpick/models": "sim, other"});
        cluster.apply(llama).await;
        let mut grpc = pool("b/grpc", "x", &[PORT]);
        cluster.apply(grpc.clone()).await;

        podpick
            .until(|status| {
                status.pool("grpc")["ready"] == 1 && status.pool("llama")["ready"] == 1 && status.is_current()
            })
            .await;
        let ready = async |path| send(podpick.admin, get(path)).await;
        let refused = ready("/readyz").await;
        let reason =
            "pool b/grpc: the parser vllm-grpc does not support appProtocol http, only kubernetes.io/h2c\n";
        assert_eq!((refused.status, refused.text().as_str()), (503, reason));
        for (path, status) in [
            ("/readyz/pools/b/grpc", 503),
            ("/readyz/pools/a/llama", 200),
            ("/readyz/controller", 200),
            ("/healthz", 200),
        ] {
            assert_eq!(ready(path).await.status, status, "{path}");
        }
        let reach = async |podpick: &Podpick, server: &Pod, request: fn() -> _, version| {
            podpick_harness::eventually(async || {
                let reply = podpick.send(request()).await;
                let reached = reply.status == 200
                    && reply.pod() == server.address()
                    && server.last_request().unwrap().version == version;
                if reached { Ok(()) } else { Err(format!("{reply:?}")) }
            })
            .await;
        };
        reach(&podpick, &servers[0], || chat("otters", 1), http::Version::HTTP_11).await;

        grpc["spec"]["appProtocol"] = json!("kubernetes.io/h2c");
        cluster.apply(grpc).await;
        podpick.until_ok("/readyz").await;
        reach(
            &podpick,
            &servers[1],
            || with_header(get("/version"), "x-podpick-pool", "b/grpc"),
            http::Version::HTTP_2,
        )
        .await;
    });
}

#[test]
fn without_rbac_the_controller_is_not_ready_and_says_what_it_may_not_read() {
    isolated(async {
        let cluster = Cluster::start().await;
        cluster.install_crds();
        let mut controller = following(&cluster).controller().await;
        controller.until(|status| status.0["errors"].to_string().contains("cannot list resource")).await;
        let refused = send(controller.admin, get("/readyz/controller")).await;
        assert!(
            refused.status == 503 && refused.text().contains("cannot watch inferencepools"),
            "{refused:?}"
        );
        cluster.install_rbac();
        controller.until_ok("/readyz/controller").await;
    });
}

#[test]
fn a_release_follows_only_its_namespaces_under_their_roles_and_only_pools_that_opt_in() {
    isolated(async {
        let cluster = Cluster::start().await;
        cluster.install_crds();
        for place in ["a/in", "a/out", "b/in", "default/in"] {
            cluster.apply(pool(place, "llama", &[PORT])).await;
        }
        let opt = |namespace, pool, change| {
            cluster.kubectl(&["annotate", "-n", namespace, "inferencepool", pool, change]).ok()
        };
        for namespace in ["a", "b", "default"] {
            opt(namespace, "in", "podpick/pool=true");
        }
        cluster.install_chart("watchNamespaces={a,b},optIn=true").ok();
        let controller = cluster.start_release_pod(crate::podpick(), ipv4(40)).await;
        let has_exactly = |status: &Status, expected: &[&str]| {
            let id =
                |pool: &serde_json::Value| format!("{}/{}", pool["namespace"], pool["name"]).replace('"', "");
            status.0["pools"].as_array().unwrap().iter().map(id).eq(expected.iter().copied())
        };
        let status = controller.until(|status| status.0["version"].is_string()).await;
        assert!(has_exactly(&status, &["a/in", "b/in"]) && status.0["errors"] == json!([]), "{status:?}");
        opt("a", "out", "podpick/pool=true");
        opt("b", "in", "podpick/pool-");
        controller.until(|status| has_exactly(status, &["a/in", "a/out"])).await;
    });
}
