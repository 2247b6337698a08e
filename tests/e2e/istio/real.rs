//! A real istiod and kube-apiserver. There is no agent, so Envoy speaks to istiod and fetches the module itself.

use std::net::IpAddr;
use std::process::Command;

use podpick_harness::client::try_send;
use podpick_harness::envoy::{Envoy, static_cluster};
use podpick_harness::kube::objects::{object, pod, pool};
use podpick_harness::kube::{self, Cluster};
use podpick_harness::netns::{ipv4, isolated};
use podpick_harness::process::Process;
use podpick_harness::{free_address, given};
use podpick_sim::Options;

use super::*;

const GATEWAY_API: &str = "gateway.networking.k8s.io";
const GATEWAY_LABEL: &str = "gateway.networking.k8s.io/gateway-name";
const TOKEN: &str = "from-a-secret";

/// No controller makes these here.
async fn set_endpoints(cluster: &Cluster, service: &str, ports: &[(&str, u16)], ips: &[IpAddr]) {
    let mut slice = object("discovery.k8s.io/v1", "EndpointSlice", service);
    slice["metadata"]["labels"] = json!({"kubernetes.io/service-name": slice["metadata"]["name"]});
    slice["addressType"] = json!("IPv4");
    slice["ports"] = ports.iter().map(|(name, port)| json!({"name": name, "port": port})).collect();
    slice["endpoints"] =
        ips.iter().map(|ip| json!({"addresses": [ip], "conditions": {"ready": true}})).collect();
    cluster.apply(slice).await;
}

async fn apply_spec(cluster: &Cluster, api_version: &str, kind: &str, place: &str, spec: Value) {
    let mut object = object(api_version, kind, place);
    object["spec"] = spec;
    cluster.apply(object).await;
}

/// What a user of the EPP has already: pools, a Gateway with its pod, and a route.
async fn apply_users_objects(cluster: &Cluster, pods: &[Pod]) {
    let ips: Vec<_> = pods.iter().map(|pod| pod.address().ip()).collect();
    for (name, service, ips) in [("pool-a", SERVICE_A, &ips[..3]), ("pool-b", SERVICE_B, &ips[3..])] {
        let mut pool = pool(&format!("a/{name}"), name, &[8000]);
        pool["spec"]["endpointPickerRef"] = json!({"group": "", "kind": "Service", "name": "epp-that-is-gone", "port": {"number": 9002}, "failureMode": "FailClose"});
        cluster.apply(pool).await;
        for (n, &ip) in ips.iter().enumerate() {
            cluster.apply_with_status(pod(&format!("a/{name}-{n}"), name, ip)).await;
        }
        set_endpoints(cluster, &format!("a/{service}"), &[("http-0", 8000)], ips).await;
    }
    apply_spec(cluster, "v1", "Service", "a/site", json!({"ports": [{"name": "http", "port": 80}]})).await;
    set_endpoints(cluster, "a/site", &[("http", 8000)], &ips[3..]).await;

    let mut proxy = pod("a/gw-pod", "gw", ipv4(50));
    proxy["metadata"]["labels"][GATEWAY_LABEL] = json!("gw");
    cluster.apply_with_status(proxy).await;
    apply_spec(
        cluster,
        "v1",
        "Service",
        "a/gw-istio",
        json!({"selector": {"app": "gw"}, "ports": [{"name": "http", "port": 8080}]}),
    )
    .await;
    let version = format!("{GATEWAY_API}/v1");
    apply_spec(cluster, &version, "Gateway", "a/gw", json!({"gatewayClassName": "istio", "listeners": [{"name": "http", "port": 8080, "protocol": "HTTP"}]})).await;
    let to_pool = |name| json!({"group": "inference.networking.k8s.io", "kind": "InferencePool", "name": name, "weight": 1});
    let rule = |prefix, backends: Value| json!({"matches": [{"path": {"type": "PathPrefix", "value": prefix}}], "backendRefs": backends});
    let rules = [
        rule("/a", json!([to_pool("pool-a")])),
        rule("/split", json!([to_pool("pool-a"), to_pool("pool-b")])),
        rule("/site", json!([{"group": "", "kind": "Service", "name": "site", "port": 80, "weight": 1}])),
    ];
    apply_spec(
        cluster,
        &version,
        "HTTPRoute",
        "a/llm",
        json!({"parentRefs": [{"group": GATEWAY_API, "kind": "Gateway", "name": "gw"}], "rules": rules}),
    )
    .await;
}

