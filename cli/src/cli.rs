//! The command line.

use std::ffi::OsString;

use clap::{Parser, Subcommand};

use crate::{commands, render};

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
    Run(commands::run::Args),
    /// Run the controller alone, for Envoys that you start
    Controller(commands::controller::Args),
    /// Serve ext_proc to gateways that call an endpoint picker, for a controller
    Picker(commands::picker::Args),
    /// Print configuration for a proxy
    #[command(subcommand)]
    Render(render::What),
    /// Measure what podpick gains on your servers. It loads them for some minutes
    Compare(commands::compare::Args),
    /// Show the pools, pods and gateways of a running controller
    Status(commands::status::Args),
    /// List the latest requests: whose they were, where they went and why
    Requests(commands::requests::Args),
    /// Make a client key for a team, and add its hash to a pools file
    Key(commands::key::Args),
    /// Have a running `podpick run` replace itself, with no request lost
    Restart(commands::restart::Args),
    /// Wait until every gateway holds a version of the pool state, or until a pod is idle
    Wait(commands::wait::Args),
    /// Send the pool state again to gateways that are behind
    Resync(commands::resync::Args),
    /// Send one request to every pod of a pool, as to flush caches or load an adapter
    Send(commands::send::Args),
    /// Show in which order a request body would get the pods, and why. It changes nothing
    Explain(commands::explain::Args),
    /// Check a cluster's Gateways and their pools, before or after they move to podpick. It changes nothing
    Doctor(commands::doctor::Args),
    /// Validate pools files, plugin_config and engine mappings
    Check(commands::check::Args),
    /// Turn the EPP's config into plugin_config. It fails if podpick would behave differently
    Import(commands::import::Args),
    /// Become COMMAND, and end when PARENT does
    #[command(hide = true)]
    Tethered {
        parent: i32,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Start COMMAND, and leave it running
    #[command(hide = true)]
    Detached {
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}
