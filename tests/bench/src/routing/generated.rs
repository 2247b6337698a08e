//! Generated conversations: coding agents, chats, and reasoning with long outputs.

use std::ops::Range;

use fastrand::Rng;
use podpick_core::request::prompt::mix;
use podpick_replay::setup::PODS;
use podpick_replay::trace::{BLOCK_TOKENS, BYTES_PER_TOKEN, Half, Request, Trace};

const LONGEST_PROMPT: usize = 100_000;
const SYSTEM_PROMPTS: u64 = 3;
/// In an open loop, an answer is taken to come at this pace.
const SECONDS_PER_OUTPUT_TOKEN: f64 = 0.03;

/// The sizes of one kind of conversation.
pub struct Kind {
    name: &'static str,
    /// Requests a second for each engine.
    rate: f64,
    conversations: usize,
    turns: Range<usize>,
    system_tokens: usize,
    first_tokens: fn(&mut Rng) -> usize,
    added_tokens: Range<usize>,
    output_tokens: Range<usize>,
    /// The next turn repeats the output. A template drops reasoning.
    keeps_output: bool,
    longest_pause: f64,
}

pub const AGENTS: Kind = Kind {
    name: "generated agents",
    rate: 0.2,
    conversations: 200,
    turns: 5..31,
    system_tokens: 12_000,
    first_tokens: |rng| rng.usize(5000..25_000),
    added_tokens: 200..5500,
    output_tokens: 20..900,
    keeps_output: true,
    longest_pause: 60.0,
};

/// Some of them are about a long document.
pub const CHATS: Kind = Kind {
    name: "generated chats",
    rate: 2.0,
    conversations: 2500,
    turns: 1..6,
    system_tokens: 1100,
    first_tokens: |rng| if rng.u32(..4) == 0 { rng.usize(8000..40_000) } else { rng.usize(50..3000) },
    added_tokens: 20..600,
    output_tokens: 20..700,
    keeps_output: true,
    longest_pause: 90.0,
};

pub const LONG_OUTPUTS: Kind = Kind {
    name: "generated long outputs",
    rate: 0.25,
    conversations: 900,
    output_tokens: 1000..8000,
    keeps_output: false,
    ..CHATS
};

impl Kind {
    /// The turns of the conversation with this number, without their times.
    pub fn conversation(&self, number: u64, rng: &mut Rng) -> Vec<Request> {
        let (system, own) = (rng.u64(..SYSTEM_PROMPTS), SYSTEM_PROMPTS + number);
        let (mut tokens, mut turns) = (self.system_tokens + (self.first_tokens)(rng), Vec::new());
        let wanted = rng.usize(self.turns.clone());
        while turns.len() < wanted && tokens <= LONGEST_PROMPT {
            let id = |block: usize| match (block + 1) * BLOCK_TOKENS {
                end if end <= self.system_tokens => mix(system, block as u64),
                end if end <= tokens => mix(own, block as u64),
                _ => mix(mix(own, block as u64), tokens as u64),
            };
            let hash_ids = (0..tokens.div_ceil(BLOCK_TOKENS)).map(id).collect();
            let output_length = rng.usize(self.output_tokens.clone());
            turns.push(Request { timestamp: 0.0, input_length: tokens, output_length, hash_ids });
            tokens +=
                rng.usize(self.added_tokens.clone()) + if self.keeps_output { output_length } else { 0 };
        }
        turns
    }

    /// The mean context of a turn, without the system prompt that conversations share.
    pub fn mean_own_tokens(&self) -> f64 {
        let rng = &mut Rng::with_seed(0);
        let turns: Vec<_> = (0..1000).flat_map(|number| self.conversation(number, rng)).collect();
        turns.iter().map(|turn| turn.input_length - self.system_tokens).sum::<usize>() as f64
            / turns.len() as f64
    }

    /// An open loop for this many engines. Each half has conversations of its own.
    pub fn trace(&self, half: Half, engines: usize) -> Trace {
        let rng = &mut Rng::with_seed(half as u64);
        let count = (self.conversations * engines / PODS) as u64;
        let conversations: Vec<_> = (0..count).map(|number| self.conversation(number, rng)).collect();
        let seconds = conversations.iter().map(Vec::len).sum::<usize>() as f64 / (self.rate * engines as f64);
        let mut requests = Vec::new();
        for turns in conversations {
            let mut at = rng.f64() * seconds;
            for turn in turns {
                let answering = turn.output_length as f64 * SECONDS_PER_OUTPUT_TOKEN;
                if at < seconds {
                    // Each seed spreads the requests of one second in its own way.
                    requests.push(Request { timestamp: at.floor() * 1e3, ..turn });
                }
                at += answering + rng.f64() * self.longest_pause;
            }
        }
        Trace::new(self.name, self.rate, requests, BYTES_PER_TOKEN)
    }
}
