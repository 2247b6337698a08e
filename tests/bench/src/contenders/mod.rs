//! What the benchmarks compare. Each contender is an address in front of the same pods.
//!
//! Those that are an Envoy have the same listener, routes and retries, and differ in what picks the pod.

mod epp;
mod floor;
mod routers;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;
use podpick_harness::client::{get, try_send};
use podpick_harness::envoy::{
    Envoy, LISTENER, filters, real_pid, remove_gate, socket_address, static_cluster,
};
use podpick_harness::free_address;
use podpick_harness::podpick::{EXT_PROC, Podpick, Setup};
use podpick_harness::process::Process;
use podpick_sim::Pod;
use serde_json::{Value, json};

/// The name under which the pods serve their model.
pub const MODEL: &str = "sim";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Kind {
    /// Envoy's least request.
    Bare,
    Wasm,
    /// A module that only holds the body and sets a list.
    WasmHolding,
    /// A module that also fetches all that podpick needs, and looks at none of it.
    WasmFloor,
    Native,
    NativeHolding,
    NativeFloor,
    Picker,
    /// An ext_proc server that does nothing.
    ExtProc,
    Epp,
    /// With the plugins of llm-d's optimized-baseline guide.
    EppGuide,
    Smg,
    VllmRouter,
}

impl Kind {
    pub fn is_ours(self) -> bool {
        matches!(self, Self::Wasm | Self::Native | Self::Picker)
    }

    /// Whether it is a module that Envoy loads.
    pub fn is_in_envoy(self) -> bool {
        use Kind::{Native, NativeFloor, NativeHolding, Wasm, WasmFloor, WasmHolding};
        matches!(self, Wasm | WasmHolding | WasmFloor | Native | NativeHolding | NativeFloor)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bare => "bare Envoy",
            Self::Wasm => "podpick, wasm",
            Self::WasmHolding => "wasm that only holds",
            Self::WasmFloor => "wasm floor",
            Self::Native => "podpick, native",
            Self::NativeHolding => "native that only holds",
            Self::NativeFloor => "native floor",
            Self::Picker => "podpick, ext_proc",
            Self::ExtProc => "empty ext_proc",
            Self::Epp => "EPP, defaults",
            Self::EppGuide => "EPP, llm-d guide",
            Self::Smg => "smg",
            Self::VllmRouter => "vllm-router",
        }
    }
}

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Programs {
    /// A release build of podpick
    #[arg(long, global = true, default_value = "target/release/podpick")]
    pub podpick: PathBuf,
    /// A build of llm-d's EPP. Without it, the EPP is left out
    #[arg(long, global = true)]
    pub epp: Option<PathBuf>,
    /// A program and its arguments, to run each Envoy under.
    #[arg(skip)]
    pub wrapper: Vec<String>,
    #[arg(skip)]
    pub variant: Variant,
    /// The servers are real and share our cores, so the EPP must scrape them no more often than podpick does.
    #[arg(skip)]
    pub spares_servers: bool,
    /// What one server prefills in a second, to calibrate the EPP as llm-d's guide says
    #[arg(long, global = true)]
    pub prefill_tokens_per_second: Option<u32>,
}

/// A change to the Envoy of a contender.
#[derive(Clone, Default)]
pub struct Variant {
    /// Further flags for `podpick render envoy`.
    pub flags: Vec<String>,
    /// What a module that only holds is to do besides, in the words of `tests/floor`.
    pub floor_words: &'static str,
    /// The keys to remove from its bootstrap, wherever they are.
    pub without_keys: &'static [&'static str],
    /// A module that does nothing stands in the gate's place.
    pub has_empty_gate: bool,
}

impl Variant {
    pub fn without_gate() -> Self {
        Self { without_keys: &["upstream_http_filters"], ..Self::default() }
    }
}

impl Programs {
    /// Those of `kinds` that can be run. It says which cannot.
    pub fn available(&self, kinds: &[Kind]) -> Vec<Kind> {
        let (can, cannot): (Vec<Kind>, Vec<Kind>) =
            kinds.iter().partition(|kind| self.epp.is_some() || !matches!(kind, Kind::Epp | Kind::EppGuide));
        for kind in &cannot {
            println!("Left out, since there is no EPP=path: {}", kind.name());
        }
        can
    }

