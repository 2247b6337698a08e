//! `make bench`, `make bench-routing` and `make race`. Everything runs for a bounded time, in a network namespace of
//! its own. Only the race has real servers. Linux only.

mod contenders;
mod cost;
mod growth;
mod plot;
mod race;
mod routing;
mod scale;
mod startup;

use std::net::SocketAddr;

use clap::{Parser, Subcommand};
use podpick_harness::empty_ext_proc::{self, Callers};

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    programs: contenders::Programs,
    /// The benchmark to run [default: cost, growth and scale]
    #[command(subcommand)]
    only: Option<Only>,
}

#[derive(Subcommand)]
enum Only {
    /// CPU and latency added to each request
    Cost(cost::Args),
    /// The instructions added to each request. It needs valgrind
    Instructions,
    /// The instructions that each part of Envoy's configuration takes. It needs valgrind
    Parts,
    /// How the cost grows with pods, workers and body size
    Growth,
    /// The controller with 100 and 1,000 pods
    Scale(scale::Args),
    /// The time from the start of `podpick run` to its first answer
    Startup,
    /// How well requests are routed
    Routing(routing::Args),
    /// podpick against the real peers, in front of real servers
    Race(race::Args),
    #[command(hide = true)]
    ExtProc { listen: SocketAddr },
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    podpick_harness::netns::enter()?;
    // One thread, to leave the other core to what is measured.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run(args))
}

async fn run(Args { programs, only }: Args) -> anyhow::Result<()> {
    let podpick = || std::fs::canonicalize(&programs.podpick);
    match only {
        Some(Only::ExtProc { listen }) => empty_ext_proc::serve(listen, Callers::PlainEnvoy).await,
        Some(Only::Cost(options)) => cost::run(&programs, options).await,
        Some(Only::Instructions) => cost::instructions::run(&programs).await,
        Some(Only::Parts) => cost::parts::run(&programs).await,
        Some(Only::Growth) => growth::run(&programs).await,
        Some(Only::Scale(options)) => scale::run(&podpick()?, options).await,
        Some(Only::Routing(options)) => routing::run(options),
        Some(Only::Race(options)) => race::run(&programs, options).await,
        Some(Only::Startup) => startup::run(&podpick()?).await,
        None => {
            cost::run(&programs, cost::Args::parse_from(["cost"])).await?;
            growth::run(&programs).await?;
            scale::run(&podpick()?, scale::Args::parse_from(["scale"])).await
        }
    }
}