/// Everything that needs Istio's own build of Envoy, or certificates, is off.
fn start_istiod(cluster: &Cluster, folder: &std::path::Path, xds: SocketAddr) -> Process {
    std::fs::write(
        folder.join("mesh"),
        json!({"enableAutoMtls": false, "defaultProviders": {"metrics": []}}).to_string(),
    )
    .unwrap();
    let mut command = Command::new(given("ISTIOD"));
    command
        .current_dir(folder)
        .args(["discovery", "--namespace=podpick", "--meshConfig=mesh", "--ctrlz_port=0", "--kubeconfig"])
        .arg(cluster.kubeconfig(kube::ADMIN));
    command.args([format!("--grpcAddr={xds}"), format!("--httpAddr={}", free_address())]).args([
        "--httpsAddr=",
        "--secureGRPCAddr=",
        "--monitoringAddr=",
    ]);
    let off = [
        "PILOT_ENABLE_METADATA_EXCHANGE",
        "PILOT_ENABLE_ALPN_FILTER",
        "PILOT_ENABLE_GATEWAY_API_DEPLOYMENT_CONTROLLER",
    ];
    command.envs(off.map(|name| (name, "false"))).envs([
        ("ENABLE_GATEWAY_API_INFERENCE_EXTENSION", "true"),
        ("POD_NAMESPACE", "podpick"),
        ("POD_NAME", "istiod"),
    ]);
    Process::start(
        command.envs([("VALIDATION_WEBHOOK_CONFIG_NAME", ""), ("INJECTION_WEBHOOK_CONFIG_NAME", "")]),
    )
}

async fn start_proxy(xds: SocketAddr) -> Envoy {
    let metadata = json!({"NAMESPACE": "a", "CLUSTER_ID": "Kubernetes", "INSTANCE_IPS": ipv4(50), "LABELS": {"app": "gw", GATEWAY_LABEL: "gw"}});
    let source = json!({"ads": {}, "initial_fetch_timeout": "0s"});
    let bootstrap = json!({
        "node": {"id": format!("router~{}~gw-pod.a~a.svc.cluster.local", ipv4(50)), "cluster": "gw.a", "metadata": metadata},
        "dynamic_resources": {"ads_config": {"api_type": "GRPC", "grpc_services": [{"envoy_grpc": {"cluster_name": "xds"}}]}, "cds_config": source, "lds_config": source},
        "static_resources": {"clusters": [static_cluster("xds", &[xds], true)]},
    });
    Envoy::start_with(&bootstrap.to_string(), WORKERS, |command, _| {
        command.env("PODPICK_TOKEN", TOKEN).args(["--drain-time-s", "1"]);
    })
    .await
}

#[test]
#[ignore = "needs istiod: make test-istio ISTIOD=path"]
fn istiod_applies_the_envoy_filter_and_takes_it_back() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        cluster.install_minimal_crds(&[
            "gateway.networking.k8s.io/v1/GatewayClass",
            "gateway.networking.k8s.io/v1/Gateway",
            "gateway.networking.k8s.io/v1/HTTPRoute",
            "networking.istio.io/v1alpha3/EnvoyFilter",
        ]);
        let pods: Vec<_> = (1..=4)
            .map(|n| Pod::start(Options { listen: (ipv4(n), 8000).into(), ..Options::default() }).unwrap())
            .collect();
        apply_users_objects(&cluster, &pods).await;
        let setup =
            podpick().args(["--kube"]).env("KUBECONFIG", cluster.kubeconfig(kube::CONTROLLER).display());
        let controller = setup.env("PODPICK_TOKEN", TOKEN).host(ipv4(40)).controller().await;
        let ports = json!([{"name": "grpc", "port": 9002, "appProtocol": "grpc"}, {"name": "http-admin", "port": 9090}]);
        apply_spec(&cluster, "v1", "Service", "podpick/podpick", json!({"ports": ports})).await;
        set_endpoints(
            &cluster,
            "podpick/podpick",
            &[("grpc", controller.address.port()), ("http-admin", controller.admin.port())],
            &[ipv4(40)],
        )
        .await;

        let (xds, gateway) = (free_address(), SocketAddr::new(ipv4(50), 8080));
        let _istiod = start_istiod(&cluster, controller.folder(), xds);
        let envoy = start_proxy(xds).await;
        let until_answered = async |prefix, status| {
            eventually(async || match try_send(gateway, chat_at(prefix, "probe", 1)).await {
                Ok(reply) if reply.status == status => Ok(()),
                other => Err(format!("{prefix} gave {other:?}")),
            })
            .await;
        };
        let until_ext_proc_alone = async || {
            until_answered("/site", 200).await;
            until_answered("/a", 500).await;
        };
        until_ext_proc_alone().await;

        cluster.apply(envoy_filter()).await;
        controller.until(|status| status.is_current()).await;
        until_answered("/a", 200).await;
        check_routing(gateway, &pods, &controller).await;
        cluster.delete(&pod("a/pool-b-0", "", ipv4(4))).await;
        controller.until(|status| status.pool("pool-b")["ready"] == 0 && status.is_current()).await;
        check_empty_share(gateway).await;

        cluster.apply(bypassed(envoy_filter())).await;
        eventually(async || {
            is_round_robin(gateway, &pods).await.then_some(()).ok_or("picks are still honoured".into())
        })
        .await;
        cluster.delete(&envoy_filter()).await;
        until_ext_proc_alone().await;
        assert_eq!(envoy.stat("listener_manager.lds.update_rejected").await.unwrap_or(0), 0);
    });
}
