//! The ways in which a simulated pod can misbehave. Each follows what a real engine does.

use http::{HeaderMap, header};
use serde::{Deserialize, Serialize};

/// Under [`Fault::Poison`], a request with this word fails.
pub const POISON: &str = "poison";

/// Under [`Fault::AsAsked`], this says what becomes of a request on each pod.
pub const FAULTS_HEADER: &str = "x-sim-faults";

/// Set it with [`crate::Pod::set_fault`], or post it as JSON to `/sim/fault`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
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
    /// Answers 503 on every path but `/health`, like llm-d's sidecar while its engine is down.
    EngineDown,
    /// Answers 503 on `/ready` alone, and holds requests, like an SGLang that is paused.
    Paused,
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
    /// Sends a stream's headers and opening events, and then drops the connection, like vLLM when it is killed.
    ResetAfterHeaders,
    /// Ends a stream properly before its first token, like a proxy whose engine has died.
    EmptyStream,
    /// Answers every request with a web page, like a proxy that has lost its routes.
    WebPage,
    /// Has the fault that a request names for it, as JSON by address in the header [`FAULTS_HEADER`].
    AsAsked,
    /// Sends a stream's first token and no more, like vLLM when its engine freezes then.
    OneToken,
    /// Drops the connection after the first token.
    BreakStream,
    /// Ends a stream properly after its first token, like a proxy whose engine has died.
    CutStream,
    /// Serves this as its metrics page.
    MetricsPage(String),
    /// Takes this many milliseconds over its metrics page.
    SlowMetrics(u64),
}

impl Fault {
    /// Whether a request with these headers gets 401 on the paths that a key guards.
    pub(crate) fn refuses_key(&self, headers: &HeaderMap) -> bool {
        match self {
            Self::ApiKey(key) => {
                headers.get(header::AUTHORIZATION).is_none_or(|sent| *sent != format!("Bearer {key}"))
            }
            other => *other == Self::WrongKey,
        }
    }
}