    fn wrap(&self, envoy: &mut Command, folder: &Path) {
        if let [program, arguments @ ..] = &self.wrapper[..] {
            let inner = std::mem::replace(envoy, Command::new(program));
            envoy.args(arguments).arg(inner.get_program()).args(inner.get_args()).current_dir(folder);
        }
    }
}

pub struct Contender {
    pub kind: Kind,
    /// One for each replica.
    pub addresses: Vec<SocketAddr>,
    envoys: Vec<Envoy>,
    /// Each with the address of its metrics.
    servers: Vec<(Process, SocketAddr)>,
    controller: Option<Podpick>,
}

impl Contender {
    pub async fn start(
        kind: Kind,
        programs: &Programs,
        pods: &[Pod],
        replicas: usize,
        workers: usize,
    ) -> anyhow::Result<Self> {
        let hosts: Vec<_> = pods.iter().map(Pod::address).collect();
        Self::start_before(kind, programs, &hosts, replicas, workers).await
    }

    pub async fn start_before(
        kind: Kind,
        programs: &Programs,
        hosts: &[SocketAddr],
        replicas: usize,
        workers: usize,
    ) -> anyhow::Result<Self> {
        let mut contender =
            Self { kind, addresses: Vec::new(), envoys: Vec::new(), servers: Vec::new(), controller: None };
        let controller = Setup::new(std::fs::canonicalize(&programs.podpick)?)
            .module(match kind {
                Kind::Native | Kind::NativeHolding | Kind::NativeFloor => "native",
                Kind::Picker => EXT_PROC,
                _ => "wasm",
            })
            .pools(json!({"pools": [{"name": "llama", "endpoints": hosts}]}))
            .controller()
            .await;
        let flags: Vec<_> = programs.variant.flags.iter().map(String::as_str).collect();
        for _ in 0..replicas {
            let (mut bootstrap, address) = controller.render_envoy(&flags);
            contender.addresses.push(address);
            let (server, metrics) = (free_address(), free_address());
            match kind {
                Kind::Wasm | Kind::Native | Kind::Picker => {}
                Kind::Bare => without_podpick(&mut bootstrap, hosts, None),
                Kind::WasmHolding | Kind::NativeHolding => {
                    floor::replace_podpick(&mut bootstrap, hosts, programs.variant.floor_words)?;
                    without_controller(&mut bootstrap, hosts);
                }
                Kind::WasmFloor | Kind::NativeFloor => {
                    floor::replace_podpick(&mut bootstrap, hosts, "properties bodies")?;
                    without_controller(&mut bootstrap, hosts);
                }
                Kind::ExtProc => {
                    let process = Process::start(
                        Command::new(std::env::current_exe()?).args(["ext-proc", &server.to_string()]),
                    );
                    contender.servers.push((process, metrics));
                    without_podpick(&mut bootstrap, hosts, Some(server));
                }
                Kind::Epp | Kind::EppGuide => {
                    contender.servers.push((
                        epp::start(programs, kind, hosts, controller.folder(), server, metrics)?,
                        metrics,
                    ));
                    without_podpick(&mut bootstrap, hosts, Some(server));
                }
                Kind::Smg | Kind::VllmRouter => {
                    contender.servers.push((routers::start(kind, hosts, address, metrics), metrics));
                    continue;
                }
            }
            remove_keys(&mut bootstrap, programs.variant.without_keys);
            if programs.variant.has_empty_gate {
                floor::add_empty_gate(&mut bootstrap)?;
            }
            let listener = bootstrap.pointer_mut(LISTENER).expect("a bootstrap has a listener");
            listener["address"] = socket_address(address);
            // Left to the kernel, a round's connections could mostly land on one worker.
            listener["connection_balance_config"] = json!({"exact_balance": {}});
            let wrap = |envoy: &mut Command, folder: &Path| programs.wrap(envoy, folder);
            contender.envoys.push(Envoy::start_with(&bootstrap.to_string(), workers, wrap).await);
        }
        if kind.is_ours() {
            controller.until(|status| status.gateways().len() == replicas && status.is_current()).await;
            contender.controller = Some(controller);
        }
        for &address in &contender.addresses {
            until_serving(address).await;
        }
        Ok(contender)
    }

