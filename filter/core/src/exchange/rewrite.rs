//! Puts another model in a request's body. No other byte changes.

use super::upload::Upload;
use crate::budget::{IfDenied, SMALL_BYTES};
use crate::host::{Stream, WorkerContext};
use crate::refusal::Refusal;
use crate::request::parser::ModelPlace;

/// A body that came compressed goes on plain.
pub(super) fn rewrite_body(
    upload: &mut Upload,
    worker: &mut WorkerContext,
    stream: &mut dyn Stream,
    place: &ModelPlace,
    decompressed: Option<Vec<u8>>,
    target: &str,
) -> Result<(), Refusal> {
    let (size, (part, text)) = (upload.received, place.edit(target));
    if let Some(mut plain) = decompressed {
        plain.splice(part, text.into_bytes());
        if !upload.cover(worker, stream, plain.len(), IfDenied::IsRefused) {
            return Err(Refusal::OverBudget);
        }
        stream.set_request_header("content-encoding", None);
        stream.splice_request_body(size, 0..size, &plain);
        upload.received = plain.len();
        upload.is_large = plain.len() > SMALL_BYTES;
    } else {
        upload.received = size.saturating_sub(part.len()) + text.len();
        stream.splice_request_body(size, part, text.as_bytes());
    }
    Ok(())
}
