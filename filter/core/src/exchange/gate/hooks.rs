//! What a host calls where the module runs as the gate. Each `stream` is that of one attempt.

use super::{AttemptId, Gate, GateStep, Order, Stage};
use crate::Micros;
use crate::budget::IfDenied;
use crate::directory::Route;
use crate::exchange::{Exchange, Phase};
use crate::host::{Stream, WorkerContext};
use crate::refusal::Refusal;
use crate::response::outcome::OutcomeKind;

/// What the host must do with the request body of an attempt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BodyStep {
    Send,
    /// Keep it until [`Order::SendBody`].
    Hold,
    /// Free it. The attempt will never run.
    Drop,
}

impl Exchange {
    /// Whether the host must lead the gate to this exchange, and call [`Self::poll_order`] a few times a second.
    pub fn awaits_gate(&self) -> bool {
        matches!(self.phase, Phase::Sent) && self.attempt.gate.is_some()
    }

    /// Envoy has begun an attempt. Returns `None` if the client has been answered, and the attempt must not go on.
    pub fn handle_attempt(
        &mut self,
        id: AttemptId,
        worker: &mut WorkerContext,
        stream: &mut dyn Stream,
    ) -> Option<BodyStep> {
        let is_misrouted = self.intake.has_fallen_back() && !leads_to(worker, stream, &self.intake.pick.pool);
        let Some(gate) = &mut self.attempt.gate else { return Some(BodyStep::Send) };
        let outcome = if is_misrouted {
            Err(Refusal::FallbackHasNoRoute(self.intake.pick.pool.clone()))
        } else {
            // Envoy gives each attempt a copy of the body, and opens hedge after hedge. One is enough.
            let bytes = self.intake.upload.received.saturating_mul(2);
            let has_room = gate.is_running()
                && gate.next_hedge().is_none()
                && self.intake.upload.cover(worker, stream, bytes, IfDenied::GoesUnread);
            gate.handle_attempt(id, stream, has_room)
        };
        if let Err(refusal) = outcome {
            stream.reply(refusal.reply(self.error_format()));
            self.refusal = Some(refusal);
            return None;
        }
        Some(match gate.stage(id) {
            Some(Stage::Hedge { has_body: true }) => BodyStep::Hold,
            Some(Stage::Hedge { has_body: false }) => BodyStep::Drop,
            _ => BodyStep::Send,
        })
    }

    pub fn handle_attempt_headers(&mut self, id: AttemptId, stream: &mut dyn Stream, end: bool) -> GateStep {
        match &mut self.attempt.gate {
            Some(gate) => gate.handle_headers(id, &self.intake, stream, end),
            None => GateStep::Pass(Vec::new()),
        }
    }

    /// After [`GateStep::Hold`], call this for each chunk until it returns something else.
    pub fn handle_attempt_body(
        &mut self,
        id: AttemptId,
        stream: &mut dyn Stream,
        chunk: &[u8],
        end: bool,
    ) -> GateStep {
        match &mut self.attempt.gate {
            Some(gate) => gate.handle_body(id, stream, chunk, end),
            None => GateStep::Pass(Vec::new()),
        }
    }

    /// Envoy 1.36 crashes if it retries with trailers in hand, so a held response that ends in them is the last. Returns
    /// whether the client has been answered.
    pub fn handle_attempt_trailers(&mut self, id: AttemptId, stream: &mut dyn Stream) -> bool {
        let format = self.error_format();
        let Some(gate) = &mut self.attempt.gate else { return false };
        if !matches!(gate.stage(id), Some(Stage::Held(_))) {
            return false;
        }
        let stage = gate.fail(super::Failure::GivenUp(OutcomeKind::Cut.into()));
        gate.set_stage(id, stage);
        let refusal = gate.give_up();
        stream.reply(refusal.reply(format));
        self.refusal = Some(refusal);
        true
    }

    pub fn handle_attempt_end(&mut self, id: AttemptId, stream: &dyn Stream) {
        if let Some(gate) = &mut self.attempt.gate {
            gate.handle_end(id, stream);
        }
    }

    /// The Router finds that the pod at `address` has stopped working on the request.
    pub fn handle_hang(&mut self, address: &str) {
        if let Some(gate) = self.attempt.gate.as_mut().filter(|gate| gate.address == address) {
            gate.hangs = true;
        }
    }

    pub fn poll_order(&mut self, now: Micros) -> Option<(AttemptId, Order)> {
        let is_waiting = self.awaits_gate();
        let (id, order) =
            self.attempt.gate.as_mut().filter(|_| is_waiting).and_then(|gate| Gate::poll_order(gate, now))?;
        if let Order::Refuse(refusal) = &order {
            self.refusal = Some(refusal.clone());
        }
        Some((id, order))
    }
}

fn leads_to(worker: &WorkerContext, stream: &dyn Stream, pool: &str) -> bool {
    let cluster = stream.cluster().unwrap_or_default();
    let route = Route::of(worker.config, &cluster);
    route.zip(worker.directory).is_some_and(|(route, directory)| directory.resolve(route) == Ok(Some(pool)))
}
