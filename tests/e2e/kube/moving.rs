//! From the EPP to the picker and back, under streaming load. The test stands in for the kubelet, and for the gateway's
//! control plane.

use std::path::PathBuf;

use nix::sys::signal::Signal;
use podpick_harness::cable::Cable;
use podpick_harness::client::{CHAT, chat, chat_body, post, send};
use podpick_harness::envoy::{Envoy, MANAGER, static_cluster};
use podpick_harness::kube::objects::{pod, pool_behind};
use podpick_harness::netns::{ipv4, isolated};
use podpick_harness::traffic::Traffic;
use podpick_harness::{empty_ext_proc, eventually, free_address, helm, replace_file};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::*;
use crate::picker::{Gateway, ISTIO};
use crate::{addresses, istio, podpick};

/// Each pool with the prefix of its route. The first has three pods, and the second has one.
const POOLS: [(&str, &str); 2] = [("moved", "/v1"), ("other", "/other")];

/// An Envoy whose routes call the picker that each pool names, as Istio's do.
struct FollowingGateway {
    envoy: Envoy,
    address: SocketAddr,
    folder: PathBuf,
}

fn cluster_of(service: &str) -> String {
    format!("outbound|9002||{service}.a.svc.cluster.local")
}

fn send_resource(file: PathBuf, kind: &str, mut resource: Value) {
    resource["@type"] = json!(format!("type.googleapis.com/envoy.config.{kind}"));
    replace_file(&file, json!({"resources": [resource]}).to_string());
}

