//! Workloads: traces in Mooncake's format, and generated ones.

use std::path::Path;

use anyhow::{Context, ensure};
use fastrand::Rng;
use podpick_core::request::parser;
use podpick_core::request::prompt::{Prompt, mix};
use podpick_core::request::url::Url;
use podpick_wire::config::ParserName;
use serde::Deserialize;

pub const BLOCK_TOKENS: usize = 512;
const BYTES_PER_TOKEN: usize = 4;
pub const PATH: &str = "/v1/completions";

#[derive(Clone, Deserialize)]
pub struct Request {
    /// In milliseconds.
    timestamp: f64,
    pub input_length: usize,
    pub output_length: usize,
    /// Of each block, a last partial one too.
    hash_ids: Vec<u64>,
}

impl Request {
    /// Those of its full blocks, each covering all before it.
    pub fn blocks(&self) -> Vec<u64> {
        let chained = self.hash_ids.iter().scan(0, |hash, &id| {
            *hash = mix(*hash, id);
            Some(*hash)
        });
        chained.take(self.input_length / BLOCK_TOKENS).collect()
    }

    /// A streaming completion whose text has the same blocks.
    pub fn body(&self) -> String {
        let mut text: String = self
            .hash_ids
            .iter()
            .map(|&id| format!("{:015x} ", mix(id, 0) >> 4).repeat(BLOCK_TOKENS * BYTES_PER_TOKEN / 16))
            .collect();
        text.truncate(self.input_length * BYTES_PER_TOKEN);
        let options = r#""stream":true,"stream_options":{"include_usage":true}"#;
        format!(r#"{{"model":"sim","prompt":"{text}","max_tokens":{},{options}}}"#, self.output_length.max(1))
    }
}

pub struct Trace {
    pub name: String,
    /// Requests a second for each pod.
    pub rate: f64,
    pub requests: Vec<Request>,
    /// Each request as the filter's own parser reads its body.
    pub prompts: Vec<Prompt>,
}

impl Trace {
    fn new(name: &str, rate: f64, mut requests: Vec<Request>, share: f64) -> Self {
        requests.sort_by(|a, b| a.timestamp.total_cmp(&b.timestamp));
        requests.truncate((requests.len() as f64 * share) as usize);
        let api = parser::select(&[ParserName::Openai], &Url::new(PATH.as_bytes()))
            .expect("completions have a parser");
        let read = |request: &Request| {
            api.read(&request.body().as_bytes()).expect("the body is JSON").prompt(1, "sim")
        };
        Self { name: name.to_owned(), rate, prompts: requests.iter().map(read).collect(), requests }
    }

    /// Takes the first `share` of the file.
    pub fn load(path: &Path, rate: f64, share: f64) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| path.display().to_string())?;
        let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
        let parse = |(line, number): (&str, u32)| {
            serde_json::from_str(line).with_context(|| format!("{}: line {number}", path.display()))
        };
        let requests: Vec<Request> = lines.map(parse).collect::<anyhow::Result<_>>()?;
        ensure!(requests.len() as f64 * share >= 100.0, "{} has too few requests", path.display());
        Ok(Self::new(&path.file_stem().unwrap_or_default().to_string_lossy(), rate, requests, share))
    }

    /// Coding agents: conversations of 5 to 30 turns that grow towards 100,000 tokens, with pauses of up to a minute.
    pub fn agents(share: f64) -> Self {
        Self::generate("generated agents", 0.2, share, 200, |rng| Talk {
            turns: rng.usize(5..=30),
            system_tokens: 12_000,
            first_tokens: rng.usize(5000..25_000),
            added_tokens: 200..5500,
            output_tokens: 20..900,
            longest_pause: 60.0,
        })
    }

    /// Chat: a few turns each, some of them about a long document.
    pub fn chats(share: f64) -> Self {
        Self::generate("generated chats", 2.0, share, 2500, |rng| Talk {
            turns: rng.usize(1..=5),
            system_tokens: 1100,
            first_tokens: if rng.u32(..4) == 0 { rng.usize(8000..40_000) } else { rng.usize(50..3000) },
            added_tokens: 20..600,
            output_tokens: 20..700,
            longest_pause: 90.0,
        })
    }

    fn generate(
        name: &str,
        rate: f64,
        share: f64,
        conversations: u64,
        talk: impl Fn(&mut Rng) -> Talk,
    ) -> Self {
        let (rng, mut requests) = (&mut Rng::with_seed(0), Vec::new());
        let talks: Vec<_> = (0..conversations).map(|_| talk(rng)).collect();
        let seconds = talks.iter().map(|talk| talk.turns).sum::<usize>() as f64 / (rate * super::PODS as f64);
        for (talk, conversation) in talks.into_iter().zip(10..) {
            let (system, mut at, mut tokens) =
                (rng.u64(..3), rng.f64() * seconds, talk.system_tokens + talk.first_tokens);
            for turn in 0..talk.turns {
                let id = |block: usize| match (block + 1) * BLOCK_TOKENS {
                    end if end <= talk.system_tokens => mix(system, block as u64),
                    end if end <= tokens => mix(conversation, block as u64),
                    _ => mix(mix(conversation, block as u64), turn as u64),
                };
                let (hash_ids, output_length) = (
                    (0..tokens.div_ceil(BLOCK_TOKENS)).map(id).collect(),
                    rng.usize(talk.output_tokens.clone()),
                );
                requests.extend((at < seconds && tokens <= 100_000).then_some(Request {
                    timestamp: at * 1e3,
                    input_length: tokens,
                    output_length,
                    hash_ids,
                }));
                // The answer is taken to come at 30 ms a token.
                at += output_length as f64 * 0.03 + rng.f64() * talk.longest_pause;
                tokens += output_length + rng.usize(talk.added_tokens.clone());
            }
        }
        Self::new(name, rate, requests, share)
    }

    /// The second at which each request arrives, for `rate` in all. Requests that share a timestamp, as all in
    /// one of a coarse clock's ticks do, are spread at random until the next.
    pub fn arrivals(&self, rate: f64, rng: &mut Rng) -> Vec<f64> {
        let stamps: Vec<_> = self.requests.iter().map(|request| request.timestamp).collect();
        let (first, last) = (stamps[0], stamps[stamps.len() - 1]);
        let scale = stamps.len() as f64 / rate / (last - first).max(1.0);
        let spread = |&stamp: &f64| {
            let (from, to) = (
                stamps.partition_point(|&other| other < stamp),
                stamps.partition_point(|&other| other <= stamp),
            );
            let gap = if to - from > 1 { stamps.get(to).map_or(0.0, |next| next - stamp) } else { 0.0 };
            (stamp - first + gap * rng.f64()) * scale
        };
        stamps.iter().map(spread).collect()
    }
}

/// One generated conversation.
struct Talk {
    turns: usize,
    system_tokens: usize,
    first_tokens: usize,
    added_tokens: std::ops::Range<usize>,
    output_tokens: std::ops::Range<usize>,
    longest_pause: f64,
}
