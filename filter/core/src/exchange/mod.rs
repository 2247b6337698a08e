//! One request, from its headers to its end, on the worker that carries it.
//!
//! The host calls the `handle_*` methods as Envoy's callbacks arrive, and passes what [`Exchange::poll_progress`]
//! returns on to the coordinator. This file has the phases. The `Intake` has the request, and the `Attempt` the response.

mod access;
mod annotations;
mod attempt;
mod base_url;
mod body;
mod gate;
mod head;
mod intake;
mod model_list;
mod retries;
mod rewrite;
mod route;
mod status;
#[cfg(test)]
mod tests;
mod upload;

use podpick_wire::config::{FailureMode, PluginConfig};
use podpick_wire::names::POOL_HEADER;

use self::annotations::{Notes, annotate_request, record_of_refusal};
use self::attempt::Attempt;
use self::gate::Gate;
pub use self::gate::{AttemptId, BodyStep, GateStep, Order};
use self::head::Head;
use self::intake::{Content, Intake};
use self::route::BodyUse;
use crate::Micros;
use crate::budget::Budget;
use crate::directory::{Directory, Route};
use crate::event::{Decision, Live, Pick, Progress};
use crate::host::{Stream, WorkerContext};
use crate::refusal::{ErrorFormat, Refusal, Reply};
use crate::request::prompt::Prompt;

/// What the host must do with the request next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Forward it.
    Continue,
    /// Keep it: more is to come, or it has been answered.
    Hold,
    /// Keep it, and get a decision on [`Exchange::pick`].
    Ask,
    /// Get a decision without leaving this callback. The body is still arriving, and Envoy loses bytes if
    /// a request is resumed from elsewhere in mid-body.
    DecideNow,
}

/// How much [`Exchange::live`] tells of a request.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// Enough to count its load. That is a few dozen bytes.
    LoadOnly,
    WithHashes,
}

#[derive(Clone, Copy, Default)]
enum Phase {
    /// Not for a pool, or over.
    #[default]
    Idle,
    Reading,
    Asking,
    /// The Router has put it in its queue.
    Queued {
        since: Micros,
    },
    Refused,
    Sent,
    /// Response headers have come from the pod that serves it.
    Answered,
}

#[derive(Default)]
pub struct Exchange {
    phase: Phase,
    intake: Intake,
    attempt: Attempt,
    /// `None` unless annotations are wanted.
    notes: Option<Notes>,
    refusal: Option<Refusal>,
}

impl Exchange {
    pub fn handle_request_headers(
        &mut self,
        worker: &mut WorkerContext,
        stream: &mut dyn Stream,
        end: bool,
    ) -> Step {
        let cluster = stream.cluster();
        let Some(route) = cluster.as_deref().and_then(|cluster| Route::of(worker.config, cluster)) else {
            return Step::Continue;
        };
        self.notes = (worker.config.annotations || worker.config.access_log).then(Default::default);
        self.intake.head = Head::take(worker.config, stream);
        if let Some(keys) = worker.directory.and_then(|directory| directory.keys.as_ref()) {
            match access::authenticate(keys, &mut self.intake.head, stream, !end) {
                Ok(grant) => self.intake.grant = grant,
                Err(refusal) => return self.refuse(stream, refusal),
            }
        }
        if let Some(refusal) = route::refusal(&self.intake.head, worker.config) {
            return self.refuse(stream, refusal);
        }
        // If the route was matched by the client's pool header, Envoy would take another route without it. The
        // request must go to the pool whose rules it gets.
        if let Route::Pool(name) = route
            && self.intake.head.named_a_pool
        {
            stream.set_request_header(POOL_HEADER, Some(name));
        }
        self.intake.upload.client = self.intake.head.client;
        self.intake.any_pool = route == Route::AnyPool;
        match worker.directory.ok_or(Refusal::NoState).and_then(|directory| directory.resolve(route)) {
            Ok(pool) => self.intake.pick.pool = pool.unwrap_or_default().to_owned(),
            Err(_) if worker.config.failure_mode == FailureMode::FailOpen => return Step::Continue,
            Err(refusal) => return self.refuse(stream, refusal),
        }
        let Some(directory) = worker.directory else { return Step::Continue };
        if end {
            let Some(models) = model_list::answer(&self.intake, directory) else {
                return self.ask(worker, stream, Content::None);
            };
            stream.reply(Reply::json(200, &models));
            self.phase = Phase::Refused;
            return Step::Hold;
        }
        self.intake.upload.is_open = !self.intake.head.is_upgrade;
        let for_key = self.intake.body_use_for_key();
        let Intake { head, pick, api, body_use, .. } = &mut self.intake;
        *api = route::choose_api(head, &pick.pool, worker.config, directory);
        *body_use = route::body_use(head, &pick.pool, api.is_some(), worker.config, directory).max(for_key);
        // Where Envoy leaves `100 Continue` to the pod, the client sends no body while we hold its headers.
        let would_stall = self.intake.head.expects_continue && self.intake.body_use == BodyUse::Pod;
        if self.intake.body_use == BodyUse::Nothing || worker.config.headers_only || would_stall {
            return self.send_unread(worker, stream);
        }
        if self.intake.head.length.is_some_and(|length| length > worker.config.max_body_bytes) {
            return self.handle_oversize(worker, stream);
        }
        self.phase = Phase::Reading;
        Step::Hold
    }

