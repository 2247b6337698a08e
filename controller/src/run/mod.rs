//! `podpick run`: the controller, and one child Envoy for each address.

mod child;
mod files;
mod launcher;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use podpick_wire::config::PluginConfig;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::child::Child;
use self::files::Files;
use self::launcher::Launcher;
pub use self::launcher::exec_tethered;
use crate::admin::Children;
use crate::admin::status::EnvoyStatus;
use crate::cli::{DEFAULT_LISTEN, listen_address};
use crate::controller::{CommonArgs, Controller, bind};
use crate::document::{self, Watched};
use crate::hub::{Hub, lock};
use crate::module::Module;
use crate::render::envoy::{Bootstrap, PoolCluster, config_defaults};
use crate::render::memory::{HeapArgs, buffer_limit};

#[derive(clap::Args)]
pub struct Args {
    /// Where to take requests. Each one gets an Envoy of its own
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_LISTEN, value_parser = listen_address)]
    listen: Vec<SocketAddr>,
    /// Worker threads for each Envoy [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=256))]
    workers: Option<u32>,
    /// plugin_config, as JSON or YAML, reloaded when it changes
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to serve state, xDS and gRPC health [default: any free port on loopback]
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0", hide_default_value = true, value_parser = listen_address)]
    grpc: SocketAddr,
    /// The build of the filter to run
    #[arg(long, default_value = "wasm")]
    module: Module,
    /// The Envoy binary [default: $ENVOY_PATH, then func-e, then envoy on the PATH]
    #[arg(long, value_name = "PATH")]
    envoy: Option<PathBuf>,
    /// Also retry a request that a pod took and then dropped. A prompt that crashes one pod then crashes the whole list
    #[arg(long)]
    retry_taken: bool,
    #[command(flatten)]
    heap: HeapArgs,
    #[command(flatten)]
    common: CommonArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (config_file, config) = match &args.config {
        Some(path) => {
            let (file, text) = Watched::open(path)?;
            (Some(file), read_config(&text, args.retry_taken).with_context(|| path.display().to_string())?)
        }
        None => (None, read_config("{}", args.retry_taken)?),
    };
    let mut launcher = Launcher::find(args.envoy, args.workers, args.module).await?;
    // Envoy would share a busy port with another Envoy, and say nothing. This also resolves port 0.
    let mut reserved = Vec::new();
    for &address in &args.listen {
        reserved.push(bind(address, "--listen").await?);
    }
    let children = Children::default();
    for listener in &reserved {
        let listen = listener.local_addr()?;
        let node = format!("podpick@{listen}#");
        lock(&children.0).push(EnvoyStatus { listen, node, pid: None, admin: None, listening: false });
    }
    let mut controller = Controller::start(args.common, args.grpc, children.clone(), None).await?;
    drop(reserved);
    launcher.token.clone_from(&controller.access.token);

    let folder = tempfile::Builder::new().prefix("podpick-").tempdir()?;
    let mut template = Bootstrap {
        node: String::new(),
        listen: controller.grpc,
        controller: controller.grpc.to_string().parse().map_err(anyhow::Error::msg)?,
        module: args.module,
        module_path: String::new(),
        envoy_version: launcher.version,
        heap_limit: args.heap.bytes(&config),
        config,
        pools: Vec::new(),
        retry_taken: args.retry_taken,
        original_dst: false,
    };
    // An Envoy that starts before its pools are known would refuse its first requests.
    let mut published = controller.hub.subscribe();
    tokio::select! {
        known = published.wait_for(Option::is_some) => drop(known?),
        stopped = controller.wait() => return stopped,
    }
    template.pools = pool_clusters(&controller.hub);
    let files = Files::create(folder.path(), &mut template)?;

    let (stop, stopping) = watch::channel(false);
    let mut envoys = JoinSet::new();
    for (index, status) in lock(&children.0).iter().enumerate() {
        let bootstrap = files.write_bootstrap(&template, index, status)?;
        let child = Child { launcher: launcher.clone(), bootstrap, children: children.clone(), index };
        envoys.spawn(child.supervise(stopping.clone()));
    }
    let hub = controller.hub.clone();
    let outcome = tokio::select! {
        stopped = controller.wait() => stopped,
        failed = keep_current(&files, template, config_file, &hub) => failed,
        Some(failed) = envoys.join_next() => failed?,
    };
    stop.send_replace(true);
    envoys.join_all().await;
    outcome
}

fn read_config(text: &str, retry_taken: bool) -> anyhow::Result<PluginConfig> {
    let mut defaults = config_defaults(retry_taken);
    defaults["exposeServed"] = true.into();
    document::plugin_config(text, &defaults)
}

fn pool_clusters(hub: &Hub) -> Vec<PoolCluster> {
    let published = hub.published();
    let specs = published.iter().flat_map(|published| &published.specs);
    specs.map(|spec| PoolCluster { id: spec.pool.id(), h2c: spec.is_h2c() }).collect()
}

/// Rewrites Envoy's clusters, routes and filter as the pools and plugin_config change.
async fn keep_current(
    files: &Files,
    mut template: Bootstrap,
    mut config_file: Option<Watched>,
    hub: &Hub,
) -> anyhow::Result<()> {
    let (started_with, retry_taken) = (template.config.clone(), template.retry_taken);
    let read = |text: &str| {
        let config = read_config(text, retry_taken)?;
        anyhow::ensure!(
            buffer_limit(&config) <= buffer_limit(&started_with),
            "raising maxBodyBytes needs a restart"
        );
        anyhow::ensure!(
            config.controller == started_with.controller,
            "changing `controller` needs a restart"
        );
        Ok(config)
    };
    let pools_changed = async |known: &[PoolCluster]| {
        let mut published = hub.subscribe();
        while published.changed().await.is_ok() && pool_clusters(hub) == known {}
    };
    loop {
        tokio::select! {
            () = pools_changed(&template.pools) => template.pools = pool_clusters(hub),
            Some(config) = async { Some(config_file.as_mut()?.changed(read).await) } => {
                let problem = config.as_ref().err().map(|error| format!("{error:#} (the last good config stays in force)"));
                hub.set_problem("plugin_config", problem);
                let Ok(config) = config else { continue };
                tracing::info!("reloading plugin_config");
                template.config = config;
            }
        }
        files.write_resources(&template)?;
    }
}
