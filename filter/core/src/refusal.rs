//! The requests that podpick answers itself, and what it says.

use std::fmt;

use serde_json::json;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    NoState,
    NoPools,
    UnknownPool(String),
    UnknownModel(String),
    NoEndpoints {
        pool: String,
    },
    BodyTooLarge {
        cap: usize,
    },
    /// The pool depends on the body's model, and there is no memory left to hold the body.
    OverBudget,
}

/// A response made in the proxy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Json { status: u16, body: String },
    Grpc { code: u32, message: String },
}

impl Refusal {
    pub fn reply(&self, grpc: bool) -> Reply {
        const NOT_FOUND: u32 = 5;
        const RESOURCE_EXHAUSTED: u32 = 8;
        const UNAVAILABLE: u32 = 14;
        let (status, grpc_code, code) = match self {
            Self::NoState => (503, UNAVAILABLE, "no_state"),
            Self::NoPools | Self::UnknownPool(_) => (503, UNAVAILABLE, "unknown_pool"),
            Self::UnknownModel(_) => (404, NOT_FOUND, "model_not_found"),
            Self::NoEndpoints { .. } => (503, UNAVAILABLE, "no_endpoints"),
            Self::BodyTooLarge { .. } => (413, RESOURCE_EXHAUSTED, "body_too_large"),
            Self::OverBudget => (503, UNAVAILABLE, "body_budget_exhausted"),
        };
        let message = format!("podpick: {self}");
        if grpc {
            return Reply::Grpc { code: grpc_code, message };
        }
        let kind = if status < 500 { "invalid_request_error" } else { "server_error" };
        let body = json!({"error": {"message": message, "type": kind, "param": null, "code": code}});
        Reply::Json { status, body: body.to_string() }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NoState => write!(f, "this gateway has no pool state from the controller yet"),
            Self::NoPools => write!(f, "the controller knows no pools"),
            Self::UnknownPool(pool) => write!(f, "the controller knows no pool `{pool}`"),
            Self::UnknownModel(model) => write!(f, "no pool serves the model `{model}`"),
            Self::NoEndpoints { pool } => write!(f, "the pool `{pool}` has no ready endpoints"),
            Self::BodyTooLarge { cap } => {
                write!(f, "the request body is larger than {cap} bytes (maxBodyBytes)")
            }
            Self::OverBudget => write!(f, "too many large bodies are being read at once (bodyBudgetBytes)"),
        }
    }
}
