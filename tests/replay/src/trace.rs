//! Workloads as lists of requests in Mooncake's format.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use fastrand::Rng;
use podpick_core::request::prompt::mix;
use podpick_measure::trace::{self, BLOCK_TOKENS, Request};

use crate::call::Call;

pub const BYTES_PER_TOKEN: usize = 4;
const PATH: &str = "/v1/completions";

/// The defaults are tuned on one half of each trace, and figures are reported on the other.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Half {
    Tuning,
    HeldOut,
}

/// A request as a streaming completion whose text has the same blocks.
pub fn call_of(request: &Request, block_tokens: usize, bytes_per_token: usize) -> Arc<Call> {
    let text_of =
        |&id: &u64| format!("{:015x} ", mix(id, 0) >> 4).repeat(block_tokens * bytes_per_token / 16);
    let mut text: String = request.hash_ids.iter().map(text_of).collect();
    text.truncate(request.input_length * bytes_per_token);
    let output_tokens = request.output_length.max(1);
    let options = r#""stream":true,"stream_options":{"include_usage":true}"#;
    let body = format!(r#"{{"model":"sim","prompt":"{text}","max_tokens":{output_tokens},{options}}}"#);
    let chained = request.hash_ids.iter().scan(0, |hash, &id| {
        *hash = mix(*hash, id);
        Some(*hash)
    });
    let blocks = chained.take(request.input_length / block_tokens).collect();
    Arc::new(Call::new(PATH, &body, blocks, request.input_length, output_tokens))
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
        let calls = requests.iter().map(|request| call_of(request, BLOCK_TOKENS, bytes_per_token)).collect();
        Self { name: name.to_owned(), rate, requests, calls }
    }

    pub fn load(path: &Path, rate: f64, half: Half) -> anyhow::Result<Self> {
        let read = || trace::parse(&std::fs::read_to_string(path)?);
        let mut first = read().with_context(|| path.display().to_string())?;
        ensure!(first.len() >= 200, "{} has too few requests", path.display());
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

    /// The second at which each request arrives, for `rate` in all.
    pub fn arrivals(&self, rate: f64, rng: &mut Rng) -> Vec<f64> {
        trace::arrivals(&self.requests, rate, rng)
    }
}
