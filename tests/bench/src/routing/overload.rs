//! Flow control at twice the pool's capacity, in virtual time.

use fastrand::Rng;
use podpick_replay::replay;
use podpick_replay::setup::Setup;
use podpick_replay::summary::{Class, Outcome, Summary, measured};
use podpick_replay::trace::Trace;
use podpick_wire::config::PluginConfig;

const HIGH: Class = Class { priority: 1, tenant: None };
const HEAVY: u64 = 100;
const LIGHT_TENANTS: u64 = 10;

/// 30% has high priority. Of the rest, one tenant sends half, and ten others a tenth as much each: still more
/// than their share, so all of them are backlogged.
fn classify(rng: &mut Rng) -> Option<Class> {
    let (class, tenant) = (rng.u32(..100), rng.u64(1..=LIGHT_TENANTS));
    Some(if class < 30 {
        HIGH
    } else {
        Class { priority: 0, tenant: Some(if class < 65 { HEAVY } else { tenant }) }
    })
}

/// The tokens and requests a second that `wanted` got while requests were arriving, after warm-up.
fn throughput(outcomes: &[Outcome], wanted: impl Fn(&Outcome) -> bool) -> (f64, f64) {
    let window = measured(outcomes)[0].arrival..outcomes[outcomes.len() - 1].arrival;
    let served = outcomes
        .iter()
        .filter(|outcome| wanted(outcome) && outcome.first_token.is_some_and(|at| window.contains(&at)));
    let (tokens, requests) = served.fold((0, 0), |(tokens, requests), outcome| {
        (tokens + outcome.prompt_tokens + outcome.output_tokens, requests + 1)
    });
    (tokens as f64 / (window.end - window.start), f64::from(requests) / (window.end - window.start))
}

pub fn run(trace: &Trace, seeds: &[u64], config: &PluginConfig) {
    let rows = podpick_replay::in_parallel(seeds, |&seed| {
        let plain = Setup { gateways: 1, seed, ..Setup::default() };
        // The peak is the best that the pool does at any of these rates, with nothing held back from it.
        let at = |factor: f64| {
            throughput(
                &replay::run(&plain, trace, trace.rate * plain.engines() as f64 * factor, |_| {
                    Some(Class::default())
                }),
                |_| true,
            )
        };
        let (peak, capacity) = [1.25, 1.5, 1.75, 2.0, 3.0]
            .map(at)
            .into_iter()
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .unwrap_or_default();
        let rate = 2.0 * capacity;
        let high = |outcomes: &[Outcome]| {
            Summary::of(measured(outcomes).iter().filter(|outcome| outcome.class == HIGH)).p90
        };
        let alone = replay::run(&plain, trace, rate, |rng| classify(rng).filter(|&class| class == HIGH));
        let unmanaged = replay::run(&plain, trace, rate, classify);
        let managed = replay::run(&Setup { config: config.clone(), ..plain }, trace, rate, classify);
        let tenant = |tenant| throughput(&managed, |outcome| outcome.class.tenant == Some(tenant)).0;
        let least = (1..=LIGHT_TENANTS).map(tenant).fold(f64::MAX, f64::min);
        [
            capacity,
            high(&alone),
            high(&unmanaged),
            high(&managed),
            100.0 * throughput(&managed, |_| true).0 / peak,
            tenant(HEAVY) / least,
        ]
    });
    let [capacity, alone, unmanaged, managed, share, unfairness] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column]).sum::<f64>() / rows.len() as f64);
    println!(
        "\nSimulated: {} at twice the pool's capacity of {capacity:.1} requests/s, 30% of it high priority.\n",
        trace.name
    );
    println!("| Figure | With flow control |\n|---|---|");
    println!(
        "| High-priority p90 time to first token | {managed:.0} ms, {:.2} times the {alone:.0} ms it gets alone ({unmanaged:.0} ms without flow control) |",
        managed / alone
    );
    println!("| Token throughput | {share:.1}% of the pool's peak |");
    println!(
        "| Tokens of the tenant that sends ten times as much | {unfairness:.2} times those of the light tenant that got least |"
    );
}
