//! The `podpick` binary, as a user runs it.

use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use podpick_sim::Pod;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::{Body, Reply, get, send, try_send, with_header};
use crate::envoy::{self, Envoy};
use crate::process::Process;
use crate::{eventually, free_address, replace_file};

/// A pools file with one pool, `llama`.
pub fn pool_of<'a>(pods: impl IntoIterator<Item = &'a Pod>) -> Value {
    let endpoints: Vec<_> = pods.into_iter().map(|pod| pod.address().to_string()).collect();
    json!({"pools": [{"name": "llama", "endpoints": endpoints}]})
}

pub const EXT_PROC: &str = "ext-proc";

/// The build of the filter under test: `PODPICK_TEST_MODULE`, or else wasm.
pub fn module_under_test() -> String {
    std::env::var("PODPICK_TEST_MODULE").unwrap_or_else(|_| "wasm".to_owned())
}

/// How to start podpick.
pub struct Setup {
    binary: PathBuf,
    folder: TempDir,
    args: Vec<String>,
    env: Vec<(String, String)>,
    host: IpAddr,
    module: String,
    open_files: Option<u32>,
}

impl Setup {
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self {
            binary: binary.into(),
            folder: TempDir::new().unwrap(),
            args: Vec::new(),
            env: Vec::new(),
            host: Ipv4Addr::LOCALHOST.into(),
            module: module_under_test(),
            open_files: None,
        }
    }

    pub fn args<S: ToString>(mut self, args: impl IntoIterator<Item = S>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.to_string()));
        self
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.env.push((name.to_owned(), value.to_string()));
        self
    }

    /// Where the controller listens, for a test in a network namespace of its own.
    pub fn host(self, host: IpAddr) -> Self {
        Self { host, ..self }
    }

    pub fn module(self, module: &str) -> Self {
        Self { module: module.to_owned(), ..self }
    }

    /// Starts it under this soft limit.
    pub fn open_files(self, limit: u32) -> Self {
        Self { open_files: Some(limit), ..self }
    }

    /// Writes a file into the folder that podpick runs in.
    pub fn file(self, name: &str, content: impl ToString) -> Self {
        replace_file(&self.folder.path().join(name), content.to_string());
        self
    }

    pub fn pools(self, content: impl ToString) -> Self {
        self.file("pools.yaml", content).args(["--pools", "pools.yaml"])
    }

    pub fn config(self, content: impl ToString) -> Self {
        self.file("config.json", content).args(["--config", "config.json"])
    }

    /// `podpick run`, once it is ready.
    pub async fn run(self, workers: usize) -> Podpick {
        let mut podpick = self.spawn_run(workers);
        podpick.until_ok("/readyz").await;
        podpick
    }

    pub fn spawn_run(self, workers: usize) -> Podpick {
        let (listen, module) = (free_address(), self.module.clone());
        let setup = self.args([
            "--module",
            &module,
            "--listen",
            &listen.to_string(),
            "--workers",
            &workers.to_string(),
        ]);
        if setup.args.iter().any(|arg| arg.starts_with("--envoy=")) {
            return setup.spawn("run", listen);
        }
        setup.args(["--envoy", envoy::program().to_str().unwrap()]).spawn("run", listen)
    }

    /// `podpick controller`, once it is alive.
    pub async fn controller(self) -> Podpick {
        let grpc = SocketAddr::new(self.host, free_address().port());
        let mut podpick = self.args(["--grpc", &grpc.to_string()]).spawn("controller", grpc);
        podpick.until_ok("/healthz").await;
        podpick
    }

    /// `podpick picker` for the controller at this address.
    pub fn picker(self, controller: SocketAddr) -> Podpick {
        let (listen, health) = (SocketAddr::new(self.host, free_address().port()), free_address());
        let addresses = [("listen", listen), ("health", health), ("controller", controller)];
        let mut setup = self.args(addresses.map(|(flag, address)| format!("--{flag}={address}")));
        setup.args.insert(0, "picker".to_owned());
        Podpick {
            process: Process::start(setup.command().args(&setup.args)),
            address: listen,
            admin: health,
            setup,
        }
    }

    fn spawn(mut self, subcommand: &str, address: SocketAddr) -> Podpick {
        let admin = SocketAddr::new(self.host, free_address().port());
        self.args.splice(0..0, [subcommand.to_owned(), "--admin".to_owned(), admin.to_string()]);
        Podpick { process: Process::start(self.command().args(&self.args)), address, admin, setup: self }
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        if let Some(limit) = self.open_files {
            command = Command::new("sh");
            command.args(["-c", &format!(r#"ulimit -Sn {limit} && exec "$0" "$@""#)]).arg(&self.binary);
        }
        command.current_dir(&self.folder).env("TMPDIR", self.folder.path()).envs(self.env.iter().cloned());
        command
    }

    fn module_file(&self) -> PathBuf {
        let path = self.folder.path().join("module");
        let output = self.command().args(["render", "module", "--module", &self.module]).output().unwrap();
        replace_file(&path, output.stdout);
        path
    }

    /// A bootstrap with this binary's module, and the address it listens on. The module's file goes with `self`.
    /// For ext_proc, it has the command of its picker, which [`Envoy`] starts too.
    pub fn render_envoy(&self, controller: SocketAddr, args: &[&str]) -> (Value, SocketAddr) {
        let (listen, module, picker) = (free_address(), self.module_file(), free_address().to_string());
        let controller = controller.to_string();
        let addresses = ["--listen", &listen.to_string(), "--controller", &controller];
        let mut render =
            vec!["render", "envoy", "--module", &self.module, "--module-path", module.to_str().unwrap()];
        if self.module == EXT_PROC {
            render.extend(["--picker", &picker]);
        }
        let mut bootstrap = envoy::parse_yaml(&self.output([&render[..], &addresses, args].concat()).ok());
        if self.module == EXT_PROC {
            let mut own =
                vec!["picker", "--plain", "--linger=0", "--listen", &picker, "--controller", &controller];
            for (place, arg) in args.iter().enumerate() {
                if *arg == "--config" {
                    own.extend(&args[place..place + 2]);
                } else if arg.starts_with("--config=") || *arg == "--retry-taken" {
                    own.push(arg);
                }
            }
            bootstrap["node"]["metadata"]["picker"] =
                json!({"program": self.binary, "args": own, "folder": self.folder.path()});
        }
        (bootstrap, listen)
    }

    /// Runs a command to its end.
    pub fn output<S: AsRef<OsStr>>(&self, args: impl IntoIterator<Item = S>) -> Finished {
        self.command().args(args).output().unwrap().into()
    }
}

#[derive(Debug)]
pub struct Finished {
    pub success: bool,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Finished {
    fn from(output: Output) -> Self {
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { success: output.status.success(), stdout, stderr }
    }
}

impl Finished {
    /// What a command that must have succeeded printed.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.success, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// What a command that must have failed said.
    #[track_caller]
    pub fn error(self) -> String {
        assert!(!self.success, "it succeeded: {}", self.stdout);
        self.stderr
    }
}

pub struct Podpick {
    pub process: Process,
    /// Under `run`, where requests go. Under `controller` and `picker`, the gRPC port.
    pub address: SocketAddr,
    /// Under `picker`, the health port.
    pub admin: SocketAddr,
    setup: Setup,
}

impl Podpick {
    pub async fn send(&self, request: http::Request<Body>) -> Reply {
        send(self.address, request).await
    }

    pub fn folder(&self) -> &Path {
        self.setup.folder.path()
    }

    pub fn write(&self, name: &str, content: impl ToString) {
        replace_file(&self.folder().join(name), content.to_string());
    }

    /// Runs a command that takes `--admin` against this controller.
    pub fn ask(&self, args: &[&str]) -> Finished {
        self.setup.output(args.iter().chain(&["--admin", &self.admin.to_string()]))
    }

    /// Starts it again, on the same ports, after `process.stop()`.
    pub async fn restart(&mut self) {
        self.process = Process::start(self.setup.command().args(&self.setup.args));
        self.until_ok("/healthz").await;
    }

    /// Starts another podpick with the same flags, and these.
    pub fn start_another(&self, args: &[&str]) -> Process {
        Process::start(self.setup.command().args(&self.setup.args).args(args))
    }

    /// Runs a command that needs no controller, in its folder.
    pub fn output(&self, args: &[&str]) -> Finished {
        self.setup.output(args)
    }

    pub async fn until_ok(&mut self, path: &str) {
        eventually(async || {
            assert_eq!(self.process.exit_status(), None, "podpick stopped");
            let reply = try_send(self.admin, get(path)).await.map_err(|error| error.to_string())?;
            if reply.status == 200 { Ok(()) } else { Err(reply.text()) }
        })
        .await;
    }

    pub async fn status(&self) -> Status {
        let mut request = get("/status");
        if let Some((_, token)) = self.setup.env.iter().find(|(name, _)| name == "PODPICK_TOKEN") {
            request = with_header(request, "authorization", format!("Bearer {token}"));
        }
        let reply = send(self.admin, request).await.ok();
        // The simulated pods share the test's thread, and would stand still while a large pool's status is parsed.
        Status(tokio::task::spawn_blocking(move || reply.json()).await.unwrap())
    }

    /// Waits for a status that satisfies `condition`.
    pub async fn until(&self, condition: impl Fn(&Status) -> bool) -> Status {
        eventually(async || {
            let status = self.status().await;
            if condition(&status) {
                return Ok(status);
            }
            Err(tokio::task::spawn_blocking(move || format!("the status is {}", status.0)).await.unwrap())
        })
        .await
    }

    /// A file with the module under test.
    pub fn module_file(&self) -> PathBuf {
        self.setup.module_file()
    }

    /// The bootstrap that `podpick render envoy` gives for this controller, and the address it listens on.
    pub fn render_envoy(&self, args: &[&str]) -> (Value, SocketAddr) {
        self.setup.render_envoy(self.address, args)
    }

    /// An Envoy for this controller, once it holds the current state.
    pub async fn gateway(&self, workers: usize, args: &[&str]) -> (Envoy, SocketAddr) {
        let (bootstrap, listen) = self.render_envoy(args);
        (self.start_gateway(&bootstrap, workers).await, listen)
    }

    /// An Envoy with this bootstrap and the controller's environment, once it holds the current state.
    pub async fn start_gateway(&self, bootstrap: &Value, workers: usize) -> Envoy {
        let before: Vec<_> =
            self.status().await.gateways().iter().map(|gateway| gateway["id"].clone()).collect();
        let envoy = Envoy::start_with(&bootstrap.to_string(), workers, |command, _| {
            command.envs(self.setup.env.iter().cloned());
        })
        .await;
        self.until(|status| {
            status
                .gateways()
                .iter()
                .any(|gateway| !before.contains(&gateway["id"]) && gateway["current"] == true)
        })
        .await;
        envoy
    }
}

/// The `/status` document.
#[derive(Clone, Debug)]
pub struct Status(pub Value);

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

impl Status {
    pub fn gateways(&self) -> &[Value] {
        items(&self.0["gateways"])
    }

    /// There are gateways, and all hold the current version.
    pub fn is_current(&self) -> bool {
        !self.gateways().is_empty() && self.gateways().iter().all(|gateway| gateway["current"] == true)
    }

    pub fn pool(&self, name: &str) -> &Value {
        items(&self.0["pools"]).iter().find(|pool| pool["name"] == name).unwrap_or(&Value::Null)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &Value> {
        items(&self.0["pools"]).iter().flat_map(|pool| items(&pool["endpoints"]))
    }

    /// The sorted addresses of a pool.
    pub fn addresses(&self, pool: &str) -> Vec<SocketAddr> {
        let endpoints = items(&self.pool(pool)["endpoints"]).iter();
        let mut addresses: Vec<_> =
            endpoints.map(|endpoint| endpoint["address"].as_str().unwrap().parse().unwrap()).collect();
        addresses.sort();
        addresses
    }

    pub fn endpoint(&self, address: SocketAddr) -> &Value {
        self.endpoints().find(|endpoint| endpoint["address"] == address.to_string()).unwrap_or(&Value::Null)
    }

    /// One number of each endpoint, in the order of the pools and their endpoints.
    pub fn each(&self, field: &str) -> Vec<u64> {
        self.endpoints().map(|endpoint| endpoint[field].as_u64().unwrap()).collect()
    }

    pub fn total(&self, field: &str) -> u64 {
        self.each(field).iter().sum()
    }

    /// The admin address and process id of the first Envoy of `podpick run`.
    pub fn envoy(&self) -> Option<(SocketAddr, u32)> {
        let envoy = &self.0["envoys"][0];
        Some((envoy["admin"].as_str()?.parse().ok()?, envoy["pid"].as_u64()? as u32))
    }
}
