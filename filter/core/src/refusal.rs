//! The requests that podpick answers itself, and what it says.

use podpick_wire::counters::Count;
use podpick_wire::names::DROPPED_HEADER;
use serde_json::json;

use crate::event::{OverQuota, Quota, Rejection};
use crate::response::outcome::Outcome;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// With the request's method and path.
    #[error("`{0}` is not an inference request. To let it through, add it to allowPaths in plugin_config")]
    PathNotAllowed(String),
    #[error(
        "servers could read `{0}` in different ways, so not even allowPaths opens it. Once decoded, a path may have no \
         `.` or `..` segment, no control character, and none of % ? # ; \\"
    )]
    AmbiguousPath(String),
    #[error("the request is in a loop: some endpoint leads back to this gateway")]
    Loop,
    #[error("this gateway has no pool state from the controller yet")]
    NoState,
    #[error("the controller knows no pools")]
    NoPools,
    #[error("the controller knows no pool `{0}`")]
    UnknownPool(String),
    #[error("this needs an API key, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`")]
    MissingKey,
    #[error("the API key is not one that this gateway knows")]
    WrongKey,
    #[error("this API key is for certain models only, so the request must name its model, and name it once")]
    KeyNeedsModel,
    #[error("this API key is at its limit of {most} requests at once")]
    KeyRequests { most: u32 },
    #[error("this API key has used its {per_minute} tokens a minute. Try again in {wait_seconds} s")]
    KeyTokens { per_minute: u64, wait_seconds: u32 },
    /// With the models that the client may use.
    #[error("no pool serves the model `{model}` to this client{}", describe_choices(.choices))]
    UnknownModel { model: String, choices: Vec<String> },
    #[error(
        "pools in several namespaces serve the model `{0}`, and the gateway's call to the picker names no Service"
    )]
    AmbiguousModel(String),
    /// The Router has no pod for the request in this pool.
    #[error("{}", describe(*.0, .1))]
    Rejected(Rejection, String),
    /// With how the last attempt ended.
    #[error("no pod answered: the last one that was tried {0}")]
    NoPodAnswered(Outcome),
    #[error(
        "no route leads to the fallback pool `{0}`. Add one that matches the header x-podpick-fallback-pool"
    )]
    FallbackHasNoRoute(String),
    #[error("the request body is larger than {cap} bytes (maxBodyBytes)")]
    BodyTooLarge { cap: usize },
    #[error("a compressed body of this size may inflate to {cap} bytes. Send it uncompressed")]
    InflatesTooFar { cap: usize },
    #[error(
        "too many bytes of request bodies are held at once for this client or connection (bodyBudgetBytes)"
    )]
    OverBudget,
    #[error("no more of the request body came for {timeout_ms} ms (uploadTimeoutMs)")]
    UploadStalled { timeout_ms: u64 },
    #[error("the request names no model in its body or by ?model=, and there are several pools")]
    ModelRequired,
    #[error(
        "the model cannot be read: the body is not valid UTF-8 JSON, nor a form or message of its declared type"
    )]
    UnreadableBody,
    #[error("the model cannot be read: content-encoding `{0}` is not gzip, deflate or zstd")]
    UnknownEncoding(String),
    #[error("the pool depends on the model, and bodies are not read (headersOnly)")]
    HeadersOnly,
    #[error("a rewrite applies to this model, and gRPC messages cannot be rewritten")]
    CannotRewrite,
    /// A picker cannot hand back a body that has trailers without Envoy sending it twice.
    #[error("this gateway cannot pass on a request with trailers")]
    Trailers,
    #[error("the filter failed on this request; Envoy's log has the cause")]
    Panic,
}

/// The API whose errors a client can read.
#[derive(Clone, Copy, PartialEq)]
pub enum ErrorFormat {
    OpenAi,
    Anthropic,
    Ollama,
    Grpc,
}

/// A response made in the proxy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    /// JSON, or for gRPC the status message.
    pub body: String,
    /// The status to give in place of `status`, if the client speaks gRPC.
    pub grpc_code: Option<u32>,
}

impl Reply {
    pub fn json(status: u16, body: &serde_json::Value) -> Self {
        Self {
            status,
            headers: vec![("content-type", "application/json".to_owned())],
            body: body.to_string(),
            grpc_code: None,
        }
    }
}

impl Refusal {
    pub fn unknown_model(model: &str) -> Self {
        Self::UnknownModel { model: model.to_owned(), choices: Vec::new() }
    }

    pub fn over_quota(quota: Quota, over: OverQuota) -> Self {
        match over.seconds_until_tokens {
            Some(wait_seconds) => Self::KeyTokens { per_minute: quota.tokens_per_minute, wait_seconds },
            None => Self::KeyRequests { most: quota.max_requests },
        }
    }

    /// Whether it belongs in the list of recent requests. A scanner's would push all others out.
    pub fn is_worth_listing(&self) -> bool {
        !matches!(self, Self::MissingKey | Self::WrongKey | Self::PathNotAllowed(_) | Self::AmbiguousPath(_))
    }

