//! The routers that are compared. podpick and the two balancers are child processes, each in an Envoy.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::ValueEnum;
use http::Request;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use podpick_admin::client::{admitted, ask};
use podpick_admin::status::Status;
use podpick_common::access::new_secret;
use podpick_common::http::{REQUEST_TIMEOUT, fetch};
use podpick_common::reach::Metrics;
use podpick_render::address::Address;
use podpick_render::envoy::balancer::Balancer;
use podpick_render::envoy::memory::HeapArgs;
use podpick_render::envoy::retries::Retries;
use podpick_render::envoy::{Bootstrap, PoolCluster};
use podpick_render::module::Module;
use podpick_render::plugin_config;
use podpick_standalone::pools::entry::PoolEntry;
use podpick_standalone::supervisor::{Launcher, own_program, tethered, wait_until_listening};
use podpick_wire::names::TOKEN_VARIABLE;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio::process::Child;
use tokio::time::{sleep, timeout};

use crate::options::Options;

pub const ROUND_ROBIN: &str = "round robin";
pub const LEAST_REQUEST: &str = "least request";
pub const PODPICK: &str = "podpick";

const BALANCERS: [(&str, Balancer); 2] =
    [(ROUND_ROBIN, Balancer::RoundRobin), (LEAST_REQUEST, Balancer::LeastRequest)];
/// With more, each worker would take turns of its own, and round robin would not be exact.
const WORKERS: u32 = 1;
const POLL: Duration = Duration::from_millis(50);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Contender {
    pub name: String,
    /// One for each replica. They end before `/v1`.
    pub base_urls: Vec<String>,
    /// The user has started it, so its failures need not be the servers'.
    pub is_foreign: bool,
}

pub struct Contenders {
    pub all: Vec<Contender>,
    children: Vec<Child>,
    launcher: Launcher,
    admin: SocketAddr,
    controller: SocketAddr,
    folder: TempDir,
}

impl Contenders {
    /// Starts nothing yet, so that the caller can stop whatever is started later.
    pub async fn prepare(options: &Options) -> anyhow::Result<Self> {
        let mut names = vec![ROUND_ROBIN, LEAST_REQUEST, PODPICK];
        for other in &options.url {
            ensure!(
                !names.contains(&&*other.name),
                "--url: there already is a contender named {:?}",
                other.name
            );
            names.push(&other.name);
        }
        let mut launcher = Launcher::find(options.envoy.clone(), Some(WORKERS), options.module).await?;
        launcher.token = Some(new_secret()?);
        let folder = tempfile::Builder::new().prefix("podpick-").tempdir()?;
        Ok(Self {
            all: Vec::new(),
            children: Vec::new(),
            launcher,
            admin: any_port(),
            controller: any_port(),
            folder,
        })
    }

    /// Starts the balancers, once podpick has found what the servers need, and adds the user's routers.
    pub async fn start_rivals(&mut self, options: &Options, closes_connections: bool) -> anyhow::Result<()> {
        let pool = pool_of(options)?;
        let (ports, _reserved) = reserve_ports(BALANCERS.len())?;
        for (place, ((name, balancer), listen)) in BALANCERS.into_iter().zip(ports).enumerate() {
            let node = format!("balancer-{}", listen.port());
            let bootstrap = self.template(&node, &pool, listen)?.with_balancer(balancer, closes_connections);
            self.start_balancer(&node, bootstrap, listen).await?;
            // podpick adds the servers' base path by itself.
            let base_urls = vec![format!("http://{listen}{}", pool.base_path())];
            self.all.insert(place, Contender { name: name.into(), base_urls, is_foreign: false });
        }
        for other in &options.url {
            let base_urls =
                other.replicas.iter().map(|url| format!("http://{}{}", url.address, url.base_path));
            self.all.push(Contender {
                name: other.name.clone(),
                base_urls: base_urls.collect(),
                is_foreign: true,
            });
        }
        Ok(())
    }

    pub fn named(&self, name: &str) -> &Contender {
        self.all.iter().find(|contender| contender.name == name).expect("it has been started")
    }

    pub async fn status(&self) -> anyhow::Result<Status> {
        let request = admitted(Request::get("/status"), self.launcher.token.as_deref()).body(Vec::new())?;
        ask(&Address::Ip(self.admin), request, REQUEST_TIMEOUT).await
    }

    /// The balancers go first, or they would log the loss of the controller.
    pub async fn stop(mut self) {
        while let Some(mut child) = self.children.pop() {
            if let Some(pid) = child.id() {
                let _ = killpg(Pid::from_raw(pid as i32), Signal::SIGTERM);
                let _ = timeout(STOP_TIMEOUT, child.wait()).await;
            }
        }
    }

