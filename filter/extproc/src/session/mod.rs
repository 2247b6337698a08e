//! One ext_proc stream: the gateway's messages on one side, and an [`Exchange`] and the shared coordinator on the other.

mod asking;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use envoy_types::pb::envoy::extensions::filters::http::ext_proc::v3::processing_mode::BodySendMode;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request as Part;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_response::Response as Answer;
use envoy_types::pb::envoy::service::ext_proc::v3::{
    CommonResponse, HeadersResponse, HttpBody, ProcessingRequest, ProcessingResponse, TrailersResponse,
};
use fastrand::Rng;
use podpick_core::event::{Decision, RequestId};
use podpick_core::exchange::{Exchange, Step};
use podpick_core::host::{GateSupport, WorkerContext};
use podpick_core::refusal::{Refusal, Reply};
use podpick_wire::config::PluginConfig;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::{Instant, sleep_until};
use tonic::Streaming;

use crate::caller::Caller;
use crate::holdback::Holdback;
use crate::http::Http;
use crate::messages;
use crate::picker::Picker;
use crate::pools::{Candidates, Service};

/// How often a body is checked for having stalled or lost its room.
const UPLOAD_CHECK: Duration = Duration::from_millis(500);
/// A response's usage goes along with each of its first chunks, and then with one in this many.
const CHUNKS_PER_ANNOTATION: u64 = 8;

pub struct Session {
    picker: Arc<Picker>,
    caller: Arc<Caller>,
    /// The Service that the gateway has called, if that can be told.
    service: Option<Service>,
    id: RequestId,
    config: Arc<PluginConfig>,
    exchange: Exchange,
    http: Http,
    rng: Rng,
    request_mode: BodySendMode,
    response_mode: BodySendMode,
    unanswered: Unanswered,
    response_chunks: u64,
    holdback: Option<Holdback>,
    answers: VecDeque<ProcessingResponse>,
    /// While the request waits in a queue.
    queued: Option<oneshot::Receiver<Decision>>,
    next_upload_check: Instant,
    /// We have answered the request ourselves, so the gateway expects nothing more.
    has_replied: bool,
    /// Headers without a path wait here for the body.
    pathless: Option<Box<ProcessingRequest>>,
    /// The gateway has sent the request, and will tell nothing of the response.
    asks_only: bool,
    _permit: OwnedSemaphorePermit,
}

/// The parts of the request that the gateway has sent, and is waiting to hear of.
#[derive(Default)]
struct Unanswered {
    headers: bool,
    body_messages: usize,
    end_of_body: bool,
    trailers: bool,
}

impl Unanswered {
    /// Whether the body has ended.
    fn is_whole(&self) -> bool {
        self.end_of_body || self.trailers
    }
}

impl Session {
    pub fn new(
        picker: Arc<Picker>,
        caller: Arc<Caller>,
        service: Option<Service>,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let id = picker.next_serial();
        let config = picker.view.borrow().config.clone();
        Self {
            picker,
            caller,
            service,
            id,
            config,
            exchange: Exchange::default(),
            http: Http::default(),
            rng: Rng::with_seed(id),
            // The protocol's own mode holds for a gateway that does not name one.
            request_mode: BodySendMode::FullDuplexStreamed,
            response_mode: BodySendMode::FullDuplexStreamed,
            unanswered: Unanswered::default(),
            answers: VecDeque::new(),
            response_chunks: 0,
            holdback: None,
            queued: None,
            next_upload_check: Instant::now() + UPLOAD_CHECK,
            has_replied: false,
            pathless: None,
            asks_only: false,
            _permit: permit,
        }
    }

