//! One copy of the filter. It is always a worker, and the owner too while it holds the lease.

use podpick_core::budget::Reservations;
use podpick_core::directory::Directory;
use podpick_core::exchange::{Exchange, Step};
use podpick_core::host::{Site, Stream};
use podpick_core::link::{BUSY_TICK, IDLE_AFTER, IDLE_TICK};
use podpick_core::{MILLISECOND, Micros};
use podpick_wire::config::PluginConfig;
use prost::Message;

use crate::budget::RosterBudget;
use crate::clock::{Clock, Every};
use crate::host::{ContextId, Host, QueueId, Stat, StreamToken};
use crate::mail::Mail;
use crate::owner::Owner;
use crate::roster::Seat;
use crate::shared::{STATE, leave_config};
use crate::worker::{Around, Worker};

const HEARTBEAT: Micros = 200 * MILLISECOND;
/// Under a flood, the thread must get back to its other work.
const MAILS_PER_TICK: usize = 4096;

pub struct Vm<H> {
    host: H,
    config: PluginConfig,
    clock: Clock,
    seat: Seat,
    directory: Option<Directory>,
    /// The roster's revision when `directory` was read.
    revision: u64,
    worker: Worker,
    owner: Option<Owner>,
    reservations: Reservations,
    heartbeat: Every,
    tick_period: Micros,
    last_busy: Micros,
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
            seat: Seat::new(generation),
            directory: None,
            revision: 0,
            owner: None,
            reservations: Reservations::default(),
            heartbeat: Every::new(HEARTBEAT),
            tick_period: MILLISECOND,
            last_busy: 0,
        }
    }

    pub fn handle_tick(&mut self) {
        let now = self.clock.read(&self.host);
        if self.heartbeat.is_due(now) {
            self.seat.beat();
            self.sync(now);
            self.worker.record_stats(&self.host);
            self.check_uploads(now);
        }
        // Mail that has arrived must be seen before anyone is blamed for being late.
        self.drain(self.seat.me.queue);
        self.drain(self.seat.roster.owner_queue);
        let (worker, around) = self.worker();
        worker.handle_tick(around, now);
        self.post(true);
        if let Some(owner) = &mut self.owner {
            owner.handle_tick(&self.host, now, &self.seat);
        }
        if !self.worker.exchanges.is_empty() || self.owner.as_ref().is_some_and(Owner::is_busy) {
            self.last_busy = now;
        }
        self.set_tick_period(if now < self.last_busy + IDLE_AFTER { BUSY_TICK } else { IDLE_TICK });
    }

    /// Takes one mail, since each brings a call of its own. Returns whether there was one.
    pub fn handle_mail(&mut self, queue: QueueId) -> bool {
        let is_mine = self.seat.me.queue == Some(queue);
        let may_read = is_mine || (self.owner.is_some() && self.seat.roster.owner_queue == Some(queue));
        let Some(bytes) = may_read.then(|| self.host.dequeue(queue)).flatten() else { return false };
        let Ok(mail) = Mail::decode(bytes.as_slice()) else { return true };
        let now = self.clock.read(&self.host);
        match &mut self.owner {
            Some(owner) if !is_mine => {
                owner.handle_mail(&self.host, now, &self.seat, mail);
                if owner.is_busy() {
                    self.set_tick_period(BUSY_TICK);
                }
            }
            _ if mail.to != self.seat.me.id => {}
            _ if mail.wake => self.sync(now),
            _ => {
                let (worker, around) = self.worker();
                mail.notes.into_iter().for_each(|note| worker.handle_reply(around, now, mail.from, note));
                self.post(false);
            }
        }
        true
    }

    /// `message` is `None` if it is too large to take in.
    pub fn handle_stream_message(&mut self, token: StreamToken, message: Option<&[u8]>) {
        let now = self.clock.read(&self.host);
        let Some(owner) = self.owner.as_mut().filter(|owner| owner.owns(token)) else { return };
        let Some(directory) = owner.handle_message(&self.host, now, &self.seat, message) else { return };
        // An owner that stalled and lost its lease must find that out before it writes.
        self.seat.sync(&self.host);
        if self.seat.is_owner() {
            let version = directory.state().version;
            STATE.set(&self.host, directory.state());
            self.seat.announce(&self.host, version);
            self.revision = self.seat.roster.revision;
            self.host.record(Stat::StateVersion, version);
            (self.directory, self.seat.me.version) = (Some(directory), version);
        }
        self.sync(now);
    }

    pub fn handle_stream_close(&mut self, token: StreamToken, code: u32) {
        if let Some(owner) = self.owner.as_mut().filter(|owner| owner.owns(token)) {
            owner.handle_close(&self.host, self.clock.read(&self.host), code);
        }
    }

    /// The config has been replaced and its last request is over, or Envoy is stopping.
    pub fn handle_shutdown(&mut self) {
        if self.seat.me.id != 0 {
            self.post(true);
            self.worker.record_stats(&self.host);
            self.drop_router();
            self.seat.leave(&self.host);
        }
    }

    /// Returns whether the request may go on, and whether its later callbacks matter.
    pub fn handle_request_headers(
        &mut self,
        context: ContextId,
        stream: &mut dyn Stream,
        end: bool,
    ) -> (bool, bool) {
        if self.seat.me.id == 0 {
            // A request can come before the first tick.
            let now = self.clock.read(&self.host);
            self.sync(now);
        }
        #[cfg(feature = "faults")]
        crate::faults::obey(&self.host, self.owner.is_some(), stream);
        self.seat.me.serves = true;
        self.worker.exchanges.insert(context, Exchange::default());
        let go_on = self.handle_request(context, stream, |exchange, site, stream| {
            exchange.handle_request_headers(site, stream, end)
        });
        let followed = self.worker.exchanges.contains_key(&context);
        if followed && self.tick_period != BUSY_TICK {
            self.last_busy = self.clock.read(&self.host);
            self.set_tick_period(BUSY_TICK);
        }
        (go_on, followed)
    }

    /// Runs one of an exchange's request callbacks. Returns whether the request may go on.
    pub fn handle_request(
        &mut self,
        context: ContextId,
        stream: &mut dyn Stream,
        callback: impl FnOnce(&mut Exchange, &mut Site, &mut dyn Stream) -> Step,
    ) -> bool {
        match self.with_exchange(context, |exchange, site, _| callback(exchange, site, stream)) {
            None | Some(Step::Continue) => true,
            Some(Step::Hold) => false,
            // Envoy lets us free a body later only if we have paused the request at its end.
            Some(Step::Ask) if self.owner.is_some() && !self.has_large_body(context) => {
                self.decide_here(context, stream)
            }
            Some(Step::Ask) if self.can_ask() || self.worker.needs_admission(&self.config, context) => {
                self.worker.ask(context);
                self.post(false);
                false
            }
            Some(Step::Ask | Step::DecideNow) => {
                let now = self.clock.read(&self.host);
                let (worker, around) = self.worker();
                worker.decide_locally(around, now, context, stream)
            }
        }
    }

    /// Runs `callback`, which gets a clock too, if the request is still followed. Passes its progress on.
    pub fn with_exchange<T>(
        &mut self,
        context: ContextId,
        callback: impl FnOnce(&mut Exchange, &mut Site, &mut dyn FnMut() -> Micros) -> T,
    ) -> Option<T> {
        let mut budget = RosterBudget { host: &self.host, seat: &mut self.seat, own: &mut self.reservations };
        let mut site = Site {
            config: &self.config,
            directory: self.directory.as_ref(),
            budget: &mut budget,
            rng: &mut self.worker.rng,
        };
        let result = callback(self.worker.exchanges.get_mut(&context)?, &mut site, &mut || {
            self.clock.read(&self.host)
        });
        self.worker.collect(context);
        self.post(false);
        Some(result)
    }

    fn can_ask(&self) -> bool {
        self.worker.may_ask() && self.seat.roster.owner_queue.is_some()
    }

    fn has_large_body(&self, context: ContextId) -> bool {
        self.worker.exchanges.get(&context).is_some_and(Exchange::has_large_body)
    }

    fn check_uploads(&mut self, now: Micros) {
        let mut budget = RosterBudget { host: &self.host, seat: &mut self.seat, own: &mut self.reservations };
        let mut site =
            Site { config: &self.config, directory: None, budget: &mut budget, rng: &mut self.worker.rng };
        let mut checked = Vec::new();
        for (&context, exchange) in
            self.worker.exchanges.iter_mut().filter(|(_, exchange)| exchange.awaits_body())
        {
            checked.push(context);
            self.host.with_paused(context, &mut |stream| {
                exchange.check_upload(now, &mut site, stream);
                false
            });
        }
        for context in checked {
            self.worker.collect(context);
        }
    }

    fn decide_here(&mut self, context: ContextId, stream: &mut dyn Stream) -> bool {
        let now = self.clock.read(&self.host);
        let (Some(owner), Some(pick)) =
            (&mut self.owner, self.worker.exchanges.get(&context).and_then(Exchange::pick).cloned())
        else {
            return true;
        };
        if let Some(mail) = self.worker.poll_mail(&self.seat, true) {
            owner.handle_mail(&self.host, now, &self.seat, mail);
        }
        let decision = owner.pick(&self.host, now, &self.seat, context, pick);
        self.worker.apply(now, context, stream, decision)
    }

    /// Gets the worker's urgent news to the owner, or `all` of it.
    fn post(&mut self, all: bool) {
        let Some(queue) = self.seat.roster.owner_queue else { return };
        match (self.worker.poll_mail(&self.seat, all), &mut self.owner) {
            (Some(mail), Some(owner)) => {
                owner.handle_mail(&self.host, self.clock.read(&self.host), &self.seat, mail)
            }
            (Some(mail), None) => mail.send(&self.host, queue),
            (None, _) => {}
        }
    }

    fn drain(&mut self, queue: Option<QueueId>) {
        let _ = queue.map(|queue| (0..MAILS_PER_TICK).all(|_| self.handle_mail(queue)));
    }

    fn worker(&mut self) -> (&mut Worker, Around<'_>) {
        (
            &mut self.worker,
            Around {
                host: &self.host,
                config: &self.config,
                seat: &self.seat,
                directory: self.directory.as_ref(),
            },
        )
    }

    /// Brings this VM and the roster up to date with each other.
    fn sync(&mut self, now: Micros) {
        let old_queue = self.seat.me.queue;
        self.seat.sync(&self.host);
        if let Some(queue) = self.seat.me.queue.filter(|&queue| Some(queue) != old_queue) {
            leave_config(&self.host, queue, &self.config);
        }
        if self.seat.roster.version != self.seat.me.version || self.seat.roster.revision != self.revision {
            self.revision = self.seat.roster.revision;
            self.load_state(now);
        }
        if !self.seat.is_owner() {
            self.drop_router();
        } else if let Some(successor) = self.seat.successor() {
            // In this order, the successor has the index before its first pick.
            self.drop_router();
            self.seat.pass_lease(&self.host, successor);
        } else {
            self.act_as_owner(now);
        }
        self.worker.handle_roster(&self.seat);
        self.post(false);
    }

    fn act_as_owner(&mut self, now: Micros) {
        self.seat.claim_owner_queue(&self.host);
        let is_new = self.owner.is_none();
        let owner = self.owner.get_or_insert_with(|| {
            Owner::new(&self.host, now, &self.config, &self.seat, self.directory.as_ref())
        });
        owner.handle_roster(&self.host, now, &self.seat);
        if is_new {
            owner.handle_tick(&self.host, now, &self.seat);
            self.seat.wake_all(&self.host);
            self.drain(self.seat.roster.owner_queue);
        }
    }

    fn load_state(&mut self, now: Micros) {
        let Some(Ok(directory)) = STATE.get(&self.host).map(Directory::new) else { return };
        if let Some(owner) = &mut self.owner {
            owner.router.handle_state(now, &directory);
        }
        let version = directory.state().version;
        self.directory = Some(directory);
        if std::mem::replace(&mut self.seat.me.version, version) != version {
            self.seat.sync(&self.host);
            self.seat.roster.owner().into_iter().for_each(|owner| self.seat.wake(&self.host, owner));
        }
    }

    fn drop_router(&mut self) {
        if let Some(owner) = self.owner.take() {
            owner.hand_over(&self.host, self.clock.read(&self.host));
        }
    }

    fn set_tick_period(&mut self, period: Micros) {
        if std::mem::replace(&mut self.tick_period, period) != period {
            self.host.set_tick_period(period);
        }
    }
}