    /// Its controller also tells the balancers of the servers.
    pub async fn start_podpick(&mut self, options: &Options) -> anyhow::Result<()> {
        let pool = pool_of(options)?;
        let (ports, _reserved) = reserve_ports(2 + options.gateways as usize)?;
        let [admin, grpc, ref gateways @ ..] = ports[..] else {
            bail!("there are too few free ports");
        };
        (self.admin, self.controller) = (admin, grpc);
        let base_urls = gateways.iter().map(|listen| format!("http://{listen}")).collect();
        self.all.push(Contender { name: PODPICK.into(), base_urls, is_foreign: false });
        let pools_file = self.folder.path().join("pools.json");
        std::fs::write(&pools_file, json!({"pools": [pool]}).to_string())?;
        let module = options.module.to_possible_value().context("the module has no name")?;
        let mut command = tethered()?;
        command.arg(own_program()?).args(["run", "--grace=0", "--module", module.get_name()]);
        command.args([
            format!("--admin={}", self.admin),
            format!("--grpc={grpc}"),
            format!("--workers={WORKERS}"),
        ]);
        command.args(gateways.iter().map(|listen| format!("--listen={listen}")));
        for (flag, path) in
            [("--file", &Some(pools_file)), ("--config", &options.config), ("--envoy", &options.envoy)]
        {
            if let Some(path) = path {
                command.arg(flag).arg(path);
            }
        }
        command
            .env(TOKEN_VARIABLE, self.launcher.token.as_deref().unwrap_or_default())
            .env("PODPICK_LOG", "error");
        command.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0).kill_on_drop(true);
        self.children.push(command.spawn().context("cannot start podpick")?);
        loop {
            if let Ok(status) = self.status().await
                && status.envoys.iter().all(|envoy| envoy.listening)
                && status.gateways.iter().filter(|gateway| gateway.current).count() == gateways.len()
            {
                return Ok(());
            }
            tokio::select! {
                () = sleep(POLL) => {}
                stopped = self.until_last_child_stops() => return stopped,
            }
        }
    }

    async fn start_balancer(
        &mut self,
        node: &str,
        mut bootstrap: Value,
        listen: SocketAddr,
    ) -> anyhow::Result<()> {
        bootstrap["admin"] =
            json!({"address": {"socket_address": {"address": "127.0.0.1", "port_value": 0}}});
        let path = self.folder.path().join(node).with_extension("json");
        std::fs::write(&path, bootstrap.to_string())?;
        let admin_file = path.with_extension("admin");
        self.children.push(self.launcher.spawn(node, &path, &admin_file)?);
        tokio::select! {
            admin = wait_until_listening(&admin_file, listen) => {
                // It would warn of its own stop.
                fetch(&admin.to_string(), http::Method::POST, "/logging?level=error").await.map(drop)
            }
            stopped = self.until_last_child_stops() => stopped,
        }
    }

    async fn until_last_child_stops(&mut self) -> anyhow::Result<()> {
        let exit = self.children.last_mut().context("nothing was started")?.wait().await?;
        bail!("a contender stopped as it started ({exit}). Its log is above")
    }

    fn template(&self, node: &str, pool: &PoolEntry, listen: SocketAddr) -> anyhow::Result<Bootstrap> {
        let config = plugin_config::read(None, &Retries::default().config_defaults())?;
        let transport = pool.transport(None);
        Ok(Bootstrap {
            node: node.to_owned(),
            listen,
            controller: Address::Ip(self.controller),
            module: Module::Wasm,
            module_path: String::new(),
            picker: Address::Ip(self.controller),
            envoy_version: self.launcher.version,
            heap_limit: HeapArgs::default().bytes(&config),
            listener_tls: Default::default(),
            certificate: None,
            endpoint_tls: None,
            config,
            pools: vec![PoolCluster {
                id: pool.name.clone(),
                transport,
                as_fallback: None,
                has_server_keys: false,
            }],
            retries: Retries::default(),
            telemetry: Default::default(),
            original_dst: false,
        })
    }
}

/// Its paths are absolute, since those in a pools file start at that file.
fn pool_of(options: &Options) -> anyhow::Result<PoolEntry> {
    let absolute = |path: Option<&Path>| path.map(std::path::absolute).transpose();
    let mut pool = PoolEntry {
        name: "default".into(),
        endpoints: options.endpoint.iter().cloned().map(Into::into).collect(),
        metrics: Metrics { token_file: absolute(options.api_key_file.as_deref())?, ..Metrics::default() },
        ..PoolEntry::default()
    };
    pool.check_urls()?;
    pool.tls = pool.tls(options.tls.as_ref());
    if let Some(tls) = &mut pool.tls {
        tls.ca_file = absolute(tls.ca_file.as_deref())?;
    }
    Ok(pool)
}

fn any_port() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 0).into()
}

/// While a socket is bound and does not listen, Linux gives its port to nobody by chance, but lets a child ask for it.
/// Other systems would keep the child out too.
fn reserve_ports(count: usize) -> anyhow::Result<(Vec<SocketAddr>, Vec<TcpSocket>)> {
    let mut sockets = Vec::new();
    for _ in 0..count {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind(any_port())?;
        sockets.push(socket);
    }
    let addresses = sockets.iter().map(TcpSocket::local_addr).collect::<Result<_, _>>()?;
    if !cfg!(target_os = "linux") {
        sockets.clear();
    }
    Ok((addresses, sockets))
}
