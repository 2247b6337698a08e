//! `podpick doctor`: prints what a check of a cluster's Istio Gateways finds.

use std::path::PathBuf;

use anyhow::ensure;
use podpick_istio::ObjectName;
use podpick_istio::doctor::{Options, examine};
use podpick_render::address::Address;

use crate::admin_client;
use crate::output::emit;

#[derive(clap::Args)]
pub struct Args {
    /// A Gateway to check [default: each that routes to an InferencePool]
    #[arg(long, value_name = "NS/NAME")]
    gateway: Vec<ObjectName>,
    /// The Helm release of the controller
    #[arg(long, value_name = "NS/NAME", default_value = "podpick/podpick")]
    release: ObjectName,
    /// The controller's admin address, as after `kubectl port-forward` [default: through the API server]
    #[arg(long, value_name = "ADDR", value_parser = admin_client::address)]
    admin: Option<Address>,
    /// A file with the controller's token, if its Secret cannot be read [default: $PODPICK_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

pub async fn run(Args { gateway, release, admin, token_file }: Args) -> anyhow::Result<()> {
    let report = examine(Options { gateways: gateway, release, admin, token_file }).await?;
    emit(report.text())?;
    ensure!(report.problems() == 0, "problems: {}", report.problems());
    Ok(())
}
