//! The requests on one VM: asking the owner where they go, and telling it how they went.

mod jobs;

use std::collections::VecDeque;
use std::mem;

use fastrand::Rng;
use podpick_core::budget::Budget;
use podpick_core::directory::Directory;
use podpick_core::event::{Decision, Pick};
use podpick_core::exchange::{Detail, Exchange, Step};
use podpick_core::host::{GateSupport, Stream, WorkerContext};
use podpick_core::response::outcome::OutcomeKind;
use podpick_core::{MILLISECOND, Micros, SECOND, local};
use podpick_wire::config::PluginConfig;
use rustc_hash::FxHashMap;

use self::jobs::Job;
use crate::budget::SharedBudget;
use crate::clock::Every;
use crate::host::{ContextId, Flow, Host, REQUEST_PROPERTY, Stat};
use crate::mail::{Census, Mail, RequestEvent, Update};
use crate::roster::Membership;
use crate::shared::LOAD_SUMMARY;

/// A worker lists its open requests this often, so a lost update misleads the owner for no longer.
const CENSUS: Micros = SECOND;
/// With more than this on a worker, one request's end can wait for the tick.
const FEW_REQUESTS: usize = 8;

/// Which of the worker's updates must go to the owner now.
#[derive(Clone, Copy, PartialEq)]
pub enum Flush {
    IfUrgent,
    Always,
}

/// What a worker's methods need from the rest of the VM.
#[derive(Clone, Copy)]
pub struct VmContext<'a> {
    pub host: &'a dyn Host,
    pub config: &'a PluginConfig,
    pub membership: &'a Membership,
    pub directory: Option<&'a Directory>,
}

impl<'a> VmContext<'a> {
    pub fn for_exchange(self, budget: &'a mut dyn Budget, rng: &'a mut Rng) -> WorkerContext<'a> {
        let gate = if self.host.has_gate() { GateSupport::ByHedge } else { GateSupport::Missing };
        WorkerContext { config: self.config, directory: self.directory, budget, rng, gate }
    }
}

pub struct Worker {
    /// The wall time of its start, which tells it from the other workers on its thread, in any instance of the module.
    pub born_at: Micros,
    pub exchanges: FxHashMap<ContextId, Exchange>,
    pub rng: Rng,
    /// The epoch of the owner that had our last full census.
    epoch: u64,
    /// The owner's heartbeat count when it last failed to answer in time. It gets no more questions, which
    /// would pile up in its queue, until that count moves.
    unresponsive_at: Option<u64>,
    /// Updates for the owner. Each mail wakes another thread, so they wait for the next question or tick unless
    /// `is_urgent`.
    outbox: Vec<Update>,
    census: Option<Census>,
    is_urgent: bool,
    /// The questions since the last tick. The next tick gives them their deadline.
    asked: Vec<ContextId>,
    deadlines: VecDeque<(Micros, ContextId)>,
    jobs: VecDeque<Job>,
    census_due: Every,
    picks: u64,
    local_picks: u64,
}

impl Worker {
    pub fn new(born_at: Micros) -> Self {
        Self {
            born_at,
            exchanges: FxHashMap::default(),
            rng: Rng::with_seed(born_at),
            epoch: 0,
            unresponsive_at: None,
            outbox: Vec::new(),
            census: None,
            is_urgent: false,
            asked: Vec::new(),
            deadlines: VecDeque::new(),
            jobs: VecDeque::new(),
            census_due: Every::new(CENSUS),
            picks: 0,
            local_picks: 0,
        }
    }

    pub fn may_ask(&self) -> bool {
        self.unresponsive_at.is_none()
    }

    pub fn needs_admission(&self, vm: VmContext, context: ContextId) -> bool {
        let request = self.exchanges.get(&context).zip(vm.directory);
        request.is_some_and(|(exchange, directory)| exchange.needs_admission(vm.config, directory))
    }

    /// `waited` is the time that the request has spent in the queues of earlier owners.
    pub fn ask(&mut self, context: ContextId, waited: Micros) {
        let Some(exchange) = self.exchanges.get(&context) else { return };
        let ask = |pick: &Pick| RequestEvent::Ask(Pick { waited, ..pick.clone() });
        self.outbox.push(Update::new(context, exchange.pick().map(ask)));
        self.asked.push(context);
        self.is_urgent = true;
    }

    /// Takes a request's progress, and forgets the request if it is over.
    pub fn collect(&mut self, context: ContextId) {
        let Some(exchange) = self.exchanges.get_mut(&context) else { return };
        let (progress, has_quota) = (exchange.poll_progress(), exchange.has_quota());
        if exchange.is_idle() {
            self.exchanges.remove(&context);
        }
        let Some(progress) = progress else { return };
        // The next pick must know of a failure or a stored response. It must also know that one of a few requests
        // has ended: in a pool that is so quiet, one request decides which pod looks busy.
        let went_wrong = !progress.moves.is_empty()
            || progress
                .attribution
                .as_ref()
                .is_some_and(|attempts| attempts.fallback || !attempts.failed.is_empty())
            || progress.outcome.is_some_and(|outcome| outcome.kind() != OutcomeKind::Delivered);
        let is_one_of_few = progress.finished && self.exchanges.len() < FEW_REQUESTS;
        let frees_quota = progress.finished && has_quota;
        self.is_urgent |= went_wrong || progress.stored.is_some() || is_one_of_few || frees_quota;
        self.outbox.push(Update::new(context, Some(RequestEvent::Progress(progress))));
    }

