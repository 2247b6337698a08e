//! How an attempt on a pod ended, judged by what the client got and not by the response's headers.

use std::fmt;

pub use crate::shared::{Outcome, OutcomeKind};

impl From<OutcomeKind> for Outcome {
    fn from(kind: OutcomeKind) -> Self {
        Self { kind: kind.into(), ..Self::default() }
    }
}

impl Outcome {
    pub fn with_status(kind: OutcomeKind, status: u16) -> Self {
        Self { status: Some(status.into()), ..kind.into() }
    }

    /// The outcome of a response, or an error event, that has this status and is no success.
    pub fn of_error(status: u16) -> Self {
        let kind = match status {
            // 529 is Anthropic's "overloaded".
            429 | 503 | 529 => OutcomeKind::Full,
            // vLLM answers 501 to a request for an API that its model does not have.
            301..=303 | 307 | 308 | 400..=499 | 501 => OutcomeKind::Refused,
            300..=399 => OutcomeKind::Inconclusive,
            _ => OutcomeKind::Failed,
        };
        Self::with_status(kind, status)
    }

    /// The outcome of a gRPC call that has ended with this code.
    pub fn of_grpc(code: u16) -> Self {
        match code {
            0 => OutcomeKind::Delivered.into(),
            // CANCELLED and DEADLINE_EXCEEDED. The client sets the deadline.
            1 | 4 => OutcomeKind::ClientLeft.into(),
            // UNKNOWN, INTERNAL and DATA_LOSS.
            2 | 13 | 15 => Self::of_error(500),
            // RESOURCE_EXHAUSTED and UNAVAILABLE.
            8 | 14 => Self::of_error(503),
            5 => Self::of_error(404),
            7 => Self::of_error(403),
            16 => Self::of_error(401),
            _ => Self::of_error(400),
        }
    }

    /// The outcome of an attempt that Envoy ended itself, by Envoy's response code details.
    pub fn of_details(details: &str) -> Self {
        let mentions = |words: &[&str]| words.iter().any(|word| details.contains(word));
        let kind = if details.starts_with("upstream_reset") {
            if mentions(&["overflow"]) {
                // One of Envoy's own circuit breakers.
                OutcomeKind::Inconclusive
            } else if mentions(&["connection_failure", "connection_timeout", "refused_stream"]) {
                OutcomeKind::Unreachable
            } else {
                OutcomeKind::Cut
            }
        } else if mentions(&["response_timeout", "upstream_per_try", "stream_idle_timeout"]) {
            OutcomeKind::Stalled
        } else {
            OutcomeKind::ClientLeft
        };
        kind.into()
    }

    /// Whether the attempt counts as one that the pod failed.
    pub fn is_failure(self) -> bool {
        use OutcomeKind::{Cut, Failed, Full, PassedOver, Stalled, Unreachable};
        matches!(self.kind(), Full | Failed | Cut | Stalled | Unreachable | PassedOver)
    }

    /// Whether another pod may serve the request. These refusals depend on a pod's key, its models and its paths.
    pub fn may_be_the_pods_fault(self) -> bool {
        let is_about_the_pod = matches!(self.status, Some(301..=308 | 401 | 403 | 404 | 405 | 501));
        self.is_failure() || (self.kind() == OutcomeKind::Refused && is_about_the_pod)
    }

    /// Whether the pod has taken the request. One that is full or out of reach has not.
    pub fn was_taken(self) -> bool {
        !matches!(self.kind(), OutcomeKind::Full | OutcomeKind::Unreachable | OutcomeKind::PassedOver)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let status = self.status.unwrap_or_default();
        match self.kind() {
            _ if self.is_hollow => f.write_str("gave an answer that is not from a model"),
            OutcomeKind::Full | OutcomeKind::Refused => write!(f, "answered {status}"),
            OutcomeKind::Failed => write!(f, "gave the error {status}"),
            OutcomeKind::Cut => f.write_str("broke off its response"),
            OutcomeKind::Stalled => f.write_str("gave no token in time"),
            OutcomeKind::Unreachable => f.write_str("took no connection"),
            OutcomeKind::PassedOver => f.write_str("took no connection, or answered 503"),
            OutcomeKind::Delivered => f.write_str("delivered"),
            OutcomeKind::ClientLeft | OutcomeKind::Inconclusive => f.write_str("failed earlier requests"),
        }
    }
}
