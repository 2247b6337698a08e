//! The chart's whole life on a real istiod, with real agents and a real kube-apiserver.
//!
//! The test stands in for the kubelet, kube-proxy and DNS. Envoy is a stock build, and nothing uses certificates.

use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use podpick_harness::cable::Cable;
use podpick_harness::client::try_send;
use podpick_harness::envoy::{self, socket_address, static_cluster};
use podpick_harness::kube::gateway_api::{
    GATEWAY_LABEL, gateway_pod, node_id, route, to_pool, to_service, with_spec,
};
use podpick_harness::kube::objects::{object, pod, pool};
use podpick_harness::kube::{self, Cluster};
use podpick_harness::netns::{Sandbox, ipv4, isolated, set_hosts};
use podpick_harness::process::Process;
use podpick_harness::traffic::Traffic;
use podpick_harness::{empty_ext_proc, free_address, given};
use podpick_sim::Options;
use tempfile::TempDir;

use super::*;

pub const TOKEN: &str = "from-a-secret";
/// The last parts of the addresses of what is no model server.
const EPP: u16 = 30;
const ISTIOD: u16 = 31;
const CONTROLLER_SERVICE: u16 = 32;
/// A gateway that has seen no request end takes each to last a second, and so leaves a busy pod for an idle one.
const UNTIL_LEARNED: u64 = 100;

/// No controller makes these here.
pub async fn set_endpoints(cluster: &Cluster, service: &str, ports: &[(&str, u16)], ips: &[IpAddr]) {
    let mut slice = object("discovery.k8s.io/v1", "EndpointSlice", service);
    slice["metadata"]["labels"] = json!({"kubernetes.io/service-name": slice["metadata"]["name"]});
    slice["addressType"] = json!("IPv4");
    slice["ports"] = ports.iter().map(|(name, port)| json!({"name": name, "port": port})).collect();
    slice["endpoints"] =
        ips.iter().map(|ip| json!({"addresses": [ip], "conditions": {"ready": true}})).collect();
    cluster.apply(slice).await;
}

/// What a user of the EPP has already: pools, their EPP, a Gateway, a route and two EnvoyFilters.
async fn apply_users_objects(cluster: &Cluster, pods: &[Pod]) {
    let ips: Vec<_> = pods.iter().map(|pod| pod.address().ip()).collect();
    for (name, service, ips) in [("pool-a", SERVICE_A, &ips[..3]), ("pool-b", SERVICE_B, &ips[3..])] {
        let mut pool = pool(&format!("a/{name}"), name, &[8000]);
        pool["spec"]["endpointPickerRef"] = json!({"group": "", "kind": "Service", "name": "epp", "port": {"number": 9002}, "failureMode": "FailClose"});
        cluster.apply(pool).await;
        for (n, &ip) in ips.iter().enumerate() {
            cluster.apply_with_status(pod(&format!("a/{name}-{n}"), name, ip)).await;
        }
        set_endpoints(cluster, &format!("a/{service}"), &[("http-0", 8000)], ips).await;
    }
    let service = |place, name, port| {
        with_spec("v1", "Service", place, json!({"ports": [{"name": name, "port": port}]}))
    };
    cluster.apply(service("a/site", "http", 80)).await;
    set_endpoints(cluster, "a/site", &[("http", 8000)], &ips[3..]).await;
    cluster.apply(service("a/epp", "grpc", 9002)).await;
    set_endpoints(cluster, "a/epp", &[("grpc", 9002)], &[ipv4(EPP)]).await;
    let mut gateway_service = service("a/gw-istio", "http", 8080);
    gateway_service["spec"]["selector"] = json!({"app": "gw"});
    cluster.apply(gateway_service).await;
    cluster.apply(gateway_api::gateway("a/gw", "istio")).await;
    let rules: &[(&str, &[Value])] = &[
        ("/a", &[to_pool("pool-a")]),
        ("/split", &[to_pool("pool-a"), to_pool("pool-b")]),
        ("/site", &[to_service("site")]),
        ("/v1", &[to_pool("pool-a")]),
    ];
    cluster.apply(route("a/llm", rules)).await;
    for filter in users_filters() {
        cluster.apply(filter).await;
    }
}

