//! One copy of the filter. It is always a worker, and the owner too while it holds the lease.

use podpick_core::directory::Directory;
use podpick_core::exchange::{Exchange, Step};
use podpick_core::host::{Site, Stream};
use podpick_core::{MILLISECOND, Micros, SECOND};
use podpick_wire::config::PluginConfig;
use podpick_wire::stream::ToGateway;
use prost::Message;

use crate::clock::{Clock, Every};
use crate::host::{ContextId, Host, StreamToken};
use crate::mail::{Mail, News, Note};
use crate::owner::Owner;
use crate::roster::{RosterBudget, Seat};
use crate::shared::STATE;
use crate::worker::{Around, Worker};

const HEARTBEAT: Micros = 200 * MILLISECOND;
/// Ticks bound how long news waits in the outbox. They cost too much to keep this fast on an idle Envoy.
const BUSY_TICK: Micros = 10 * MILLISECOND;
const IDLE_TICK: Micros = 100 * MILLISECOND;
const IDLE_AFTER: Micros = SECOND;
/// After losing the lease, the Router still answers for this long: workers learn of it one by one.
const RETIREMENT: Micros = 300 * MILLISECOND;
/// Under a flood, the thread must get back to its other work. Each mail brings a callback of its own.
const MAILS_PER_CALLBACK: usize = 256;

