//! The requests on one VM: asking the owner where they go, and telling it how they went.

use std::collections::VecDeque;
use std::mem;

use fastrand::Rng;
use podpick_core::directory::Directory;
use podpick_core::event::{Decision, Verdict};
use podpick_core::exchange::{Exchange, Step};
use podpick_core::host::Stream;
use podpick_core::outcome::OutcomeKind;
use podpick_core::{MILLISECOND, Micros, SECOND, local};
use podpick_wire::config::PluginConfig;
use rustc_hash::FxHashMap;

use crate::clock::Every;
use crate::host::{ContextId, Host, Stat};
use crate::mail::{Census, Mail, News, Note};
use crate::roster::{Seat, VmId};
use crate::shared::PRESSURES;

const CENSUS: Micros = SECOND;

/// What a worker's methods need from the rest of the VM.
#[derive(Clone, Copy)]
pub struct Around<'a> {
    pub host: &'a dyn Host,
    pub config: &'a PluginConfig,
    pub seat: &'a Seat,
    pub directory: Option<&'a Directory>,
}

pub struct Worker {
    pub exchanges: FxHashMap<ContextId, Exchange>,
    pub rng: Rng,
    /// That of the owner that had our last full census.
    epoch: u64,
    /// The owner's heartbeat count when it last failed to answer in time. It gets no more questions, which
    /// would pile up in its queue, until that count moves.
    unresponsive_at: Option<u64>,
    /// News for the owner. Each mail wakes another thread, so it waits for the next question or tick unless
    /// `is_urgent`.
    outbox: Vec<Note>,
    census: Option<Census>,
    is_urgent: bool,
    /// The questions since the last tick, which gives them their deadline, and the number in the tick before.
    asked: Vec<ContextId>,
    asked_before: usize,
    deadlines: VecDeque<(Micros, ContextId)>,
    census_due: Every,
    picks: u64,
    local_picks: u64,
}

impl Worker {
    pub fn new(seed: u64) -> Self {
        Self {
            exchanges: FxHashMap::default(),
            rng: Rng::with_seed(seed),
            epoch: 0,
            unresponsive_at: None,
            outbox: Vec::new(),
            census: None,
            is_urgent: false,
            asked: Vec::new(),
            asked_before: 0,
            deadlines: VecDeque::new(),
            census_due: Every::new(CENSUS),
            picks: 0,
            local_picks: 0,
        }
    }

    pub fn may_ask(&self) -> bool {
        self.unresponsive_at.is_none()
    }

    pub fn needs_admission(&self, config: &PluginConfig, context: ContextId) -> bool {
        self.exchanges.get(&context).is_some_and(|exchange| exchange.needs_admission(config))
    }

    pub fn ask(&mut self, context: ContextId) {
        let Some(exchange) = self.exchanges.get(&context) else { return };
        let news = exchange.pick().cloned().map(News::Ask);
        self.outbox.push(Note { context, news, has_waited: exchange.is_queued() });
        self.asked.push(context);
        self.is_urgent = true;
    }

    /// Takes a request's progress, and forgets the request if it is over.
    pub fn collect(&mut self, context: ContextId) {
        let Some(exchange) = self.exchanges.get_mut(&context) else { return };
        let progress = exchange.poll_progress();
        if exchange.is_idle() {
            self.exchanges.remove(&context);
        }
        let Some(progress) = progress else { return };
        // The next pick must know of a failure or a stored response. On a quiet worker, nothing is worth
        // waiting for.
        let went_wrong = progress
            .attribution
            .as_ref()
            .is_some_and(|attempts| attempts.fallback || !attempts.failed.is_empty())
            || progress.outcome.is_some_and(|outcome| outcome.kind() != OutcomeKind::Delivered);
        let is_quiet = self.exchanges.is_empty() && self.asked.len() + self.asked_before <= 1;
        self.is_urgent |= went_wrong || progress.stored.is_some() || is_quiet;
        self.outbox.push(Note::new(context, Some(News::Progress(progress))));
    }

    /// Returns whether the request may go on.
    pub fn apply(
        &mut self,
        now: Micros,
        context: ContextId,
        stream: &mut dyn Stream,
        decision: Decision,
    ) -> bool {
        self.picks += u64::from(decision.verdict() != Verdict::Queued);
        self.exchanges
            .get_mut(&context)
            .is_none_or(|exchange| exchange.handle_decision(now, stream, decision) == Step::Continue)
    }