async fn send_routes(folder: &std::path::Path, cluster: &Cluster) {
    let mut routes = Vec::new();
    for (name, prefix) in POOLS {
        let picker =
            cluster.get(&pool_behind(&format!("a/{name}"), "")).await["spec"]["endpointPickerRef"]["name"]
                .take();
        let service = json!({"envoy_grpc": {"cluster_name": cluster_of(picker.as_str().unwrap())}});
        let ext_proc = json!({
            "@type": "type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute",
            "overrides": {"grpc_service": service},
        });
        routes.push(json!({
            "match": {"prefix": prefix}, "route": {"cluster": name},
            "typed_per_filter_config": {"envoy.filters.http.ext_proc": ext_proc},
        }));
    }
    let configuration =
        json!({"name": "all", "virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes}]});
    send_resource(folder.join("routes.json"), "route.v3.RouteConfiguration", configuration);
}

fn send_pickers(folder: &std::path::Path, pickers: &[SocketAddr]) {
    let endpoints = static_cluster(&cluster_of("picker"), pickers, true)["load_assignment"].take();
    send_resource(folder.join("pickers.json"), "endpoint.v3.ClusterLoadAssignment", endpoints);
}

impl FollowingGateway {
    async fn start(folder: PathBuf, cluster: &Cluster, epp: SocketAddr, pods: &[Pod]) -> Self {
        send_routes(&folder, cluster).await;
        send_pickers(&folder, &[]);
        let from = |file: &str| json!({"path_config_source": {"path": folder.join(file)}});
        let (mut bootstrap, address) =
            Gateway { service: &cluster_of("epp"), tls: false, ..ISTIO }.bootstrap(epp, &[]);
        bootstrap["node"] = json!({"id": "gw", "cluster": "gw"});
        let manager = bootstrap.pointer_mut(MANAGER).unwrap().as_object_mut().unwrap();
        manager.remove("route_config");
        manager
            .insert("rds".into(), json!({"route_config_name": "all", "config_source": from("routes.json")}));
        let clusters = bootstrap["static_resources"]["clusters"].as_array_mut().unwrap();
        for ((name, _), pods) in POOLS.into_iter().zip([&pods[..3], &pods[3..]]) {
            let mut of_pool = static_cluster(name, &addresses(pods), false);
            of_pool["load_balancing_policy"] = istio::list_policy();
            clusters.push(of_pool);
        }
        let mut of_picker = static_cluster(&cluster_of("picker"), &[], true);
        of_picker.as_object_mut().unwrap().remove("load_assignment");
        (of_picker["type"], of_picker["eds_cluster_config"]) =
            (json!("EDS"), json!({"eds_config": from("pickers.json")}));
        clusters.push(of_picker);
        Self { envoy: Envoy::start(&bootstrap, 2).await, address, folder }
    }

    /// Returns once Envoy has taken the file that `send` writes.
    async fn update(&self, stat: &str, send: impl AsyncFnOnce(&std::path::Path)) {
        let before = self.envoy.stat(stat).await;
        send(&self.folder).await;
        eventually(
            async || if self.envoy.stat(stat).await > before { Ok(()) } else { Err(format!("no {stat}")) },
        )
        .await;
    }

    async fn move_pool(&self, cluster: &Cluster, picker: &str) {
        let change = json!({"spec": {"endpointPickerRef": {"name": picker}}}).to_string();
        cluster.kubectl(&["patch", "-na", "inferencepool/moved", "--type=merge", "-p", &change]).ok();
        self.update("http.gw.rds.all.config_reload", async |folder| send_routes(folder, cluster).await).await;
    }

    /// The pod of each conversation's next turn.
    async fn converse(&self, turns: usize) -> Vec<SocketAddr> {
        let mut pods = Vec::new();
        for topic in 0..8 {
            pods.push(send(self.address, chat(format!("long {topic}"), turns)).await.ok().pod());
        }
        pods
    }
}

/// The release's running pods.
struct Release {
    controller: Podpick,
    service: Cable,
    picker: Podpick,
}

/// Starts pods of the release as it now is, and stops the `old` ones. The controller goes first, which is the harder order:
/// the new picker then has only the new controller to learn from.
async fn roll_out(
    old: Option<Release>,
    cluster: &Cluster,
    gateway: &FollowingGateway,
    background: &Runtime,
) -> Release {
    let address = SocketAddr::new(ipv4(32), 9002);
    let controller = cluster.start_release_pod(podpick(), ipv4(40)).await;
    let mut old_picker = None;
    if let Some(Release { mut controller, service, picker }) = old {
        controller.process.stop();
        drop(service);
        old_picker = Some(picker);
    }
    eventually(async || std::net::TcpListener::bind(address).map(drop).map_err(|error| error.to_string()))
        .await;
    let service = background.spawn(Cable::between(address, controller.address)).await.unwrap();
    let picker = cluster.start_release_picker(podpick(), "a", address).await;
    let pickers = 1 + usize::from(old_picker.is_some());
    controller.until(|status| status.gateways().len() == pickers && status.is_current()).await;
    let stat = format!("cluster.{}.membership_change", cluster_of("picker"));
    gateway.update(&stat, async |folder| send_pickers(folder, &[picker.address])).await;
    if let Some(old) = old_picker {
        retire(old).await;
    }
    Release { controller, service, picker }
}

/// Lets a picker finish its requests. That must not block the test's thread, on which the pods answer them.
async fn retire(mut picker: Podpick) {
    picker.process.signal(Signal::SIGTERM);
    assert!(eventually(async || picker.process.exit_status().ok_or("it still runs".into())).await.success());
}

async fn series_of(controller: &Podpick, pool: &str) -> Vec<String> {
    let page = send(controller.admin, get("/metrics")).await.text();
    page.lines().filter(|line| line.contains(&format!("=\"{pool}\""))).map(str::to_owned).collect()
}

#[test]
fn no_request_fails_and_conversations_keep_their_pods_through_a_move_an_upgrade_a_rollback_and_removal() {
    isolated(async {
        // The test's own thread blocks while Helm runs.
        let background: &Runtime = Box::leak(Box::new(Runtime::new().unwrap()));
        let (cluster, folder, epp) = (Cluster::start().await, tempfile::tempdir().unwrap(), free_address());
        cluster.install_crds();
        let pods: Vec<_> = (1..=4).map(|number| server(ipv4(number), PORT)).collect();
        for (name, numbers) in [("moved", 1..=3), ("other", 4..=4)] {
            cluster.apply(pool_behind(&format!("a/{name}"), "epp")).await;
            for number in numbers {
                cluster.apply_with_status(pod(&format!("a/pod-{number}"), name, ipv4(number))).await;
            }
        }
        background.spawn(empty_ext_proc::serve(epp, empty_ext_proc::Callers::Istio));
        let gateway = FollowingGateway::start(folder.path().to_owned(), &cluster, epp, &pods).await;
        let address = gateway.address;
        let traffic = background.spawn(async move { Traffic::start(address) }).await.unwrap();

        let imported = podpick()
            .file("f", crate::import::baseline_values())
            .output(["import", "f", "--pool=a/moved"])
            .ok();
        helm(&["package", "deploy/helm/podpick", "--destination", folder.path().to_str().unwrap()]).ok();
        let chart = folder.path().join(concat!("podpick-", env!("CARGO_PKG_VERSION"), ".tgz"));
        let install = |tag: &str| {
            let settings = format!("--set=picker.services={{a/picker}},picker.plain=true,image.tag={tag}");
            let config = format!("--set-json=picker.pluginConfig={imported}");
            cluster
                .helm(&["upgrade", "--install", "podpick", chart.to_str().unwrap(), &settings, &config])
                .ok()
        };
        install("first");
        let mut release = roll_out(None, &cluster, &gateway, background).await;
        gateway.move_pool(&cluster, "picker").await;
        release.controller.until(|status| status.total("served") > 20).await;
        let homes = gateway.converse(40).await;
        assert!(homes.iter().any(|home| *home != homes[0]), "all went to one pod");
        assert_eq!(gateway.converse(41).await, homes);

        let for_other = post(&format!("/other{CHAT}"), chat_body("otters", 1).to_string());
        assert_eq!(send(address, for_other).await.ok().pod(), pods[3].address());
        assert_eq!(
            series_of(&release.controller, "other").await,
            [r#"podpick_on_epp{pool="other",namespace="a"} 1"#]
        );
        assert!(
            series_of(&release.controller, "moved").await.iter().any(|line| line.starts_with("llm_d_epp_"))
        );

        install("second");
        release = roll_out(Some(release), &cluster, &gateway, background).await;
        assert_eq!(gateway.converse(42).await, homes, "after the upgrade");
        cluster.helm(&["rollback", "podpick"]).ok();
        release = roll_out(Some(release), &cluster, &gateway, background).await;
        assert_eq!(gateway.converse(43).await, homes, "after the rollback");

        gateway.move_pool(&cluster, "epp").await;
        release.controller.until(|status| status.pool("moved")["onEpp"] == true).await;
        assert_eq!(series_of(&release.controller, "moved").await.len(), 1);
        cluster.helm(&["uninstall", "podpick"]).ok();
        retire(release.picker).await;
        release.controller.process.stop();
        traffic.advance(50).await;
        println!("{} requests, and none failed", traffic.stop().await);
    });
}
