//! What each fault is tried on: pods, a controller, and an Envoy whose filter can be reloaded.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use podpick_harness::cable::Cable;
use podpick_harness::client::{CHAT, chat_body, post, try_send};
use podpick_harness::envoy::{Envoy, MANAGER, filters, static_cluster};
use podpick_harness::kube::{CONTROLLER, Cluster, objects};
use podpick_harness::netns::ipv4;
use podpick_harness::podpick::{Podpick, Setup, pool_of};
use podpick_harness::{eventually, pods_with, replace_file};
use podpick_sim::{Options, Pod};
use serde_json::{Value, json};

use crate::Args;
use crate::load::ID_HEADER;
use crate::meddler::Meddler;

const PODS: u16 = 4;
const WORKERS: usize = 4;

/// What a fault needs beyond the usual.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Nothing,
    /// Two controllers with a Lease, on a real API server.
    Kubernetes,
    Meddler,
    /// A module that traps on request, under this failure policy.
    Faults(&'static str),
    /// Pods that answer at once, and no access log.
    Speed,
}

pub struct Rig {
    pub envoy: Envoy,
    pub listen: SocketAddr,
    pub pods: Vec<Pod>,
    pub controller: Podpick,
    pub standby: Option<Podpick>,
    pub cluster: Option<Cluster>,
    /// Between the first leader and the API server.
    pub leaders_cable: Option<Cable>,
    pub meddler: Option<Meddler>,
    pub is_wasm: bool,
    pub access_log: PathBuf,
    /// The filter as Envoy last read it.
    filter: Value,
}

impl Rig {
    pub async fn start(args: &Args, module: &str, needs: Needs) -> anyhow::Result<Self> {
        let options = Options { time_scale: 0.5, hollow: needs == Needs::Speed, ..Options::default() };
        let (setup, mut standby, mut cluster) = (|| Setup::new(&args.podpick).module(module), None, None);
        let mut leaders_cable = None;
        let (pods, controller) = if needs == Needs::Kubernetes {
            let cluster = cluster.insert(Cluster::start_installed().await);
            cluster.apply(objects::pool("a/llama", "llama", &[8000])).await;
            let mut pods = Vec::new();
            for number in 1..=PODS {
                cluster
                    .apply_with_status(objects::pod(&format!("a/pod-{number}"), "llama", ipv4(number)))
                    .await;
                pods.push(Pod::start(Options { listen: (ipv4(number), 8000).into(), ..options.clone() })?);
            }
            let replica = |address| {
                setup()
                    .args(["--kube", "--lease=podpick/podpick"])
                    .env("KUBECONFIG", cluster.kubeconfig_through(address, CONTROLLER).display())
            };
            let cable = leaders_cable.insert(Cable::to(cluster.address).await);
            let leader = replica(cable.address).controller().await;
            until(|| leader.process.log().contains("this replica leads")).await;
            standby = Some(replica(cluster.address).controller().await);
            (pods, leader)
        } else {
            let pods = pods_with(PODS.into(), options);
            let controller = setup().pools(pool_of(&pods)).controller().await;
            (pods, controller)
        };

        let (mut bootstrap, listen) = controller.render_envoy(&[]);
        let meddler =
            if needs == Needs::Meddler { Some(Meddler::start(controller.address).await?) } else { None };
        let first = meddler.as_ref().map_or(controller.address, |meddler| meddler.address);
        let replicas: Vec<_> =
            [first].into_iter().chain(standby.as_ref().map(|standby| standby.address)).collect();
        let clusters = bootstrap["static_resources"]["clusters"].as_array_mut().unwrap();
        clusters.last_mut().unwrap()["load_assignment"] =
            static_cluster("podpick_controller", &replicas, true)["load_assignment"].take();

        let (mut filter, is_wasm) = (filters(&mut bootstrap)[0].take(), module == "wasm");
        if let Needs::Faults(policy) = needs {
            let file = if is_wasm {
                "wasm32-unknown-unknown/debug/podpick_wasm.wasm"
            } else {
                "debug/libpodpick_native.so"
            };
            *module_path(&mut filter) = json!(args.faulty.join(file).canonicalize()?);
            if is_wasm && policy != "FAIL_RELOAD" {
                let config = filter["typed_config"]["config"].as_object_mut().unwrap();
                config.remove("reload_config");
                config["failure_policy"] = json!(policy);
            }
        }
        filter["@type"] = json!("type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig");
        let source = json!({"path_config_source": {"path": write_filter(controller.folder(), &filter)}});
        filters(&mut bootstrap)[0] = json!({"name": "podpick", "config_discovery": {"config_source": source, "type_urls": [filter["typed_config"]["@type"]]}});
        let access_log = controller.folder().join("access.log");
        if needs != Needs::Speed {
            let format = format!("%REQ({ID_HEADER})% %UPSTREAM_HOST% %RESPONSE_CODE_DETAILS%\n");
            bootstrap.pointer_mut(MANAGER).unwrap()["access_log"] = json!([{"name": "file", "typed_config": {
                "@type": "type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog",
                "path": access_log, "log_format": {"text_format_source": {"inline_string": format}},
            }}]);
        }
        let envoy = controller.start_gateway(&bootstrap, WORKERS).await;
        eventually(async || {
            envoy
                .stat("cluster.podpick.membership_total")
                .await
                .filter(|&hosts| hosts > 0)
                .ok_or("no hosts".into())
        })
        .await;
        Ok(Self {
            envoy,
            listen,
            pods,
            controller,
            standby,
            cluster,
            leaders_cable,
            meddler,
            is_wasm,
            access_log,
            filter,
        })
    }

