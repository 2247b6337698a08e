//! `make search`: looks for situations in which podpick does worse than a plain load balancer.

use anyhow::ensure;
use clap::Parser;
use podpick_replay::in_parallel;
use podpick_replay::search::{ALLOWED_RATIO, Scenario, Verdict, WORST_RATIO, shrink};

/// Of a hundred scenarios, this many may be over the allowed ratio.
const ALLOWED_PERCENT: usize = 1;

#[derive(Parser)]
struct Args {
    /// Scenarios to replay, as the search prints them [default: draw some]
    #[arg(value_parser = |json: &str| serde_json::from_str::<Scenario>(json))]
    scenarios: Vec<Scenario>,
    /// Tune on the seeds below 100000
    #[arg(long, default_value_t = 100_000)]
    first_seed: u64,
    #[arg(long, default_value_t = 1000)]
    count: u64,
    /// How many of the worst losses to shrink
    #[arg(long, default_value_t = 3)]
    shrink: usize,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    if args.scenarios.is_empty() {
        return search(&args);
    }
    for (scenario, verdict) in args.scenarios.iter().zip(in_parallel(&args.scenarios, Verdict::of)) {
        println!("{verdict}\n  '{scenario}'");
    }
    Ok(())
}

fn search(args: &Args) -> anyhow::Result<()> {
    let scenarios: Vec<_> = (args.first_seed..args.first_seed + args.count).map(Scenario::draw).collect();
    let verdicts = in_parallel(&scenarios, Verdict::of);
    let mut losses: Vec<_> =
        verdicts.iter().zip(&scenarios).filter(|(verdict, _)| verdict.is_loss()).collect();
    losses.sort_by(|(a, _), (b, _)| b.has_fault().cmp(&a.has_fault()).then(b.ratio().total_cmp(&a.ratio())));
    for (verdict, scenario) in &losses {
        println!("{verdict}\n  '{scenario}'");
    }
    let shrunk = in_parallel(&losses[..args.shrink.min(losses.len())], |&(first, scenario)| {
        let scenario = shrink(scenario.clone(), |plainer| Verdict::of(plainer).is_like(first));
        (Verdict::of(&scenario), scenario)
    });
    for (verdict, scenario) in shrunk {
        println!("\nShrunk to {verdict}\n  '{scenario}'");
    }

    let over = |ratio| verdicts.iter().filter(|verdict| verdict.ratio() > ratio).count();
    let faults = verdicts.iter().filter(|verdict| verdict.has_fault()).count();
    let [first_token, end] = [0, 1].map(|figure| {
        (verdicts.iter().map(|verdict| verdict.shares()[figure].ln()).sum::<f64>() / verdicts.len() as f64)
            .exp()
    });
    println!(
        "\nOf {} scenarios with simulated pods, {} are over {ALLOWED_RATIO} times the better plain balancer, {} are over \
         {WORST_RATIO}, and {faults} have a fault.",
        verdicts.len(),
        over(ALLOWED_RATIO),
        over(WORST_RATIO)
    );
    println!("The geometric means are {first_token:.3} for the first token, and {end:.3} for the end.");
    let is_met =
        over(ALLOWED_RATIO) * 100 <= verdicts.len() * ALLOWED_PERCENT && over(WORST_RATIO) + faults == 0;
    ensure!(is_met, "podpick has missed its target");
    Ok(())
}
