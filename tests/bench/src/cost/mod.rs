//! What a picker adds to each request, measured against bare Envoy in interleaved rounds.

pub mod instructions;
pub mod load;
pub mod parts;

use anyhow::Context;
use nix::sys::signal::Signal;
use podpick_harness::pods_with;
use podpick_harness::process::send_signal;
use podpick_measure::stats::{mean_and_margin, quantile};
use podpick_sim::Options;

use self::load::{CASES, Case, Pace, Round};
use crate::contenders::{Contender, Kind, Programs};
use crate::plot::{self, Bar};

const PODS: usize = 8;

#[derive(clap::Parser)]
pub struct Args {
    /// Rounds for each contender and case
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u8).range(2..))]
    rounds: u8,
    /// Only the cases whose name contains this
    #[arg(long, default_value = "")]
    case: String,
    /// The loads to measure at
    #[arg(long, value_delimiter = ',', default_value = "busy")]
    pace: Vec<Pace>,
    /// What to compare with bare Envoy
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "wasm,wasm-holding,wasm-floor,native,native-holding,native-floor,picker,ext-proc,epp,smg,vllm-router"
    )]
    contenders: Vec<Kind>,
    /// Worker threads for each Envoy
    #[arg(long, default_value_t = 2)]
    workers: usize,
}

pub async fn run(programs: &Programs, args: Args) -> anyhow::Result<()> {
    let pods = pods_with(PODS, Options { hollow: true, ..Options::default() });
    let mut contenders = Vec::new();
    for kind in [Kind::Bare].into_iter().chain(programs.available(&args.contenders)) {
        contenders.push(Contender::start(kind, programs, &pods, 1, args.workers).await?);
    }
    for &pace in &args.pace {
        compare(&contenders, &args, pace).await?;
    }
    futures::future::try_join_all(contenders.iter().map(Contender::check_active)).await.map(drop)
}

/// Returns the rounds of each case and contender.
pub async fn interleave(
    contenders: &[Contender],
    cases: &[&Case],
    pace: Pace,
    rounds: u8,
) -> anyhow::Result<Vec<Vec<Vec<Round>>>> {
    let progress = podpick_replay::progress((usize::from(rounds) + 1) * cases.len() * contenders.len());
    let mut results: Vec<Vec<Vec<Round>>> =
        cases.iter().map(|_| contenders.iter().map(|_| Vec::new()).collect()).collect();
    // The EPP's scraping would take a good part of the machine from the others, so it sleeps between its turns.
    let signal_epp = |contender: &Contender, signal| {
        contender
            .pids()
            .into_iter()
            .skip(1)
            .filter(|_| matches!(contender.kind, Kind::Epp | Kind::EppGuide))
            .for_each(|pid| send_signal(pid, signal));
    };
    for contender in contenders {
        signal_epp(contender, Signal::SIGSTOP);
    }
    // The first round warms V8 and the connections up, and fills the prefix index.
    for round in 0..=usize::from(rounds) {
        for (case, results) in cases.iter().zip(&mut results) {
            for index in (0..contenders.len()).map(|turn| (turn + round) % contenders.len()) {
                let contender = &contenders[index];
                progress.set_message(format!("{}, {}", case.name, contender.kind.name()));
                signal_epp(contender, Signal::SIGCONT);
                let measured = load::measure(contender, case, pace).await.context(contender.kind.name())?;
                signal_epp(contender, Signal::SIGSTOP);
                results[index].extend((round > 0).then_some(measured));
                progress.inc(1);
            }
        }
    }
    for contender in contenders {
        signal_epp(contender, Signal::SIGCONT);
    }
    progress.finish_and_clear();
    Ok(results)
}

/// The CPU that `rounds` took beyond the same rounds of `bare`, and its margin.
pub fn added(rounds: &[Round], bare: &[Round]) -> (f64, f64) {
    mean_and_margin(&rounds.iter().zip(bare).map(|(round, bare)| round.cpu - bare.cpu).collect::<Vec<_>>())
}

async fn compare(contenders: &[Contender], args: &Args, pace: Pace) -> anyhow::Result<()> {
    let cases: Vec<_> = CASES.iter().filter(|case| case.name.contains(&args.case)).collect();
    let results = interleave(contenders, &cases, pace, args.rounds).await?;

    let load = if pace == Pace::Busy { "busy" } else { "light" };
    println!(
        "\nMicroseconds for each request, {load}, with simulated pods. CPU is the mean of {} rounds, ± its 95% interval.\n",
        args.rounds
    );
    println!(
        "| Case | Contender | CPU in all | CPU added | Of ext_proc's | Latency added, p50 / p99 |\n|---|---|---|---|---|---|"
    );
    let panels: Vec<_> = cases
        .iter()
        .zip(&results)
        .map(|(case, results)| (case.name.to_owned(), report(case, contenders, results)))
        .collect();
    plot::bars(&format!("cost-{load}"), "CPU for each request, in µs, of all processes", &panels)
}

/// Prints a row for each contender, and returns its bar.
fn report(case: &Case, contenders: &[Contender], results: &[Vec<Round>]) -> Vec<Bar> {
    let bare = &results[0];
    let latency = |rounds: &[Round], share| {
        quantile(&rounds.iter().flat_map(|round| round.latencies.clone()).collect::<Vec<_>>(), share)
    };
    let ext_proc = contenders
        .iter()
        .position(|contender| contender.kind == Kind::ExtProc)
        .map(|index| added(&results[index], bare).0);
    let row = |(contender, rounds): (&Contender, &Vec<Round>)| {
        let (name, (value, margin)) = (
            contender.kind.name(),
            mean_and_margin(&rounds.iter().map(|round| round.cpu).collect::<Vec<_>>()),
        );
        let ((more, spread), [p50, p99]) =
            (added(rounds, bare), [0.5, 0.99].map(|share| latency(rounds, share) - latency(bare, share)));
        let is_ours = contender.kind.is_ours();
        let ratio = ext_proc.filter(|_| contender.kind.is_in_envoy() || is_ours).map(|theirs| {
            if more > spread { format!("1/{:.1}", theirs / more) } else { "within noise".to_owned() }
        });
        match contender.kind {
            Kind::Bare => println!("| {} | {name} | {value:.0} | | | |", case.name),
            _ => println!(
                "| | {name} | {value:.0} | {more:+.0} ± {spread:.0} | {} | {p50:+.0} / {p99:+.0} |",
                ratio.unwrap_or_default()
            ),
        }
        Bar { name: name.to_owned(), value, margin, is_ours }
    };
    contenders.iter().zip(results).map(row).collect()
}
