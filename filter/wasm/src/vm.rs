//! One copy of the filter. It is always a worker, and the owner too while it holds the lease.

use std::sync::Arc;

use podpick_core::directory::Directory;
use podpick_core::exchange::{Exchange, Step};
use podpick_core::host::{Stream, WorkerContext};
use podpick_core::{MILLISECOND, Micros, SECOND};
use podpick_wire::config::PluginConfig;
use prost::Message;

use crate::budget::SharedBudget;
use crate::clock::{Clock, Every};
use crate::host::{ContextId, Flow, Host, QueueId, Stat, StreamToken};
use crate::mail::Mail;
use crate::owner::Owner;
use crate::roster::Membership;
use crate::shared::{STATE, leave_config};
use crate::worker::{Flush, VmContext, Worker, flow_after};

/// Five missed heartbeats lose the lease, so a dead owner is replaced within about a second.
const HEARTBEAT: Micros = 200 * MILLISECOND;
/// The time between ticks while this VM has requests. Their reports wait for a tick, and so do their timeouts.
const BUSY_TICK: Micros = 10 * MILLISECOND;
const IDLE_TICK: Micros = 100 * MILLISECOND;
/// Ticks stay fast for this long after the last request, since more are likely.
const IDLE_AFTER: Micros = SECOND;
/// Under a flood, the thread must get back to its other work.
const MAILS_PER_TICK: usize = 4096;

pub struct Vm<H> {
    host: H,
    config: PluginConfig,
    clock: Clock,
    membership: Membership,
    directory: Option<Arc<Directory>>,
    /// The roster's revision when `directory` was read.
    revision: u64,
    worker: Worker,
    owner: Option<Owner>,
    heartbeat: Every,
    /// Envoy's timer repeats, and starts again whenever its period is set.
    tick_period: Micros,
    next_tick: Micros,
    busy_until: Micros,
}

impl<H: Host> Vm<H> {
    /// Touches nothing shared, since Envoy tries each new config in a VM that it then throws away.
    /// `generation` differs between VMs whose config or build differs.
    pub fn new(host: H, config: PluginConfig, generation: u64) -> Self {
        host.set_tick_period(MILLISECOND);
        Self {
            worker: Worker::new(host.wall_time()),
            host,
            config,
            clock: Clock::default(),
            membership: Membership::new(generation),
            directory: None,
            revision: 0,
            owner: None,
            heartbeat: Every::new(HEARTBEAT),
            tick_period: MILLISECOND,
            next_tick: 0,
            busy_until: 0,
        }
    }

    pub fn handle_tick(&mut self) {
        let now = self.clock.read(&self.host);
        if self.heartbeat.is_due(now) {
            self.membership.beat();
            self.sync(now);
            self.worker.record_stats(&self.host);
            self.worker.plan_checks();
        }
        // Mail that has arrived must be seen before anyone is blamed for being late.
        self.drain(Self::read_inbox);
        self.drain(Self::read_owner_queue);
        let (worker, vm) = self.worker();
        worker.handle_tick(vm, now);
        self.post(Flush::Always);
        if let Some(owner) = &mut self.owner {
            owner.handle_tick(&self.host, now, &self.membership);
        }
        if !self.worker.exchanges.is_empty() {
            self.busy_until = now + IDLE_AFTER;
        }
        self.next_tick = now + self.tick_period;
        let period = self.time_to_next_tick(now);
        if period != self.tick_period {
            self.set_tick_period(now, period);
        }
    }

    /// Takes one mail, since each brings a call of its own. Returns whether there was one.
    pub fn handle_mail(&mut self, queue: QueueId) -> bool {
        if self.membership.me.queue == Some(queue) {
            let had_mail = self.read_inbox();
            self.do_jobs();
            had_mail
        } else {
            self.membership.roster.owner_queue == Some(queue) && self.read_owner_queue()
        }
    }

