//! What a picker adds to each request, measured against bare Envoy in interleaved rounds.

mod contenders;
pub mod ext_proc;
mod load;

use std::path::Path;

use podpick_harness::pods_with;
use podpick_sim::Options;

use self::contenders::Contenders;
use self::load::{CASES, Case, Pace, Round};
use crate::stats::{mean_and_margin, quantile};

const PODS: usize = 8;

#[derive(clap::Parser)]
pub struct Args {
    /// Rounds for each contender and case
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u8).range(2..))]
    rounds: u8,
    /// Only the cases whose name contains this
    #[arg(long, default_value = "")]
    case: String,
    /// The loads to measure at
    #[arg(long, value_delimiter = ',', default_value = "busy,light")]
    pace: Vec<Pace>,
}

pub async fn run(podpick: &Path, args: Args) -> anyhow::Result<()> {
    let pods = pods_with(PODS, Options { hollow: true, ..Options::default() });
    let contenders = Contenders::start(podpick, &pods).await?;
    for &pace in &args.pace {
        compare(&contenders, &args, pace).await?;
    }
    contenders.check_picks().await
}

async fn compare(contenders: &Contenders, args: &Args, pace: Pace) -> anyhow::Result<()> {
    let cases: Vec<_> = CASES.iter().filter(|case| case.name.contains(&args.case)).collect();
    let progress = crate::progress((usize::from(args.rounds) + 1) * cases.len() * contenders.list.len());
    let mut results: Vec<[Vec<Round>; 3]> = cases.iter().map(|_| Default::default()).collect();
    // The first round warms V8 and the connections up, and fills the prefix index.
    for round in 0..=usize::from(args.rounds) {
        for (case, results) in cases.iter().zip(&mut results) {
            for turn in 0..contenders.list.len() {
                let index = (turn + round) % contenders.list.len();
                let contender = &contenders.list[index];
                progress.set_message(format!("{}, {}", case.name, contender.name));
                let measured = load::measure(contender, case, pace).await?;
                results[index].extend((round > 0).then_some(measured));
                progress.inc(1);
            }
        }
    }
    progress.finish_and_clear();

    let load = if pace == Pace::Busy { "busy" } else { "at light load" };
    println!(
        "\nAdded to bare Envoy, {load}, with simulated pods. CPU is the mean of {} rounds, ± its 95% interval.\n",
        args.rounds
    );
    println!(
        "| Case | Bare Envoy CPU | podpick CPU | ext_proc CPU | Ratio | Target | podpick p50 / p99 | ext_proc p50 / p99 |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    cases.iter().zip(&results).for_each(|(case, results)| println!("{}", row(case, results)));
    Ok(())
}

fn row(case: &Case, [bare, podpick, ext_proc]: &[Vec<Round>; 3]) -> String {
    let added_cpu = |rounds: &[Round]| {
        mean_and_margin(
            &rounds.iter().zip(bare).map(|(round, bare)| round.cpu - bare.cpu).collect::<Vec<_>>(),
        )
    };
    let latency = |rounds: &[Round], share| {
        quantile(&rounds.iter().flat_map(|round| round.latencies.clone()).collect::<Vec<_>>(), share)
    };
    let added_latency = |rounds: &[Round]| {
        let [p50, p99] = [0.5, 0.99].map(|share| latency(rounds, share) - latency(bare, share));
        format!("{p50:+.0} / {p99:+.0} µs")
    };
    let (ours, theirs) = (added_cpu(podpick), added_cpu(ext_proc));
    let ratio = theirs.0 / ours.0;
    let verdict =
        |target: f64| format!("1/{target}, {}", if ours.0 * target <= theirs.0 { "met" } else { "missed" });
    let cells = [
        case.name.to_owned(),
        format!("{:.0} µs", mean_and_margin(&bare.iter().map(|round| round.cpu).collect::<Vec<_>>()).0),
        format!("{:+.0} ± {:.0} µs", ours.0, ours.1),
        format!("{:+.0} ± {:.0} µs", theirs.0, theirs.1),
        format!("1/{ratio:.1}"),
        case.target.map_or("none".to_owned(), verdict),
        added_latency(podpick),
        added_latency(ext_proc),
    ];
    format!("| {} |", cells.join(" | "))
}
