//! llm-d's shared-prefix ladder on simulated pods, beside the figures that it has published from real GPUs.

use fastrand::Rng;
use podpick_core::request::prompt::mix;
use podpick_measure::stats::quantile;
use podpick_measure::trace::Request;
use podpick_replay::replay::{Replay, START};
use podpick_replay::rules::Rule;
use podpick_replay::setup::Setup;
use podpick_replay::summary::Class;
use podpick_replay::trace::{BYTES_PER_TOKEN, call_of};
use podpick_sim::engine::Shape;
use podpick_sim::timing::Timing;

/// Both parts of a prompt are whole blocks of this size. Each answer wastes half a block, so larger ones would shrink the cache.
const BLOCK_TOKENS: usize = 48;
/// Two H100s have room for about 307,000 tokens beside Qwen3-32B.
const SHAPE: Shape = Shape {
    block_tokens: BLOCK_TOKENS,
    blocks: 307_200 / BLOCK_TOKENS,
    timing: Timing::QWEN_32B,
    ..Shape::DEFAULT
};
const GROUPS: u64 = 150;
const PROMPTS_PER_GROUP: u64 = 5;
const SHARED_TOKENS: usize = 6000;
const OWN_TOKENS: usize = 1200;
const OUTPUT_TOKENS: usize = 1000;
const SECONDS_BETWEEN_STAGES: f64 = 30.0;
/// Requests a second, and seconds. The first is the warm-up.
#[rustfmt::skip]
const STAGES: [(u32, u32); 17] = [
    (15, 50), (3, 20), (10, 20), (15, 20), (20, 38), (22, 34), (25, 30), (30, 25), (35, 21),
    (40, 38), (43, 36), (46, 33), (49, 30), (52, 29), (55, 27), (57, 26), (60, 25),
];
/// A stage's place, and its published figures for round robin and for llm-d's precise router, at 7e1d5783.
const PUBLISHED: [(usize, [Stage; 2]); 4] = [
    (1, [Stage(1442.0, 0.49), Stage(2035.0, 0.12)]),
    (3, [Stage(4476.0, 0.54), Stage(7132.0, 0.12)]),
    (7, [Stage(5931.0, 6.23), Stage(12_292.0, 0.15)]),
    (16, [Stage(6589.0, 54.6), Stage(14_545.0, 0.19)]),
];

/// Output tokens a second, and the median seconds to the first token.
#[derive(Clone, Copy)]
struct Stage(f64, f64);

pub fn run(seeds: &[u64]) {
    let base = Setup { shape: SHAPE, ..Setup::default() };
    let setups = [base.single(Rule::RoundRobin), base.single(Rule::LlmdPrecise), base];
    let [round_robin, precise, podpick] = setups.map(|setup| {
        let runs = podpick_replay::in_parallel(seeds, |&seed| climb(&setup.with_seed(seed)));
        let mean =
            |figure: &dyn Fn(&Vec<Stage>) -> f64| runs.iter().map(figure).sum::<f64>() / runs.len() as f64;
        Vec::from_iter((0..STAGES.len()).map(|at| Stage(mean(&|run| run[at].0), mean(&|run| run[at].1))))
    });
    println!("\nllm-d's ladder: output tokens a second / median seconds to the first token.\n");
    println!(
        "| Requests/s | Round robin, published | simulated | Precise, published | simulated | podpick, simulated |"
    );
    println!("|---|---|---|---|---|---|");
    for (at, published) in PUBLISHED {
        let stages = [published[0], round_robin[at], published[1], precise[at], podpick[at]];
        let cells = stages.map(|Stage(tokens, seconds)| format!("{tokens:.0} / {seconds:.2}"));
        println!("| {} | {} |", STAGES[at].0, cells.join(" | "));
    }
    let [round_robin, precise, podpick] =
        [round_robin, precise, podpick].map(|stages| stages.iter().map(|stage| stage.0).fold(0.0, f64::max));
    println!(
        "\nSimulated peaks: {round_robin:.0} for round robin, {precise:.0} for precise and {podpick:.0} for podpick."
    );
}

/// Each stage starts once all requests of the one before have ended. The prompts come round in one shuffled order.
fn climb(setup: &Setup) -> Vec<Stage> {
    let (mut replay, rng) = (Replay::new(setup), &mut Rng::with_seed(setup.seed));
    let mut calls: Vec<_> = (0..GROUPS * PROMPTS_PER_GROUP)
        .map(|number| call_of(&request(number), BLOCK_TOKENS, BYTES_PER_TOKEN))
        .collect();
    rng.shuffle(&mut calls);
    let (mut start, mut stages) = (START, Vec::new());
    for (rate, seconds) in STAGES {
        let (first, mut at) = (replay.outcomes.len(), start);
        for call in calls.iter().cycle().skip(first).take((rate * seconds) as usize) {
            at -= (1.0 - rng.f64()).ln() / f64::from(rate);
            replay.submit(at, call.clone(), Class::default());
        }
        while replay.next_end().is_some() {}
        let outcomes = &replay.outcomes[first..];
        let tokens = (outcomes.len() * OUTPUT_TOKENS) as f64;
        let waits: Vec<_> = outcomes.iter().filter_map(|one| Some(one.first_token? - one.arrival)).collect();
        stages.push(Stage(tokens / (replay.now() - start), quantile(&waits, 0.5)));
        start = replay.now() + SECONDS_BETWEEN_STAGES;
    }
    stages
}

fn request(number: u64) -> Request {
    let shared = (0..SHARED_TOKENS / BLOCK_TOKENS).map(|_| number / PROMPTS_PER_GROUP);
    let own = (0..OWN_TOKENS / BLOCK_TOKENS).map(|_| mix(1, number));
    let hash_ids = shared.chain(own).collect();
    Request {
        timestamp: 0.0,
        input_length: SHARED_TOKENS + OWN_TOKENS,
        output_length: OUTPUT_TOKENS,
        hash_ids,
    }
}
