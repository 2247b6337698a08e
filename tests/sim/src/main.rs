//! Simulated pods as a program, to try podpick without a GPU.

use std::net::SocketAddr;

use clap::Parser;
use podpick_sim::{Options, Pod};

/// Runs simulated model servers until it is stopped.
#[derive(Parser)]
struct Args {
    /// One pod listens on each
    #[arg(required = true)]
    listen: Vec<SocketAddr>,
    /// Real seconds to a simulated one; 0 for no delays
    #[arg(long, default_value_t = 1.0)]
    time_scale: f64,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let start = |&listen| Pod::start(Options { listen, time_scale: args.time_scale, ..Options::default() });
    let pods = args.listen.iter().map(start).collect::<Result<Vec<_>, _>>()?;
    for pod in &pods {
        println!("simulated pod on {}", pod.address());
    }
    Ok(tokio::signal::ctrl_c().await?)
}
