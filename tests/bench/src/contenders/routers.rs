//! `smg` and `vllm-router`, which are proxies of their own.

use std::net::SocketAddr;
use std::process::Command;

use podpick_harness::process::Process;
use podpick_harness::tool;

use super::Kind;

pub fn start(kind: Kind, pods: &[SocketAddr], listen: SocketAddr, metrics: SocketAddr) -> Process {
    let mut command = Command::new("python3");
    if kind == Kind::Smg {
        command.env("PYTHONPATH", tool("smg-package")).env("HF_HUB_OFFLINE", "1");
        command.args(["-m", "smg", "launch", "--disable-tokenizer-autoload"]);
        // A trial lasts seconds, so its 10 s would be unfair. A keep-alive is no first token.
        command.args(["--load-monitor-interval=2", "--sse-keepalive-secs=0"]);
    } else {
        command.env("PYTHONPATH", tool("vllm-router-package")).args(["-m", "vllm_router.launch_router"]);
    }
    command.args([
        "--host",
        "127.0.0.1",
        "--port",
        &listen.port().to_string(),
        "--prometheus-host",
        "127.0.0.1",
    ]);
    command.args([
        "--prometheus-port",
        &metrics.port().to_string(),
        "--policy",
        "cache_aware",
        "--log-level",
        "error",
    ]);
    command
        .args(["--worker-startup-check-interval", "1", "--worker-urls"])
        .args(pods.iter().map(|pod| format!("http://{pod}")));
    Process::start(command.env("NO_PROXY", "*"))
}
