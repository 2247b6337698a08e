//! A real Envoy with a configuration of the caller's.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::{get, try_send};
use crate::process::Process;
use crate::{eventually, free_address, tool};

/// Where the parts of a rendered bootstrap are, as JSON pointers.
pub const LISTENER: &str = "/static_resources/listeners/0";
pub const MANAGER: &str = "/static_resources/listeners/0/filter_chains/0/filters/0/typed_config";

/// `ENVOY_PATH`, else func-e if it is on the PATH, else the Envoy that `make tools` installs.
pub fn program() -> PathBuf {
    let func_e = || {
        std::env::split_paths(&std::env::var_os("PATH")?)
            .map(|folder| folder.join("func-e"))
            .find(|path| path.is_file())
    };
    let given = std::env::var_os("ENVOY_PATH").filter(|path| !path.is_empty()).map(PathBuf::from);
    // func-e reads ENVOY_PATH itself, and then downloads nothing.
    func_e().or(given).unwrap_or_else(|| tool("envoy"))
}

/// Whether the tests are running on Envoy 1.36.
pub fn is_oldest() -> bool {
    program().file_name().is_some_and(|name| name == "envoy-oldest")
}

pub fn parse_yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

/// The HTTP filters of a rendered bootstrap.
pub fn filters(bootstrap: &mut Value) -> &mut Vec<Value> {
    bootstrap.pointer_mut(MANAGER).unwrap()["http_filters"].as_array_mut().unwrap()
}

/// Takes the gate out of a rendered bootstrap.
pub fn remove_gate(bootstrap: &mut Value) {
    let router = filters(bootstrap).last_mut().unwrap();
    router["typed_config"].as_object_mut().unwrap().remove("upstream_http_filters");
}

pub fn socket_address(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip().to_string(), "port_value": address.port()}})
}

/// A cluster of fixed hosts.
pub fn static_cluster(name: &str, hosts: &[SocketAddr], http2: bool) -> Value {
    let endpoints: Vec<_> =
        hosts.iter().map(|&host| json!({"endpoint": {"address": socket_address(host)}})).collect();
    let protocol = if http2 { "http2_protocol_options" } else { "http_protocol_options" };
    json!({
        "name": name,
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]},
        "typed_extension_protocol_options": {"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": {
            "@type": "type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions",
            "explicit_http_config": {protocol: {}},
        }},
    })
}

/// The process of Envoy itself, which under func-e is a child of the one that was started.
pub fn real_pid(started: u32) -> u32 {
    let children = Command::new("pgrep").args(["-P", &started.to_string()]).output().unwrap();
    String::from_utf8_lossy(&children.stdout).trim().parse().unwrap_or(started)
}

/// A stat of the Envoy with this admin address, summed over its labels. podpick's own go by their short names.
pub async fn stat(admin: SocketAddr, name: &str) -> Option<u64> {
    let page = try_send(admin, get("/stats?usedonly")).await.ok()?.text();
    let value = |line: &str| {
        let rest = line
            .split_once("custom.podpick.")
            .map_or(line, |(_, ours)| ours)
            .strip_prefix(name)
            .filter(|rest| rest.starts_with([':', '.']))?;
        rest.rsplit_once(": ")?.1.parse::<u64>().ok()
    };
    page.lines().filter_map(value).reduce(|sum, value| sum + value)
}

pub struct Envoy {
    pub process: Process,
    pub admin: SocketAddr,
    /// For ext_proc.
    pub picker: Option<Process>,
    _folder: TempDir,
}

impl Envoy {
    pub async fn start(bootstrap: &Value, workers: usize) -> Self {
        Self::start_with(&bootstrap.to_string(), workers, |_, _| {}).await
    }

    /// `prepare` gets the command, and the folder that Envoy will run in.
    pub async fn start_with(config: &str, workers: usize, prepare: impl FnOnce(&mut Command, &Path)) -> Self {
        let (folder, admin, program) = (TempDir::new().unwrap(), free_address(), program());
        std::fs::write(folder.path().join("envoy.yaml"), config).unwrap();
        let mut command = Command::new(&program);
        command.args(program.ends_with("func-e").then_some("run")).current_dir(&folder);
        command.args(["-c", "envoy.yaml", "--disable-hot-restart", "--log-level", "warn"]);
        command.args(["--concurrency", &workers.to_string()]);
        command.args(["--config-yaml", &json!({"admin": {"address": socket_address(admin)}}).to_string()]);
        prepare(&mut command, folder.path());
        let picker = start_picker(config, &command).await;
        let mut process = Process::start(&mut command);
        eventually(async || {
            assert_eq!(process.exit_status(), None, "Envoy stopped");
            let reply = try_send(admin, get("/ready")).await.map_err(|error| error.to_string())?;
            if reply.status == 200 { Ok(()) } else { Err(reply.text()) }
        })
        .await;
        Self { process, admin, picker, _folder: folder }
    }

    pub async fn stat(&self, name: &str) -> Option<u64> {
        match &self.picker {
            // A picker has no stats in Envoy, and says this in its log.
            Some(picker) if name == "controller_connected" => {
                let log = picker.log();
                Some(
                    (log.rfind("connected to the controller") > log.rfind("no stream to the controller"))
                        .into(),
                )
            }
            _ => stat(self.admin, name).await,
        }
    }

    /// What Envoy and its picker, if it has one, have logged.
    pub fn log(&self) -> String {
        self.process.log() + &self.picker.as_ref().map(Process::log).unwrap_or_default()
    }
}

/// Starts the picker that a bootstrap names in its node's metadata, if it does, with the environment of its Envoy.
async fn start_picker(bootstrap: &str, envoy: &Command) -> Option<Process> {
    let bootstrap: Value = serde_json::from_str(bootstrap).ok()?;
    let picker = &bootstrap["node"]["metadata"]["picker"];
    let args: Vec<_> = picker["args"].as_array()?.iter().filter_map(Value::as_str).collect();
    let mut command = Command::new(picker["program"].as_str()?);
    command
        .args(args)
        .current_dir(picker["folder"].as_str()?)
        .env("POD_NAME", bootstrap["node"]["id"].as_str()?);
    let process =
        Process::start(command.envs(envoy.get_envs().filter_map(|(name, value)| Some((name, value?)))));
    eventually(async || process.log().contains("ext_proc on").then_some(()).ok_or(process.log())).await;
    Some(process)
}
