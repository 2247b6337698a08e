//! A request on its way: have Envoy walk the list, credit the pod that served, and read what it sends.

use std::mem;

use podpick_wire::names::{
    ALL_POOLS, DESTINATION_HEADER, FALLBACK_HEADER, POOL_HEADER, PREFILL_HEADER, RANK_HEADER, RETRY_HEADER,
    SERVED_HEADER,
};
use podpick_wire::state::Pool;

use super::gate::Gate;
use super::intake::Intake;
use super::status::{GRPC_STATUS, outcome_of_headers};
use super::{base_url, number, retries};
use crate::event::{Attribution, Choice, Live, Pick, Progress, Reason, Usage};
use crate::host::{GateSupport, Stream, WorkerContext};
use crate::request::prompt::mix;
use crate::response::attribution::attribute;
use crate::response::outcome::{Outcome, OutcomeKind};
use crate::response::{Format, Reader};
use crate::{Micros, SECOND};

/// The Router hears this often that a response is still coming.
const FLOW_REPORTS: Micros = SECOND;

#[derive(Default)]
pub(super) struct Attempt {
    /// What the Router has not been told yet.
    pub progress: Progress,
    /// The time from sending the request to its first token.
    pub first_token: Option<Micros>,
    /// `None` for a request that cannot be moved, or on a host without a gate.
    pub gate: Option<Gate>,
    should_pass_gate: bool,
    /// When the Router was last told of output.
    flow_reported_at: Micros,
    /// The list that was sent. After the response headers, only the pod that serves.
    endpoints: Vec<String>,
    prefill: Option<String>,
    rank: Option<u32>,
    reason: Reason,
    sent_at: Micros,
    /// The list is a search for a stored response, so a pod that is passed over has not failed.
    is_search: bool,
    reader: Option<Box<Reader>>,
    /// For a response that is not judged, but must get the client's model back, or has the id of a job.
    skimmer: Option<Box<Reader>>,
    /// What the reader had counted when it ended.
    final_usage: Option<Usage>,
    /// The outcome is known.
    is_settled: bool,
}

impl Attempt {
    /// Sets the headers that make Envoy walk the list.
    pub fn send(
        &mut self,
        now: Micros,
        worker: &WorkerContext,
        intake: &mut Intake,
        stream: &mut dyn Stream,
        choice: Choice,
    ) {
        if intake.pick.pool.is_empty() {
            stream.set_request_header(POOL_HEADER, Some(choice.pool.as_deref().unwrap_or(ALL_POOLS)));
            intake.pick.pool = choice.pool.clone().unwrap_or_default();
        }
        self.is_search = choice.is_search;
        self.reason = choice.reason();
        self.should_pass_gate = worker.gate != GateSupport::Impossible && intake.can_move();
        self.gate = intake.pick.has_gate.then(|| Gate::new(now, worker.gate, &choice));
        let known_gate = (intake.pick.has_gate && !choice.lacks_gate).then_some(worker.gate);
        retries::set_headers(worker.config, intake, stream, &choice, known_gate);
        let list = choice.endpoints.join(",");
        stream.set_request_header(DESTINATION_HEADER, Some(&list));
        stream.set_destination(&list);
        if choice.prefill.is_some() {
            stream.set_request_header(PREFILL_HEADER, choice.prefill.as_deref());
        }
        if let Some(rank) = choice.rank {
            stream.set_request_header(RANK_HEADER, Some(&rank.to_string()));
        }
        if let Some(rank) = choice.rank.or(intake.head.rank) {
            intake.put_rank_in_body(stream, rank);
        }
        if let Some(directory) = worker.directory {
            let pool = directory.pool(&intake.pick.pool).map(|(_, pool)| pool);
            base_url::add_to_request(directory, pool, intake, choice.endpoints.first(), stream);
            let closes = pool.is_some_and(Pool::closes_connections);
            // On a route that others generate, the protocol to the pods is not known.
            if closes && worker.config.is_for_our_routes() && !intake.head.is_upgrade {
                stream.set_request_header("connection", Some("close"));
            }
        }
        self.endpoints = choice.endpoints;
        self.prefill = choice.prefill;
        self.rank = choice.rank;
        self.sent_at = now;
    }

