//! The requests that podpick answers itself, and what it says.

use std::fmt;

use podpick_wire::counters::Count;
use podpick_wire::names::DROPPED_HEADER;
use serde_json::json;

use crate::event::Rejection;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// With the request's method and path.
    PathNotAllowed(String),
    /// The same, for a path that servers could read in different ways.
    AmbiguousPath(String),
    /// It has passed through so many proxies that it must be going round in a circle.
    Loop,
    NoState,
    NoPools,
    UnknownPool(String),
    UnknownModel(String),
    /// Several namespaces claim this model, and a picker's caller has not said which it means.
    AmbiguousModel(String),
    /// The Router has no pod for the request in this pool.
    Rejected(Rejection, String),
    BodyTooLarge {
        cap: usize,
    },
    /// A compressed body grows past this many bytes, which is too much for its size.
    InflatesTooFar {
        cap: usize,
    },
    /// There is no memory left for the body.
    OverBudget,
    UploadStalled {
        timeout_ms: u64,
    },
    /// The pool or a rewrite depends on the model, and these say why that cannot be had or changed.
    ModelRequired,
    UnreadableBody,
    UnknownEncoding(String),
    HeadersOnly,
    CannotRewrite,
    /// A picker cannot hand back a body that has trailers without Envoy sending it twice.
    Trailers,
    /// A bug of ours.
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
    pub headers: Vec<(&'static str, &'static str)>,
    /// JSON, or for gRPC the status message.
    pub body: String,
    /// The status to give in place of `status`, if the client speaks gRPC.
    pub grpc_code: Option<u32>,
}

impl Reply {
    pub fn json(status: u16, body: &serde_json::Value) -> Self {
        Self {
            status,
            headers: vec![("content-type", "application/json")],
            body: body.to_string(),
            grpc_code: None,
        }
    }
}

impl Refusal {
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
            Self::UnknownModel(_) => (404, "model_not_found", None),
            Self::AmbiguousModel(_) => (503, "ambiguous_model", None),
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
            reply.headers.push((DROPPED_HEADER, reason));
        }
        if status == 429 {
            reply.headers.push(("retry-after", "1"));
        }
        reply
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::PathNotAllowed(request) => write!(
                f,
                "`{request}` is not an inference request. To let it through, add it to allowPaths in plugin_config"
            ),
            Self::AmbiguousPath(request) => write!(
                f,
                "servers could read `{request}` in different ways, so not even allowPaths opens it. Once decoded, a path \
                 may have no `.` or `..` segment, no control character, and none of % ? # ; \\"
            ),
            Self::Loop => write!(f, "the request is in a loop: some endpoint leads back to this gateway"),
            Self::NoState => write!(f, "this gateway has no pool state from the controller yet"),
            Self::NoPools => write!(f, "the controller knows no pools"),
            Self::UnknownPool(pool) => write!(f, "the controller knows no pool `{pool}`"),
            Self::UnknownModel(model) => write!(f, "no pool serves the model `{model}`"),
            Self::AmbiguousModel(model) => write!(
                f,
                "pools in several namespaces serve the model `{model}`, and the gateway's call to the picker names no Service"
            ),
            Self::InflatesTooFar { cap } => {
                write!(f, "a compressed body of this size may inflate to {cap} bytes. Send it uncompressed")
            }
            Self::BodyTooLarge { cap } => {
                write!(f, "the request body is larger than {cap} bytes (maxBodyBytes)")
            }
            Self::OverBudget => write!(
                f,
                "too many bytes of request bodies are held at once for this client or connection (bodyBudgetBytes)"
            ),
            Self::UploadStalled { timeout_ms } => {
                write!(f, "no more of the request body came for {timeout_ms} ms (uploadTimeoutMs)")
            }
            Self::ModelRequired => {
                write!(f, "the request names no model in its body or by ?model=, and there are several pools")
            }
            Self::Trailers => write!(f, "this gateway cannot pass on a request with trailers"),
            Self::UnreadableBody => write!(
                f,
                "the model cannot be read: the body is not valid UTF-8 JSON, nor a form or message of its declared type"
            ),
            Self::UnknownEncoding(name) => {
                write!(f, "the model cannot be read: content-encoding `{name}` is neither gzip nor deflate")
            }
            Self::HeadersOnly => {
                write!(f, "the pool depends on the model, and bodies are not read (headersOnly)")
            }
            Self::CannotRewrite => {
                write!(f, "a rewrite applies to this model, and gRPC messages cannot be rewritten")
            }
            Self::Panic => write!(f, "the filter failed on this request; Envoy's log has the cause"),
            Self::Rejected(rejection, pool) => {
                let cause = match rejection {
                    Rejection::NoPoolToSearch => {
                        return write!(f, "the pool that stored this response is not known. Add ?model=NAME");
                    }
                    Rejection::Saturated => "is saturated, and this request's priority is negative",
                    Rejection::QueueFull => "is saturated, and its queue is full",
                    Rejection::Expired => "had no room for this request in time (flowControl.timeoutMs)",
                    Rejection::NoneEligible => {
                        "has no ready decode endpoint that the subset hint and the selector allow"
                    }
                    Rejection::NoPrefillPod => {
                        "has no ready prefill endpoint that its decode endpoints can pair with"
                    }
                    Rejection::NoEndpoints => "has no ready endpoints",
                };
                write!(f, "the pool `{pool}` {cause}")
            }
        }
    }
}
