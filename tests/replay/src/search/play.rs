//! Sizes a scenario's traffic by its pods, and replays it under one rule.

use fastrand::Rng;
use podpick_sim::engine::Shape;
use podpick_sim::timing::Batch;
use rustc_hash::FxHashMap;

use super::Scenario;
use super::traffic::{Client, Traffic, Turn};
use crate::replay::{Replay, START};
use crate::rules::Rule;
use crate::setup::Setup;
use crate::summary::Class;

/// Capacity is worked out for batches of at most this many, beyond which an engine gains little.
const USUAL_BATCH: usize = 32;
/// A scenario has this many requests for each that the pool has open, within the bounds below.
const TURNOVERS: f64 = 8.0;
const FEWEST_REQUESTS: usize = 400;
const MOST_REQUESTS: usize = 1600;

/// All rules get the same conversations at the same times.
pub struct Plan {
    setup: Setup,
    /// Each with the second at which it begins.
    conversations: Vec<(f64, Vec<Turn>)>,
    /// Each with its second and its engine.
    bypassing: Vec<(f64, usize, Turn)>,
    /// Some client's requests read no cache.
    has_evaluation: bool,
}

/// Times are means over the requests that were answered, in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    /// As the client sees it. Without a stream, that is the time to the end.
    pub first_token: f64,
    pub end: f64,
    /// The requests that were refused or misrouted.
    pub failures: usize,
    /// The share of later turns of whose cached prefix podpick had lost track.
    pub forgotten: f64,
}

impl Plan {
    pub fn new(scenario: &Scenario) -> Self {
        let (rng, models) = (&mut Rng::with_seed(!scenario.seed), scenario.model_names());
        let client = |model| Client { model, keys: scenario.keys, bytes_per_token: scenario.bytes_per_token };
        let mut conversations: Vec<Vec<Turn>> = Vec::new();
        let mut add_until = |conversations: &mut Vec<Vec<Turn>>, requests: usize| {
            let mut count: usize = conversations.iter().map(Vec::len).sum();
            while count < requests {
                let traffic = scenario.beside.filter(|_| conversations.len().is_multiple_of(10));
                let client = client(models[rng.usize(..models.len())]);
                let turns = traffic.unwrap_or(scenario.traffic).conversation(client, rng);
                count += turns.len();
                conversations.push(turns);
            }
        };
        add_until(&mut conversations, FEWEST_REQUESTS);
        let steady = scenario.setup(0.0);
        let sample: Vec<_> = conversations.iter().flatten().collect();
        let capacities: Vec<_> =
            steady.pods[..scenario.pods].iter().map(|pod| capacity(steady.shape_of(pod), &sample)).collect();
        let rate = scenario.load * capacities.iter().map(|(rate, _)| rate).sum::<f64>();
        let open = scenario.load * capacities.iter().map(|(_, batch)| batch).sum::<f64>();
        add_until(&mut conversations, ((open * TURNOVERS) as usize).min(MOST_REQUESTS));

        let seconds = conversations.iter().map(Vec::len).sum::<usize>() as f64 / rate;
        let starts: Vec<_> =
            conversations.chunks(scenario.burst).map(|_| START + rng.f64() * seconds).collect();
        let start = |number: usize| starts[number / scenario.burst];
        let setup = scenario.setup(START + seconds);
        let mut bypassing = Vec::new();
        for (engine, (rate, _)) in capacities.iter().enumerate().take(scenario.pods.div_ceil(3)) {
            let model =
                models.iter().find(|model| setup.pods[engine].serves(model)).expect("a pod serves a model");
            let mut left = (scenario.bypass * rate * seconds) as usize;
            while left > 0 {
                for turn in scenario.traffic.conversation(client(model), rng).into_iter().take(left) {
                    bypassing.push((START + rng.f64() * seconds, engine, turn));
                    left -= 1;
                }
            }
        }
        let conversations =
            conversations.into_iter().enumerate().map(|(number, turns)| (start(number), turns)).collect();
        Self { setup, conversations, bypassing, has_evaluation: scenario.beside == Some(Traffic::Evaluation) }
    }

    /// Each turn follows the answer before it, after its pause.
    pub fn play(&self, rule: Rule) -> Figures {
        let setup = Setup { rule, ..self.setup.clone() };
        let mut replay = Replay::new(&setup);
        for (at, engine, turn) in &self.bypassing {
            replay.submit_directly(*at, *engine, turn.call.clone());
        }
        // By a request's number: its turn, and those that follow.
        let mut rest = FxHashMap::default();
        for (at, turns) in &self.conversations {
            rest.insert(replay.outcomes.len(), &turns[..]);
            replay.submit(*at, turns[0].call.clone(), Class::default());
        }
        let (mut figures, mut answered, mut follow_ups) = (Figures::default(), 0.0, 0.0_f64);
        while let Some(number) = replay.next_end() {
            let (turns, outcome) = (rest[&number], replay.outcomes[number].clone());
            figures.failures += usize::from(outcome.first_token.is_none() || outcome.is_misrouted);
            if let Some(first_token) = outcome.first_token {
                let streams = setup.streams && turns[0].call.pick.stream;
                figures.first_token += if streams { first_token } else { outcome.end } - outcome.arrival;
                figures.end += outcome.end - outcome.arrival;
                answered += 1.0;
            }
            let Some(next) = turns.get(1) else { continue };
            if let Some(engine) = outcome.engine.filter(|_| self.has_evaluation && !next.call.skips_cache) {
                replay.watch(replay.outcomes.len(), engine);
                follow_ups += 1.0;
            }
            rest.insert(replay.outcomes.len(), &turns[1..]);
            replay.submit(replay.now() + next.pause, next.call.clone(), Class::default());
        }
        let forgotten = replay.outcomes.iter().filter(|outcome| outcome.was_forgotten).count() as f64;
        Figures {
            first_token: figures.first_token / answered,
            end: figures.end / answered,
            forgotten: forgotten / follow_ups.max(1.0),
            ..figures
        }
    }
}

/// The requests a second that an engine can do if only their shared prefix is cached, and the batch that this takes.
fn capacity(shape: Shape, turns: &[&Turn]) -> (f64, f64) {
    let mean = |figure: &dyn Fn(&Turn) -> f64| {
        turns.iter().map(|turn| figure(turn)).sum::<f64>() / turns.len() as f64
    };
    let own_tokens = |turn: &Turn| turn.call.prompt_tokens - turn.shared_tokens;
    let prefill = mean(&|turn| {
        let tokens = own_tokens(turn) as f64;
        tokens
            * (shape.timing.per_token
                + shape.timing.per_token_pair * (turn.shared_tokens as f64 + tokens / 2.0))
    });
    let held_tokens = mean(&|turn| (own_tokens(turn) + turn.call.output_tokens) as f64) as usize;
    let batch =
        (shape.blocks * shape.block_tokens / held_tokens).clamp(1, shape.max_running.min(USUAL_BATCH));
    let decoding = mean(&|turn| {
        let context_tokens = batch * (turn.call.prompt_tokens + turn.call.output_tokens / 2);
        let step = shape.timing.seconds(&Batch { tokens: batch, context_tokens, ..Batch::default() });
        turn.call.output_tokens as f64 * step / batch as f64
    });
    ((prefill + decoding).recip(), batch as f64)
}