    /// Returns [`Step::Hold`] if the request was refused or must wait, and [`Step::Ask`] if it is for a fallback pool now.
    pub fn handle_decision(
        &mut self,
        now: Micros,
        worker: &mut WorkerContext,
        stream: &mut dyn Stream,
        decision: Decision,
    ) -> Step {
        match decision {
            Decision::Send(choice) => {
                let reason = choice.reason().as_str_name();
                if let Some(notes) = &mut self.notes {
                    notes.annotate_choice(stream, &choice);
                }
                self.attempt.send(now, worker, &mut self.intake, stream, choice);
                if self.notes.is_some() {
                    annotate_request(stream, &self.intake, reason);
                }
                self.phase = Phase::Sent;
                Step::Continue
            }
            Decision::Queued => {
                self.phase = Phase::Queued { since: self.queued_since().unwrap_or(now) };
                Step::Hold
            }
            Decision::Refuse(rejection) => {
                let pool = self.intake.pick.pool.clone();
                if self.intake.pick.falls_back_on(rejection) && self.intake.fall_back(worker, stream).is_ok()
                {
                    self.phase = Phase::Asking;
                    return Step::Ask;
                }
                self.refuse(stream, Refusal::Rejected(rejection, pool))
            }
            Decision::OverQuota(over) => {
                self.refuse(stream, Refusal::over_quota(self.intake.pick.quota.unwrap_or_default(), over))
            }
            Decision::LeftToEnvoy => {
                self.finish();
                Step::Continue
            }
        }
    }

    pub fn handle_response_headers(
        &mut self,
        worker: &mut WorkerContext,
        stream: &mut dyn Stream,
        end: bool,
    ) {
        // There will be no retry now.
        self.release_budget(worker.budget);
        // Otherwise Envoy has answered a request that we were still holding, so a decision would come too late.
        let was_sent = matches!(self.phase, Phase::Sent);
        // Envoy has made no retry after an attempt that the gate gave up, and is passing on what is left of that.
        let given_up = self.attempt.gate.as_ref().and_then(Gate::given_up);
        let is_served = was_sent && self.attempt.handle_headers(worker, &self.intake, stream, end);
        if !is_served || given_up.is_some() {
            if let Some(outcome) = given_up.filter(|_| was_sent && self.refusal.is_none()) {
                let refusal = Refusal::NoPodAnswered(outcome);
                stream.reply(refusal.reply(self.error_format()));
                self.refusal = Some(refusal);
            }
            return self.finish();
        }
        self.phase = Phase::Answered;
        if self.intake.upload.is_worth_freeing() {
            stream.drop_request_body();
        }
    }

    /// The host will not see the response's body, so its headers must settle the request. Call it before those.
    pub fn forgo_response_body(&mut self) {
        self.intake.api = None;
        self.intake.client_model = None;
    }

    /// Whether [`Self::handle_response_body`] needs the chunks. If not, only the body's end matters.
    pub fn wants_response_body(&self) -> bool {
        self.attempt.wants_body()
    }

    /// Returns what to send in place of `chunk`, if it must change. `now` is called at the first token only.
    pub fn handle_response_body(
        &mut self,
        chunk: &[u8],
        end: bool,
        now: impl FnOnce() -> Micros,
    ) -> Option<Vec<u8>> {
        let changed = self.attempt.handle_body(self.intake.hash_key, chunk, end, now);
        // Told now, the Router knows before the client can send its next request.
        if end {
            self.finish();
        }
        changed
    }

    /// A chunk of the response has come. `now` need not be exact.
    pub fn handle_flow(&mut self, now: Micros) {
        self.attempt.handle_flow(now);
    }

    /// With trailers, no body callback says that the response has ended.
    pub fn handle_response_trailers(&mut self, stream: &dyn Stream, now: impl FnOnce() -> Micros) {
        self.attempt.handle_trailers(stream);
        self.handle_response_body(&[], true, now);
    }

    /// The request is over, however that came about. Calling this again does nothing.
    pub fn handle_end(&mut self, budget: &mut dyn Budget, stream: &dyn Stream) {
        match self.phase {
            Phase::Sent => self.attempt.handle_no_response(&self.intake, stream),
            _ => self.attempt.handle_interruption(&self.intake, stream),
        }
        self.finish();
        self.release_budget(budget);
    }

