//! What the status of a pod's response says of the attempt.

use super::intake::Intake;
use super::number;
use crate::host::Stream;
use crate::response::outcome::{Outcome, OutcomeKind};

pub const GRPC_STATUS: &str = "grpc-status";

/// `None` if the pod has accepted the request, which says nothing yet: vLLM sends 200 before it has done anything.
pub fn outcome_of_headers(intake: &Intake, stream: &dyn Stream, end: bool) -> Option<Outcome> {
    let header = |name| number::<u16>(&stream.response_header(name)?);
    // gRPC reports an error in a response of headers alone, with HTTP status 200.
    let grpc_code = if intake.head.is_grpc && end { header(GRPC_STATUS) } else { None };
    match (grpc_code, header(":status").unwrap_or(0)) {
        (Some(code @ 1..), _) => Some(Outcome::of_grpc(code)),
        (None, 200) if end && intake.api.is_some() => Some(OutcomeKind::Cut.into()),
        (_, 101 | 200..300) => None,
        (_, status) => Some(Outcome::of_error(status)),
    }
}
