//! `make bench-routing`: how well requests are routed, beside the peers.

mod live;
mod overload;
mod replay;
mod rules;
mod summary;
mod trace;

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use clap::ValueEnum;
use podpick_sim::engine::Shape;
use podpick_wire::config::PluginConfig;

use self::replay::Setup;
use self::rules::{Lru, Rule};
use self::summary::{HEADING, Summary, measured};
use self::trace::{BLOCK_TOKENS, Trace};
use crate::contenders::Programs;
use crate::plot::{self, Bar};
use crate::stats::mean_and_margin;

const PODS: usize = 8;
const SHAPE: Shape = Shape { block_tokens: BLOCK_TOKENS, blocks: 900, max_running: 256 };

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Replay,
    Overload,
    Live,
}

#[derive(clap::Args)]
pub struct Args {
    /// A trace in Mooncake's format, and its requests a second for each pod. The first serves the overload and live
    /// parts too [default: generated chats]. Generated agents are always added
    #[arg(long, value_name = "FILE[@RATE]")]
    trace: Vec<String>,
    #[arg(long, value_delimiter = ',', default_value = "replay,overload,live")]
    parts: Vec<Part>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    rules: Vec<Rule>,
    /// Tune on others, and on part of a trace
    #[arg(long, value_delimiter = ',', default_value = "101,102,103,104,105")]
    seeds: Vec<u64>,
    /// The part of each trace to use, from its start
    #[arg(long, default_value_t = 1.0)]
    share: f64,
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
    let mut traces = Vec::new();
    for given in &args.trace {
        let (path, rate) = given.rsplit_once('@').unwrap_or((given, "1.2"));
        traces.push(Trace::load(&PathBuf::from(path), rate.parse()?, args.share)?);
    }
    traces.extend(traces.is_empty().then(|| Trace::chats(args.share)));
    if args.parts.contains(&Part::Replay) {
        let panels: Vec<_> = traces
            .iter()
            .chain([&Trace::agents(args.share)])
            .flat_map(|trace| compare(trace, &args))
            .collect();
        plot::bars("routing-replay", "Mean time to first token, in ms, simulated", &panels)?;
    }
    if args.parts.contains(&Part::Overload) {
        overload::run(
            &traces[0],
            &args.seeds,
            &PluginConfig::parse(args.overload_config.as_bytes()).map_err(anyhow::Error::msg)?,
        );
    }
    if args.parts.contains(&Part::Live) {
        live::run(programs, &traces[0], &args.live).await?;
    }
    Ok(())
}

/// Prints a table, and returns a panel for one gateway and one for four.
fn compare(trace: &Trace, args: &Args) -> [(String, Vec<Bar>); 2] {
    let rules = if args.rules.is_empty() { Rule::value_variants() } else { &args.rules };
    let runs = rules.iter().flat_map(|&rule| [1, 4].map(|gateways| (rule, gateways)));
    let setups = runs.flat_map(|(rule, gateways)| {
        args.seeds.iter().map(move |&seed| Setup::new(trace, rule, gateways, seed))
    });
    let setups: Vec<_> = setups
        .map(|setup| Setup { slow_half: args.slow_half, streams: !args.no_streaming, ..setup })
        .collect();
    let summaries = in_parallel(&setups, |setup| Summary::of(measured(&replay::run(setup))));

    let (name, rate, seeds) = (&trace.name, trace.rate, args.seeds.len());
    println!(
        "\nSimulated: {name} at {rate} requests/s/pod, in ms, means of {seeds} seeds. One pooled cache would hit {:.1}%.\n",
        pooled_hits(trace)
    );
    println!("| Rule | One gateway: {HEADING} | Four: {HEADING} |\n|---|---|---|---|---|---|---|");
    let mut panels =
        ["one gateway", "four gateways"].map(|gateways| (format!("{name}, {gateways}"), Vec::new()));
    for (rule, summaries) in rules.iter().zip(summaries.chunks(2 * seeds)) {
        let name = rule.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        println!(
            "| {name} | {} | {} |",
            Summary::mean_of(&summaries[..seeds]).cells(),
            Summary::mean_of(&summaries[seeds..]).cells()
        );
        for ((_, bars), summaries) in panels.iter_mut().zip(summaries.chunks(seeds)) {
            let (value, margin) =
                mean_and_margin(&summaries.iter().map(|summary| summary.mean).collect::<Vec<_>>());
            bars.push(Bar { name: name.clone(), value, margin, is_ours: *rule == Rule::Podpick });
        }
    }
    panels
}

/// The hit rate of one cache as large as all the pods' together.
fn pooled_hits(trace: &Trace) -> f64 {
    let mut cache = Lru::default();
    let hit = |request: &trace::Request| {
        let (blocks, tokens) = (request.blocks(), request.input_length);
        let cached = cache.matched(&blocks) * BLOCK_TOKENS;
        cache.insert(&blocks, PODS * SHAPE.blocks);
        (cached, tokens)
    };
    let hits: Vec<_> = trace.requests.iter().map(hit).collect();
    let (cached, tokens) = measured(&hits).iter().fold((0, 0), |sum, hit| (sum.0 + hit.0, sum.1 + hit.1));
    100.0 * cached as f64 / tokens as f64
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