    /// `message` is `None` if it is too large to take in.
    pub fn handle_stream_message(&mut self, token: StreamToken, message: Option<&[u8]>) {
        let now = self.clock.read(&self.host);
        let Some(owner) = self.owner.as_mut().filter(|owner| owner.owns(token)) else { return };
        let Some(directory) = owner.handle_message(&self.host, now, &self.membership, message) else {
            return;
        };
        // An owner that stalled and lost its lease must find that out before it writes.
        self.membership.sync(&self.host);
        if self.membership.is_owner() {
            let version = directory.state().version;
            STATE.set(&self.host, directory.state());
            self.membership.announce(&self.host, version);
            self.revision = self.membership.roster.revision;
            self.host.record(Stat::StateVersion, version);
            self.directory = Some(directory);
            self.membership.me.version = version;
        }
        self.sync(now);
    }

    pub fn handle_stream_close(&mut self, token: StreamToken, code: u32) {
        if let Some(owner) = self.owner.as_mut().filter(|owner| owner.owns(token)) {
            owner.handle_close(&self.host, self.clock.read(&self.host), &self.membership, code);
        }
    }

    /// The config has been replaced and its last request is over, or Envoy is stopping.
    pub fn handle_shutdown(&mut self) {
        if self.membership.me.id != 0 {
            self.post(Flush::Always);
            self.worker.record_stats(&self.host);
            self.give_up_coordinator();
            self.membership.leave(&self.host);
        }
    }

    pub fn born_at(&self) -> Micros {
        self.worker.born_at
    }

    /// The time of the last tick or so.
    pub fn recent_time(&self) -> Micros {
        self.clock.last()
    }

    /// Whether the request's later callbacks matter.
    pub fn follows(&self, context: ContextId) -> bool {
        self.worker.exchanges.contains_key(&context)
    }

    pub fn handle_request_headers(&mut self, context: ContextId, stream: &mut dyn Stream, end: bool) -> Flow {
        if self.membership.me.id == 0 {
            // A request can come before the first tick.
            let now = self.clock.read(&self.host);
            self.sync(now);
        }
        #[cfg(feature = "faults")]
        crate::faults::obey(&self.host, self.owner.is_some(), stream);
        self.membership.me.serves = true;
        self.worker.exchanges.insert(context, Exchange::default());
        let flow = self.handle_request(context, stream, |exchange, worker, stream| {
            exchange.handle_request_headers(worker, stream, end)
        });
        if self.follows(context) && self.tick_period > BUSY_TICK {
            let now = self.clock.read(&self.host);
            self.busy_until = now + IDLE_AFTER;
            self.tick_sooner_if_needed(now);
        }
        flow
    }

    /// Runs one of an exchange's request callbacks.
    pub fn handle_request(
        &mut self,
        context: ContextId,
        stream: &mut dyn Stream,
        callback: impl FnOnce(&mut Exchange, &mut WorkerContext, &mut dyn Stream) -> Step,
    ) -> Flow {
        match self.with_exchange(context, |exchange, worker, _| callback(exchange, worker, stream)) {
            None | Some(Step::Continue) => Flow::Continue,
            Some(Step::Hold) => Flow::Pause,
            Some(Step::DecideNow) if self.owner.is_some() => self.decide_here(context, stream),
            // Envoy lets us free a body later only if we have paused the request at its end.
            Some(Step::Ask) if self.owner.is_some() && !self.has_large_body(context) => {
                self.decide_here(context, stream)
            }
            Some(Step::Ask) if self.can_ask() || self.needs_admission(context) => {
                self.worker.ask(context, 0);
                self.post(Flush::IfUrgent);
                Flow::Pause
            }
            Some(Step::Ask | Step::DecideNow) => {
                let now = self.clock.read(&self.host);
                let (worker, vm) = self.worker();
                worker.decide_locally(vm, now, context, stream)
            }
        }
    }

