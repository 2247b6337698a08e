//! A real vLLM server on the CPU, with a small model.

use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use podpick_harness::client::{get, send, try_send};
use podpick_harness::process::{Process, is_running, send_signal};
use podpick_harness::{free_address, given};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const LONGEST_START: Duration = Duration::from_secs(900);

pub struct Server {
    pub address: SocketAddr,
    pub process: Process,
}

impl Server {
    /// It computes on the core `core`, and takes requests with any of these API keys.
    pub fn start(core: usize, keys: &[&str]) -> Self {
        let (address, mut command) = (free_address(), Command::new(given("VLLM")));
        command.args(["serve", MODEL, "--served-model-name=smol", "--host=127.0.0.1"]);
        command.args([format!("--port={}", address.port())]).arg("--api-key").args(keys);
        command.args(["--dtype=float32", "--enforce-eager", "--max-model-len=4096", "--max-num-seqs=8"]);
        command.args(["--kv-cache-memory-bytes=536870912", "--distributed-executor-backend=uni"]);
        command.args(["--enable-prefix-caching", "--enable-prompt-tokens-details"]);
        command.envs([("VLLM_NO_USAGE_STATS", "1"), ("DO_NOT_TRACK", "1")]);
        command.envs([("VLLM_HOST_IP", "127.0.0.1"), ("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
        command.env("VLLM_PORT", (31_000 + 100 * core).to_string());
        command.env("VLLM_CPU_OMP_THREADS_BIND", core.to_string());
        Self { address, process: Process::start(&mut command) }
    }

    pub async fn until_ready(&mut self) {
        let start = Instant::now();
        while !try_send(self.address, get("/health")).await.is_ok_and(|reply| reply.status == 200) {
            assert_eq!(self.process.exit_status(), None, "vLLM stopped");
            assert!(start.elapsed() < LONGEST_START, "vLLM did not start");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Its own totals of prompt, output and cached tokens.
    pub async fn tokens(&self) -> [u64; 3] {
        let page = send(self.address, get("/metrics")).await.ok().text();
        ["prompt_tokens_total", "generation_tokens_total", "prefix_cache_hits_total"].map(|name| {
            let line = page.lines().find(|line| line.starts_with(&format!("vllm:{name}{{"))).unwrap();
            line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64
        })
    }

    /// Signals its engine, and not the API server in front of that.
    pub fn signal_engine(&self, signal: Signal) {
        let children = Command::new("pgrep").args(["-P", &self.process.pid().to_string()]).output().unwrap();
        let children = String::from_utf8_lossy(&children.stdout).into_owned();
        for child in children.lines().map(|line| line.parse().unwrap()).filter(|&pid| is_running(pid)) {
            send_signal(child, signal);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.signal_engine(Signal::SIGKILL);
    }
}
