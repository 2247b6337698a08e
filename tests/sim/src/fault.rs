//! The ways in which a simulated pod can misbehave. Each follows what a real engine does.

use serde::Deserialize;

/// Under [`Fault::Poison`], a request with this word fails.
pub const POISON: &str = "poison";

/// Set it with [`crate::Pod::set_fault`], or post it as JSON to `/sim/fault`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Fault {
    #[default]
    None,
    /// Answers requests with this status.
    Status(u16),
    /// Answers 200, and then only an error event with this code. Without streaming, the code is the status.
    ErrorEvent(u16),
    /// Answers 500 to requests that have the word [`POISON`].
    Poison,
    /// Answers 503 while it has this many requests, like vLLM under `--max-num-queued-reqs`.
    QueueLimit(usize),
    /// Answers 401 on every path under `/v1`, like a server with another `--api-key`.
    WrongKey,
    /// Answers 401 to requests under `/v1` that lack this bearer token.
    ApiKey(String),
    /// Answers 503 on every path, like llama.cpp while it loads its model.
    Loading,
    /// Takes requests and never answers. Its metrics still work.
    Hang,
    /// Sends a stream's headers and never a token, like vLLM's API server in front of a frozen engine.
    NoTokens,
    /// The same, and its metrics say that it is asleep.
    Asleep,
    /// Answers nothing at all, like a pod on a lost node.
    Freeze,
    /// Takes a request and drops the connection.
    Reset,
    /// Drops the connection after the first token.
    BreakStream,
    /// Ends a stream properly after its first token, like a proxy whose engine has died.
    CutStream,
    /// Serves this as its metrics page.
    MetricsPage(String),
    /// Takes this many milliseconds over its metrics page.
    SlowMetrics(u64),
}