    /// Runs `callback`, which gets a clock too, if the request is still followed. Passes its progress on.
    pub fn with_exchange<T>(
        &mut self,
        context: ContextId,
        callback: impl FnOnce(&mut Exchange, &mut WorkerContext, &mut dyn FnMut() -> Micros) -> T,
    ) -> Option<T> {
        let result = self.with_exchange_quietly(context, callback)?;
        self.post(Flush::IfUrgent);
        Some(result)
    }

    /// The same, but the progress waits. In a gate's callback, the owner could not reach its timer or its stream.
    pub fn with_exchange_quietly<T>(
        &mut self,
        context: ContextId,
        callback: impl FnOnce(&mut Exchange, &mut WorkerContext, &mut dyn FnMut() -> Micros) -> T,
    ) -> Option<T> {
        let vm = VmContext {
            host: &self.host,
            config: &self.config,
            membership: &self.membership,
            directory: self.directory.as_deref(),
        };
        let mut budget = SharedBudget::new(&self.host, &self.membership);
        let mut worker = vm.for_exchange(&mut budget, &mut self.worker.rng);
        let result = callback(self.worker.exchanges.get_mut(&context)?, &mut worker, &mut || {
            self.clock.read(&self.host)
        });
        self.worker.collect(context);
        Some(result)
    }

    fn can_ask(&self) -> bool {
        self.worker.may_ask() && self.membership.roster.owner_queue.is_some()
    }

    fn needs_admission(&mut self, context: ContextId) -> bool {
        let (worker, vm) = self.worker();
        worker.needs_admission(vm, context)
    }

    fn has_large_body(&self, context: ContextId) -> bool {
        self.worker.exchanges.get(&context).is_some_and(Exchange::has_large_body)
    }

    fn decide_here(&mut self, context: ContextId, stream: &mut dyn Stream) -> Flow {
        // The client's last request may have ended on another worker, whose mail this thread has yet to be told of.
        self.drain(Self::read_owner_queue);
        let now = self.clock.read(&self.host);
        let (Some(owner), Some(pick)) =
            (&mut self.owner, self.worker.exchanges.get(&context).and_then(Exchange::pick).cloned())
        else {
            return Flow::Continue;
        };
        if let Some(mail) = self.worker.poll_mail(&self.membership, Flush::Always) {
            owner.handle_mail(&self.host, now, &self.membership, mail);
        }
        let decision = owner.pick(&self.host, now, &self.membership, context, pick);
        let (worker, vm) = self.worker();
        match worker.apply(vm, now, context, stream, decision) {
            Step::Ask => self.decide_here(context, stream),
            step => flow_after(step),
        }
    }

    /// Gets the worker's updates to the owner.
    fn post(&mut self, flush: Flush) {
        let Some(queue) = self.membership.roster.owner_queue else { return };
        match (self.worker.poll_mail(&self.membership, flush), &mut self.owner) {
            (Some(mail), Some(owner)) => {
                owner.handle_mail(&self.host, self.clock.read(&self.host), &self.membership, mail)
            }
            (Some(mail), None) => mail.send(&self.host, queue),
            (None, _) => {}
        }
    }

    /// Takes one mail that is for this VM. Returns whether there was one.
    fn read_inbox(&mut self) -> bool {
        let Some(bytes) = self.membership.me.queue.and_then(|queue| self.host.dequeue(queue)) else {
            return false;
        };
        let Ok(mail) = Mail::decode(bytes.as_slice()) else { return true };
        if mail.to != self.membership.me.id {
            return true;
        }
        if mail.wake {
            let now = self.clock.read(&self.host);
            self.sync(now);
        } else {
            self.worker.take_replies(mail);
        }
        true
    }

    fn do_jobs(&mut self) {
        let now = self.clock.read(&self.host);
        let (worker, vm) = self.worker();
        worker.do_jobs(vm, now);
        self.post(Flush::IfUrgent);
    }