pub struct Vm<H> {
    host: H,
    config: PluginConfig,
    clock: Clock,
    seat: Seat,
    directory: Option<Directory>,
    worker: Worker,
    owner: Option<Owner>,
    /// When the Router of a former owner goes.
    retires: Option<Micros>,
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
            owner: None,
            retires: None,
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
        }
        // Mail that has arrived must be seen before anyone is blamed for being late.
        self.handle_mail();
        match (&mut self.owner, self.retires) {
            (Some(owner), None) => owner.handle_tick(&self.host, now),
            (Some(_), Some(retires)) if retires <= now => self.drop_router(),
            _ => {}
        }
        let (worker, around) = self.worker();
        worker.handle_tick(around, now);
        if !self.worker.exchanges.is_empty() {
            self.last_busy = now;
        }
        self.set_tick_period(if now < self.last_busy + IDLE_AFTER { BUSY_TICK } else { IDLE_TICK });
    }

    pub fn handle_mail(&mut self) {
        for _ in 0..MAILS_PER_CALLBACK {
            let Some(bytes) = self.seat.me.queue.and_then(|queue| self.host.dequeue(queue)) else { break };
            let Some(mail) = Mail::decode(bytes.as_slice()).ok().filter(|mail| mail.to == self.seat.me.id)
            else {
                continue;
            };
            if mail.wake {
                let now = self.clock.read(&self.host);
                self.sync(now);
            } else if matches!(mail.notes.first(), Some(Note { news: Some(News::Decided(_)), .. })) {
                let (worker, around) = self.worker();
                for Note { context, news } in mail.notes {
                    if let Some(News::Decided(decision)) = news {
                        worker.handle_decision(around, mail.from, context, decision);
                    }
                }
            } else if let Some(owner) = &mut self.owner {
                owner.handle_mail(&self.host, self.clock.read(&self.host), &self.seat, mail);
            }
        }
    }

    /// `message` is `None` if it is too large to take in.
    pub fn handle_stream_message(&mut self, token: StreamToken, message: Option<&[u8]>) {
        let now = self.clock.read(&self.host);
        let Some(owner) = self.owner.as_mut().filter(|owner| owner.link.owns(token)) else { return };
        if owner.link.handle_message(&self.host, now) {
            owner.handle_new_stream();
        }
        let decoded = message.ok_or_else(|| "the message is too large".to_owned()).and_then(|bytes| {
            ToGateway::decode(bytes).map_err(|error| format!("the message is corrupt: {error}"))
        });
        let message = match decoded {
            Ok(message) => message,
            Err(cause) => return owner.reject(&self.host, &self.seat, 0, cause),
        };
        if let Some(state) = message.state {
            // An owner that stalled and lost its lease must find that out before it writes.
            self.sync(now);
            if let Some(owner) = self.owner.as_mut().filter(|owner| owner.link.owns(token)) {
                owner.handle_state(&self.host, &mut self.seat, state);
                self.sync(now);
            }
        }
        if let (Some(owner), Some(loads)) = (&mut self.owner, message.loads) {
            owner.router.handle_loads(now, &loads);
        }
    }

    pub fn handle_stream_close(&mut self, token: StreamToken, cause: &str) {
        if let Some(owner) = self.owner.as_mut().filter(|owner| owner.link.owns(token)) {
            owner.link.handle_loss(&self.host, self.clock.read(&self.host), cause);
        }
    }

    /// The config has been replaced and its last request is over, or Envoy is stopping.
    pub fn handle_shutdown(&mut self) {
        if self.seat.me.id != 0 {
            let (worker, around) = self.worker();
            worker.flush(around, None);
            self.worker.record_stats(&self.host);
            self.handle_mail();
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
        let step = self.with_exchange(context, |exchange, site| callback(exchange, site, stream));
        let around = Around { host: &self.host, seat: &self.seat, directory: self.directory.as_ref() };
        let deadline = || self.clock.read(&self.host) + self.config.pick_timeout_ms * MILLISECOND;
        step.is_none_or(|step| self.worker.take_step(around, context, stream, step, deadline))
    }

    /// Runs `callback` if the request is still followed, and passes its progress on.
    pub fn with_exchange<T>(
        &mut self,
        context: ContextId,
        callback: impl FnOnce(&mut Exchange, &mut Site) -> T,
    ) -> Option<T> {
        let mut budget =
            RosterBudget { host: &self.host, seat: &mut self.seat, limit: self.config.body_budget_bytes };
        let mut site = Site { config: &self.config, directory: self.directory.as_ref(), budget: &mut budget };
        let result = callback(self.worker.exchanges.get_mut(&context)?, &mut site);
        let (worker, around) = self.worker();
        worker.collect(around, context);
        Some(result)
    }

    fn worker(&mut self) -> (&mut Worker, Around<'_>) {
        (&mut self.worker, Around { host: &self.host, seat: &self.seat, directory: self.directory.as_ref() })
    }

    /// Brings this VM and the roster up to date with each other.
    fn sync(&mut self, now: Micros) {
        self.seat.sync(&self.host);
        if self.seat.roster.version != self.seat.me.version {
            self.load_state();
        }
        let active = self.owner.is_some() && self.retires.is_none();
        if self.seat.is_owner() && !active {
            self.drop_router();
            self.owner = Some(Owner::new(&self.host, &self.config, &self.seat, self.directory.as_ref()));
            self.seat.wake_all(&self.host);
        }
        match &mut self.owner {
            Some(owner) if self.seat.is_owner() => owner.handle_roster(&self.host, now, &self.seat),
            Some(owner) if active => {
                owner.hand_over(&self.host, true);
                self.retires = Some(now + RETIREMENT);
                self.wake_owner();
            }
            _ => {}
        }
        let (worker, around) = self.worker();
        worker.handle_roster(around);
    }

    fn load_state(&mut self) {
        let Some(Ok(directory)) = STATE.get(&self.host).map(Directory::new) else { return };
        if let Some(owner) = &mut self.owner {
            owner.router.handle_state(&directory);
        }
        let version = directory.state().version;
        self.directory = Some(directory);
        if std::mem::replace(&mut self.seat.me.version, version) != version {
            self.seat.sync(&self.host);
            self.wake_owner();
        }
    }

    fn wake_owner(&self) {
        if let Some(owner) = self.seat.roster.owner() {
            self.seat.wake(&self.host, owner);
        }
    }

    fn drop_router(&mut self) {
        if let Some(mut owner) = self.owner.take() {
            owner.hand_over(&self.host, self.retires.take().is_none());
        }
    }

    fn set_tick_period(&mut self, period: Micros) {
        if std::mem::replace(&mut self.tick_period, period) != period {
            self.host.set_tick_period(period);
        }
    }
}
