//! `podpick picker`: serves ext_proc to gateways, as one more gateway of a controller.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use podpick_common::access::read_token;
use podpick_common::net::{bind, raise_file_limit};
use podpick_common::watched::Watched;
use podpick_extproc::{Controller, Picker, Stage};
use podpick_render::address::Address;
use serde_json::Value;
use tokio::time::sleep;

use crate::flags::{DEFAULT_GRPC, DEFAULT_PICKER, duration, listen_address};
use crate::signals::StopSignals;
use podpick_render::envoy::retries::Retries;
use podpick_render::envoy::tls::ListenerTls;
use podpick_render::plugin_config;

#[derive(clap::Args)]
pub struct Args {
    /// Where gateways call. Whoever can reach it can steer and count requests, and learns the pods' addresses
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_PICKER, value_parser = listen_address)]
    listen: SocketAddr,
    /// Also serve gRPC health here, without TLS
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    health: Option<SocketAddr>,
    /// The controller's --grpc address. Its token is taken from $PODPICK_TOKEN
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_GRPC)]
    controller: Address,
    /// plugin_config, as JSON or YAML, reloaded when it changes
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Its name in status
    #[arg(long, env = "POD_NAME", default_value = "picker")]
    name: String,
    /// A Service that it is behind. It learns those from calls too, so this only matters until the first
    #[arg(long, value_name = "NAME.NS:PORT")]
    service: Vec<String>,
    /// Speak no TLS [default: TLS, with a self-signed certificate]
    #[arg(long, conflicts_with = "tls_cert")]
    plain: bool,
    #[command(flatten)]
    tls: ListenerTls,
    #[command(flatten)]
    retries: Retries,
    /// After SIGTERM or SIGINT, how long to go on taking requests, while gateways learn that it is leaving
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = duration)]
    linger: Duration,
    /// After that, how long open requests get to finish
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    grace: Duration,
}

/// The coordinator reports ten times a second. This lets the counts of the last requests out.
const LAST_REPORT: Duration = Duration::from_millis(250);

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = StopSignals::catch()?;
    raise_file_limit();
    let defaults = args.retries.config_defaults();
    let (file, config) =
        Watched::open_if_given(args.config.as_deref(), |text| plugin_config::parse(text, &defaults))?;
    let tls = if args.plain { None } else { Some(args.tls.acceptor()?) };
    let picker = Picker::new(&args.name, config);
    for service in &args.service {
        picker.add_service(service);
    }
    let listener = bind(args.listen, "--listen").await?;
    if let Some(address) = args.health {
        tokio::spawn(podpick_extproc::serve_health(picker.clone(), bind(address, "--health").await?));
    }
    tracing::info!("ext_proc on {}", listener.local_addr()?);

    let controller = Controller { address: args.controller.to_string(), token: read_token(None)? };
    let serving = async {
        podpick_extproc::serve(picker.clone(), listener, tls).await;
        sleep(LAST_REPORT).await;
    };
    let stopping = async {
        signals.next().await;
        tracing::info!("finishing open requests. Signal again to stop now");
        let leave = async {
            picker.set_stage(Stage::Leaving);
            sleep(args.linger).await;
            picker.set_stage(Stage::Draining);
            sleep(args.grace).await;
            tracing::warn!("--grace is over, so the open requests are cut");
        };
        tokio::select! {
            () = leave => {}
            () = signals.next() => {}
        }
    };
    tokio::select! {
        () = serving => Ok(()),
        () = stopping => Ok(()),
        never = controller.link(&picker) => match never {},
        never = follow_config(&picker, file, &defaults) => match never {},
    }
}

async fn follow_config(picker: &Picker, file: Option<Watched>, defaults: &Value) -> Infallible {
    let Some(mut file) = file else { return std::future::pending().await };
    loop {
        match file.changed(|text, _| plugin_config::parse(text, defaults)).await {
            Ok(config) => {
                tracing::info!("reloading plugin_config");
                picker.set_config(config);
            }
            Err(error) => picker.refuse_config(&format!("{error:#}")),
        }
    }
}