    pub fn release_budget(&mut self, budget: &mut dyn Budget) {
        self.intake.upload.release(budget);
    }

    /// Records the tokens so far. The host calls this once the response has ended or broken off, or earlier if it
    /// will then have no chance to. Once it has recorded the final ones, this does nothing.
    pub fn annotate_usage(&mut self, stream: &mut dyn Stream) {
        if let Some(notes) = &self.notes {
            notes.annotate_usage(stream, &self.intake, &self.attempt);
        }
        if matches!(self.phase, Phase::Idle | Phase::Refused) {
            self.notes = None;
        }
    }

    /// What the Router has not been told yet.
    pub fn poll_progress(&mut self) -> Option<Progress> {
        self.attempt.poll_progress()
    }

    /// Whether the rest of this request's callbacks can be ignored.
    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Idle) && !self.intake.upload.is_charged()
    }

    /// What to decide on, while a decision is awaited.
    pub fn pick(&self) -> Option<&Pick> {
        matches!(self.phase, Phase::Asking | Phase::Queued { .. }).then_some(&self.intake.pick)
    }

    /// Whether Envoy is keeping the body from the pod, on our word.
    pub fn holds_body(&self) -> bool {
        matches!(self.phase, Phase::Reading | Phase::Asking | Phase::Queued { .. })
    }

    /// Whether its end makes room for another request of its key.
    pub fn has_quota(&self) -> bool {
        self.intake.pick.quota.is_some()
    }

    pub fn has_large_body(&self) -> bool {
        self.intake.upload.is_large
    }

    /// Whether only the Router may let it go, because its key has limits, or its pool has a queue or is not known.
    pub fn needs_admission(&self, config: &PluginConfig, directory: &Directory) -> bool {
        let Pick { pool, may_wait, is_uploading, .. } = &self.intake.pick;
        let has_queue = *may_wait && config.has_flow_control(pool, directory.owners_settings(pool));
        self.intake.pick.quota.is_some() || (!is_uploading && (has_queue || pool.is_empty()))
    }

    /// When it first joined a queue, if it is in one.
    pub fn queued_since(&self) -> Option<Micros> {
        if let Phase::Queued { since } = self.phase { Some(since) } else { None }
    }

    pub fn error_format(&self) -> ErrorFormat {
        self.intake.head.error_format()
    }

    /// Why podpick has answered the request itself, if it has refused it.
    pub fn refusal(&self) -> Option<&Refusal> {
        self.refusal.as_ref()
    }

    /// What a Router that does not know this request needs in order to count it.
    pub fn live(&self, detail: Detail) -> Option<Live> {
        let pick = &self.intake.pick;
        self.attempt.live(|| match detail {
            Detail::WithHashes => pick.clone(),
            Detail::LoadOnly => Pick {
                pool: pick.pool.clone(),
                prompt: Prompt::opaque(pick.prompt.bytes as usize),
                stream: pick.stream,
                model: pick.model.clone(),
                is_auxiliary: pick.is_auxiliary,
                is_uploading: pick.is_uploading,
                rank: pick.rank,
                sender: pick.sender,
                has_gate: pick.has_gate,
                quota: pick.quota,
                ..Pick::default()
            },
        })
    }

    fn ask(&mut self, worker: &mut WorkerContext, stream: &mut dyn Stream, content: Content) -> Step {
        match self.intake.make_pick(worker, stream, content) {
            Ok(()) => {
                self.phase = Phase::Asking;
                Step::Ask
            }
            Err(refusal) => {
                let refusal = self.intake.with_models(refusal, worker.directory);
                self.refuse(stream, refusal)
            }
        }
    }

    fn finish(&mut self) {
        // While we are asking, the Router may already have charged a pod.
        self.attempt.progress.finished |=
            !matches!(self.phase, Phase::Idle | Phase::Reading | Phase::Refused);
        self.attempt.finish();
        self.phase = Phase::Idle;
    }

    fn refuse(&mut self, stream: &mut dyn Stream, refusal: Refusal) -> Step {
        if self.notes.is_some() {
            annotate_request(stream, &self.intake, refusal.code());
        }
        self.finish();
        self.annotate_usage(stream);
        stream.reply(refusal.reply(self.error_format()));
        self.attempt.progress.refused = refusal.count().map(Into::into);
        self.attempt.progress.refusal =
            refusal.is_worth_listing().then(|| record_of_refusal(&self.intake, &refusal).into());
        self.phase = Phase::Refused;
        self.refusal = Some(refusal);
        Step::Hold
    }
}

fn number<T: std::str::FromStr>(header: &[u8]) -> Option<T> {
    str::from_utf8(header).ok()?.trim().parse().ok()
}
