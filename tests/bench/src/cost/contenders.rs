//! Three Envoys with the same listener, routes and retries, that differ in what picks the pod.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use podpick_harness::envoy::{Envoy, LISTENER, MANAGER, real_pid, socket_address, static_cluster};
use podpick_harness::free_address;
use podpick_harness::podpick::{Podpick, Setup, pool_of};
use podpick_harness::process::Process;
use podpick_sim::Pod;
use serde_json::{Value, json};

const WORKERS: usize = 2;

pub struct Contender {
    pub name: &'static str,
    pub address: SocketAddr,
    /// Every process that works for it.
    pub pids: Vec<u32>,
    envoy: Envoy,
}

pub struct Contenders {
    pub list: [Contender; 3],
    _controller: Podpick,
    _ext_proc: Process,
}

impl Contenders {
    pub async fn start(podpick: &Path, pods: &[Pod]) -> anyhow::Result<Self> {
        let controller = Setup::new(podpick).pools(pool_of(pods)).controller().await;
        let (ours, _) = controller.render_envoy(&[]);

        let mut bare = ours.clone();
        filters(&mut bare)?.remove(0);
        let mut cluster =
            static_cluster("podpick", &pods.iter().map(Pod::address).collect::<Vec<_>>(), false);
        cluster["lb_policy"] = json!("LEAST_REQUEST");
        bare["static_resources"]["clusters"] = json!([cluster]);

        let server = free_address();
        let ext_proc =
            Process::start(Command::new(std::env::current_exe()?).args(["ext-proc", &server.to_string()]));
        let mut theirs = bare.clone();
        filters(&mut theirs)?.insert(0, ext_proc_filter());
        theirs["static_resources"]["clusters"] =
            json!([cluster, static_cluster("ext_proc", &[server], true)]);

        let list = [
            Contender::start("bare Envoy", bare, None).await,
            Contender::start("podpick", ours, Some(controller.process.pid())).await,
            Contender::start("ext_proc", theirs, Some(ext_proc.pid())).await,
        ];
        controller.until(|status| status.is_current()).await;
        Ok(Self { list, _controller: controller, _ext_proc: ext_proc })
    }

    /// The figures count only if the Router decided, and not the workers' cheaper stand-in.
    pub async fn check_picks(&self) -> anyhow::Result<()> {
        let stat = async |name| self.list[1].envoy.stat(name).await.unwrap_or(0);
        let (picks, local) =
            (stat("wasmcustom.podpick.picks").await, stat("wasmcustom.podpick.local_picks").await);
        ensure!(local * 1000 < picks, "{local} of {picks} picks did not come from the Router");
        Ok(())
    }
}

impl Contender {
    async fn start(name: &'static str, mut bootstrap: Value, helper: Option<u32>) -> Self {
        let address = free_address();
        let listener = bootstrap.pointer_mut(LISTENER).expect("a bootstrap has a listener");
        listener["address"] = socket_address(address);
        // Left to the kernel, a round's connections could mostly land on one worker.
        listener["connection_balance_config"] = json!({"exact_balance": {}});
        let envoy = Envoy::start(&bootstrap, WORKERS).await;
        Self {
            name,
            address,
            pids: [real_pid(envoy.process.pid())].into_iter().chain(helper).collect(),
            envoy,
        }
    }
}

fn filters(bootstrap: &mut Value) -> anyhow::Result<&mut Vec<Value>> {
    bootstrap
        .pointer_mut(MANAGER)
        .and_then(|manager| manager["http_filters"].as_array_mut())
        .context("no filters")
}

/// As Istio and the EPP's own chart configure it.
fn ext_proc_filter() -> Value {
    json!({"name": "envoy.filters.http.ext_proc", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor",
        "grpc_service": {"envoy_grpc": {"cluster_name": "ext_proc"}},
        "message_timeout": "10s",
        "processing_mode": {
            "request_header_mode": "SEND", "request_body_mode": "FULL_DUPLEX_STREAMED", "request_trailer_mode": "SEND",
            "response_header_mode": "SEND", "response_body_mode": "FULL_DUPLEX_STREAMED", "response_trailer_mode": "SEND",
        },
    }})
}