    /// `None` once the stream is over.
    pub async fn next_answer(
        &mut self,
        messages: &mut Streaming<ProcessingRequest>,
    ) -> Option<ProcessingResponse> {
        while self.answers.is_empty() && !self.has_replied {
            let dequeued = async { self.queued.as_mut()?.await.ok() };
            let upload_check = self.next_upload_check;
            tokio::select! {
                biased;
                Some(decision) = dequeued => {
                    self.queued = None;
                    let step = self.apply(decision);
                    self.decide_and_answer(step);
                }
                message = messages.message(), if !self.asks_only => match message.ok()? {
                    Some(message) => self.receive(message),
                    None if self.caller.may_ask_only() && self.http.response_headers.headers.is_empty() => {
                        self.asks_only = true;
                    }
                    None => return None,
                },
                () = async { sleep_until(upload_check).await }, if !self.asks_only && self.exchange.needs_checks() => self.check_upload(),
                else => return None,
            }
            self.report();
        }
        self.answers.pop_front()
    }

    fn handle_message(&mut self, mut message: ProcessingRequest) {
        match message.request.take() {
            Some(Part::RequestHeaders(headers)) => {
                self.read_modes(&message);
                self.http.read_request_context(&message, self.id);
                self.warn_of_ambiguity();
                self.http.request_headers = headers.headers.unwrap_or_default();
                self.unanswered.headers = true;
                let end = headers.end_of_stream;
                self.unanswered.end_of_body = end;
                self.advance(|exchange, worker, http| exchange.handle_request_headers(worker, http, end));
            }
            Some(Part::RequestBody(body)) => self.handle_request_body(body),
            Some(Part::RequestTrailers(_)) => {
                self.unanswered.trailers = true;
                self.advance(|exchange, worker, http| exchange.handle_request_trailers(worker, http));
            }
            Some(Part::ResponseHeaders(headers)) => {
                self.http.response_headers = headers.headers.unwrap_or_default();
                self.http.read_response_context(&message);
                self.handle_response_headers(headers.end_of_stream);
            }
            Some(Part::ResponseBody(body)) => self.handle_response_body(body),
            Some(Part::ResponseTrailers(trailers)) => {
                self.http.response_trailers = trailers.trailers.unwrap_or_default();
                self.exchange.handle_response_trailers(&self.http, || self.picker.now());
                self.exchange.annotate_usage(&mut self.http);
                self.send(Answer::ResponseTrailers(TrailersResponse::default()));
            }
            None => {}
        }
    }

    fn read_modes(&mut self, message: &ProcessingRequest) {
        if let Some(modes) = &message.protocol_config {
            self.request_mode = modes.request_body_mode();
            self.response_mode = modes.response_body_mode();
        }
        // In the other modes, the gateway sends the request on without waiting for us to read its body.
        if !matches!(self.request_mode, BodySendMode::FullDuplexStreamed | BodySendMode::Buffered) {
            self.config = Arc::new(PluginConfig { headers_only: true, ..PluginConfig::clone(&self.config) });
        }
    }

    fn handle_request_body(&mut self, HttpBody { body, end_of_stream, .. }: HttpBody) {
        let newest = body.len();
        self.holdback.take_if(|holdback| holdback.opens_with(newest));
        if self.http.body.is_empty() {
            self.http.body = body;
        } else {
            self.http.body.extend(body);
        }
        self.unanswered.body_messages += 1;
        self.unanswered.end_of_body = end_of_stream;
        // A buffered body is whole, even if trailers follow.
        let end = end_of_stream || self.request_mode == BodySendMode::Buffered;
        let size = if self.exchange.holds_body() { self.http.body.len() } else { newest };
        self.advance(|exchange, worker, http| exchange.handle_request_body(worker, http, size, end));
    }

    fn check_upload(&mut self) {
        self.next_upload_check = Instant::now() + UPLOAD_CHECK;
        let now = self.picker.now();
        self.advance(|exchange, worker, http| {
            exchange.check_upload(now, worker, http);
            Step::Hold
        });
    }

