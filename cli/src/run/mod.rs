//! `podpick run`: the controller, and one child Envoy for each address.

mod child;
mod drain;
mod launcher;
mod pickers;
mod setup;
mod updates;
mod xds;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, bail};
use podpick_controller::document::Watched;
use podpick_controller::model::Published;
use podpick_controller::net::bind;
use podpick_controller::source::address::Address;
use podpick_controller::status::EnvoyStatus;
use podpick_controller::{Controller, Options};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::child::Child;
use self::launcher::Launcher;
pub use self::launcher::exec_tethered;
use self::pickers::Pickers;
use self::setup::Setup;
use self::updates::{PoolFollower, follow_config, pool_clusters, read_config};
use self::xds::Xds;
use crate::flags::{ControllerFlags, DEFAULT_LISTEN, duration, listen_address};
use crate::module::Module;
use crate::render::envoy::Bootstrap;
use crate::render::envoy::memory::HeapArgs;
use crate::render::envoy::retries::Retries;
use crate::render::envoy::telemetry::{LogFormat, Telemetry};
use crate::render::envoy::tls::ListenerTls;
use crate::signals::StopSignals;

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
    #[command(flatten)]
    retries: Retries,
    /// After SIGTERM or SIGINT, how long open requests get to finish
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    grace: Duration,
    #[command(flatten)]
    heap: HeapArgs,
    #[command(flatten)]
    telemetry: Telemetry,
    #[command(flatten)]
    listener_tls: ListenerTls,
    #[command(flatten)]
    controller: ControllerFlags,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (config_file, config) = match &args.config {
        Some(path) => {
            let (file, text) = Watched::open(path)?;
            (
                Some(file),
                read_config(&text, args.retries, &args.telemetry)
                    .with_context(|| path.display().to_string())?,
            )
        }
        None => (None, read_config("{}", args.retries, &args.telemetry)?),
    };
    args.listener_tls.check()?;
    let mut launcher = Launcher::find(args.envoy, args.workers, args.module).await?;
    args.telemetry.check(launcher.version)?;
    let mut telemetry = args.telemetry;
    if config.access_log {
        telemetry.access_log.get_or_insert(LogFormat::Json);
    }
    // Envoy would share a busy port with another Envoy, and say nothing. This also resolves port 0.
    let mut reserved = Vec::new();
    for &address in &args.listen {
        reserved.push(bind(address, "--listen").await?);
    }
    let mut statuses = Vec::new();
    for listener in &reserved {
        statuses.push(not_started(listener.local_addr()?));
    }
    let envoys = watch::Sender::new(statuses);
    let xds = Arc::new(Xds::default());
    let mut signals = StopSignals::catch()?;
    let options = Options {
        envoys: envoys.subscribe(),
        more_routes: xds.routes(),
        ..args.controller.into_options(args.grpc)
    };
    let mut controller = Controller::start(options).await?;
    drop(reserved);
    launcher.token.clone_from(&controller.token);

    // An Envoy that starts before its pools are known would refuse its first requests.
    let mut states = controller.states.subscribe();
    let pools = tokio::select! {
        published = states.next() => {
            refuse_own_endpoints(&published)?;
            pool_clusters(&published)
        }
        failed = controller.until_failed() => return failed,
        () = signals.next() => return Ok(()),
    };
    let mut pickers = Pickers::default();
    if args.module == Module::ExtProc {
        let statuses = envoys.borrow().clone();
        for envoy in statuses {
            let link = podpick_extproc::Controller {
                address: controller.grpc.to_string(),
                token: controller.token.clone(),
            };
            pickers.add(envoy.node.trim_end_matches('#'), &config, link).await?;
        }
    }
    // Each Envoy gets its own node, address and picker.
    let template = Bootstrap {
        node: String::new(),
        listen: controller.grpc,
        controller: Address::Ip(controller.grpc),
        picker: Address::Ip(controller.grpc),
        module: args.module,
        module_path: String::new(),
        envoy_version: launcher.version,
        heap_limit: args.heap.bytes(&config),
        listener_tls: args.listener_tls,
        endpoint_tls: None,
        config,
        pools,
        retries: args.retries,
        telemetry,
        original_dst: false,
    };
    let setup = Arc::new(Mutex::new(Setup::new(template, xds.clone(), pickers)));

    let (stop, stopping) = watch::channel(false);
    let mut children = JoinSet::new();
    for index in 0..args.listen.len() {
        let child = Child { launcher: launcher.clone(), setup: setup.clone(), envoys: envoys.clone(), index };
        children.spawn(child.supervise(stopping.clone()));
    }
    let diagnostics = controller.diagnostics.clone();
    let pool_follower = PoolFollower {
        setup: &setup,
        xds: &xds,
        envoys: envoys.subscribe(),
        states: controller.states.subscribe(),
        acks: controller.acks.clone(),
        diagnostics: diagnostics.clone(),
    };
    let outcome = tokio::select! {
        () = stop_gracefully(&mut signals, &envoys, args.grace) => Ok(()),
        failed = controller.until_failed() => failed,
        Some(failed) = children.join_next() => failed?,
        never = follow_config(&setup, config_file, diagnostics) => match never {},
        never = pool_follower.run() => match never {},
    };
    stop.send_replace(true);
    children.join_all().await;
    outcome
}

/// In Kubernetes, one tenant's mistake must not stop the gateway, so there such an endpoint is only left out.
fn refuse_own_endpoints(published: &Published) -> anyhow::Result<()> {
    let listed = published.specs.iter().filter(|spec| spec.pool.namespace.is_empty());
    if let Some(name) = listed.flat_map(|spec| &spec.own_endpoints).next() {
        bail!(
            "the endpoint {name} is podpick's own address, so requests would go round in a loop. \
             Choose another with --listen, or give the model server another port"
        );
    }
    Ok(())
}

fn not_started(listen: SocketAddr) -> EnvoyStatus {
    let node = format!("podpick@{listen}#");
    EnvoyStatus { listen, node, pid: None, admin: None, listening: false, draining: false }
}

/// After a signal, fails readiness and waits for open requests, until `grace` is over or another signal comes.
async fn stop_gracefully(
    signals: &mut StopSignals,
    envoys: &watch::Sender<Vec<EnvoyStatus>>,
    grace: Duration,
) {
    signals.next().await;
    envoys.send_modify(|envoys| {
        for envoy in envoys {
            envoy.draining = true;
        }
    });
    let drains: Vec<_> = envoys.borrow().iter().filter_map(|envoy| envoy.admin).map(drain::drain).collect();
    tracing::info!(
        "finishing open requests, for up to {}. Signal again to stop now",
        humantime::format_duration(grace)
    );
    tokio::select! {
        () = signals.next() => {}
        _ = futures::future::join_all(drains) => {}
        () = tokio::time::sleep(grace) => tracing::warn!("--grace is over, so the open requests are cut"),
    }
}
