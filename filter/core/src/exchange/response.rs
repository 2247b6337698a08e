//! The response half of an exchange: credit the pod that served, and note its first token.

use podpick_wire::names::SERVED_HEADER;

use super::{Exchange, Phase, number};
use crate::attribution::{Ending, attribute};
use crate::host::{Site, Stream};

impl Exchange {
    pub fn handle_response_headers(&mut self, site: &Site, stream: &mut dyn Stream, end: bool) {
        if !matches!(self.phase, Phase::Sent) {
            // Envoy has answered a request that we were still holding, so a decision would come too late.
            return self.finish();
        }
        let status = number(stream.response_header(":status")).unwrap_or(0);
        let served = self.attribute(stream, Some(status));
        if site.config.expose_served {
            stream.set_response_header(SERVED_HEADER, served.as_deref());
        }
        match served {
            Some(served) if !end => {
                self.endpoints = vec![served];
                self.phase = Phase::Answered;
            }
            _ => self.finish(),
        }
    }

    /// Whether [`Self::handle_response_body`] has anything left to learn before the body's end.
    pub fn wants_response_body(&self) -> bool {
        matches!(self.phase, Phase::Answered)
    }

    pub fn handle_response_body(&mut self, size: usize, end: bool) {
        if size > 0 && matches!(self.phase, Phase::Answered) {
            self.progress.first_token = true;
            self.phase = Phase::Decoding;
        }
        // Told now, the Router knows before the client can send its next request.
        if end {
            self.finish();
        }
    }

    /// Records the attempts, and returns the pod that served. `status` is `None` if no response began.
    pub(super) fn attribute(&mut self, stream: &dyn Stream, status: Option<u16>) -> Option<String> {
        let last = stream.upstream_address()?;
        let ending = match (status, stream.response_details()) {
            (Some(status), Some(details)) => Ending::of(&details, status),
            _ => Ending::Abandoned,
        };
        let attribution = attribute(&self.endpoints, last, || stream.attempts().unwrap_or(1), ending);
        self.progress.attribution.insert(attribution).served.clone()
    }
}
