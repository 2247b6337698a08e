//! The response half of an exchange: credit the pod that served, and read what it sends.

use podpick_wire::names::SERVED_HEADER;

use super::{Exchange, Phase, number};
use crate::Micros;
use crate::event::{Attribution, Progress};
use crate::host::{Stream, WorkerContext};
use crate::request::prompt::mix;
use crate::response::attribution::attribute;
use crate::response::outcome::{Outcome, OutcomeKind};
use crate::response::{Format, Reader};

const GRPC_STATUS: &str = "grpc-status";

impl Exchange {
    pub fn handle_response_headers(
        &mut self,
        worker: &mut WorkerContext,
        stream: &mut dyn Stream,
        end: bool,
    ) {
        // There will be no retry now.
        self.upload.release(worker.budget);
        if !matches!(self.phase, Phase::Sent) {
            // Envoy has answered a request that we were still holding, so a decision would come too late.
            return self.finish();
        }
        let outcome = self.outcome_at_headers(stream, end);
        let readable = if outcome.is_none() && !end { self.api } else { None };
        let served = self.attribute(stream, outcome, readable.is_some());
        if worker.config.expose_served {
            stream.set_response_header(SERVED_HEADER, served.as_deref());
        }
        let (Some(served), false) = (served, end) else { return self.finish() };
        self.endpoints = vec![served];
        self.phase = Phase::Answered;
        if self.upload.is_worth_freeing() {
            stream.drop_request_body();
        }
        let model = self.client_model.as_deref();
        if let Some(api) = readable {
            self.reader = Some(Box::new(Reader::new(api.response(), model)));
        } else if model.is_some() && outcome.is_none() && is_json(stream) {
            self.renamer = Some(Box::new(Reader::new(Format::Json { stored: false }, model)));
        } else {
            return;
        }
        if model.is_some() {
            stream.set_response_header("content-length", None);
        }
    }

    /// The host will not see the response's body, so its headers must settle the request. Call it before those.
    pub fn forgo_response_body(&mut self) {
        self.api = None;
        self.client_model = None;
    }

    /// Whether [`Self::handle_response_body`] needs the chunks. If not, only the body's end matters.
    pub fn wants_response_body(&self) -> bool {
        self.reader.is_some() || self.renamer.is_some()
    }

    /// Returns what to send in place of `chunk`, if it must change. `now` is called at the first token only.
    pub fn handle_response_body(
        &mut self,
        chunk: &[u8],
        end: bool,
        now: impl FnOnce() -> Micros,
    ) -> Option<Vec<u8>> {
        let mut changed = self.renamer.as_mut().and_then(|renamer| renamer.feed(chunk));
        if let Some(reader) = &mut self.reader {
            changed = reader.feed(chunk);
            if let Some(id) = reader.take_id() {
                self.progress.stored = Some(mix(self.hash_key, id));
            }
            let outcome = if end { Some(reader.outcome_at_end()) } else { reader.error() };
            let is_delivered = outcome.is_some_and(|outcome| outcome.kind == OutcomeKind::Delivered);
            if matches!(self.phase, Phase::Answered) && (reader.has_token() || is_delivered) {
                self.progress.first_token = Some(now().saturating_sub(self.sent_at));
                if let Some(notes) = &mut self.notes {
                    notes.first_token = self.progress.first_token;
                }
                self.phase = Phase::Decoding;
            }
            if let Some(outcome) = outcome {
                self.settle(outcome);
            }
        }
        // Told now, the Router knows before the client can send its next request.
        if end {
            self.finish();
        }
        changed
    }

    /// With trailers, no body callback says that the response has ended. gRPC gives its status here.
    pub fn handle_response_trailers(&mut self, stream: &dyn Stream, now: impl FnOnce() -> Micros) {
        if self.reader.is_some()
            && let Some(code @ 1..) = stream.response_trailer(GRPC_STATUS).and_then(|code| number(&code))
        {
            self.settle(Outcome::of_grpc(code));
        }
        self.handle_response_body(&[], true, now);
    }

