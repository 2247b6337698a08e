//! What a worker does for its requests outside their own callbacks, a few at a time.

use podpick_core::Micros;
use podpick_core::event::Decision;
use podpick_core::exchange::Step;

use super::{VmContext, Worker, flow_after, is_unanswered};
use crate::budget::SharedBudget;
use crate::host::{ContextId, Flow, Host, VmId};
use crate::mail::{Mail, RequestEvent, Update};

/// Envoy resumes or answers a request once the callback is over, and each one that calls the module again does the
/// next from within that call. A few hundred would overflow the stack.
const MOVES_PER_CALL: usize = 16;

/// Something to do for a request, outside that request's own callbacks.
pub(super) enum Job {
    Reply(VmId, Box<Update>),
    CheckUpload(ContextId),
    CheckGate(ContextId),
    /// The owner should have answered by now.
    CheckAnswer(ContextId),
}

impl Worker {
    /// Has the uploads and the gates looked at.
    pub fn plan_checks(&mut self) {
        for (&context, exchange) in &self.exchanges {
            self.jobs.extend(exchange.needs_checks().then_some(Job::CheckUpload(context)));
            self.jobs.extend(exchange.awaits_gate().then_some(Job::CheckGate(context)));
        }
    }

    pub fn take_replies(&mut self, mail: Mail) {
        self.jobs.extend(mail.updates.into_iter().map(|update| Job::Reply(mail.from, Box::new(update))));
    }

    /// Does as many jobs as one callback may. A mail brings another callback for the rest.
    pub fn do_jobs(&mut self, vm: VmContext, now: Micros) {
        let mut moved = 0;
        while moved < MOVES_PER_CALL
            && let Some(job) = self.jobs.pop_front()
        {
            moved += usize::from(match job {
                Job::Reply(from, update) => self.handle_reply(vm, now, from, *update),
                Job::CheckUpload(context) => self.check_upload(vm, now, context),
                Job::CheckGate(context) => self.check_gate(vm.host, now, context),
                Job::CheckAnswer(context) => self.check_answer(vm, now, context),
            });
        }
        if let Some(queue) = vm.membership.me.queue.filter(|_| !self.jobs.is_empty()) {
            vm.membership.mail_to(vm.membership.me.id).send(vm.host, queue);
        }
    }

    /// This and the next three return whether Envoy may have been told to resume or answer the request.
    fn check_upload(&mut self, vm: VmContext, now: Micros, context: ContextId) -> bool {
        let Some(exchange) = self.exchanges.get_mut(&context).filter(|exchange| exchange.needs_checks())
        else {
            return false;
        };
        let mut budget = SharedBudget::new(vm.host, vm.membership);
        let mut worker = vm.for_exchange(&mut budget, &mut self.rng);
        vm.host.with_paused(context, &mut |stream| {
            exchange.check_upload(now, &mut worker, stream);
            Flow::Pause
        });
        let is_refused = exchange.refusal().is_some();
        self.collect(context);
        is_refused
    }

    fn check_gate(&mut self, host: &dyn Host, now: Micros, context: ContextId) -> bool {
        let Some(exchange) = self.exchanges.get_mut(&context) else { return false };
        let Some((attempt, order)) = exchange.poll_order(now) else { return false };
        host.order_gate(attempt as ContextId, order, exchange.error_format());
        self.collect(context);
        true
    }

    fn check_answer(&mut self, vm: VmContext, now: Micros, context: ContextId) -> bool {
        if !is_unanswered(self.exchanges.get(&context)) {
            return false;
        }
        if self.may_ask() {
            log::warn!("podpick: no decision within pickTimeoutMs; this worker picks alone for now");
        }
        self.unresponsive_at = vm.membership.roster.owner().map(|owner| owner.beats);
        vm.host.with_paused(context, &mut |stream| self.decide_locally(vm, now, context, stream));
        true
    }

    fn handle_reply(
        &mut self,
        vm: VmContext,
        now: Micros,
        from: VmId,
        Update { context, event }: Update,
    ) -> bool {
        if let (Some(RequestEvent::Hung(address)), Some(exchange)) =
            (&event, self.exchanges.get_mut(&context))
        {
            exchange.handle_hang(address);
            return false;
        }
        // A reply that comes late finds the request gone, or already on its way.
        let Some(exchange) = self.exchanges.get(&context).filter(|exchange| exchange.pick().is_some()) else {
            return false;
        };
        let Some(RequestEvent::Decided(decision)) = event else {
            if let Some(since) = exchange.queued_since() {
                self.ask(context, now.saturating_sub(since).max(1));
            }
            return false;
        };
        let mut decision = Some(Decision::from(decision));
        vm.host.with_paused(context, &mut |stream| {
            let step =
                decision.take().map_or(Step::Hold, |decision| self.apply(vm, now, context, stream, decision));
            if step == Step::Ask {
                self.ask(context, 0);
            }
            flow_after(step)
        });
        if vm.membership.roster.owner().is_some_and(|owner| owner.id != from) {
            self.announce(context);
        }
        true
    }
}
