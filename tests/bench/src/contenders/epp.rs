//! llm-d's EPP, with its endpoints from a file. It binds every interface, so it runs in our network namespace.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use podpick_harness::free_address;
use podpick_harness::process::Process;
use serde_json::json;

use super::{Kind, Programs};

const AFFINITY_FILTER: &str = "prefix-cache-affinity-filter";

pub fn start(
    programs: &Programs,
    kind: Kind,
    pods: &[SocketAddr],
    folder: &Path,
    grpc: SocketAddr,
    metrics: SocketAddr,
) -> anyhow::Result<Process> {
    let endpoints: Vec<_> = pods.iter().map(|pod| json!({"name": format!("pod-{}", pod.port()), "address": pod.ip(), "port": pod.port().to_string()})).collect();
    let path = folder.join("endpoints.json");
    podpick_harness::replace_file(&path, json!({"endpoints": endpoints}).to_string());
    let profile = match kind {
        Kind::EppGuide => vec![(AFFINITY_FILTER, 1), ("token-load-scorer", 1)],
        _ => vec![("queue-scorer", 2), ("kv-cache-utilization-scorer", 2), ("prefix-cache-scorer", 3)],
    };
    let mut plugins = vec![json!({"type": "file-discovery", "parameters": {"path": path}})];
    if kind == Kind::EppGuide {
        plugins.extend(
            ["approx-prefix-cache-producer", "inflight-load-producer"].map(|name| json!({"type": name})),
        );
    }
    for (name, _) in &profile {
        plugins.push(match programs.prefill_tokens_per_second.filter(|_| *name == AFFINITY_FILTER) {
            Some(speed) => json!({"type": name, "parameters": {"peakPrefillThroughput": speed}}),
            None => json!({"type": name}),
        });
    }
    let used: Vec<_> =
        profile.iter().map(|(name, weight)| json!({"pluginRef": name, "weight": weight})).collect();
    let config = json!({
        "apiVersion": "llm-d.ai/v1alpha1", "kind": "EndpointPickerConfig", "plugins": plugins,
        "schedulingProfiles": [{"name": "default", "plugins": used}],
        "dataLayer": {"discovery": {"pluginRef": "file-discovery"}},
    });
    let mut command =
        Command::new(std::fs::canonicalize(programs.epp.as_deref().unwrap_or(Path::new("epp")))?);
    command.args(programs.spares_servers.then_some("--refresh-metrics-interval=250ms"));
    command.args(["--pool-name=bench", "--pool-namespace=bench", "--config-text", &config.to_string()]);
    command.args([
        "--secure-serving=false",
        "--metrics-endpoint-auth=false",
        "--tracing=false",
        "--enable-pprof=false",
        "--v=0",
    ]);
    let ports = [("grpc", grpc), ("metrics", metrics), ("grpc-health", free_address())];
    Ok(Process::start(command.args(ports.map(|(name, address)| format!("--{name}-port={}", address.port())))))
}