    /// The reply's `error.code`.
    pub fn code(&self) -> &'static str {
        self.classify().1
    }

    /// The gateway's counter for it, if it has one. The Router counts its own rejections for their pool.
    pub fn count(&self) -> Option<Count> {
        match self {
            Self::PathNotAllowed(_) | Self::AmbiguousPath(_) => Some(Count::RefusedPath),
            Self::OverBudget => Some(Count::RefusedBodyBudget),
            Self::Loop => Some(Count::RefusedLoop),
            Self::MissingKey | Self::WrongKey => Some(Count::RefusedKey),
            Self::UnknownModel { .. } => Some(Count::RefusedModel),
            _ => None,
        }
    }

    /// Its status, code and dropped reason.
    fn classify(&self) -> (u16, &'static str, Option<&'static str>) {
        match self {
            Self::PathNotAllowed(_) | Self::AmbiguousPath(_) => (404, "path_not_allowed", None),
            Self::Loop => (508, "loop_detected", None),
            Self::NoState => (503, "no_state", None),
            Self::NoPools | Self::UnknownPool(_) => (503, "unknown_pool", None),
            Self::MissingKey | Self::WrongKey => (401, "invalid_api_key", None),
            Self::KeyNeedsModel => (400, "model_required", None),
            Self::KeyRequests { .. } => (429, "key_request_limit", None),
            Self::KeyTokens { .. } => (429, "key_token_limit", None),
            Self::UnknownModel { .. } => (404, "model_not_found", None),
            Self::AmbiguousModel(_) => (503, "ambiguous_model", None),
            Self::NoPodAnswered(_) => (503, "no_pod_answered", None),
            Self::FallbackHasNoRoute(_) => (503, "no_fallback_route", None),
            Self::BodyTooLarge { .. } | Self::InflatesTooFar { .. } => (413, "body_too_large", None),
            Self::OverBudget => (503, "body_budget_exhausted", None),
            Self::UploadStalled { .. } => (408, "upload_timeout", None),
            Self::ModelRequired | Self::HeadersOnly | Self::Rejected(Rejection::NoPoolToSearch, _) => {
                (400, "model_required", None)
            }
            Self::UnreadableBody => (400, "unreadable_body", None),
            Self::UnknownEncoding(_) => (415, "unsupported_encoding", None),
            Self::CannotRewrite => (400, "cannot_rewrite", None),
            Self::Trailers => (400, "trailers_unsupported", None),
            Self::Panic => (500, "internal_error", None),
            Self::Rejected(Rejection::Saturated, _) => (429, "saturated", Some("rejected-saturated")),
            Self::Rejected(Rejection::QueueFull, _) => (429, "queue_full", Some("rejected-saturated")),
            Self::Rejected(Rejection::Expired, _) => (429, "queue_timeout", Some("rejected-ttl-expired")),
            Self::Rejected(Rejection::NoneEligible, _) => {
                (503, "no_eligible_endpoints", Some("rejected-no-endpoints"))
            }
            Self::Rejected(Rejection::NoPrefillPod, _) => {
                (503, "no_prefill_endpoints", Some("rejected-no-endpoints"))
            }
            Self::Rejected(..) => (503, "no_endpoints", Some("rejected-no-endpoints")),
        }
    }

    pub fn reply(&self, format: ErrorFormat) -> Reply {
        let (status, code, dropped) = self.classify();
        let (openai_type, anthropic_type, grpc_code) = match status {
            400 | 408 | 415 => ("invalid_request_error", "invalid_request_error", 3),
            401 => ("invalid_request_error", "authentication_error", 16),
            404 => ("invalid_request_error", "not_found_error", 5),
            413 => ("invalid_request_error", "request_too_large", 8),
            429 => ("rate_limit_error", "rate_limit_error", 8),
            _ => ("server_error", "api_error", 14),
        };
        let message = format!("podpick: {self}");
        let mut reply = match format {
            ErrorFormat::OpenAi => {
                let error = json!({"message": message, "type": openai_type, "param": null, "code": code});
                Reply::json(status, &json!({"error": error}))
            }
            ErrorFormat::Anthropic => {
                let error = json!({"message": message, "type": anthropic_type, "code": code});
                Reply::json(status, &json!({"type": "error", "error": error}))
            }
            ErrorFormat::Ollama => Reply::json(status, &json!({"error": message, "code": code})),
            ErrorFormat::Grpc => {
                Reply { status, headers: Vec::new(), body: message, grpc_code: Some(grpc_code) }
            }
        };
        if let Some(reason) = dropped {
            reply.headers.push((DROPPED_HEADER, reason.to_owned()));
        }
        match (self, status) {
            (Self::KeyTokens { wait_seconds, .. }, _) => {
                reply.headers.push(("retry-after", wait_seconds.to_string()))
            }
            (_, 429) => reply.headers.push(("retry-after", "1".to_owned())),
            (_, 401) => reply.headers.push(("www-authenticate", "Bearer".to_owned())),
            _ => {}
        }
        reply
    }
}

fn describe_choices(models: &[String]) -> String {
    if models.is_empty() { String::new() } else { format!(". It may use: {}", models.join(", ")) }
}

fn describe(rejection: Rejection, pool: &str) -> String {
    let cause = match rejection {
        Rejection::NoPoolToSearch => {
            return "the pool that stored this response is not known. Add ?model=NAME".to_owned();
        }
        Rejection::Saturated => "is saturated, and this request's priority is negative",
        Rejection::QueueFull => "is saturated, and its queue is full",
        Rejection::Expired => "had no room for this request in time (flowControl.timeoutMs)",
        Rejection::NoneEligible => "has no ready decode endpoint that the subset hint and the selector allow",
        Rejection::NoPrefillPod => "has no ready prefill endpoint that its decode endpoints can pair with",
        Rejection::NoEndpoints => "has no ready endpoints",
    };
    format!("the pool `{pool}` {cause}")
}