    /// That the first choice has sent headers is no news. Told along with the first token, it saves a message, and
    /// a Router that has taken over in between still learns which pod served.
    pub(super) fn can_wait_for_token(&self) -> bool {
        let is_plain =
            |attempts: &Attribution| attempts.awaits_token && !attempts.fallback && !attempts.unexpected;
        let Progress { attribution, first_token: None, stored: None, outcome: None, finished: false, .. } =
            &self.progress
        else {
            return false;
        };
        attribution.as_ref().is_some_and(is_plain)
    }

    /// The request is over, and its response has not come to an end.
    pub(super) fn handle_interruption(&mut self, stream: &dyn Stream) {
        let by_envoy = || self.outcome_of_details(&stream.response_details().unwrap_or_default());
        if matches!(self.phase, Phase::Sent) {
            self.attribute(stream, Some(by_envoy()), false);
        } else if let Some(reader) = &self.reader {
            let outcome = by_envoy();
            self.settle(match outcome.kind {
                // Many clients hang up as soon as they have the last event.
                _ if reader.has_ended() => reader.outcome_at_end(),
                // The route's timeout was too short for a pod that was giving tokens.
                OutcomeKind::Stalled if reader.has_token() => OutcomeKind::ClientLeft.into(),
                _ => outcome,
            });
        }
    }

    /// `None` if the pod has accepted the request, which says nothing yet: vLLM sends 200 before it has done anything.
    fn outcome_at_headers(&self, stream: &dyn Stream, end: bool) -> Option<Outcome> {
        let header = |name| number::<u16>(&stream.response_header(name)?);
        // gRPC reports an error in a response of headers alone, with HTTP status 200.
        let grpc_code = if self.head.is_grpc && end { header(GRPC_STATUS) } else { None };
        let by_pod = match (grpc_code, header(":status").unwrap_or(0)) {
            (Some(code @ 1..), _) => Outcome::of_grpc(code),
            (None, 200) if end && self.api.is_some() => OutcomeKind::Cut.into(),
            // Envoy's own replies are all errors, so a success needs no call to tell.
            (_, 101 | 200..300) => return None,
            // A pod that lacks a stored response is not at fault.
            (_, 404) if self.pick.continues.is_some() => {
                Outcome { kind: OutcomeKind::Inconclusive, status: Some(404) }
            }
            // Nor is one that was shown another pool's key.
            (_, status @ (401 | 403)) if self.is_search => {
                Outcome { kind: OutcomeKind::Inconclusive, status: Some(status) }
            }
            (_, status) => Outcome::of_error(status),
        };
        // `upstream.address` is set on Envoy's own replies too, so only the details tell them apart.
        let details = stream.response_details().unwrap_or_default();
        Some(if details == "via_upstream" { by_pod } else { self.outcome_of_details(&details) })
    }

    /// A pod that still waits for the body is not late.
    fn outcome_of_details(&self, details: &str) -> Outcome {
        let outcome = Outcome::of_details(details);
        let is_about_time = matches!(outcome.kind, OutcomeKind::ClientLeft | OutcomeKind::Stalled);
        if is_about_time && self.upload.is_open { OutcomeKind::Inconclusive.into() } else { outcome }
    }

    /// Records the attempts, and returns the pod that served.
    fn attribute(
        &mut self,
        stream: &dyn Stream,
        outcome: Option<Outcome>,
        awaits_token: bool,
    ) -> Option<String> {
        let last = stream.upstream_address()?;
        if self.is_search {
            self.endpoints = vec![last.clone()];
        }
        let attribution = attribute(&self.endpoints, last, || stream.attempts(), outcome);
        let served = attribution.served.clone();
        self.progress.attribution =
            Some(Attribution { pool: self.pick.pool.clone(), awaits_token, ..attribution });
        if let Some(outcome) = outcome {
            self.settle(outcome);
        }
        served
    }

    /// An attempt has one outcome, and the first sign of it counts.
    fn settle(&mut self, outcome: Outcome) {
        if !self.is_settled {
            self.is_settled = true;
            self.progress.outcome = Some(outcome);
        }
    }
}

/// Whether the response is JSON, whole or in events.
fn is_json(stream: &dyn Stream) -> bool {
    let content_type = stream.response_header("content-type").unwrap_or_default();
    content_type.starts_with(b"application/json") || content_type.starts_with(b"text/event-stream")
}