    pub fn handle_reply(
        &mut self,
        around: Around,
        now: Micros,
        from: VmId,
        Note { context, news, .. }: Note,
    ) {
        // A reply that comes late finds the request gone, or already on its way.
        let Some(exchange) = self.exchanges.get(&context).filter(|exchange| exchange.pick().is_some()) else {
            return;
        };
        let Some(News::Decided(decision)) = news else {
            return if exchange.is_queued() {
                self.ask(context)
            };
        };
        let mut decision = Some(decision);
        around.host.with_paused(context, &mut |stream| {
            decision.take().is_some_and(|decision| self.apply(now, context, stream, decision))
        });
        if around.seat.roster.owner().is_some_and(|owner| owner.id != from) {
            self.announce(context);
        }
    }

    /// Follows the lease. A new owner gets a census.
    pub fn handle_roster(&mut self, seat: &Seat) {
        let owner = seat.roster.owner();
        self.unresponsive_at.take_if(|beats| owner.is_some_and(|owner| owner.beats != *beats));
        if mem::replace(&mut self.epoch, seat.roster.epoch) != seat.roster.epoch {
            (self.unresponsive_at, self.census, self.is_urgent) = (None, Some(self.take_census(true)), true);
        }
    }

    pub fn handle_tick(&mut self, around: Around, now: Micros) {
        let is_unanswered = |exchanges: &FxHashMap<_, Exchange>, context| {
            exchanges.get(&context).is_some_and(|exchange| exchange.pick().is_some() && !exchange.is_queued())
        };
        self.asked_before = self.asked.len();
        let unanswered = self.asked.drain(..).filter(|&context| is_unanswered(&self.exchanges, context));
        self.deadlines
            .extend(unanswered.map(|context| (now + around.config.pick_timeout_ms * MILLISECOND, context)));
        while let Some((_, context)) = self.deadlines.pop_front_if(|(deadline, _)| *deadline <= now) {
            if is_unanswered(&self.exchanges, context) {
                self.unresponsive_at = around.seat.roster.owner().map(|owner| owner.beats);
                around
                    .host
                    .with_paused(context, &mut |stream| self.decide_locally(around, now, context, stream));
            }
        }
        if self.census_due.is_due(now) && self.census.is_none() {
            self.census = Some(self.take_census(false));
        }
    }

    pub fn record_stats(&mut self, host: &dyn Host) {
        for (stat, count) in [(Stat::Picks, &mut self.picks), (Stat::LocalPicks, &mut self.local_picks)] {
            if *count > 0 {
                host.record(stat, mem::take(count));
            }
        }
    }

    /// Mail for the owner, if there is any that is urgent or `all` is asked for.
    pub fn poll_mail(&mut self, seat: &Seat, all: bool) -> Option<Mail> {
        let is_due = mem::take(&mut self.is_urgent) || all;
        (is_due && (!self.outbox.is_empty() || self.census.is_some())).then(|| Mail {
            notes: mem::take(&mut self.outbox),
            census: self.census.take(),
            ..seat.mail_to(0)
        })
    }

    /// Returns whether the request may go on.
    pub fn decide_locally(
        &mut self,
        around: Around,
        now: Micros,
        context: ContextId,
        stream: &mut dyn Stream,
    ) -> bool {
        let (Some(pick), Some(directory)) =
            (self.exchanges.get(&context).and_then(Exchange::pick), around.directory)
        else {
            return true;
        };
        if self.needs_admission(around.config, context) {
            // Whichever VM is the owner will answer the question, or have it asked again after its census.
            return self.apply(now, context, stream, Verdict::Queued.into());
        }
        let pressures = PRESSURES.get(around.host).unwrap_or_default();
        let decision = local::decide(around.config, directory, &pressures, pick, &mut self.rng);
        self.local_picks += 1;
        let go_on = self.apply(now, context, stream, decision);
        self.announce(context);
        go_on
    }

    /// Tells the owner of a request that it did not decide.
    fn announce(&mut self, context: ContextId) {
        let live = self.exchanges.get(&context).and_then(|exchange| exchange.live(true));
        self.outbox.extend(live.map(|live| Note::new(context, Some(News::Live(live)))));
    }

    fn take_census(&self, with_hashes: bool) -> Census {
        let note = |(&context, exchange): (_, &Exchange)| {
            Note::new(context, exchange.live(with_hashes).map(News::Live))
        };
        Census { requests: self.exchanges.iter().map(note).collect() }
    }
}