    fn handle_response_headers(&mut self, end: bool) {
        // A WebSocket client speaks only after these.
        self.holdback = None;
        if self.http.has_served_report() {
            self.caller.handle_served_report();
        } else if self.http.was_sent() && !self.http.is_gateways_own_error() {
            let warning = format!(
                "the gateway at {} does not report which pod served, so it gets one pod and no fallbacks, and that pod is credited",
                self.caller.ip
            );
            self.picker.with(|shared, now| shared.warn(now, warning));
        }
        if self.response_mode == BodySendMode::None {
            self.exchange.forgo_response_body();
        }
        self.with_exchange(|exchange, worker, http| exchange.handle_response_headers(worker, http, end));
        self.exchange.annotate_usage(&mut self.http);
        let response = Some(self.http.take_changes());
        self.send(Answer::ResponseHeaders(HeadersResponse { response }));
    }

    fn handle_response_body(&mut self, HttpBody { body, end_of_stream, .. }: HttpBody) {
        let changed = self.exchange.handle_response_body(&body, end_of_stream, || self.picker.now());
        self.exchange.handle_flow(self.picker.now());
        // If the client leaves, the gateway closes the stream, and takes no more from us.
        if end_of_stream
            || self.response_chunks < CHUNKS_PER_ANNOTATION
            || self.response_chunks.is_multiple_of(CHUNKS_PER_ANNOTATION)
        {
            self.exchange.annotate_usage(&mut self.http);
        }
        self.response_chunks += 1;
        if self.response_mode == BodySendMode::FullDuplexStreamed {
            messages::stream_body(changed.unwrap_or(body), end_of_stream, |piece| {
                self.send(Answer::ResponseBody(piece))
            });
        } else {
            self.send(Answer::ResponseBody(messages::kept_body(changed, CommonResponse::default())));
        }
    }

    fn candidates(&self) -> Option<Arc<Candidates>> {
        let view = self.picker.view.borrow();
        let pools = view.pools.as_ref()?;
        // Our own Envoy tells the route's cluster, so the pool is found as a filter would find it.
        let candidates =
            if self.http.is_from_our_envoy() { &pools.all } else { pools.behind(self.service.as_ref()) };
        Some(candidates.clone())
    }

    fn warn_of_ambiguity(&self) {
        if !self.http.is_from_our_envoy()
            && let Some(warning) = self.candidates().and_then(|pools| pools.ambiguity.clone())
        {
            self.picker.with(|shared, now| shared.warn(now, warning));
        }
    }

    fn with_exchange<T>(
        &mut self,
        call: impl FnOnce(&mut Exchange, &mut WorkerContext, &mut Http) -> T,
    ) -> T {
        let candidates = self.candidates();
        let directory = candidates.as_ref().map(|candidates| &*candidates.directory);
        let budget = &mut &self.picker.budget;
        let worker = &mut WorkerContext {
            config: &self.config,
            directory,
            budget,
            rng: &mut self.rng,
            gate: GateSupport::Impossible,
        };
        call(&mut self.exchange, worker, &mut self.http)
    }

    /// Runs one of the exchange's request callbacks, gets a decision if it asks for one, and answers the gateway.
    fn advance(&mut self, callback: impl FnOnce(&mut Exchange, &mut WorkerContext, &mut Http) -> Step) {
        let step = self.with_exchange(callback);
        self.decide_and_answer(step);
    }

    fn decide_and_answer(&mut self, mut step: Step) {
        while matches!(step, Step::Ask | Step::DecideNow)
            && let Some(pick) = self.exchange.pick().cloned()
        {
            self.queued = None;
            let decision = self.picker.with(|shared, now| {
                shared.coordinator.handle_pick(now, self.id, pick, None, || {
                    let (waiter, queued) = oneshot::channel();
                    self.queued = Some(queued);
                    waiter
                })
            });
            step = self.apply(decision);
        }
        self.answer_request(step);
    }