    /// Takes one mail that is for the owner, if this VM is that. Returns whether there was one.
    fn read_owner_queue(&mut self) -> bool {
        let (Some(owner), Some(queue)) = (&mut self.owner, self.membership.roster.owner_queue) else {
            return false;
        };
        let Some(bytes) = self.host.dequeue(queue) else { return false };
        if let Ok(mail) = Mail::decode(bytes.as_slice()) {
            let now = self.clock.read(&self.host);
            owner.handle_mail(&self.host, now, &self.membership, mail);
            self.tick_sooner_if_needed(now);
        }
        true
    }

    fn drain(&mut self, read_one: fn(&mut Self) -> bool) {
        for _ in 0..MAILS_PER_TICK {
            if !read_one(self) {
                break;
            }
        }
    }

    fn worker(&mut self) -> (&mut Worker, VmContext<'_>) {
        (
            &mut self.worker,
            VmContext {
                host: &self.host,
                config: &self.config,
                membership: &self.membership,
                directory: self.directory.as_deref(),
            },
        )
    }

    /// Brings this VM and the roster up to date with each other.
    fn sync(&mut self, now: Micros) {
        let old_queue = self.membership.me.queue;
        self.membership.sync(&self.host);
        if let Some(queue) = self.membership.me.queue.filter(|&queue| Some(queue) != old_queue) {
            leave_config(&self.host, queue, &self.config);
        }
        if self.membership.roster.version != self.membership.me.version
            || self.membership.roster.revision != self.revision
        {
            self.revision = self.membership.roster.revision;
            self.load_state(now);
        }
        if !self.membership.is_owner() {
            self.give_up_coordinator();
        } else if let Some(successor) = self.membership.successor() {
            // In this order, the successor has the index before its first pick.
            self.give_up_coordinator();
            self.membership.pass_lease(&self.host, successor);
        } else {
            self.act_as_owner(now);
        }
        if self.worker.has_new_owner(&self.membership) {
            // The census must have the requests that the last owner has already sent on their way.
            self.drain(Self::read_inbox);
            self.do_jobs();
        }
        self.worker.handle_roster(&self.membership);
        self.post(Flush::IfUrgent);
    }

    fn act_as_owner(&mut self, now: Micros) {
        self.membership.claim_owner_queue(&self.host);
        let is_new = self.owner.is_none();
        let owner = self.owner.get_or_insert_with(|| {
            Owner::new(&self.host, now, &self.config, &self.membership, self.directory.clone())
        });
        owner.handle_roster(&self.host, now, &self.membership);
        if is_new {
            owner.handle_tick(&self.host, now, &self.membership);
            self.membership.wake_all(&self.host);
            self.drain(Self::read_owner_queue);
        }
    }

    fn load_state(&mut self, now: Micros) {
        let Some(Ok(directory)) = STATE.get(&self.host).map(Directory::new) else { return };
        let directory = Arc::new(directory);
        if let Some(owner) = &mut self.owner {
            owner.handle_shared_state(now, directory.clone());
        }
        let version = directory.state().version;
        self.directory = Some(directory);
        if std::mem::replace(&mut self.membership.me.version, version) != version {
            self.membership.sync(&self.host);
            self.membership.wake_owner(&self.host);
        }
    }

    fn give_up_coordinator(&mut self) {
        if let Some(owner) = self.owner.take() {
            owner.hand_over(&self.host, self.clock.read(&self.host));
        }
    }

    /// In whole milliseconds, as Envoy's timer needs it.
    fn time_to_next_tick(&self, now: Micros) -> Micros {
        let for_requests = if now < self.busy_until { BUSY_TICK } else { IDLE_TICK };
        let for_owner =
            self.owner.as_ref().map_or(IDLE_TICK, |owner| owner.poll_timeout().saturating_sub(now));
        for_requests.min(for_owner).max(1).next_multiple_of(MILLISECOND)
    }

    fn tick_sooner_if_needed(&mut self, now: Micros) {
        let period = self.time_to_next_tick(now);
        if now + period < self.next_tick {
            self.set_tick_period(now, period);
        }
    }

    fn set_tick_period(&mut self, now: Micros, period: Micros) {
        self.tick_period = period;
        self.next_tick = now + period;
        self.host.set_tick_period(period);
    }
}
