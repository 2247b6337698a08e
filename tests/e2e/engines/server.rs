//! A real server on the CPU, with a small model.

use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use podpick_harness::client::{Reply, get, try_send, with_header};
use podpick_harness::process::{Process, descendants, is_running, send_signal};
use podpick_harness::{free_address, given};
use podpick_sim::Flavor;
use tempfile::TempDir;

use super::profile::Engine;
use super::{KEY, MODEL};

const WEIGHTS: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const LONGEST_START: Duration = Duration::from_secs(900);

#[derive(Clone, Copy)]
pub struct Sizes {
    pub context_tokens: usize,
    pub slots: usize,
}

pub struct Server {
    pub address: SocketAddr,
    pub process: Process,
    engine: &'static Engine,
    command: Command,
    /// Ollama keeps its models here.
    home: TempDir,
}

impl Server {
    /// It computes on one core, and takes requests with any of `keys`, or with the first if it can have only one.
    pub fn start(engine: &'static Engine, sizes: Sizes, core: usize, keys: &[&str]) -> Self {
        let (address, home, mut command) =
            (free_address(), TempDir::new().unwrap(), Command::new(given("SERVER")));
        let (Sizes { context_tokens, slots }, port) = (sizes, address.port());
        let mut add = |flags: String| {
            command.args(flags.split_whitespace());
        };
        match engine.flavor {
            Flavor::Vllm => add(format!(
                "serve {WEIGHTS} --served-model-name {MODEL} --host 127.0.0.1 --port {port} --api-key {} --dtype float32
                 --enforce-eager --max-model-len {context_tokens} --max-num-seqs {slots} --kv-cache-memory-bytes 536870912
                 --distributed-executor-backend uni --enable-prefix-caching --enable-prompt-tokens-details
                 --shutdown-timeout 120",
                keys.join(" ")
            )),
            Flavor::Sglang { .. } => add(format!(
                "serve --model-path {WEIGHTS} --served-model-name {MODEL} --host 127.0.0.1 --port {port} --api-key {}
                 --dtype float32 --device cpu --attention-backend torch_native --sampling-backend pytorch
                 --grammar-backend none --disable-overlap-schedule --sleep-on-idle --max-total-tokens 8192
                 --context-length {context_tokens} --max-running-requests {slots} --enable-metrics --enable-cache-report",
                keys[0]
            )),
            Flavor::LlamaCpp => {
                add(format!(
                    "--alias {MODEL} --host 127.0.0.1 --port {port} --api-key {} --threads 1 --metrics --parallel {slots}
                     --ctx-size {} --slot-prompt-similarity 0.3",
                    keys.join(","),
                    context_tokens * slots
                ));
                command.arg("--model").arg(given("MODEL"));
            }
            Flavor::Ollama => {
                command.arg("serve").env("HOME", home.path()).env("OLLAMA_HOST", address.to_string());
                command.env("OLLAMA_NUM_PARALLEL", slots.to_string()).env("OLLAMA_NO_CLOUD", "1");
            }
        }
        command.envs([("DO_NOT_TRACK", "1"), ("VLLM_NO_USAGE_STATS", "1"), ("SGLANG_USE_CPU_ENGINE", "1")]);
        command.envs([("VLLM_HOST_IP", "127.0.0.1"), ("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
        command.env("VLLM_PORT", (31_000 + 100 * core).to_string());
        command.envs(
            ["VLLM_CPU_OMP_THREADS_BIND", "SGLANG_CPU_OMP_THREADS_BIND"].map(|name| (name, core.to_string())),
        );
        Self { address, process: Process::start(&mut command), engine, command, home }
    }

    /// Starts it again after [`Self::kill`].
    pub fn restart(&mut self) {
        self.process = Process::start(&mut self.command);
    }

    pub async fn until_ready(&mut self) {
        let path = match self.engine.flavor {
            Flavor::Sglang { .. } => "/ready",
            Flavor::Ollama => "/api/version",
            _ => "/health",
        };
        let start = Instant::now();
        while self.page(path).await.is_none_or(|reply| reply.status != 200) {
            assert_eq!(self.process.exit_status(), None, "the server stopped");
            assert!(start.elapsed() < LONGEST_START, "the server did not start");
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        if self.engine.flavor == Flavor::Ollama {
            self.create_model();
        }
    }

    pub async fn page(&self, path: &str) -> Option<Reply> {
        try_send(self.address, with_header(get(path), "authorization", format!("Bearer {KEY}"))).await.ok()
    }

    pub async fn version(&self) -> String {
        let (path, key) = match self.engine.flavor {
            Flavor::Vllm => ("/version", "version"),
            Flavor::Sglang { .. } => ("/server_info", "version"),
            Flavor::LlamaCpp => ("/props", "build_info"),
            Flavor::Ollama => ("/api/version", "version"),
        };
        self.page(path).await.unwrap().ok().json()[key].as_str().unwrap().to_owned()
    }

    /// The sum of a counter's series.
    pub async fn counter(&self, name: &str) -> u64 {
        let page = self.page("/metrics").await.unwrap().ok().text();
        let series = page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64).sum()
    }

    /// Signals the processes behind the one that answers HTTP.
    pub fn signal_workers(&self, signal: Signal) {
        for worker in descendants(self.process.pid()).into_iter().filter(|&pid| is_running(pid)) {
            send_signal(worker, signal);
        }
    }

    pub fn signal_all(&self, signal: Signal) {
        self.signal_workers(signal);
        send_signal(self.process.pid(), signal);
    }

    pub fn kill(&mut self) {
        // Stopped first, it cannot answer for its workers' death.
        self.process.signal(Signal::SIGSTOP);
        self.signal_workers(Signal::SIGKILL);
        self.process.signal(Signal::SIGKILL);
        self.process.stop();
    }

    fn create_model(&self) {
        let file = self.home.path().join("Modelfile");
        std::fs::write(&file, format!("FROM {}\nPARAMETER num_thread 1\n", given("MODEL").display()))
            .unwrap();
        let mut create = Command::new(given("SERVER"));
        create.args(["create", MODEL, "--file"]).arg(file).env("HOME", self.home.path());
        let output = create.env("OLLAMA_HOST", self.address.to_string()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.process.exit_status().is_none() {
            self.kill();
        }
    }
}