    fn apply(&mut self, mut decision: Decision) -> Step {
        if let Decision::Send(choice) = &mut decision
            && !(self.caller.takes_lists() || self.http.is_from_our_envoy())
        {
            choice.endpoints.truncate(1);
        }
        let now = self.picker.now();
        self.with_exchange(|exchange, worker, http| exchange.handle_decision(now, worker, http, decision))
    }

    fn answer_request(&mut self, step: Step) {
        if let Some(reply) = self.http.reply.take() {
            self.reply(reply);
        } else if step == Step::Continue {
            self.release_request();
        } else if self.request_mode == BodySendMode::Buffered
            && self.exchange.awaits_body()
            && mem::take(&mut self.unanswered.headers)
        {
            // The body comes only once the headers have been answered. Their changes go with the body's answer.
            self.send(Answer::RequestHeaders(HeadersResponse::default()));
        }
    }

    /// Lets all that has come of the request go on.
    fn release_request(&mut self) {
        let is_full_duplex = self.request_mode == BodySendMode::FullDuplexStreamed;
        if mem::take(&mut self.unanswered.headers) {
            let response = Some(self.http.take_changes());
            self.send(Answer::RequestHeaders(HeadersResponse { response }));
            if is_full_duplex && !self.unanswered.is_whole() {
                self.holdback = Holdback::new(&self.picker.holdback_memory);
            }
        }
        if is_full_duplex { self.hand_body_back() } else { self.answer_kept_body() }
    }

    fn hand_body_back(&mut self) {
        if !self.unanswered.is_whole()
            && let Some(holdback) = &mut self.holdback
        {
            if !holdback.reserve(self.http.body.len()) {
                self.reply(Refusal::OverBudget.reply(self.exchange.error_format()));
            }
            return;
        }
        self.holdback = None;
        let unanswered = mem::take(&mut self.unanswered);
        let body = mem::take(&mut self.http.body);
        // The answer to trailers resumes Envoy's filter chain too, so no holdback can keep it from repeating the body.
        if unanswered.trailers && !body.is_empty() && self.http.is_from_our_envoy() {
            return self.reply(Refusal::Trailers.reply(self.exchange.error_format()));
        }
        if unanswered.body_messages > 0 {
            messages::stream_body(body, unanswered.end_of_body, |piece| {
                self.send(Answer::RequestBody(piece))
            });
        }
        if unanswered.trailers {
            self.send(Answer::RequestTrailers(TrailersResponse::default()));
        }
    }

    fn answer_kept_body(&mut self) {
        let unanswered = mem::take(&mut self.unanswered);
        let body = mem::take(&mut self.http.body);
        let mut replacement = self.http.is_body_changed.then_some(body);
        for _ in 0..unanswered.body_messages {
            let changes = self.http.take_changes();
            self.send(Answer::RequestBody(messages::kept_body(replacement.take(), changes)));
        }
        if unanswered.trailers {
            self.send(Answer::RequestTrailers(TrailersResponse::default()));
        }
    }

    fn reply(&mut self, reply: Reply) {
        self.has_replied = true;
        self.send(Answer::ImmediateResponse(messages::immediate(reply)));
    }

    fn send(&mut self, answer: Answer) {
        let dynamic_metadata =
            (!self.http.metadata.fields.is_empty()).then(|| mem::take(&mut self.http.metadata));
        self.answers.push_back(ProcessingResponse {
            response: Some(answer),
            dynamic_metadata,
            ..Default::default()
        });
    }

    fn report(&mut self) {
        if let Some(progress) = self.exchange.poll_progress() {
            self.picker.with(|shared, now| shared.coordinator.handle_progress(now, self.id, &progress));
        }
    }
}

impl Drop for Session {
    /// However the stream has ended, nothing stays charged to it.
    fn drop(&mut self) {
        self.http.handle_close();
        self.exchange.handle_end(&mut &self.picker.budget, &self.http);
        self.report();
    }
}
