//! The response half of an exchange: credit the pod that served, and read what it sends.

use podpick_wire::config::PluginConfig;
use podpick_wire::names::SERVED_HEADER;

use super::{Exchange, Phase, number};
use crate::Micros;
use crate::attribution::{Ending, attribute};
use crate::event::Attribution;
use crate::host::Stream;
use crate::prompt::mix;
use crate::response::Reader;

impl Exchange {
    pub fn handle_response_headers(&mut self, config: &PluginConfig, stream: &mut dyn Stream, end: bool) {
        if !matches!(self.phase, Phase::Sent) {
            // Envoy has answered a request that we were still holding, so a decision would come too late.
            return self.finish();
        }
        let header = |name| number::<u16>(&stream.response_header(name)?);
        // gRPC reports an error in a response of headers alone, with HTTP status 200.
        let status = match (self.head.is_grpc && end).then(|| header("grpc-status")).flatten() {
            None | Some(0) => header(":status").unwrap_or(0),
            Some(2 | 4 | 8 | 13 | 14) => 503,
            Some(_) => 400,
        };
        let served = self.attribute(stream, Some(status));
        if config.expose_served {
            stream.set_response_header(SERVED_HEADER, served.as_deref());
        }
        let Some(served) = served.filter(|_| !end) else { return self.finish() };
        self.endpoints = vec![served];
        self.phase = Phase::Answered;
        if let Some(api) = self.api.filter(|_| status < 300) {
            self.reader = Some(Box::new(Reader::new(api.response(), self.client_model.as_deref())));
            if self.client_model.is_some() {
                stream.set_response_header("content-length", None);
            }
        }
    }

    /// Whether [`Self::handle_response_body`] needs the chunks. If not, only the body's end matters.
    pub fn wants_response_body(&self) -> bool {
        self.reader.is_some()
    }

    /// Returns what to send in place of `chunk`, if it must change. `now` is called at the first token only.
    pub fn handle_response_body(
        &mut self,
        chunk: &[u8],
        end: bool,
        now: impl FnOnce() -> Micros,
    ) -> Option<Vec<u8>> {
        let mut changed = None;
        if let Some(reader) = &mut self.reader {
            changed = reader.feed(chunk);
            if let Some(id) = reader.take_id() {
                self.progress.stored = Some(mix(self.hash_key, id));
            }
            if matches!(self.phase, Phase::Answered) && reader.has_token() {
                self.progress.first_token = Some(now().saturating_sub(self.sent_at));
                self.phase = Phase::Decoding;
            }
        }
        // Told now, the Router knows before the client can send its next request.
        if end {
            self.finish();
        }
        changed
    }

    /// Records the attempts, and returns the pod that served. `status` is `None` if no response began.
    pub(super) fn attribute(&mut self, stream: &dyn Stream, status: Option<u16>) -> Option<String> {
        let last = stream.upstream_address()?;
        let ending = match status {
            // Envoy's own replies are all errors, so a success needs no call to tell.
            Some(status @ 200..300) => Ending::Answered(status),
            Some(status) => {
                stream.response_details().map_or(Ending::Abandoned, |details| Ending::of(&details, status))
            }
            None => Ending::Abandoned,
        };
        let attribution = attribute(&self.endpoints, last, || stream.attempts(), ending);
        self.progress
            .attribution
            .insert(Attribution { pool: self.pick.pool.clone(), ..attribution })
            .served
            .clone()
    }
}