    /// Every process that works for it.
    pub fn pids(&self) -> Vec<u32> {
        let others = self
            .servers
            .iter()
            .map(|(process, _)| process)
            .chain(self.controller.iter().map(|controller| &controller.process))
            .chain(self.envoys.iter().filter_map(|envoy| envoy.picker.as_ref()));
        self.envoys
            .iter()
            .map(|envoy| real_pid(envoy.process.pid()))
            .chain(others.map(Process::pid))
            .collect()
    }

    /// After traffic: its figures count only if its cache-aware path was the one that ran.
    pub async fn check_active(&self) -> anyhow::Result<()> {
        for envoy in self.envoys.iter().filter(|envoy| self.kind.is_ours() && envoy.picker.is_none()) {
            let stat = async |name| envoy.stat(name).await.unwrap_or(0);
            let (picks, local) = (stat("picks").await, stat("local_picks").await);
            ensure!(local * 100 < picks, "{local} of {picks} picks did not come from the Router");
        }
        let (wanted, unwanted) = match self.kind {
            Kind::Epp | Kind::EppGuide => ("llm_d_epp_prefix_indexer_hit_ratio_count", None),
            Kind::Smg => ("smg_cache_aware_policy_branch_total", None),
            Kind::VllmRouter => ("vllm_router_prefix_routing_decisions_total", Some("missing_tokens")),
            _ => return Ok(()),
        };
        for (_, metrics) in &self.servers {
            let page = try_send(*metrics, get("/metrics")).await?.text();
            let counted: Vec<_> =
                page.lines().filter(|line| line.starts_with(wanted) && !line.ends_with(" 0")).collect();
            let is_active = !counted.is_empty()
                && unwanted.is_none_or(|word| counted.iter().all(|line| !line.contains(word)));
            ensure!(is_active, "{} did not route by its cache: {wanted} is {counted:?}", self.kind.name());
        }
        Ok(())
    }
}

/// Takes the filter out, and puts ext_proc in if there is a server for it.
fn without_podpick(bootstrap: &mut Value, hosts: &[SocketAddr], ext_proc: Option<SocketAddr>) {
    remove_gate(bootstrap);
    filters(bootstrap).splice(..1, ext_proc.map(|_| ext_proc_filter()));
    without_controller(bootstrap, hosts);
    if let (Some(server), Some(clusters)) =
        (ext_proc, bootstrap["static_resources"]["clusters"].as_array_mut())
    {
        clusters.push(static_cluster("ext_proc", &[server], true));
    }
}

/// Leaves only the pods' cluster, with fixed hosts.
fn without_controller(bootstrap: &mut Value, hosts: &[SocketAddr]) {
    let mut cluster = bootstrap["static_resources"]["clusters"][0].take();
    if let Some(fields) = cluster.as_object_mut() {
        fields.retain(|key, _| key != "type" && key != "eds_cluster_config");
    }
    cluster["load_assignment"] = static_cluster("podpick", hosts, false)["load_assignment"].take();
    bootstrap["static_resources"]["clusters"] = json!([cluster]);
}

fn remove_keys(value: &mut Value, keys: &[&str]) {
    match value {
        Value::Object(members) => {
            members.retain(|key, _| !keys.contains(&key.as_str()));
            for member in members.values_mut() {
                remove_keys(member, keys);
            }
        }
        Value::Array(items) => {
            for item in items {
                remove_keys(item, keys);
            }
        }
        _ => {}
    }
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

/// Waits until a completion through `address` succeeds.
async fn until_serving(address: SocketAddr) {
    podpick_harness::eventually(async || {
        let request = podpick_harness::client::post(
            "/v1/completions",
            json!({"model": MODEL, "prompt": "Are you there?", "max_tokens": 1}).to_string(),
        );
        match try_send(address, request).await {
            Ok(reply) if reply.status == 200 => Ok(()),
            other => Err(format!("{other:?}")),
        }
    })
    .await;
}
