//! The `podpick` binary: reads the command line, sets up the log, and runs one command.

mod admin_client;
mod cli;
mod commands;
mod flags;
mod output;
mod render;
mod signals;
mod start;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tokio::runtime::Builder;
use tracing_subscriber::EnvFilter;

use crate::cli::{Cli, Command};

/// A target is matched by its start, so this covers all of podpick's crates.
const DEFAULT_LOG: &str = "warn,podpick=info";
/// More threads would only add memory: a hundred pods keep a fraction of one core busy.
const THREADS: usize = 2;

fn main() -> ExitCode {
    let cli = Cli::parse();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("PODPICK_LOG").unwrap_or_else(|_| DEFAULT_LOG.into()))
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
    match command {
        Command::Run(args) => block_on(commands::run::run(args)),
        Command::Controller(args) => block_on(commands::controller::run(args)),
        Command::Picker(args) => block_on_one_thread(commands::picker::run(args)),
        Command::Compare(args) => block_on(commands::compare::run(args)),
        Command::Status(args) => block_on(commands::status::run(args)),
        Command::Requests(args) => block_on(commands::requests::run(args)),
        Command::Key(args) => commands::key::run(args),
        Command::Restart(args) => block_on(commands::restart::run(args)),
        Command::Wait(args) => block_on(commands::wait::run(args)),
        Command::Resync(args) => block_on(commands::resync::run(args)),
        Command::Send(args) => block_on(commands::send::run(args)),
        Command::Explain(args) => block_on(commands::explain::run(args)),
        Command::Doctor(args) => block_on(commands::doctor::run(args)),
        Command::Check(args) => commands::check::run(args),
        Command::Import(args) => block_on(commands::import::run(args)),
        Command::Render(what) => render::print(what, Cli::command()),
        Command::Tethered { parent, command } => {
            podpick_standalone::supervisor::exec_tethered(parent, &command)
        }
        Command::Detached { command } => podpick_standalone::handover::spawn_detached(&command),
    }
}

fn block_on(task: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    finish(Builder::new_multi_thread().worker_threads(THREADS), task)
}

/// Handing each chunk of a stream to another thread would cost more than the work on it.
fn block_on_one_thread(task: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    finish(&mut Builder::new_current_thread(), task)
}

fn finish(builder: &mut Builder, task: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(task);
    // A name lookup cannot be cancelled, and is not worth waiting for.
    runtime.shutdown_background();
    result
}