/// Everything that needs Istio's own build of Envoy, or certificates, is off.
fn start_istiod(cluster: &Cluster, folder: &Path) -> Process {
    let mesh = json!({"enableAutoMtls": false, "defaultProviders": {"metrics": []}});
    std::fs::write(folder.join("mesh"), mesh.to_string()).unwrap();
    let mut command = Command::new(given("ISTIOD"));
    command.current_dir(folder).args(["discovery", "--namespace=b", "--meshConfig=mesh", "--ctrlz_port=0"]);
    command.arg("--kubeconfig").arg(cluster.kubeconfig(kube::ADMIN));
    command.args([format!("--grpcAddr={}:15010", ipv4(ISTIOD)), format!("--httpAddr={}", free_address())]);
    command.args(["--httpsAddr=", "--secureGRPCAddr=", "--monitoringAddr="]);
    command.envs([
        ("PILOT_ENABLE_METADATA_EXCHANGE", "false"),
        ("PILOT_ENABLE_ALPN_FILTER", "false"),
        ("PILOT_ENABLE_GATEWAY_API_DEPLOYMENT_CONTROLLER", "false"),
        ("ENABLE_GATEWAY_API_INFERENCE_EXTENSION", "true"),
        ("CLOUD_PLATFORM", "none"),
        ("POD_NAMESPACE", "b"),
        ("POD_NAME", "istiod"),
        ("VALIDATION_WEBHOOK_CONFIG_NAME", ""),
        ("INJECTION_WEBHOOK_CONFIG_NAME", ""),
    ]);
    Process::start(&mut command)
}

/// A pod of the Gateway: Istio's agent, and the Envoy that it starts.
pub struct GatewayPod {
    agent: Process,
    pub address: SocketAddr,
    pub admin: SocketAddr,
    _sandbox: Sandbox,
    _folder: TempDir,
}

impl GatewayPod {
    /// Returns once it serves.
    pub async fn start(cluster: &Cluster, number: u8) -> Self {
        let (sandbox, folder, name) =
            (Sandbox::start(number).await, TempDir::new().unwrap(), format!("gw-{number}"));
        cluster.apply_with_status(gateway_pod(&format!("a/{name}"), sandbox.ip)).await;
        let labels = json!({"app": "gw", GATEWAY_LABEL: "gw"});
        let metadata = json!({"NAMESPACE": "a", "CLUSTER_ID": "Kubernetes", "INSTANCE_IPS": sandbox.ip, "LABELS": labels, "ISTIO_VERSION": "1.31.0"});
        let mut to_agent = static_cluster("agent", &[free_address()], true);
        to_agent["load_assignment"]["endpoints"][0]["lb_endpoints"][0]["endpoint"]["address"] =
            json!({"pipe": {"path": "./etc/istio/proxy/XDS"}});
        let source = json!({"ads": {}, "initial_fetch_timeout": "0s"});
        let ads =
            json!({"api_type": "DELTA_GRPC", "grpc_services": [{"envoy_grpc": {"cluster_name": "agent"}}]});
        let bootstrap = json!({
            "node": {"id": node_id(&name, sandbox.ip), "cluster": "gw.a", "metadata": metadata},
            "admin": {"address": socket_address(([0, 0, 0, 0], 15000).into())},
            "dynamic_resources": {"ads_config": ads, "cds_config": source, "lds_config": source},
            "static_resources": {"clusters": [to_agent]},
        });
        std::fs::write(folder.path().join("bootstrap.json"), bootstrap.to_string()).unwrap();
        let config = json!({
            "discoveryAddress": format!("{}:15010", ipv4(ISTIOD)),
            "controlPlaneAuthPolicy": "NONE",
            "binaryPath": envoy::program(),
            "configPath": "./etc/istio/proxy",
            "customConfigFile": "bootstrap.json",
            "concurrency": 2,
            "terminationDrainDuration": "0.1s",
        });
        // The agent keeps modules at a fixed path, which each pod must have to itself.
        let own_data = r#"mount -t tmpfs none /var/lib; mkdir -p /var/lib/istio/data; exec "$0" "$@""#;
        let mut command = sandbox.command("unshare");
        command.args(["--mount", "sh", "-ec", own_data]).arg(given("ISTIO_AGENT"));
        command.current_dir(&folder).args(["proxy", "router", "--domain", "a.svc.cluster.local"]);
        command.env("PROXY_CONFIG", config.to_string()).env("INSTANCE_IP", sandbox.ip.to_string());
        command.envs([
            ("POD_NAME", &name[..]),
            ("POD_NAMESPACE", "a"),
            ("CLOUD_PLATFORM", "none"),
            ("PODPICK_TOKEN", TOKEN),
        ]);
        let [address, admin] = [8080, 15000].map(|port| SocketAddr::new(sandbox.ip, port));
        let agent = Process::start(&mut command);
        eventually(async || match try_send(address, chat_at("/a", "probe", 1)).await {
            Ok(reply) if reply.status == 200 => Ok(()),
            other => Err(format!("{other:?}")),
        })
        .await;
        Self { agent, address, admin, _sandbox: sandbox, _folder: folder }
    }

    async fn calls_to_epp(&self) -> Option<u64> {
        envoy::stat(self.admin, "cluster.outbound|9002||epp.a.svc.cluster.local;.upstream_rq_total").await
    }

