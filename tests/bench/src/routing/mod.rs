//! `make bench-routing`: how well requests are routed, beside the peers.

mod agents;
mod compare;
mod gateways;
mod generated;
mod ladder;
mod live;
mod overload;
mod replay;
mod rules;
mod setup;
mod summary;
mod trace;

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use clap::ValueEnum;
use podpick_sim::engine::Shape;
use podpick_wire::config::PluginConfig;

use self::compare::Comparison;
use self::generated::{AGENTS, CHATS, LONG_OUTPUTS};
use self::rules::Rule;
use self::setup::Setup;
use self::trace::{BLOCK_TOKENS, Half, Trace};
use crate::contenders::Programs;

const PODS: usize = 8;
const SHAPE: Shape = Shape { block_tokens: BLOCK_TOKENS, blocks: 900, ..Shape::DEFAULT };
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
    Live,
}

#[derive(clap::Args)]
pub struct Args {
    /// A trace in Mooncake's format, and its requests a second for each pod. The first serves the overload and live
    /// parts too [default: generated chats]. Generated agents and long outputs are always added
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
    #[command(flatten)]
    live: live::Args,
}

pub async fn run(programs: &Programs, args: Args) -> anyhow::Result<()> {
    let traces = workloads(&args, PODS)?;
    let comparison = Comparison {
        podpick: Setup { slow_half: args.slow_half, streams: !args.no_streaming, ..Setup::default() },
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
            Part::Live => live::run(programs, &traces[0], &args.live).await?,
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
        traces.push(CHATS.trace(args.half, engines));
    }
    traces.extend([AGENTS, LONG_OUTPUTS].map(|kind| kind.trace(args.half, engines)));
    Ok(traces)
}

/// Maps `jobs` on all cores, with a progress bar.
fn in_parallel<J: Sync, R: Send>(jobs: &[J], work: impl Fn(&J) -> R + Sync) -> Vec<R> {
    let (next, progress) = (AtomicUsize::new(0), crate::progress(jobs.len()));
    let take_turns = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indexes
            .map_while(|index| Some((index, work(jobs.get(index)?))))
            .inspect(|_| progress.inc(1))
            .collect::<Vec<_>>()
    };
    let mut results: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..std::thread::available_parallelism().map_or(1, usize::from))
            .map(|_| scope.spawn(take_turns))
            .collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("a replay failed")).collect()
    });
    progress.finish_and_clear();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
