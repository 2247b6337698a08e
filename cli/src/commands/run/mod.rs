//! `podpick run`: the controller, and one child Envoy for each address.

mod args;
mod life;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, bail};
use podpick_admin::Surroundings;
use podpick_common::net::bind;
use podpick_common::port::Port;
use podpick_common::watched::Watched;
use podpick_controller::Controller;
use podpick_render::address::Address;
use podpick_render::envoy::telemetry::LogFormat;
use podpick_render::envoy::{Bootstrap, PoolCluster};
use podpick_render::module::Version;
use podpick_standalone::handover::{Handover, Predecessor};
use podpick_standalone::own_address;
use podpick_standalone::settings::{Live, Settings};
use podpick_standalone::supervisor::{EnvoyStatus, Launcher, Supervisor, pool_clusters};
use podpick_standalone::xds::Acks;
use podpick_standalone::xds::rest::Rest;
use tokio::net::TcpListener;
use tokio::sync::watch;

pub use self::args::Args;
use self::args::Files;
use self::life::Life;
use crate::flags::Source;
use crate::signals::StopSignals;
use crate::start::{Parts, Running, start};

pub async fn run(args: Args) -> anyhow::Result<()> {
    // Our own Envoys have a port that no predecessor can be holding.
    let own_port = Port::closed((Ipv4Addr::LOCALHOST, 0).into(), "--grpc");
    let controller = args.controller.controller(args.grpc.unwrap_or(own_port.address()))?;
    let Files { mut source, settings, config_file, certificate_file } = args.read_files()?;
    let mut launcher = Launcher::find(args.envoy.clone(), args.workers, args.module).await?;
    launcher.token = Some(controller.access.secret.clone());
    args.telemetry.check(launcher.version)?;
    let live = Arc::new(Live::new(args.flags(), launcher.version, settings.clone())?);
    if let Source::Listed(listed) = &mut source {
        let live = live.clone();
        listed.accept =
            Box::new(move |loaded| live.change(|settings| live.flags.apply_file(loaded, settings)));
    }

    let mut signals = StopSignals::catch()?;
    let (restarts, restart_requests) = life::restart_channel()?;
    let predecessor = meet_predecessor(&args, &settings, &controller).await?;
    let (reserved, statuses) = reserve(&settings.listen, predecessor.as_ref()).await?;
    let handover = Handover {
        controller: controller.clone(),
        envoys: watch::Sender::new(statuses),
        workers: launcher.workers,
        admin_port: Port::closed(args.controller.admin, "--admin"),
        grpc_port: args.grpc.map(|address| Port::closed(address, "--grpc")),
    };
    let standing = handover.open_free_ports(predecessor).await?;
    own_port.open().await?;
    drop(reserved);

    let (acks, envoys) = (Acks::default(), handover.envoys.clone());
    let rest = Rest::new(acks.clone());
    let files = config_file.iter().chain(&certificate_file).map(Watched::progress).collect();
    let parts = Parts {
        controller: controller.clone(),
        source,
        admin_port: handover.admin_port.clone(),
        grpc_ports: handover.grpc_port.iter().chain([&own_port]).cloned().collect(),
        surroundings: Surroundings {
            acks: acks.clone(),
            envoys: envoys.clone(),
            files,
            restarts: Some(restarts),
            picker_services: Vec::new(),
        },
        lease: None,
        rest: Some(rest.clone()),
    };
    let mut running = start(&args.controller, parts).await?;
    let pools = tokio::select! {
        pools = first_pools(&mut running) => pools?,
        () = signals.next() => return Ok(()),
    };
    let template = template(&args, settings, pools, own_port.address(), launcher.version);
    let supervisor = Supervisor {
        controller,
        acks,
        rest,
        launcher,
        envoys,
        template,
        settings: live,
        config_file,
        certificate_file,
    };
    let life = Life {
        admin: running.admin.clone(),
        handover,
        standing,
        restart_requests,
        signals,
        grace: args.grace,
    };
    let until = async {
        tokio::select! {
            ended = life.until_over() => ended,
            failed = running.until_failed() => failed,
        }
    };
    supervisor.run(until).await
}

/// Returns the podpick that we are to take over from. One that is stopping gives up its ports at once.
async fn meet_predecessor(
    args: &Args,
    settings: &Settings,
    controller: &Controller,
) -> anyhow::Result<Option<Predecessor>> {
    let admin = args.controller.admin;
    let Some(mut predecessor) = Predecessor::find(admin).await? else { return Ok(None) };
    for batch in std::mem::take(&mut predecessor.greeting.history) {
        controller.relays.of(None).publish(batch.origin, batch.events);
    }
    if predecessor.greeting.is_stopping {
        predecessor.relieve().await;
        return Ok(None);
    }
    if !args.take_over {
        bail!(
            "cannot listen on {admin}: the podpick with process id {} has it. To replace that one, pass --take-over. \
             To run both, choose other addresses with --admin and --listen",
            predecessor.greeting.pid
        );
    }
    if predecessor.greeting.has_client_keys {
        settings.check_after_keys()?;
    }
    Ok(Some(predecessor))
}

/// Envoy would share a busy port with another Envoy, and say nothing. This also resolves port 0.
async fn reserve(
    addresses: &[SocketAddr],
    predecessor: Option<&Predecessor>,
) -> anyhow::Result<(Vec<TcpListener>, Vec<EnvoyStatus>)> {
    let (mut reserved, mut statuses) = (Vec::new(), Vec::new());
    for mut address in addresses.iter().copied() {
        if !predecessor.is_some_and(|predecessor| predecessor.has_port(address.port())) {
            let listener = bind(address, "--listen").await?;
            address = listener.local_addr()?;
            reserved.push(listener);
        }
        statuses.push(EnvoyStatus::not_started(address));
    }
    Ok((reserved, statuses))
}

/// An Envoy that starts before its pools are known would refuse its first requests.
async fn first_pools(running: &mut Running) -> anyhow::Result<Vec<PoolCluster>> {
    let controller = running.admin.controller.clone();
    let mut states = controller.states();
    tokio::select! {
        _ = states.wait_for(Option::is_some) => {}
        failed = running.until_failed() => failed?,
    }
    let published = controller.state().context("the pools are not known")?;
    own_address::refuse(&published.specs)?;
    Ok(pool_clusters(&published))
}

fn template(
    args: &Args,
    settings: Settings,
    pools: Vec<PoolCluster>,
    own: SocketAddr,
    envoy_version: Version,
) -> Bootstrap {
    let mut telemetry = args.telemetry.clone();
    if settings.config.access_log {
        telemetry.access_log.get_or_insert(LogFormat::Json);
    }
    Bootstrap {
        node: String::new(),
        listen: own,
        controller: Address::Ip(own),
        picker: Address::Ip(own),
        module: args.module,
        module_path: String::new(),
        envoy_version,
        heap_limit: args.heap.bytes(&settings.config),
        listener_tls: args.listener_tls.clone(),
        certificate: settings.certificate,
        endpoint_tls: None,
        config: settings.config,
        pools,
        retries: args.retries,
        telemetry,
        original_dst: false,
    }
}
