//! `make chaos` and `make soak`. Everything runs against simulated pods, for a bounded time, in a network namespace
//! of its own. Linux only.

mod faults;
mod load;
mod meddler;
mod rig;
mod soak;
mod verdict;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
struct Args {
    /// A build of podpick
    #[arg(long, default_value = "target/release/podpick")]
    podpick: PathBuf,
    /// The builds of the filter to try
    #[arg(long, value_delimiter = ',', default_value = "wasm,native")]
    modules: Vec<String>,
    /// The target folder in which the modules were built with the feature `faults`
    #[arg(long, default_value = "target/faulty")]
    faulty: PathBuf,
    /// Chooses the victims, the pauses and the requests
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Only one fault of each kind
    #[arg(long)]
    short: bool,
    /// Only the faults whose name contains this
    #[arg(long, default_value = "")]
    only: String,
    /// In place of the faults, send this many requests under churn and reloads, and watch the memory
    #[arg(long, value_name = "REQUESTS")]
    soak: Option<u64>,
}

fn main() -> anyhow::Result<()> {
    let mut args = Args::parse();
    podpick_harness::netns::enter()?;
    args.podpick = args.podpick.canonicalize()?;
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?.block_on(async {
        match args.soak {
            Some(requests) => soak::run(&args, requests).await,
            None => verdict::run(&args).await,
        }
    })
}
