//! `make race`: starts model servers and the real peers in front of them, and has `podpick compare` judge.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::ensure;
use podpick_harness::client::{get, try_send};
use podpick_harness::process::Process;
use podpick_harness::{envoy, free_address, pods_with};
use podpick_sim::{Options, Pod};

use crate::contenders::{Contender, Kind, MODEL, Programs};

const LONGEST_START: Duration = Duration::from_secs(900);
/// SmolLM2-135M with 2 of its 30 layers, so that a CPU serves enough requests to tell routers apart.
/// vllm-router needs the last flag, or it gets no tokens and routes by load.
const SMALL_MODEL: &str = r#"HuggingFaceTB/SmolLM2-135M-Instruct --load-format dummy --hf-overrides {"num_hidden_layers":2}
    --dtype float32 --enforce-eager --distributed-executor-backend uni --max-model-len 8192 --max-num-seqs 16
    --block-size 32 --kv-cache-memory-bytes 50331648 --enable-scale-out"#;

#[derive(clap::Args)]
pub struct Args {
    /// The `vllm` command. Without it the servers are simulated, as for a rehearsal
    #[arg(long)]
    vllm: Option<PathBuf>,
    /// The model and its flags, separated by spaces [default: a small one for a CPU]
    #[arg(long, default_value = SMALL_MODEL, hide_default_value = true, allow_hyphen_values = true)]
    model: String,
    /// Do not bind each server to one core
    #[arg(long)]
    gpu: bool,
    #[arg(long, default_value_t = 4)]
    servers: usize,
    /// `wasm` is podpick as four gateways. `podpick compare` itself runs it as one
    #[arg(long, value_delimiter = ',', default_value = "wasm,epp,epp-guide,smg,vllm-router")]
    contenders: Vec<Kind>,
    /// For `podpick compare`
    #[arg(last = true)]
    flags: Vec<String>,
}

pub async fn run(programs: &Programs, args: Args) -> anyhow::Result<()> {
    let (mut simulated, mut real) = (Vec::new(), Vec::new());
    match &args.vllm {
        None => simulated = pods_with(args.servers, Options { time_scale: 1.0, ..Options::default() }),
        Some(vllm) => real.extend((0..args.servers).map(|number| start_vllm(vllm, &args, number))),
    }
    for (process, address) in &mut real {
        until_ready(process, *address).await?;
    }
    let hosts: Vec<_> =
        simulated.iter().map(Pod::address).chain(real.iter().map(|(_, address)| *address)).collect();

    let mut compare = tokio::process::Command::new(&programs.podpick);
    compare.arg("compare").arg("--envoy").arg(envoy::program()).args(&args.flags).kill_on_drop(true);
    compare.args(hosts.iter().map(|host| format!("--endpoint={host}")));
    let programs = Programs { spares_servers: true, ..programs.clone() };
    let mut contenders = Vec::new();
    for kind in programs.available(&args.contenders) {
        let (name, replicas) =
            if kind == Kind::Wasm { ("podpick, four gateways", 4) } else { (kind.name(), 1) };
        let contender = Contender::start_before(kind, &programs, &hosts, replicas, 1).await?;
        let urls = Vec::from_iter(contender.addresses.iter().map(ToString::to_string)).join(",");
        compare.arg(format!("--url={name}={urls}"));
        contenders.push(contender);
    }
    ensure!(compare.status().await?.success(), "podpick compare failed");
    for contender in &contenders {
        contender.check_active().await?;
    }
    println!("Each peer's own metrics confirm that it routed by its cache.");
    Ok(())
}

/// On a CPU, the servers take the cores in turn.
fn start_vllm(vllm: &Path, args: &Args, number: usize) -> (Process, SocketAddr) {
    let (address, cores) = (free_address(), std::thread::available_parallelism().map_or(1, usize::from));
    let own_cores = if args.gpu { format!("0-{}", cores - 1) } else { (number % cores).to_string() };
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", &own_cores]).arg(vllm).arg("serve").args(args.model.split_whitespace());
    command.args(["--served-model-name", MODEL, "--host=127.0.0.1", &format!("--port={}", address.port())]);
    command.args([
        "--enable-prefix-caching",
        "--enable-prompt-tokens-details",
        "--disable-uvicorn-access-log",
    ]);
    command.envs([("DO_NOT_TRACK", "1"), ("VLLM_NO_USAGE_STATS", "1"), ("HF_HUB_OFFLINE", "1")]);
    command.envs([("VLLM_HOST_IP", "127.0.0.1"), ("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
    command.env("VLLM_PORT", (31_000 + 100 * number).to_string());
    // Otherwise a server on a CPU has one more process, which spins while it waits.
    command.env("VLLM_ENABLE_V1_MULTIPROCESSING", "0").env("VLLM_CPU_OMP_THREADS_BIND", own_cores);
    (Process::start(&mut command), address)
}

async fn until_ready(server: &mut Process, address: SocketAddr) -> anyhow::Result<()> {
    let start = Instant::now();
    while !try_send(address, get("/health")).await.is_ok_and(|reply| reply.status == 200) {
        let is_starting = server.exit_status().is_none() && start.elapsed() < LONGEST_START;
        ensure!(is_starting, "vLLM did not start:\n{}", server.log());
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}