    /// After [`Step::Ask`], the request needs another decision.
    pub fn apply(
        &mut self,
        vm: VmContext,
        now: Micros,
        context: ContextId,
        stream: &mut dyn Stream,
        decision: Decision,
    ) -> Step {
        self.picks += u64::from(decision != Decision::Queued);
        let Some(exchange) = self.exchanges.get_mut(&context) else { return Step::Continue };
        let budget = &mut SharedBudget::new(vm.host, vm.membership);
        let step =
            exchange.handle_decision(now, &mut vm.for_exchange(budget, &mut self.rng), stream, decision);
        if exchange.awaits_gate() {
            stream.annotate(REQUEST_PROPERTY, &format!("{}.{context}", self.born_at));
        }
        step
    }

    pub fn has_new_owner(&self, membership: &Membership) -> bool {
        self.epoch != membership.roster.epoch
    }

    /// Follows the lease. A new owner gets a census.
    pub fn handle_roster(&mut self, membership: &Membership) {
        let owner = membership.roster.owner();
        self.unresponsive_at.take_if(|beats| owner.is_some_and(|owner| owner.beats != *beats));
        if self.has_new_owner(membership) {
            self.epoch = membership.roster.epoch;
            self.unresponsive_at = None;
            self.census = Some(self.take_census(Detail::WithHashes));
            self.is_urgent = true;
        }
    }

    pub fn handle_tick(&mut self, vm: VmContext, now: Micros) {
        let unanswered = self.asked.drain(..).filter(|context| is_unanswered(self.exchanges.get(context)));
        self.deadlines
            .extend(unanswered.map(|context| (now + vm.config.pick_timeout_ms * MILLISECOND, context)));
        while let Some((_, context)) = self.deadlines.pop_front_if(|(deadline, _)| *deadline <= now) {
            self.jobs.push_back(Job::CheckAnswer(context));
        }
        self.do_jobs(vm, now);
        if self.census_due.is_due(now) && self.census.is_none() {
            self.census = Some(self.take_census(Detail::LoadOnly));
        }
    }

    pub fn record_stats(&mut self, host: &dyn Host) {
        for (stat, count) in [(Stat::Picks, &mut self.picks), (Stat::LocalPicks, &mut self.local_picks)] {
            if *count > 0 {
                host.record(stat, mem::take(count));
            }
        }
    }

    /// Mail for the owner, if any is due.
    pub fn poll_mail(&mut self, membership: &Membership, flush: Flush) -> Option<Mail> {
        let is_due = mem::take(&mut self.is_urgent) || flush == Flush::Always;
        (is_due && (!self.outbox.is_empty() || self.census.is_some())).then(|| Mail {
            updates: mem::take(&mut self.outbox),
            census: self.census.take(),
            ..membership.mail_to(0)
        })
    }

    pub fn decide_locally(
        &mut self,
        vm: VmContext,
        now: Micros,
        context: ContextId,
        stream: &mut dyn Stream,
    ) -> Flow {
        let (Some(pick), Some(directory)) =
            (self.exchanges.get(&context).and_then(Exchange::pick), vm.directory)
        else {
            return Flow::Continue;
        };
        if self.needs_admission(vm, context) {
            // Whichever VM is the owner will answer the question, or have it asked again after its census.
            return flow_after(self.apply(vm, now, context, stream, Decision::Queued));
        }
        let summary = LOAD_SUMMARY.get(vm.host).unwrap_or_default();
        let decision = local::decide(vm.config, directory, &summary, pick, &mut self.rng);
        self.local_picks += 1;
        let step = self.apply(vm, now, context, stream, decision);
        if step == Step::Ask {
            return self.decide_locally(vm, now, context, stream);
        }
        self.announce(context);
        flow_after(step)
    }

    /// Tells the owner of a request that it did not decide.
    fn announce(&mut self, context: ContextId) {
        let live = self.exchanges.get(&context).and_then(|exchange| exchange.live(Detail::WithHashes));
        if let Some(live) = live {
            self.outbox.push(Update::new(context, Some(RequestEvent::Live(live))));
        }
    }

    fn take_census(&self, detail: Detail) -> Census {
        let update = |(&context, exchange): (_, &Exchange)| {
            Update::new(context, exchange.live(detail).map(RequestEvent::Live))
        };
        Census { requests: self.exchanges.iter().map(update).collect(), epoch: self.epoch }
    }
}

fn is_unanswered(exchange: Option<&Exchange>) -> bool {
    exchange.is_some_and(|exchange| exchange.pick().is_some() && exchange.queued_since().is_none())
}

pub fn flow_after(step: Step) -> Flow {
    if step == Step::Continue { Flow::Continue } else { Flow::Pause }
}
