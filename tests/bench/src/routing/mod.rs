//! `make bench-routing`: how well requests are routed, beside the peers.

mod agents;
mod compare;
mod ladder;
mod open_loop;
mod overload;

use std::path::Path;

use clap::ValueEnum;
use podpick_replay::rules::Rule;
use podpick_replay::setup::{PODS, PodSetup, Setup};
use podpick_replay::trace::{Half, Trace};
use podpick_wire::config::PluginConfig;

use self::compare::Comparison;
use self::open_loop::OpenLoop;

/// The pool that has data-parallel ranks.
const PORTS: usize = 2;
const RANKS: usize = 8;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Every rule on each workload
    Replay,
    /// Other speeds of engine, and other sizes of token
    Engines,
    /// A host tier, and data-parallel ranks
    Caches,
    /// llm-d's published benchmark
    Ladder,
    /// Agents in a closed loop, with and without session admission
    Agents,
    Overload,
}

#[derive(clap::Args)]
pub struct Args {
    /// A trace in Mooncake's format, and its requests a second for each pod. The first serves the overload
    /// part too [default: generated chats]. Generated agents and long outputs are always added
    #[arg(long, value_name = "FILE[@RATE]")]
    trace: Vec<String>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    parts: Vec<Part>,
    /// The peers [default: all]
    #[arg(long, value_delimiter = ',')]
    rules: Vec<Rule>,
    /// Tune on others, and with --half tuning
    #[arg(long, value_delimiter = ',', default_value = "101,102,103,104,105")]
    seeds: Vec<u64>,
    /// The part of each trace to use
    #[arg(long, default_value = "held-out")]
    half: Half,
    /// Make half of the pods this many times slower
    #[arg(long, default_value_t = 1.0)]
    slow_half: f64,
    /// Let podpick see no first token, as with requests that do not stream
    #[arg(long)]
    no_streaming: bool,
    /// plugin_config for the overload case
    #[arg(long, default_value = r#"{"flowControl": {}}"#)]
    overload_config: String,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let traces = workloads(&args, PODS)?;
    let mut pods = vec![PodSetup::default(); PODS];
    pods[..PODS / 2].fill(PodSetup { slowness: args.slow_half, ..PodSetup::default() });
    let comparison = Comparison {
        podpick: Setup { pods, streams: !args.no_streaming, ..Setup::default() },
        peers: Rule::peers().filter(|rule| args.rules.is_empty() || args.rules.contains(rule)).collect(),
        seeds: &args.seeds,
    };
    println!("Simulated figures are means of {} seeds, some ± their 95% interval.", args.seeds.len());
    for part in if args.parts.is_empty() { Part::value_variants() } else { &args.parts } {
        match part {
            Part::Replay => comparison.by_rule(&traces)?,
            Part::Engines => comparison.by_engine(&traces),
            Part::Caches => comparison.by_cache(&traces, &workloads(&args, PORTS * RANKS)?, PORTS, RANKS),
            Part::Ladder => ladder::run(&args.seeds),
            Part::Agents => agents::run(&comparison),
            Part::Overload => {
                let config =
                    PluginConfig::parse(args.overload_config.as_bytes()).map_err(anyhow::Error::msg)?;
                overload::run(&traces[0], &args.seeds, &config);
            }
        }
    }
    Ok(())
}

fn workloads(args: &Args, engines: usize) -> anyhow::Result<Vec<Trace>> {
    let mut traces = Vec::new();
    for given in &args.trace {
        let (path, rate) = given.rsplit_once('@').unwrap_or((given, "1.2"));
        traces.push(Trace::load(Path::new(path), rate.parse()?, args.half)?);
    }
    if traces.is_empty() {
        traces.push(OpenLoop::CHATS.trace(args.half, engines));
    }
    traces.extend([OpenLoop::AGENTS, OpenLoop::LONG_OUTPUTS].map(|kind| kind.trace(args.half, engines)));
    Ok(traces)
}
