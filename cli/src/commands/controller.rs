//! `podpick controller`: runs the controller until a signal comes or one of its tasks fails.

use std::net::SocketAddr;

use podpick_controller::{Controller, Options};

use crate::flags::{ControllerFlags, DEFAULT_GRPC, listen_address};
use crate::signals::StopSignals;

#[derive(clap::Args)]
pub struct Args {
    /// Where Envoys connect for pool state and xDS
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_GRPC, value_parser = listen_address)]
    grpc: SocketAddr,
    /// With several replicas: the Kubernetes Lease that says which one gateways talk to
    #[arg(long, value_name = "[NS/]NAME")]
    lease: Option<String>,
    #[command(flatten)]
    controller: ControllerFlags,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = StopSignals::catch()?;
    let options = Options { lease: args.lease, ..args.controller.into_options(args.grpc) };
    let mut controller = Controller::start(options).await?;
    tracing::info!("state and xDS for Envoys on {}", controller.grpc);
    let outcome = tokio::select! {
        failed = controller.until_failed() => failed,
        () = signals.next() => Ok(()),
    };
    controller.stop().await;
    outcome
}
