//! Sends one streaming completion, and times it.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use podpick_common::text::one_line;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

/// No event of a completion is anywhere near this long.
const LONGEST_LINE: usize = 1 << 20;
/// How much of an error's text is shown.
const ERROR_CHARS: usize = 300;

#[derive(Clone, Default)]
pub struct Outcome {
    /// Seconds since the request was sent.
    pub first_token: Option<f64>,
    pub last_token: f64,
    /// The server's own count, or else the number of events.
    pub output_tokens: u64,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    /// Why it did not get its whole answer.
    pub failure: Option<String>,
    has_ended: bool,
}

impl Outcome {
    pub fn failed(cause: &str) -> Self {
        Self {
            failure: Some(one_line(&String::from_iter(cause.chars().take(ERROR_CHARS)))),
            ..Self::default()
        }
    }

    /// `None` for an answer of one token.
    pub fn seconds_per_token(&self) -> Option<f64> {
        let later_tokens = self.output_tokens.checked_sub(1).filter(|&count| count > 0)?;
        Some((self.last_token - self.first_token?) / later_tokens as f64)
    }

    fn handle_line(&mut self, seconds: f64, line: &[u8]) -> anyhow::Result<()> {
        let Some(data) = line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) else { return Ok(()) };
        if data == b"[DONE]" {
            self.has_ended = true;
            return Ok(());
        }
        let event: Value = serde_json::from_slice(data).context("an event of its stream is not JSON")?;
        ensure!(event["error"].is_null(), "its stream ended in an error: {}", event["error"]);
        let choice = &event["choices"][0];
        if choice["text"].is_string() {
            self.first_token.get_or_insert(seconds);
            self.last_token = seconds;
            self.output_tokens += 1;
        }
        self.has_ended |= choice["finish_reason"].is_string();
        let usage = &event["usage"];
        self.output_tokens = usage["completion_tokens"].as_u64().unwrap_or(self.output_tokens);
        self.prompt_tokens = usage["prompt_tokens"].as_u64().or(self.prompt_tokens);
        let cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64();
        self.cached_tokens = cached.or(event["timings"]["cache_n"].as_u64()).or(self.cached_tokens);
        Ok(())
    }
}

pub struct Client {
    http: legacy::Client<HttpConnector, Full<Bytes>>,
    model: String,
    api_key: Option<String>,
}

impl Client {
    pub fn new(model: String, api_key: Option<String>) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        // A router may close an idle connection just as it is used, which would count as its failure.
        let http = legacy::Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector);
        Self { http, model, api_key }
    }

    /// `base_url` ends before `/v1`.
    pub async fn complete(
        &self,
        base_url: &str,
        prompt: String,
        tokens: usize,
        patience: Duration,
    ) -> Outcome {
        let body = json!({
            "model": self.model,
            "prompt": prompt,
            "max_tokens": tokens,
            "ignore_eos": true,
            "temperature": 0,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let mut outcome = Outcome::default();
        match timeout(patience, self.stream(base_url, body.to_string(), &mut outcome)).await {
            Ok(Ok(())) => outcome,
            Ok(Err(error)) => Outcome::failed(&self.without_key(format!("{error:#}"))),
            Err(_) => Outcome::failed(&format!("it was not finished after {patience:.0?}")),
        }
    }

    /// An error's text may repeat the request's headers, and goes into the report.
    fn without_key(&self, text: String) -> String {
        match &self.api_key {
            Some(key) => text.replace(key, "(the key)"),
            None => text,
        }
    }

    async fn stream(&self, base_url: &str, body: String, outcome: &mut Outcome) -> anyhow::Result<()> {
        let mut request = Request::post(format!("{base_url}/v1/completions"))
            .header(header::CONTENT_TYPE, "application/json");
        if let Some(key) = &self.api_key {
            request = request.header(header::AUTHORIZATION, format!("Bearer {key}"));
        }
        let start = Instant::now();
        let (head, mut body) = self.http.request(request.body(body.into())?).await?.into_parts();
        if !head.status.is_success() {
            let text = Limited::new(body, LONGEST_LINE).collect().await.unwrap_or_default().to_bytes();
            let hint = if head.status == StatusCode::UNAUTHORIZED { " (see --api-key-file)" } else { "" };
            bail!("{}{hint}: {}", head.status, String::from_utf8_lossy(&text).trim());
        }
        let mut unread = Vec::new();
        while let Some(frame) = body.frame().await {
            unread.extend(frame.context("its stream was cut")?.into_data().unwrap_or_default());
            let whole_lines = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            for line in unread[..whole_lines].split(|&byte| byte == b'\n') {
                outcome.handle_line(start.elapsed().as_secs_f64(), line)?;
            }
            unread.drain(..whole_lines);
            ensure!(unread.len() < LONGEST_LINE, "its answer is no stream of events");
        }
        ensure!(outcome.first_token.is_some(), "its answer had no streamed token");
        ensure!(outcome.has_ended, "its stream stopped before the answer's end");
        Ok(())
    }
}