    /// Returns whether a pod has answered, with a body to come.
    pub fn handle_headers(
        &mut self,
        worker: &WorkerContext,
        intake: &Intake,
        stream: &mut dyn Stream,
        end: bool,
    ) -> bool {
        let outcome = self.outcome_at_headers(intake, stream, end);
        let readable = if outcome.is_none() && !end { intake.api } else { None };
        let served = self.attribute(intake, stream, outcome, readable.is_some());
        if outcome.is_some() && self.gate.is_some() {
            stream.set_response_header(RETRY_HEADER, None);
        }
        if intake.has_fallen_back() {
            stream.set_response_header(FALLBACK_HEADER, Some(&intake.pick.pool));
        }
        let is_redirect = outcome.is_some_and(|outcome| matches!(outcome.status, Some(300..400)));
        if let (true, Some(directory), Some(address)) = (is_redirect, worker.directory, &served) {
            base_url::remove_from_redirect(directory, &intake.pick.pool, address, stream);
        }
        if worker.config.expose_served {
            stream.set_response_header(SERVED_HEADER, served.as_deref());
        }
        let (Some(served), false) = (served, end) else { return false };
        self.endpoints = vec![served];
        let model = intake.client_model.as_deref();
        if let Some(api) = readable {
            self.reader = Some(Box::new(Reader::new(api.response(), model)));
        } else if (model.is_some() || intake.makes_job()) && outcome.is_none() && is_json(stream) {
            self.skimmer = Some(Box::new(Reader::new(Format::Json { stored: intake.makes_job() }, model)));
        }
        if model.is_some() && self.wants_body() {
            stream.set_response_header("content-length", None);
        }
        true
    }

    pub fn wants_body(&self) -> bool {
        self.reader.is_some() || self.skimmer.is_some()
    }

    /// Returns what to send in place of `chunk`, if it must change.
    pub fn handle_body(
        &mut self,
        hash_key: u64,
        chunk: &[u8],
        end: bool,
        now: impl FnOnce() -> Micros,
    ) -> Option<Vec<u8>> {
        let is_judged = self.reader.is_some();
        let reader = self.reader.as_mut().or(self.skimmer.as_mut())?;
        let changed = reader.feed(chunk);
        if let Some(id) = reader.take_id() {
            self.progress.stored = Some(mix(hash_key, id));
        }
        if !is_judged {
            return changed;
        }
        let outcome = if end { Some(reader.outcome_at_end()) } else { reader.error() };
        let is_delivered = outcome.is_some_and(|outcome| outcome.kind() == OutcomeKind::Delivered);
        if self.first_token.is_none() && (reader.has_token() || is_delivered) {
            self.first_token = Some(now().saturating_sub(self.sent_at));
            self.progress.first_token = self.first_token;
            self.flow_reported_at = self.sent_at + self.first_token.unwrap_or(0);
        }
        if let Some(outcome) = outcome {
            self.settle(outcome);
        }
        changed
    }

    pub fn handle_flow(&mut self, now: Micros) {
        if self.first_token.is_some() && now >= self.flow_reported_at + FLOW_REPORTS {
            self.flow_reported_at = now;
            self.progress.is_flowing = true;
        }
    }

    /// gRPC gives its status here.
    pub fn handle_trailers(&mut self, stream: &dyn Stream) {
        if self.reader.is_some()
            && let Some(code @ 1..) = stream.response_trailer(GRPC_STATUS).and_then(|code| number(&code))
        {
            self.settle(Outcome::of_grpc(code));
        }
    }

    /// The request is over, and no response has begun.
    pub fn handle_no_response(&mut self, intake: &Intake, stream: &dyn Stream) {
        let outcome = outcome_of_details(intake, &stream.response_details().unwrap_or_default());
        self.attribute(intake, stream, Some(outcome), false);
    }

    /// The request is over, and its response has not come to an end.
    pub fn handle_interruption(&mut self, intake: &Intake, stream: &dyn Stream) {
        let Some(reader) = &self.reader else { return };
        let outcome = outcome_of_details(intake, &stream.response_details().unwrap_or_default());
        self.settle(match outcome.kind() {
            // Many clients hang up as soon as they have the last event.
            _ if reader.has_ended() => reader.outcome_at_end(),
            // The route's timeout was too short for a pod that was giving tokens.
            OutcomeKind::Stalled if reader.has_token() => OutcomeKind::ClientLeft.into(),
            _ => outcome,
        });
    }

    pub fn finish(&mut self) {
        if let Some(reader) = self.reader.take() {
            self.final_usage = Some(reader.usage());
            self.progress.usage = self.final_usage;
        }
        self.endpoints.clear();
    }

    /// The tokens so far.
    pub fn usage(&self) -> Usage {
        self.reader.as_ref().map(|reader| reader.usage()).or(self.final_usage).unwrap_or_default()
    }

