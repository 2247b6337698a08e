//! The gate sees each attempt of a request before Envoy's router does. It holds back a pod's answer until the first
//! token, and marks one that has failed, so that Envoy tries the next pod. docs/architecture.md has the reasons.

mod held;
mod hooks;
#[cfg(test)]
mod tests;

use podpick_wire::names::{PREFILL_HEADER, RETRY_HEADER};

use self::held::{Held, Verdict};
pub use self::hooks::BodyStep;
use super::intake::Intake;
use super::status::outcome_of_headers;
use crate::event::{Choice, Move};
use crate::host::{GateSupport, Stream};
use crate::refusal::Refusal;
use crate::response::outcome::{Outcome, OutcomeKind};
use crate::{Micros, SECOND};

/// A prompt may be what kills pods, so no more than this many ever take one request.
const MOST_TAKERS: u32 = 2;
/// Proxies in front of the gateway give up on a response that has no headers.
const LONGEST_HOLD: Micros = 30 * SECOND;
/// Envoy begins a retry well within this time, if it makes one.
const RETRY_LAG: Micros = SECOND;

/// The host's name for one attempt of a request.
pub type AttemptId = u64;

/// What the host must do with a part of a pod's response.
#[derive(Debug, PartialEq)]
pub enum GateStep {
    /// Let it go on, after these bytes.
    Pass(Vec<u8>),
    /// Keep the headers back. The gate has its own copy of the body, and Envoy must keep none.
    Hold,
    /// Let only the headers go on. They have been marked for a retry.
    Abandon,
}

/// What the host must do with an attempt, outside that attempt's own callbacks.
#[derive(Debug, PartialEq)]
pub enum Order {
    /// Let the held response headers go on.
    Release,
    /// The same, marked with [`RETRY_HEADER`].
    Abandon,
    /// Begin a response in the pod's place, marked with [`RETRY_HEADER`].
    Answer,
    /// Let the held request body go on to the pod.
    SendBody,
    /// Answer the client.
    Refuse(Refusal),
}

enum Stage {
    /// Envoy has opened it beside a running attempt. Its pod has at most the request's headers.
    Hedge {
        has_body: bool,
    },
    Sent,
    Held(Box<Held>),
    /// Its response goes to the client. These bytes of it have yet to.
    Passed(Vec<u8>),
    Abandoned,
}

/// An attempt that Envoy has open.
struct Open {
    id: AttemptId,
    address: String,
    prefill: Option<String>,
    stage: Stage,
}

impl Open {
    fn is_running(&self) -> bool {
        matches!(self.stage, Stage::Sent | Stage::Held(_) | Stage::Passed(_))
    }
}

/// How the latest attempt has failed.
#[derive(Clone, Copy)]
enum Failure {
    /// It has ended without a response. If the client has left, that is no failure at all.
    Ended(Outcome),
    /// The pod's error is fit for the client, should Envoy not retry.
    Answered(Outcome),
    /// The gate has given up the attempt, and has no answer from it.
    GivenUp(Outcome),
}

impl Failure {
    fn outcome(self) -> Outcome {
        let (Self::Ended(outcome) | Self::Answered(outcome) | Self::GivenUp(outcome)) = self;
        outcome
    }
}

pub(super) struct Gate {
    support: GateSupport,
    sent_at: Micros,
    /// Oldest first.
    open: Vec<Open>,
    /// The attempts that Envoy has begun, and the most that it will.
    begun: u32,
    most_attempts: u32,
    /// The pods that have taken the request and failed it.
    takers: u32,
    /// The pods that the request has left.
    left: Vec<String>,
    /// The pod of the latest attempt that ran, and its prefill pod.
    address: String,
    prefill: Option<String>,
    /// The prefill pod for further attempts, once a pod has had the request.
    next_prefill: Option<String>,
    failure: Option<Failure>,
    /// The Router finds that the running attempt hangs.
    hangs: bool,
    /// Since when no attempt has run.
    idle_since: Option<Micros>,
    /// What the Router has not been told yet.
    moves: Vec<Move>,
}

impl Gate {
    pub fn new(now: Micros, support: GateSupport, choice: &Choice) -> Self {
        let same_prefill = choice.prefill.clone().filter(|_| choice.needs_prefill);
        Self {
            support,
            sent_at: now,
            open: Vec::new(),
            begun: 0,
            most_attempts: choice.endpoints.len() as u32 + choice.spare_attempts,
            takers: 0,
            left: Vec::new(),
            address: choice.endpoints.first().cloned().unwrap_or_default(),
            prefill: choice.prefill.clone(),
            next_prefill: choice.spare_prefill.clone().or(same_prefill),
            failure: None,
            hangs: false,
            idle_since: None,
            moves: Vec::new(),
        }
    }

    /// Whether Envoy has shown it any attempt.
    pub fn was_passed(&self) -> bool {
        self.begun > 0
    }

