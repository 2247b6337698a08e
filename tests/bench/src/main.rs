//! `make bench`. Everything runs on loopback against simulated pods, for a bounded time. Linux only.

mod cost;
mod scale;
mod stats;

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Parser, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};

#[derive(Parser)]
struct Args {
    /// A release build of podpick
    #[arg(long, default_value = "target/release/podpick")]
    podpick: PathBuf,
    /// The benchmark to run [default: all]
    #[command(subcommand)]
    only: Option<Only>,
}

#[derive(Subcommand)]
enum Only {
    /// CPU and latency added to each request
    Cost(cost::Args),
    /// The controller with 100 and 1,000 pods
    Scale(scale::Args),
    #[command(hide = true)]
    ExtProc { listen: SocketAddr },
}

// One thread, to leave the other core to what is measured.
#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let podpick = || std::fs::canonicalize(&args.podpick);
    match args.only {
        Some(Only::ExtProc { listen }) => cost::ext_proc::serve(listen).await,
        Some(Only::Cost(options)) => cost::run(&podpick()?, options).await,
        Some(Only::Scale(options)) => scale::run(&podpick()?, options).await,
        None => {
            cost::run(&podpick()?, cost::Args::parse_from(["cost"])).await?;
            scale::run(&podpick()?, scale::Args::parse_from(["scale"])).await
        }
    }
}

fn progress(steps: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{bar:30} {pos}/{len} {eta} {msg}").expect("the template is valid");
    ProgressBar::new(steps as u64).with_style(style)
}
