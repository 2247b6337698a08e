//! The conversations of a scenario.

use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use podpick_core::request::prompt::mix;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::call::Call;

/// Larger than vLLM's, to keep replays quick.
pub const BLOCK_TOKENS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Traffic {
    Chats,
    Agents,
    SystemPrompt,
    FewShot,
    NothingShared,
    Embeddings,
    LongOutputs,
    /// Each prompt is sent several times, with `prompt_logprobs`.
    Evaluation,
}

/// What requests have as their `prompt_cache_key`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Keys {
    None,
    /// One for each conversation.
    Honest,
    /// One for all.
    Shared,
    /// One for each request.
    Random,
}

/// In tokens, apart from the turns and the pause.
struct Sizes {
    /// The messages that all conversations begin with: a system prompt, and then examples and their answers.
    shared: &'static [usize],
    first: Range<usize>,
    added: Range<usize>,
    output: Range<usize>,
    turns: Range<usize>,
    longest_pause: f64,
}

/// The text of a message follows from its id.
#[derive(Clone, Copy)]
struct Message {
    id: u64,
    tokens: usize,
}

pub struct Turn {
    pub call: Arc<Call>,
    /// The seconds between the answer before it and its own start.
    pub pause: f64,
    /// The part of its prompt that all conversations of its kind share.
    pub shared_tokens: usize,
}

/// How a client writes its requests.
#[derive(Clone, Copy)]
pub struct Client {
    pub model: &'static str,
    pub keys: Keys,
    pub bytes_per_token: usize,
}

impl Traffic {
    pub const MAIN: [Self; 7] = [
        Self::Chats,
        Self::Agents,
        Self::SystemPrompt,
        Self::FewShot,
        Self::NothingShared,
        Self::Embeddings,
        Self::LongOutputs,
    ];
    pub const BESIDE: [Self; 5] =
        [Self::Chats, Self::Agents, Self::Embeddings, Self::LongOutputs, Self::Evaluation];

    fn sizes(self) -> Sizes {
        let single = |shared, first, output| Sizes {
            shared,
            first,
            added: 0..1,
            output,
            turns: 1..2,
            longest_pause: 1.0,
        };
        match self {
            Self::Chats => Sizes {
                added: 20..400,
                turns: 1..7,
                longest_pause: 10.0,
                ..single(&[200], 30..1000, 30..400)
            },
            Self::Agents => Sizes {
                added: 200..2000,
                turns: 4..13,
                longest_pause: 3.0,
                ..single(&[6000], 2000..12_000, 20..400)
            },
            Self::SystemPrompt => single(&[4000], 20..300, 20..300),
            Self::FewShot => single(&[50, 300, 10, 300, 10, 300, 10, 300, 10], 50..400, 1..20),
            Self::NothingShared => single(&[], 100..6000, 20..400),
            Self::Embeddings => single(&[], 30..500, 1..2),
            Self::LongOutputs => single(&[200], 50..1500, 500..3000),
            Self::Evaluation => Sizes { turns: 3..6, ..single(&[], 1000..3000, 1..2) },
        }
    }

    pub fn conversation(self, client: Client, rng: &mut Rng) -> Vec<Turn> {
        let (sizes, key) = (self.sizes(), rng.u64(..));
        let shared = sizes
            .shared
            .iter()
            .zip(0..)
            .map(|(&tokens, place)| Message { id: mix(self as u64, place), tokens });
        let mut messages: Vec<_> = shared.collect();
        messages.push(Message { id: rng.u64(..), tokens: rng.usize(sizes.first) });
        let mut turns = Vec::new();
        for place in 0..rng.usize(sizes.turns) {
            let (output, random_key) = (rng.usize(sizes.output.clone()), rng.u64(..));
            let key = match client.keys {
                Keys::None => None,
                Keys::Honest => Some(key),
                Keys::Shared => Some(0),
                Keys::Random => Some(random_key),
            };
            let call = Call { is_follow_up: place > 0, ..self.call(client, &messages, key, output) };
            let pause = if place > 0 { rng.f64() * sizes.longest_pause } else { 0.0 };
            turns.push(Turn { call: Arc::new(call), pause, shared_tokens: sizes.shared.iter().sum() });
            if self != Self::Evaluation {
                let added = rng.usize(sizes.added.clone());
                messages.extend([output, added].map(|tokens| Message { id: rng.u64(..), tokens }));
            }
        }
        turns
    }

    fn call(self, client: Client, messages: &[Message], key: Option<u64>, output: usize) -> Call {
        let mut body = format!(r#"{{"model":"{}","#, client.model);
        if let Some(key) = key {
            body += &format!(r#""prompt_cache_key":"{key}","#);
        }
        let path = if self == Self::Embeddings {
            body += &format!(r#""input":"{}"}}"#, messages[0].text(client));
            "/v1/embeddings"
        } else {
            let has_system = messages.len().is_multiple_of(2);
            let entry = |(place, message): (usize, &Message)| {
                let role = match (place, (messages.len() - place) % 2) {
                    (0, _) if has_system => "system",
                    (_, 1) => "user",
                    _ => "assistant",
                };
                format!(r#"{{"role":"{role}","content":"{}"}}"#, message.text(client))
            };
            let entries = Vec::from_iter(messages.iter().enumerate().map(entry)).join(",");
            body += &format!(r#""stream":true,"max_tokens":{output},"messages":[{entries}]}}"#);
            "/v1/chat/completions"
        };
        let tokens = messages.iter().map(|message| message.tokens).sum();
        let call = Call::new(path, &body, blocks(client.model, messages), tokens, output);
        Call { skips_cache: self == Self::Evaluation, ..call }
    }
}

impl Message {
    fn text(self, client: Client) -> String {
        let bytes = self.tokens * client.bytes_per_token;
        let mut text = format!("{:015x} ", self.id >> 4).repeat(bytes.div_ceil(16));
        text.truncate(bytes);
        text
    }
}

/// The hashes of the full blocks, as an engine has them.
fn blocks(model: &str, messages: &[Message]) -> Vec<u64> {
    let (mut blocks, mut hash, mut end) = (Vec::new(), xxh3_64(model.as_bytes()), 0);
    for message in messages {
        hash = mix(hash, message.id);
        end += message.tokens;
        blocks.extend((blocks.len()..end / BLOCK_TOKENS).map(|place| mix(hash, place as u64)));
    }
    blocks
}
