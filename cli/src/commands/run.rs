//! `podpick run`: the controller, and one child Envoy for each address.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use podpick_common::net::bind;
use podpick_common::watched::Watched;
use podpick_render::address::Address;
use podpick_standalone::own_address;
use podpick_standalone::supervisor::{self, EnvoyStatus, Launcher, Supervisor, pool_clusters, read_config};
use podpick_standalone::xds::rest::Rest;

use crate::flags::{ControllerFlags, DEFAULT_LISTEN, duration, listen_address};
use crate::signals::StopSignals;
use crate::start::{Extras, start};
use podpick_render::envoy::Bootstrap;
use podpick_render::envoy::memory::HeapArgs;
use podpick_render::envoy::retries::Retries;
use podpick_render::envoy::telemetry::{LogFormat, Telemetry};
use podpick_render::envoy::tls::ListenerTls;
use podpick_render::module::Module;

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
    let read = |text: &str| read_config(text, args.retries, &args.telemetry);
    let (config_file, config) = Watched::open_if_given(args.config.as_deref(), read)?;
    args.listener_tls.check()?;
    let mut launcher = Launcher::find(args.envoy, args.workers, args.module).await?;
    args.telemetry.check(launcher.version)?;
    let mut telemetry = args.telemetry;
    if config.access_log {
        telemetry.access_log.get_or_insert(LogFormat::Json);
    }
    // Envoy would share a busy port with another Envoy, and say nothing. This also resolves port 0.
    let (mut reserved, mut statuses) = (Vec::new(), Vec::new());
    for &address in &args.listen {
        let listener = bind(address, "--listen").await?;
        statuses.push(EnvoyStatus::not_started(listener.local_addr()?));
        reserved.push(listener);
    }
    let mut signals = StopSignals::catch()?;
    let extras = Extras { envoys: tokio::sync::watch::Sender::new(statuses), ..Extras::default() };
    let rest = Rest::new(extras.acks.clone());
    let mut controller =
        start(args.controller, args.grpc, Extras { routes: rest.routes(), ..extras }).await?;
    drop(reserved);
    let admin = controller.admin.clone();
    launcher.token.clone_from(&admin.controller.access.token);

    // An Envoy that starts before its pools are known would refuse its first requests.
    let mut states = admin.controller.states();
    tokio::select! {
        _ = states.wait_for(Option::is_some) => {}
        failed = controller.until_failed() => return failed,
        () = signals.next() => return Ok(()),
    }
    let published = admin.controller.state().context("the pools are not known")?;
    own_address::refuse(&published.specs)?;
    let pools = pool_clusters(&published);
    // Its probes must not outlive their endpoints.
    drop(published);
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
    let (acks, envoys) = (admin.acks.clone(), admin.envoys.clone());
    let supervisor = Supervisor {
        controller: admin.controller.clone(),
        acks,
        rest,
        launcher,
        envoys,
        template,
        config_file,
    };
    let until_stopped = async {
        signals.next().await;
        let grace = humantime::format_duration(args.grace);
        tracing::info!("finishing open requests, for up to {grace}. Signal again to stop now");
        tokio::select! {
            () = signals.next() => {}
            () = supervisor::drain(&admin.envoys, args.grace) => {}
        }
    };
    let until = async {
        tokio::select! {
            () = until_stopped => Ok(()),
            failed = controller.until_failed() => failed,
        }
    };
    supervisor.run(until).await
}
