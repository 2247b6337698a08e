//! How the cost grows with pods, workers and body size, and where one Router and the relay saturate.

mod relay;
mod router;

use podpick_harness::pods_with;
use podpick_sim::Options;

use crate::contenders::{Contender, Kind, Programs};
use crate::cost::load::{CASES, Case, Pace};
use crate::cost::{added, interleave};

const ROUNDS: u8 = 7;

pub async fn run(programs: &Programs) -> anyhow::Result<()> {
    router::run();
    relay::run(&programs.podpick.canonicalize()?).await?;

    let pods = pods_with(8, Options { hollow: true, ..Options::default() });
    let mut contenders = Vec::new();
    for workers in [2, 16] {
        for kind in [Kind::Bare, Kind::Wasm, Kind::Native] {
            contenders.push(Contender::start(kind, programs, &pods, 1, workers).await?);
        }
    }
    let results = interleave(&contenders, &[&CASES[1]], Pace::Busy, ROUNDS).await?;
    println!("\nMicroseconds of CPU for each request of {}, busy, with simulated pods.\n", CASES[1].name);
    println!("| Workers | Bare Envoy | Added by wasm | Added by native |\n|---|---|---|---|");
    for (workers, rounds) in [2, 16].into_iter().zip(results[0].chunks(3)) {
        println!("| {workers} | {} |", cells(rounds, 1.0));
    }

    let sizes = [1, 4, 16, 32];
    let cases = sizes.map(|mib| Case::upload(mib << 20));
    let results = interleave(&contenders[..3], &cases.each_ref(), Pace::Busy, ROUNDS).await?;
    println!("\nMicroseconds of CPU for each MiB of a body, with simulated pods.\n");
    println!("| Body | Bare Envoy | Added by wasm | Added by native |\n|---|---|---|---|");
    for (mib, rounds) in sizes.into_iter().zip(&results) {
        println!("| {mib} MiB | {} |", cells(rounds, mib as f64));
    }
    Ok(())
}

/// Bare Envoy's CPU, and what each of the others adds to it, for each of `units`.
fn cells(rounds: &[Vec<crate::cost::load::Round>], units: f64) -> String {
    let bare = rounds[0].iter().map(|round| round.cpu).sum::<f64>() / rounds[0].len() as f64;
    let others = rounds[1..].iter().map(|theirs| added(theirs, &rounds[0]));
    others.fold(format!("{:.0}", bare / units), |row, (more, margin)| {
        format!("{row} | {:+.0} ± {:.0}", more / units, margin / units)
    })
}
