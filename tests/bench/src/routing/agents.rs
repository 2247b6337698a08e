//! Coding agents in a closed loop: each turn follows the answer before it after a pause, and a finished session is
//! replaced.

use std::collections::HashMap;
use std::ops::Range;

use fastrand::Rng;
use podpick_measure::generated::AGENTS;
use podpick_measure::stats::{mean_and_margin, quantile};
use podpick_measure::trace::{BLOCK_TOKENS, Request};
use podpick_replay::in_parallel;
use podpick_replay::replay::{Replay, START};
use podpick_replay::setup::Setup;
use podpick_replay::summary::{Class, Outcome, Summary};
use podpick_replay::trace::{BYTES_PER_TOKEN, call_of};
use podpick_wire::config::PluginConfig;
use podpick_wire::routing::{FlowControl, SessionAdmission};

use super::compare::Comparison;

const PAUSE_SECONDS: Range<f64> = 0.5..10.0;
/// The turns that end in this time are counted.
const MEASURED_SECONDS: Range<f64> = 900.0..3600.0;
/// The agents' contexts, as multiples of the pool's cache.
const LOADS: [f64; 3] = [0.6, 1.2, 2.0];
const BOUNDS_SECONDS: [u64; 3] = [60, 150, 300];

struct Run {
    turns_per_second: f64,
    hits: f64,
    refused: f64,
    /// Seconds to the first token: the mean for a session's first turn, and the median and p99 over all turns.
    first_turn: f64,
    median: f64,
    p99: f64,
}

pub fn run(comparison: &Comparison) {
    let base = &comparison.podpick;
    for load in LOADS {
        let cache_tokens = base.engines() * base.shape.blocks * BLOCK_TOKENS;
        let agents = (load * cache_tokens as f64 / AGENTS.mean_own_tokens()).round() as usize;
        println!(
            "\nSimulated: {agents} agents in a closed loop, whose contexts are {load} times the pool's cache.\n"
        );
        println!("| Rule | Turns/s | Hits | Refused | Seconds to first token: new session / median / p99 |");
        println!("|---|---|---|---|---|");
        let measure =
            |setup: &Setup| in_parallel(comparison.seeds, |&seed| play(&setup.with_seed(seed), agents));
        let peers = comparison.peers.iter().map(|&rule| (rule.name(), measure(&base.single(rule))));
        let speed = |runs: &[Run]| runs.iter().map(|run| run.turns_per_second).sum::<f64>();
        if let Some((name, runs)) = peers.max_by(|a, b| speed(&a.1).total_cmp(&speed(&b.1))) {
            print_row(&format!("best single peer, {name}"), &runs);
        }
        let with = |flow| Setup {
            config: PluginConfig { flow_control: flow, ..PluginConfig::default() },
            ..base.clone()
        };
        print_row("podpick", &measure(&with(None)));
        print_row("with flow control", &measure(&with(Some(FlowControl::default()))));
        for bound in BOUNDS_SECONDS {
            let sessions =
                Some(SessionAdmission { max_wait_ms: bound * 1000, ..SessionAdmission::default() });
            let setup = with(Some(FlowControl { sessions, ..FlowControl::default() }));
            print_row(&format!("with sessions, bound {bound} s"), &measure(&setup));
        }
    }
}

fn print_row(name: &str, runs: &[Run]) {
    let of = |figure: fn(&Run) -> f64| mean_and_margin(&runs.iter().map(figure).collect::<Vec<_>>());
    let (turns, margin) = of(|run| run.turns_per_second);
    println!(
        "| {name} | {turns:.2} ± {margin:.2} | {:.0}% | {:.1}% | {:.1} / {:.1} / {:.1} |",
        of(|run| run.hits).0,
        of(|run| run.refused).0,
        of(|run| run.first_turn).0,
        of(|run| run.median).0,
        of(|run| run.p99).0
    );
}

/// One agent's session, and the place of its current turn.
struct Agent {
    turns: Vec<Request>,
    place: usize,
    rng: Rng,
}

impl Agent {
    /// It starts in the middle of a session, so that the pool is at its usual load from the start.
    fn new(mut rng: Rng) -> Self {
        let turns = AGENTS.conversation(rng.u64(..1 << 60), &mut rng);
        Self { place: rng.usize(..turns.len()), turns, rng }
    }

    fn advance(&mut self) {
        self.place += 1;
        if self.place == self.turns.len() {
            self.turns = AGENTS.conversation(self.rng.u64(..1 << 60), &mut self.rng);
            self.place = 0;
        }
    }

    /// Sends the current turn after a pause, and returns the request's number.
    fn send(&mut self, replay: &mut Replay) -> usize {
        let pause = PAUSE_SECONDS.start + self.rng.f64() * (PAUSE_SECONDS.end - PAUSE_SECONDS.start);
        let call = call_of(&self.turns[self.place], BLOCK_TOKENS, BYTES_PER_TOKEN);
        replay.submit(replay.now().max(START) + pause, call, Class::default());
        replay.outcomes.len() - 1
    }
}

fn play(setup: &Setup, agents: usize) -> Run {
    let (mut replay, mut rng) = (Replay::new(setup), Rng::with_seed(setup.seed));
    let mut by_request = HashMap::new();
    for _ in 0..agents {
        let mut agent = Agent::new(rng.fork());
        by_request.insert(agent.send(&mut replay), agent);
    }
    let (mut outcomes, mut first_turns) = (Vec::new(), Vec::new());
    while let Some(request) = replay.next_end().filter(|_| replay.now() < MEASURED_SECONDS.end) {
        let mut agent = by_request.remove(&request).expect("each request is an agent's");
        let outcome = replay.outcomes[request].clone();
        if MEASURED_SECONDS.contains(&replay.now()) {
            first_turns.extend(wait_of(&outcome).filter(|_| agent.place == 0));
            outcomes.push(outcome.clone());
        }
        // An agent repeats a turn that was refused.
        if outcome.first_token.is_some() {
            agent.advance();
        }
        by_request.insert(agent.send(&mut replay), agent);
    }
    let waits: Vec<_> = outcomes.iter().filter_map(wait_of).collect();
    Run {
        turns_per_second: waits.len() as f64 / (MEASURED_SECONDS.end - MEASURED_SECONDS.start),
        hits: Summary::of(&outcomes).hits,
        refused: 100.0 * (1.0 - waits.len() as f64 / outcomes.len() as f64),
        first_turn: mean_and_margin(&first_turns).0,
        median: quantile(&waits, 0.5),
        p99: quantile(&waits, 0.99),
    }
}

fn wait_of(outcome: &Outcome) -> Option<f64> {
    Some(outcome.first_token? - outcome.arrival)
}
