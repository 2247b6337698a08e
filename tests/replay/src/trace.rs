//! Workloads as lists of requests in Mooncake's format.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use fastrand::Rng;
use podpick_core::request::prompt::mix;
use serde::Deserialize;

use crate::call::Call;

pub const BLOCK_TOKENS: usize = 512;
pub const BYTES_PER_TOKEN: usize = 4;
pub const PATH: &str = "/v1/completions";

/// The defaults are tuned on one half of each trace, and figures are reported on the other.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Half {
    Tuning,
    HeldOut,
}

#[derive(Clone, Deserialize)]
pub struct Request {
    /// In milliseconds.
    pub timestamp: f64,
    pub input_length: usize,
    pub output_length: usize,
    /// Of each block, a last partial one too.
    pub hash_ids: Vec<u64>,
}

impl Request {
    /// A streaming completion whose text has the same blocks.
    pub fn body(&self, block_tokens: usize, bytes_per_token: usize) -> String {
        let block =
            |&id: &u64| format!("{:015x} ", mix(id, 0) >> 4).repeat(block_tokens * bytes_per_token / 16);
        let mut text: String = self.hash_ids.iter().map(block).collect();
        text.truncate(self.input_length * bytes_per_token);
        let options = r#""stream":true,"stream_options":{"include_usage":true}"#;
        format!(r#"{{"model":"sim","prompt":"{text}","max_tokens":{},{options}}}"#, self.output_length.max(1))
    }

    pub fn call(&self, block_tokens: usize, bytes_per_token: usize) -> Arc<Call> {
        let chained = self.hash_ids.iter().scan(0, |hash, &id| {
            *hash = mix(*hash, id);
            Some(*hash)
        });
        let blocks = chained.take(self.input_length / block_tokens).collect();
        let body = self.body(block_tokens, bytes_per_token);
        Arc::new(Call::new(PATH, &body, blocks, self.input_length, self.output_length.max(1)))
    }
}

pub struct Trace {
    pub name: String,
    /// Requests a second for each engine.
    pub rate: f64,
    pub requests: Vec<Request>,
    pub calls: Vec<Arc<Call>>,
}

impl Trace {
    pub fn new(name: &str, rate: f64, mut requests: Vec<Request>, bytes_per_token: usize) -> Self {
        requests.sort_by(|a, b| a.timestamp.total_cmp(&b.timestamp));
        let calls = requests.iter().map(|request| request.call(BLOCK_TOKENS, bytes_per_token)).collect();
        Self { name: name.to_owned(), rate, requests, calls }
    }

    pub fn load(path: &Path, rate: f64, half: Half) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| path.display().to_string())?;
        let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
        let parse = |(line, number): (&str, u32)| {
            serde_json::from_str(line).with_context(|| format!("{}: line {number}", path.display()))
        };
        let mut first: Vec<Request> = lines.map(parse).collect::<anyhow::Result<_>>()?;
        ensure!(first.len() >= 200, "{} has too few requests", path.display());
        first.sort_by(|a, b| a.timestamp.total_cmp(&b.timestamp));
        let second = first.split_off(first.len() / 2);
        let requests = if half == Half::Tuning { first } else { second };
        Ok(Self::new(
            &path.file_stem().unwrap_or_default().to_string_lossy(),
            rate,
            requests,
            BYTES_PER_TOKEN,
        ))
    }

    /// The same requests, in a language whose tokens have this many bytes.
    pub fn with_bytes_per_token(&self, bytes: usize) -> Self {
        Self::new(&self.name, self.rate, self.requests.clone(), bytes)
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
