//! The `podpick` binary: the controller, and the commands around it.

mod access;
mod acks;
mod admin;
mod cli;
mod commands;
mod controller;
mod document;
mod gateways;
mod grpc;
mod hub;
mod lease;
mod module;
mod net;
mod quota;
mod relay;
mod render;
mod run;
mod scrape;
mod source;
mod traffic;
mod transport;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

use crate::cli::{Cli, Command};

fn main() -> ExitCode {
    let cli = Cli::parse();
    tracing_subscriber::fmt()
        .with_env_filter(
            EnvFilter::try_from_env("PODPICK_LOG").unwrap_or_else(|_| "warn,podpick=info".into()),
        )
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
    match execute(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("podpick: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> anyhow::Result<()> {
    // More threads would only add memory: a hundred pods keep a fraction of one core busy.
    let runtime = || tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let block_on = |task: std::pin::Pin<Box<dyn Future<Output = anyhow::Result<()>>>>| {
        let runtime = runtime()?;
        let result = runtime.block_on(task);
        // A name lookup cannot be cancelled, and is not worth waiting for.
        runtime.shutdown_background();
        result
    };
    match command {
        Command::Run(args) => block_on(Box::pin(run::run(args))),
        Command::Controller(args) => block_on(Box::pin(controller::run(args))),
        Command::Status(args) => block_on(Box::pin(commands::status::run(args))),
        Command::Wait(args) => block_on(Box::pin(commands::versions::wait(args))),
        Command::Resync(args) => block_on(Box::pin(commands::versions::resync(args))),
        Command::Explain(args) => block_on(Box::pin(commands::explain::run(args))),
        Command::Check(args) => commands::check::run(args),
        Command::Import(args) => commands::import::run(args),
        Command::Render(what) => render::print(what),
        Command::Tethered { parent, command } => run::exec_tethered(parent, &command),
    }
}