    pub fn attempts(&self) -> u32 {
        self.begun
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn prefill(&self) -> Option<&str> {
        self.prefill.as_deref()
    }

    /// How the last attempt ended, if the gate has ended it and has no answer for the client.
    pub fn given_up(&self) -> Option<Outcome> {
        if let Some(Failure::GivenUp(outcome)) = self.failure { Some(outcome) } else { None }
    }

    pub fn hand_over_moves(&mut self, to: &mut Vec<Move>) {
        to.append(&mut self.moves);
    }

    /// Whether an attempt that begins now is a hedge.
    fn is_running(&self) -> bool {
        self.open.iter().any(Open::is_running)
    }

    fn hedges(&self) -> impl Iterator<Item = &Open> {
        self.open.iter().filter(|open| matches!(open.stage, Stage::Hedge { .. }))
    }

    /// `has_room_for_body` matters only for a hedge.
    fn handle_attempt(
        &mut self,
        id: AttemptId,
        stream: &mut dyn Stream,
        has_room_for_body: bool,
    ) -> Result<(), Refusal> {
        self.begun += 1;
        if self.takers >= MOST_TAKERS && !self.is_running() {
            return Err(self.give_up());
        }
        let address = stream.upstream_address().unwrap_or_default();
        let mut open = Open { id, address, prefill: self.prefill.clone(), stage: Stage::Sent };
        // The sidecar gives its prefill pod's failure as its own.
        let has_reached_a_pod = self
            .failure
            .map_or(self.is_running(), |failure| failure.outcome().kind() != OutcomeKind::Unreachable);
        if has_reached_a_pod && self.prefill != self.next_prefill {
            stream.set_request_header(PREFILL_HEADER, self.next_prefill.as_deref());
            open.prefill.clone_from(&self.next_prefill);
        }
        if self.is_running() {
            open.stage = Stage::Hedge { has_body: has_room_for_body && self.is_untried(&open.address) };
        } else {
            self.move_to(&open.address, open.prefill.clone());
        }
        self.open.push(open);
        Ok(())
    }

    fn handle_headers(
        &mut self,
        id: AttemptId,
        intake: &Intake,
        stream: &mut dyn Stream,
        end: bool,
    ) -> GateStep {
        let stage = match self.stage(id) {
            Some(Stage::Sent) => self.judge_headers(intake, stream, end),
            // A pod that answers without having the body can only be refusing it.
            Some(Stage::Hedge { .. } | Stage::Abandoned) => Stage::Abandoned,
            _ => return GateStep::Pass(Vec::new()),
        };
        if matches!(stage, Stage::Abandoned) {
            stream.set_response_header(RETRY_HEADER, Some("1"));
        }
        let step = if matches!(stage, Stage::Held(_)) { GateStep::Hold } else { GateStep::Pass(Vec::new()) };
        self.set_stage(id, stage);
        step
    }

    fn judge_headers(&mut self, intake: &Intake, stream: &dyn Stream, end: bool) -> Stage {
        if let Some(outcome) = outcome_of_headers(intake, stream, end) {
            return match outcome.status {
                Some(_) if self.can_move(outcome) => self.fail(Failure::Answered(outcome)),
                Some(_) => {
                    // The route's own policy may still retry it.
                    self.fail(Failure::Answered(outcome));
                    Stage::Passed(Vec::new())
                }
                None if outcome.is_failure() => self.fail(Failure::GivenUp(outcome)),
                None => Stage::Passed(Vec::new()),
            };
        }
        // gRPC fails in its trailers, and Envoy 1.36 crashes if it retries with those in hand.
        let Some(api) = intake.api.filter(|_| !intake.head.is_grpc) else { return Stage::Passed(Vec::new()) };
        if stream.response_header("content-type").is_some_and(|kind| kind.starts_with(b"text/html")) {
            return self.fail(Failure::GivenUp(Outcome { is_hollow: true, ..OutcomeKind::Failed.into() }));
        }
        // A pod that knows the length has the whole answer.
        if !intake.pick.stream && stream.response_header("content-length").is_some() {
            return Stage::Passed(Vec::new());
        }
        Stage::Held(Box::new(Held::new(api.response())))
    }

    fn handle_body(&mut self, id: AttemptId, stream: &mut dyn Stream, chunk: &[u8], end: bool) -> GateStep {
        let verdict = match self.stage(id) {
            Some(Stage::Held(held)) => held.feed(chunk, end),
            Some(Stage::Passed(bytes)) => return GateStep::Pass(std::mem::take(bytes)),
            _ => return GateStep::Pass(Vec::new()),
        };
        match verdict {
            Verdict::Wait => GateStep::Hold,
            // An error event is fit for the client. A stream that just stops is not.
            Verdict::Failed(outcome) if self.can_move(outcome) || outcome.status.is_none() => {
                let stage = self.fail(Failure::GivenUp(outcome));
                self.set_stage(id, stage);
                stream.set_response_header(RETRY_HEADER, Some("1"));
                GateStep::Abandon
            }
            Verdict::Pass | Verdict::Failed(_) => GateStep::Pass(self.take_held(id)),
        }
    }

    fn handle_end(&mut self, id: AttemptId, stream: &dyn Stream) {
        let Some(place) = self.open.iter().position(|open| open.id == id) else { return };
        let kind = match self.open.remove(place).stage {
            // Envoy tells only of its latest attempt. One that has got a hedge has had its connection for a while.
            Stage::Sent if self.hedges().next().is_none() && !stream.has_connected() => {
                OutcomeKind::Unreachable
            }
            Stage::Sent | Stage::Held(_) => OutcomeKind::Cut,
            Stage::Passed(_) | Stage::Hedge { .. } | Stage::Abandoned => return,
        };
        self.fail(Failure::Ended(kind.into()));
    }

    /// One order at a time, since carrying it out can end the request's other attempts.
    fn poll_order(&mut self, now: Micros) -> Option<(AttemptId, Order)> {
        let Some(running) = self.open.iter().find(|open| open.is_running()) else {
            return self.replace_running(now);
        };
        let (id, stall) = (running.id, OutcomeKind::Stalled.into());
        let should_move = self.hangs && self.can_move(stall);
        let order = match running.stage {
            Stage::Held(_) if should_move => Order::Abandon,
            Stage::Held(_) if now >= self.sent_at + LONGEST_HOLD => {
                let held = self.take_held(id);
                self.set_stage(id, Stage::Passed(held));
                return Some((id, Order::Release));
            }
            Stage::Sent if should_move && self.support == GateSupport::ByAnswer => Order::Answer,
            Stage::Sent if should_move && self.next_hedge().is_some() => Order::SendBody,
            _ => return None,
        };
        let stage = self.fail(Failure::GivenUp(stall));
        self.set_stage(id, stage);
        if order == Order::SendBody { self.replace_running(now) } else { Some((id, order)) }
    }

    /// While a hedge or an abandoned attempt is open, Envoy waits for that, and may neither retry nor answer.
    fn replace_running(&mut self, now: Micros) -> Option<(AttemptId, Order)> {
        let any_id = self.open.first()?.id;
        if self.takers < MOST_TAKERS
            && let Some(hedge) = self.next_hedge()
        {
            let (id, address, prefill) = (hedge.id, hedge.address.clone(), hedge.prefill.clone());
            self.move_to(&address, prefill);
            self.set_stage(id, Stage::Sent);
            return Some((id, Order::SendBody));
        }
        let is_stuck = now >= *self.idle_since.get_or_insert(now) + RETRY_LAG;
        is_stuck.then(|| (any_id, Order::Refuse(self.give_up())))
    }

    fn next_hedge(&self) -> Option<&Open> {
        self.hedges().find(|hedge| matches!(hedge.stage, Stage::Hedge { has_body: true }))
    }

    fn is_untried(&self, address: &str) -> bool {
        address != self.address && self.left.iter().all(|left| left != address)
    }

    /// Whether another attempt can and should follow one that has ended like this.
    fn can_move(&self, outcome: Outcome) -> bool {
        outcome.may_be_the_pods_fault()
            && self.takers + u32::from(outcome.was_taken()) < MOST_TAKERS
            && (self.begun < self.most_attempts || self.next_hedge().is_some())
    }

    /// Returns the stage of the attempt that has failed.
    fn fail(&mut self, failure: Failure) -> Stage {
        self.takers += u32::from(failure.outcome().was_taken());
        self.failure = Some(failure);
        Stage::Abandoned
    }

    fn give_up(&mut self) -> Refusal {
        let outcome = self.failure.map_or(OutcomeKind::Cut.into(), Failure::outcome);
        self.failure = Some(Failure::GivenUp(outcome));
        Refusal::NoPodAnswered(outcome)
    }

    /// An attempt on the pod at `address` begins to run.
    fn move_to(&mut self, address: &str, prefill: Option<String>) {
        let failure = self.failure.take().map(Failure::outcome);
        if failure.is_some() || address != self.address {
            self.left.push(std::mem::replace(&mut self.address, address.to_owned()));
            self.prefill.clone_from(&prefill);
            self.moves.push(Move { failure, to: address.to_owned(), prefill });
        }
        self.hangs = false;
        self.idle_since = None;
    }

    /// Lets the attempt pass, and returns the bytes that have been held of it.
    fn take_held(&mut self, id: AttemptId) -> Vec<u8> {
        match self.stage(id).map(|stage| std::mem::replace(stage, Stage::Passed(Vec::new()))) {
            Some(Stage::Held(held)) => held.into_bytes(),
            _ => Vec::new(),
        }
    }

    fn stage(&mut self, id: AttemptId) -> Option<&mut Stage> {
        self.open.iter_mut().find(|open| open.id == id).map(|open| &mut open.stage)
    }

    fn set_stage(&mut self, id: AttemptId, new: Stage) {
        if let Some(stage) = self.stage(id) {
            *stage = new;
        }
    }
}
