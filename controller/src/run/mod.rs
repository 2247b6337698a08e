//! `podpick run`: the controller, and one child Envoy for each address.

mod child;
mod drain;
mod launcher;
mod setup;
mod updates;
mod xds;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::child::Child;
use self::launcher::Launcher;
pub use self::launcher::exec_tethered;
use self::setup::Setup;
use self::updates::{follow_config, follow_pools, pool_clusters, read_config};
use self::xds::Xds;
use crate::admin::Children;
use crate::admin::status::EnvoyStatus;
use crate::commands::versions::duration;
use crate::controller::{CommonArgs, Controller};
use crate::document::Watched;
use crate::hub::lock;
use crate::module::Module;
use crate::net::{DEFAULT_LISTEN, bind, listen_address};
use crate::render::envoy::Bootstrap;
use crate::render::memory::HeapArgs;
use crate::render::tls::ListenerTls;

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
    /// After SIGTERM or SIGINT, how long open requests get to finish
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    grace: Duration,
    #[command(flatten)]
    heap: HeapArgs,
    #[command(flatten)]
    listener_tls: ListenerTls,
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
    args.listener_tls.check()?;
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
        lock(&children.0).push(EnvoyStatus {
            listen,
            node,
            pid: None,
            admin: None,
            listening: false,
            draining: false,
        });
    }
    let xds = Arc::new(Xds::default());
    let mut controller =
        Controller::start(args.common, args.grpc, children.clone(), xds.routes(), None).await?;
    drop(reserved);
    launcher.token.clone_from(&controller.access.token);

    // An Envoy that starts before its pools are known would refuse its first requests.
    let mut changes = controller.hub.subscribe();
    let pools = tokio::select! {
        known = changes.wait_for(Option::is_some) => known?.as_deref().map(pool_clusters).unwrap_or_default(),
        stopped = controller.wait() => return stopped,
    };
    let template = Bootstrap {
        node: String::new(),
        listen: controller.grpc,
        controller: controller.grpc.to_string().parse().map_err(anyhow::Error::msg)?,
        module: args.module,
        module_path: String::new(),
        envoy_version: launcher.version,
        heap_limit: args.heap.bytes(&config),
        listener_tls: args.listener_tls,
        endpoint_tls: None,
        config,
        pools,
        retry_taken: args.retry_taken,
        original_dst: false,
    };
    let setup = Arc::new(Mutex::new(Setup::new(template, xds.clone())));

    let (stop, stopping) = watch::channel(false);
    let mut envoys = JoinSet::new();
    for index in 0..args.listen.len() {
        let child =
            Child { launcher: launcher.clone(), setup: setup.clone(), children: children.clone(), index };
        envoys.spawn(child.supervise(stopping.clone()));
    }
    let hub = controller.hub.clone();
    let serve = async {
        controller.wait().await?;
        finish_requests(&mut controller, &children, args.grace).await
    };
    let outcome = tokio::select! {
        stopped = serve => stopped,
        Some(failed) = envoys.join_next() => failed?,
        never = follow_config(&setup, config_file, &hub) => match never {},
        never = follow_pools(&setup, &xds, &children, &hub) => match never {},
    };
    stop.send_replace(true);
    envoys.join_all().await;
    outcome
}

/// Fails readiness, and waits for open requests until `grace` is over or another signal comes.
async fn finish_requests(
    controller: &mut Controller,
    children: &Children,
    grace: Duration,
) -> anyhow::Result<()> {
    let mut drains = Vec::new();
    for envoy in lock(&children.0).iter_mut() {
        envoy.draining = true;
        drains.extend(envoy.admin.map(drain::drain));
    }
    tracing::info!(
        "finishing open requests, for up to {}. Signal again to stop now",
        humantime::format_duration(grace)
    );
    tokio::select! {
        stopped = controller.wait() => return stopped,
        _ = futures::future::join_all(drains) => {}
        () = tokio::time::sleep(grace) => tracing::warn!("--grace is over, so the open requests are cut"),
    }
    Ok(())
}