    /// Waits until its requests go through the EPP, or until they do not.
    async fn until_asks_epp(&self, expected: bool) {
        eventually(async || {
            let before = self.calls_to_epp().await;
            send(self.address, chat_at("/a", "probe", 1)).await.ok();
            ((self.calls_to_epp().await > before) == expected).then_some(()).ok_or("not yet".into())
        })
        .await;
    }

    /// Returns the pod that the conversation was on.
    pub async fn check_affinity(&self) -> SocketAddr {
        let topic = new_topic();
        let home = send(self.address, chat_at("/a", &topic, 20)).await.ok().pod();
        for turns in 21..27 {
            assert_eq!(send(self.address, chat_at("/a", &topic, turns)).await.ok().pod(), home);
        }
        home
    }
}

/// Puts a controller behind the release's Service. The agents fetch modules through the result.
pub async fn serve(cluster: &Cluster, controller: &Podpick) -> Cable {
    let ports = [("grpc", controller.address.port()), ("http-admin", controller.admin.port())];
    set_endpoints(cluster, "podpick/podpick", &ports, &[controller.address.ip()]).await;
    Cable::between((ipv4(CONTROLLER_SERVICE), 9090).into(), controller.admin).await
}

/// Waits until this many gateways run the controller's own module. That must take less than a minute.
pub async fn until_on_its_module(controller: &Podpick, gateways: usize) {
    let (hash, start) =
        (send(controller.admin, get("/podpick.wasm.sha256")).await.ok().text(), Instant::now());
    loop {
        let status = controller.status().await;
        let with_it = status.gateways().iter().filter(|gateway| gateway["module"] == hash.trim());
        if with_it.count() == gateways && status.is_current() {
            return println!("{gateways} gateways had the module after {:.1?}", start.elapsed());
        }
        assert!(start.elapsed() < Duration::from_secs(60), "{}", status.0);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// A copy of the binary, whose embedded module differs in one letter of one message.
fn another_release(folder: &Path) -> PathBuf {
    let mut binary = std::fs::read(env!("CARGO_BIN_EXE_podpick")).unwrap();
    let message = b"podpick: invalid plugin_config";
    for at in 0..binary.len() {
        if binary[at..].starts_with(message) {
            binary[at] = b'P';
        }
    }
    let path = folder.join("podpick");
    std::fs::write(&path, binary).unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
    path
}

/// Returns the cluster, the model servers and istiod.
pub async fn mesh_with_an_epp(folder: &Path) -> (Cluster, Vec<Pod>, Process) {
    set_hosts(&[(ipv4(CONTROLLER_SERVICE), CONTROLLER)]);
    let cluster = Cluster::start().await;
    cluster.install_crds();
    cluster.install_minimal_crds(&gateway_api::CRDS);
    cluster.install_minimal_crds(&["networking.istio.io/v1/DestinationRule"]);
    let server = |n| Pod::start(Options { listen: (ipv4(n), 8000).into(), ..Options::default() }).unwrap();
    let pods: Vec<_> = (1..=4).map(server).collect();
    apply_users_objects(&cluster, &pods).await;
    // The test's own thread blocks while Helm runs.
    let epp = empty_ext_proc::serve((ipv4(EPP), 9002).into(), empty_ext_proc::Callers::Istio);
    std::thread::spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(epp));
    let istiod = start_istiod(&cluster, folder);
    (cluster, pods, istiod)
}

#[test]
#[ignore = "needs istiod and its agent: make test-istio ISTIOD=path ISTIO_AGENT=path"]
fn without_an_envoy_filter_one_pool_moves_to_the_picker_and_the_other_stays() {
    isolated(async {
        let folder = TempDir::new().unwrap();
        let (cluster, pods, _istiod) = mesh_with_an_epp(folder.path()).await;
        let only_b: &[(&str, &[Value])] = &[("/b", &[to_pool("pool-b")])];
        cluster.apply(route("a/other", only_b)).await;
        let gateway = GatewayPod::start(&cluster, 1).await;
        cluster.install_chart("picker.services={a/picker},picker.plain=true").ok();
        let controller = cluster.start_release_pod(podpick(), ipv4(40)).await;
        let picker = cluster.start_release_picker(podpick().host(ipv4(41)), "a", controller.address).await;
        set_endpoints(&cluster, "a/picker", &[("grpc-ext-proc", picker.address.port())], &[ipv4(41)]).await;
        controller.until(|status| status.is_current()).await;

        let traffic = Traffic::start(gateway.address);
        traffic.advance(50).await;
        let change = r#"{"spec": {"endpointPickerRef": {"name": "picker"}}}"#;
        cluster.kubectl(&["patch", "-na", "inferencepool/pool-a", "--type=merge", "-p", change]).ok();
        controller.until(|status| status.pool("pool-a")["totals"]["served"].as_u64() > Some(50)).await;
        traffic.stop().await;
        gateway.until_asks_epp(false).await;
        let home = gateway.check_affinity().await;
        assert_eq!(list_seen_by(pod_at(&pods, home)).len(), 3);

        let before = gateway.calls_to_epp().await;
        assert_eq!(send(gateway.address, chat_at("/b", "otters", 1)).await.ok().pod(), pods[3].address());
        assert!(gateway.calls_to_epp().await > before);
        assert_eq!(controller.status().await.pool("pool-b")["totals"]["served"], 0);
    });
}

#[test]
#[ignore = "needs istiod and its agent: make test-istio ISTIOD=path ISTIO_AGENT=path"]
fn no_request_fails_in_a_move_an_upgrade_an_outage_a_rollback_and_removal() {
    isolated(async {
        let folder = TempDir::new().unwrap();
        let next_release = another_release(folder.path());
        let (cluster, pods, _istiod) = mesh_with_an_epp(folder.path()).await;
        let first = GatewayPod::start(&cluster, 1).await;

        println!("the move");
        let traffic = Traffic::start(first.address);
        let settings = format!("envoyFilter.gateways={{a/gw}},auth.token={TOKEN}");
        cluster.install_chart(&settings).ok();
        traffic.advance(100).await;
        first.until_asks_epp(true).await;
        let mut controller = cluster.start_release_pod(podpick(), ipv4(40)).await;
        let service = serve(&cluster, &controller).await;
        until_on_its_module(&controller, 1).await;
        first.until_asks_epp(false).await;
        traffic.advance(UNTIL_LEARNED).await;
        first.check_affinity().await;
        traffic.stop().await;
        check_users_filters(first.address).await;
        check_routing(first.address, &pods, &controller).await;
        check_gate(first.address, &pods, &controller).await;
        let doctor = podpick().env("KUBECONFIG", cluster.kubeconfig(kube::ADMIN).display());
        println!("{}", doctor.output(["doctor", "--admin", &controller.admin.to_string()]).ok());

        println!("an upgrade, whose module cannot be fetched at first");
        let traffic = Traffic::start(first.address);
        cluster.install_chart(&format!("{settings},image.tag=next")).ok();
        let mut upgraded = cluster.start_release_pod(Setup::new(&next_release), ipv4(41)).await;
        controller.process.stop();
        drop(service);
        eventually(async || {
            first.check_affinity().await;
            first
                .agent
                .log()
                .contains("applying allow RBAC filter")
                .then_some(())
                .ok_or("it is still trying".into())
        })
        .await;
        traffic.advance(100).await;
        first.check_affinity().await;
        let service = serve(&cluster, &upgraded).await;
        until_on_its_module(&upgraded, 1).await;
        first.check_affinity().await;
        traffic.stop().await;
        check_gate(first.address, &pods, &upgraded).await;

        println!("a gateway pod that starts during an outage");
        let traffic = Traffic::start(first.address);
        upgraded.process.stop();
        drop(service);
        let second = GatewayPod::start(&cluster, 2).await;
        let more_traffic = Traffic::start(second.address);
        assert!(is_round_robin(second.address, &pods).await);
        first.check_affinity().await;
        upgraded.restart().await;
        let service = serve(&cluster, &upgraded).await;
        until_on_its_module(&upgraded, 2).await;
        more_traffic.advance(UNTIL_LEARNED).await;
        second.check_affinity().await;

        println!("a rollback");
        cluster.helm(&["rollback", "podpick"]).ok();
        let mut controller = cluster.start_release_pod(podpick(), ipv4(42)).await;
        drop(service);
        upgraded.process.stop();
        let service = serve(&cluster, &controller).await;
        until_on_its_module(&controller, 2).await;
        second.check_affinity().await;
        more_traffic.stop().await;
        cluster.delete(&pod("a/pool-b-0", "", ipv4(4))).await;
        controller.until(|status| status.pool("pool-b")["ready"] == 0 && status.is_current()).await;
        check_empty_share(first.address).await;
        traffic.stop().await;

        println!("removal");
        let traffic = Traffic::start(first.address);
        cluster.helm(&["uninstall", "podpick"]).ok();
        controller.process.stop();
        drop(service);
        first.until_asks_epp(true).await;
        traffic.advance(100).await;
        traffic.stop().await;
        assert_eq!(cluster.secret("a/podpick-token", "token"), TOKEN);
        GatewayPod::start(&cluster, 3).await.until_asks_epp(true).await;
        assert_eq!(envoy::stat(first.admin, "listener_manager.lds.update_rejected").await.unwrap_or(0), 0);
    });
}
