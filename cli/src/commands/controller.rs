//! `podpick controller`: runs the controller until a signal comes or one of its tasks fails.

use std::net::SocketAddr;

use anyhow::ensure;
use futures::future::OptionFuture;
use podpick_admin::Surroundings;
use podpick_common::port::Port;
use podpick_controller::kube;
use podpick_standalone::pools::loaded::Loaded;

use crate::flags::{ControllerFlags, DEFAULT_GRPC, Source, listen_address};
use crate::signals::StopSignals;
use crate::start::{Parts, start};
use podpick_istio::ObjectName;
use podpick_istio::keeper::Keeper;

#[derive(clap::Args)]
pub struct Args {
    /// Where Envoys connect for pool state and xDS
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_GRPC, value_parser = listen_address)]
    grpc: SocketAddr,
    /// With several replicas: the Kubernetes Lease that says which one gateways talk to
    #[arg(long, value_name = "[NS/]NAME")]
    lease: Option<String>,
    /// With --kube: an Istio Gateway whose EnvoyFilter podpick-NAME to keep current. The chart sets this
    #[arg(long, value_name = "NS/NAME", requires = "kube")]
    istio_gateway: Vec<ObjectName>,
    /// With --kube: an Istio Gateway whose EnvoyFilter is pinned, and is only to be checked. The chart sets this
    #[arg(long, value_name = "NS/NAME", requires = "kube")]
    pinned_gateway: Vec<ObjectName>,
    /// A Service that should have one of our pickers behind it. The chart sets this
    #[arg(long, value_name = "NAME.NS:PORT")]
    picker_service: Vec<String>,
    /// Refuse to start if this is empty. The chart gives it the annotation that Istio's injector sets
    #[arg(long, env = "PODPICK_SIDECAR_STATUS", hide = true)]
    sidecar_status: Option<String>,
    #[command(flatten)]
    controller: ControllerFlags,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    ensure!(
        args.sidecar_status.as_deref() != Some(""),
        "only Istio's sidecar guards the ports in mesh mode, and none was injected. If Istio is installed with \
         revisions, set the chart's auth.revision"
    );
    let mut signals = StopSignals::catch()?;
    let route_namespaces = args.controller.source.namespace.clone();
    let client = if args.controller.source.kube { Some(kube::client().await?) } else { None };
    let (controller, mut source) = (args.controller.controller(args.grpc)?, args.controller.source()?);
    if let Source::Listed(listed) = &mut source {
        let has_token = controller.access.token.is_some();
        listed.accept = Box::new(move |loaded| check_file(loaded, has_token));
        check_file(&listed.loaded, has_token)?;
    }
    let (admin_port, grpc_port) =
        (Port::closed(args.controller.admin, "--admin"), Port::closed(args.grpc, "--grpc"));
    admin_port.open().await?;
    grpc_port.open().await?;
    tracing::info!("admin on http://{}", admin_port.address());
    tracing::info!("state and xDS for Envoys on {}", grpc_port.address());
    let parts = Parts {
        controller,
        source,
        admin_port,
        grpc_ports: vec![grpc_port],
        surroundings: Surroundings { picker_services: args.picker_service, ..Surroundings::default() },
        lease: args.lease,
        rest: None,
    };
    let mut controller = start(&args.controller, parts).await?;
    let admin = controller.admin.clone();
    let keeper = client.map(|client| Keeper {
        client,
        gateways: args.istio_gateway,
        pinned_gateways: args.pinned_gateway,
        route_namespaces,
        admin,
    });
    let outcome = tokio::select! {
        failed = controller.until_failed() => failed,
        Some(never) = OptionFuture::from(keeper.map(Keeper::run)) => match never {},
        () = signals.next() => Ok(()),
    };
    controller.stop().await;
    outcome
}

fn check_file(loaded: &Loaded, has_token: bool) -> anyhow::Result<()> {
    loaded.file.refuse_keys_of_run()?;
    ensure!(
        has_token || loaded.server_keys.is_empty(),
        "apiKeyFile needs a token, since Envoys get the key from this controller. Set PODPICK_TOKEN for both"
    );
    Ok(())
}