    /// `None` unless it is under way.
    pub fn live(&self, pick: impl FnOnce() -> Pick) -> Option<Live> {
        let (first, pick) = (self.endpoints.first()?, pick());
        let (address, prefill) = match self.gate.as_ref().filter(|gate| gate.was_passed()) {
            Some(gate) => (gate.address(), gate.prefill()),
            None => (first.as_str(), self.prefill.as_deref()),
        };
        Some(Live {
            address: address.to_owned(),
            decoding: self.first_token.is_some(),
            prefill: prefill.map(str::to_owned),
            rank: self.rank.or(pick.rank),
            awaits_token: self.reader.is_some() && self.first_token.is_none(),
            reason: self.reason.into(),
            pick,
        })
    }

    pub fn poll_progress(&mut self) -> Option<Progress> {
        if let Some(gate) = &mut self.gate {
            gate.hand_over_moves(&mut self.progress.moves);
        }
        (self.progress != Progress::default() && !self.can_wait_for_token())
            .then(|| mem::take(&mut self.progress))
    }

    /// That the first choice has sent headers is no news. Told along with the first token, it saves a message, and
    /// a Router that has taken over in between still learns which pod served.
    fn can_wait_for_token(&self) -> bool {
        let is_plain =
            |attempts: &Attribution| attempts.awaits_token && !attempts.fallback && !attempts.unexpected;
        let Progress { attribution, first_token: None, stored: None, outcome: None, finished: false, .. } =
            &self.progress
        else {
            return false;
        };
        self.progress.moves.is_empty() && attribution.as_ref().is_some_and(is_plain)
    }

    /// `None` if the pod has accepted the request.
    fn outcome_at_headers(&self, intake: &Intake, stream: &dyn Stream, end: bool) -> Option<Outcome> {
        if let Some(outcome) = self.gate.as_ref().and_then(Gate::given_up) {
            return Some(outcome);
        }
        // Envoy's own replies are all errors, so a success needs no call to tell.
        let by_pod = outcome_of_headers(intake, stream, end)?;
        // `upstream.address` is set on Envoy's own replies too, so only the details tell them apart.
        let details = stream.response_details().unwrap_or_default();
        if details != "via_upstream" {
            return Some(outcome_of_details(intake, &details));
        }
        let is_no_fault = match by_pod.status {
            // The pod lacks the stored response.
            Some(404) => intake.pick.continues.is_some(),
            // It was shown another pool's key.
            Some(401 | 403) => self.is_search,
            _ => false,
        };
        Some(if is_no_fault { Outcome { kind: OutcomeKind::Inconclusive.into(), ..by_pod } } else { by_pod })
    }

    /// Records the attempts, and returns the pod that served.
    fn attribute(
        &mut self,
        intake: &Intake,
        stream: &dyn Stream,
        outcome: Option<Outcome>,
        awaits_token: bool,
    ) -> Option<String> {
        let gate = self.gate.as_ref().filter(|gate| gate.was_passed());
        let attribution = if let Some(gate) = gate {
            let mut attribution =
                attribute(&self.endpoints, gate.address().to_owned(), || gate.attempts(), outcome);
            let has_failed = outcome.is_some_and(Outcome::is_failure);
            attribution.failed = Vec::from_iter(has_failed.then(|| gate.address().to_owned()));
            attribution
        } else {
            let last = stream.upstream_address()?;
            if self.is_search {
                self.endpoints = vec![last.clone()];
            }
            attribute(&self.endpoints, last, || stream.attempts(), outcome)
        };
        let served = attribution.served.clone();
        let passed_gate = (self.should_pass_gate && served.is_some()).then_some(gate.is_some());
        self.progress.attribution =
            Some(Attribution { pool: intake.pick.pool.clone(), awaits_token, passed_gate, ..attribution });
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

/// A pod that still waits for the body is not late.
fn outcome_of_details(intake: &Intake, details: &str) -> Outcome {
    let outcome = Outcome::of_details(details);
    let is_about_time = matches!(outcome.kind(), OutcomeKind::ClientLeft | OutcomeKind::Stalled);
    if is_about_time && intake.upload.is_open { OutcomeKind::Inconclusive.into() } else { outcome }
}

/// Whether the response is JSON, whole or in events.
fn is_json(stream: &dyn Stream) -> bool {
    let content_type = stream.response_header("content-type").unwrap_or_default();
    content_type.starts_with(b"application/json") || content_type.starts_with(b"text/event-stream")
}
