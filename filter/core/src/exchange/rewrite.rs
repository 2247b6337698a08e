//! Puts another model in a request, wherever the request names one. No other byte changes.

use podpick_wire::config::ControlHeader;
use podpick_wire::state::Pool;

use super::Exchange;
use super::pick::Read;
use crate::budget::{IfDenied, SMALL_BYTES};
use crate::host::{Stream, WorkerContext};
use crate::refusal::Refusal;
use crate::request::parser::ModelPlace;
use crate::request::rewrite;

impl Exchange {
    /// Returns the model that the pod is asked for, if that is not the one that the client `asked` for.
    pub(super) fn rewrite_model(
        &mut self,
        worker: &mut WorkerContext,
        stream: &mut dyn Stream,
        pool: &Pool,
        asked: Option<String>,
        read: &mut Read,
    ) -> Result<Option<String>, Refusal> {
        let place = read.request.model_place.take();
        if asked.is_none() && place.is_none() {
            return Ok(None);
        }
        let by_rule = rewrite::target(&pool.rewrites, asked.as_deref(), worker.rng);
        let target = match by_rule.or(self.head.control(ControlHeader::Rewrite)) {
            Some(target) if Some(target) != asked.as_deref() => target.to_owned(),
            _ => return Ok(None),
        };
        if let Some(place) = place {
            self.rewrite_body(worker, stream, &place, read.decompressed.take(), &target)?;
        } else if read.request.model.is_some() {
            return Err(Refusal::CannotRewrite);
        }
        if asked.is_some() && self.head.url.model().as_deref() == asked.as_deref() {
            stream.set_request_header(":path", Some(&self.head.url.with_model(&target)));
        }
        self.client_model = asked;
        Ok(Some(target))
    }

    /// A body that came compressed goes on plain.
    fn rewrite_body(
        &mut self,
        worker: &mut WorkerContext,
        stream: &mut dyn Stream,
        place: &ModelPlace,
        decompressed: Option<Vec<u8>>,
        target: &str,
    ) -> Result<(), Refusal> {
        let (size, (part, text)) = (self.upload.received, place.edit(target));
        if let Some(mut plain) = decompressed {
            plain.splice(part, text.into_bytes());
            if !self.upload.cover(worker, stream, plain.len(), IfDenied::IsRefused) {
                return Err(Refusal::OverBudget);
            }
            stream.set_request_header("content-encoding", None);
            stream.splice_request_body(size, 0..size, &plain);
            self.upload.received = plain.len();
            self.is_large = plain.len() > SMALL_BYTES;
        } else {
            self.upload.received = size.saturating_sub(part.len()) + text.len();
            stream.splice_request_body(size, part, text.as_bytes());
        }
        if self.head.length.is_some() {
            stream.set_request_header("content-length", Some(&self.upload.received.to_string()));
        }
        Ok(())
    }
}