    /// Gives Envoy a new plugin_config, and waits until it has taken it.
    pub async fn reload_config(&mut self, config: &Value) {
        let key = if self.is_wasm {
            "/typed_config/config/configuration/value"
        } else {
            "/typed_config/filter_config/value"
        };
        *self.filter.pointer_mut(key).unwrap() = json!(config.to_string());
        self.reload().await;
    }

    /// The same, for a module that is another file with other bytes.
    pub async fn reload_module(&mut self, number: u8) -> anyhow::Result<()> {
        let path = self.controller.folder().join(format!("module-{number}"));
        // To wasm, this is a custom section. A shared library ignores it.
        replace_file(
            &path,
            [std::fs::read(self.controller.module_file())?, vec![0, 3, 1, b'x', number]].concat(),
        );
        *module_path(&mut self.filter) = json!(path);
        self.reload().await;
        Ok(())
    }

    /// What the Router says of a pod when it is asked to explain a pick. `None` if no Router answers.
    pub async fn note_on(&self, pod: usize) -> Option<String> {
        let question = post(&format!("/explain?path={CHAT}"), chat_body("otters", 1).to_string());
        let answer =
            try_send(self.controller.admin, question).await.ok().filter(|reply| reply.status == 200)?.json();
        let address = self.pods[pod].address().to_string();
        Some(
            answer["pods"].as_array()?.iter().find(|row| row["address"] == address)?["note"]
                .as_str()?
                .to_owned(),
        )
    }

    /// How many state streams the controller has had. Each new owner opens one.
    pub fn streams(&self) -> usize {
        self.controller.process.log().matches(" connected").count()
    }

    /// The time until every gateway is connected and current.
    pub async fn until_current(&self) -> Duration {
        let start = Instant::now();
        self.controller
            .until(|status| {
                status.is_current() && status.gateways().iter().all(|gateway| gateway["connected"] == true)
            })
            .await;
        start.elapsed()
    }

    async fn reload(&self) {
        let reloads =
            async || self.envoy.stat("extension_config_discovery.http_filter.podpick.config_reload").await;
        let before = reloads().await;
        write_filter(self.controller.folder(), &self.filter);
        eventually(async || if reloads().await > before { Ok(()) } else { Err("not reloaded".into()) }).await;
    }
}

/// Returns how long it took for `condition` to hold.
pub async fn until(condition: impl Fn() -> bool) -> Duration {
    let start = Instant::now();
    eventually(async || if condition() { Ok(()) } else { Err("it never came about".into()) }).await;
    start.elapsed()
}

fn module_path(filter: &mut Value) -> &mut Value {
    let is_wasm = filter["typed_config"].get("config").is_some();
    let place = if is_wasm { "config/vm_config/code" } else { "dynamic_module_config/module" };
    filter.pointer_mut(&format!("/typed_config/{place}/local/filename")).unwrap()
}

fn write_filter(folder: &Path, filter: &Value) -> PathBuf {
    let path = folder.join("filter.json");
    replace_file(&path, json!({"resources": [filter]}).to_string());
    path
}
