//! The command line.

use std::ffi::OsString;
use std::net::{SocketAddr, ToSocketAddrs};

use clap::{Parser, Subcommand};

use crate::{commands, controller, render, run};

pub const DEFAULT_LISTEN: &str = "127.0.0.1:8080";
pub const DEFAULT_ADMIN: &str = "127.0.0.1:9090";
pub const DEFAULT_GRPC: &str = "127.0.0.1:9002";

/// Picks the model-server pod for each LLM request, inside Envoy.
#[derive(Parser)]
#[command(name = "podpick", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the controller and an Envoy that routes by it
    Run(run::Args),
    /// Run the controller alone, for Envoys that you start
    Controller(controller::Args),
    /// Print configuration for a proxy
    #[command(subcommand)]
    Render(render::What),
    /// Show the pools, pods and gateways of a running controller
    Status(commands::status::Args),
    /// Wait until every gateway holds a version of the pool state
    Wait(commands::versions::WaitArgs),
    /// Send the pool state again to gateways that are behind
    Resync(commands::versions::ResyncArgs),
    /// Show how the pods rank for a request body, and why. It changes nothing
    Explain(commands::explain::Args),
    /// Validate pools files, plugin_config and engine mappings
    Check(commands::check::Args),
    /// Turn the EPP's EndpointPickerConfig into plugin_config
    Import(commands::import::Args),
    /// Become COMMAND, and end when PARENT does
    #[command(hide = true)]
    Tethered {
        parent: i32,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

/// An address to listen on: `ip:port`, `host:port`, `:port` for every interface, or a port on loopback.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let full = match text.strip_prefix(':') {
        Some(port) => format!("0.0.0.0:{port}"),
        None if text.parse::<u16>().is_ok() => format!("127.0.0.1:{text}"),
        None => text.to_owned(),
    };
    let addresses = full.to_socket_addrs().map_err(|error| format!("expected IP:PORT ({error})"))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "the name has no address".to_owned())
}
