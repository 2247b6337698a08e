//! Generated conversations: coding agents, chats, reasoning with long outputs, and single requests.

use std::ops::Range;

use fastrand::Rng;
use podpick_core::request::prompt::mix;

use crate::trace::{BLOCK_TOKENS, Request};

const LONGEST_PROMPT: usize = 100_000;

/// The sizes of one kind of conversation.
#[derive(Clone)]
pub struct Kind {
    turns: Range<usize>,
    /// How many different system prompts the conversations have.
    system_prompts: u64,
    system_tokens: usize,
    first_tokens: fn(&mut Rng) -> usize,
    added_tokens: Range<usize>,
    output_tokens: Range<usize>,
    /// The next turn repeats the output. A template drops reasoning.
    keeps_output: bool,
}

pub const AGENTS: Kind = Kind {
    turns: 5..31,
    system_prompts: 3,
    system_tokens: 12_000,
    first_tokens: |rng| rng.usize(5000..25_000),
    added_tokens: 200..5500,
    output_tokens: 20..900,
    keeps_output: true,
};

/// Some of them are about a long document.
pub const CHATS: Kind = Kind {
    turns: 1..6,
    system_prompts: 3,
    system_tokens: 1100,
    first_tokens: |rng| if rng.u32(..4) == 0 { rng.usize(8000..40_000) } else { rng.usize(50..3000) },
    added_tokens: 20..600,
    output_tokens: 20..700,
    keeps_output: true,
};

pub const LONG_OUTPUTS: Kind = Kind { output_tokens: 1000..8000, keeps_output: false, ..CHATS };

/// Questions about long documents, in about the proportions of llm-d's benchmark.
pub const SHARED_PREFIXES: Kind = Kind {
    turns: 1..2,
    system_prompts: 150,
    system_tokens: 12 * BLOCK_TOKENS,
    first_tokens: |rng| rng.usize(600..1800),
    ..CHATS
};

pub const NOTHING_SHARED: Kind = Kind { turns: 1..2, system_tokens: 0, ..CHATS };

impl Kind {
    pub fn with_system_prompts(&self, system_prompts: u64) -> Self {
        Self { system_prompts, ..self.clone() }
    }

    /// The turns of the conversation with this number, without their times.
    pub fn conversation(&self, number: u64, rng: &mut Rng) -> Vec<Request> {
        let (system, own) = (rng.u64(..self.system_prompts), self.system_prompts + number);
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
}
