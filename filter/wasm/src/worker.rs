//! The requests on one VM: asking the owner where they go, and telling it how they went.

use std::collections::VecDeque;
use std::mem;

use fastrand::Rng;
use podpick_core::directory::Directory;
use podpick_core::event::Decision;
use podpick_core::exchange::{Exchange, Step};
use podpick_core::host::Stream;
use podpick_core::{MILLISECOND, Micros, SECOND, local};
use rustc_hash::FxHashMap;

use crate::clock::Every;
use crate::host::{ContextId, Host, QueueId, Stat};
use crate::mail::{Census, Mail, News, Note};
use crate::roster::{Seat, VmId};
use crate::shared::PRESSURES;

const CENSUS: Micros = SECOND;
/// With questions this close together, news waits to ride along with the next.
const CLOSE_TOGETHER: Micros = 10 * MILLISECOND;

/// What a worker's methods need from the rest of the VM.
#[derive(Clone, Copy)]
pub struct Around<'a> {
    pub host: &'a dyn Host,
    pub seat: &'a Seat,
    pub directory: Option<&'a Directory>,
}

#[derive(Clone, Copy, PartialEq)]
struct Correspondent {
    id: VmId,
    queue: QueueId,
    epoch: u64,
}

pub struct Worker {
    pub exchanges: FxHashMap<ContextId, Exchange>,
    owner: Option<Correspondent>,
    /// The owner's heartbeat count when it last failed to answer in time. It gets no more questions, which
    /// would pile up in its queue, until that count moves.
    unresponsive_at: Option<u64>,
    /// News that can wait for the next question or tick. Each mail wakes another thread.
    outbox: Vec<Note>,
    deadlines: VecDeque<(Micros, ContextId)>,
    /// The deadlines of the last two questions, newest first.
    last_deadlines: [Micros; 2],
    census: Every,
    picks: u64,
    local_picks: u64,
    rng: Rng,
}

impl Worker {
    pub fn new(seed: u64) -> Self {
        Self {
            exchanges: FxHashMap::default(),
            owner: None,
            unresponsive_at: None,
            outbox: Vec::new(),
            deadlines: VecDeque::new(),
            last_deadlines: [0; 2],
            census: Every::new(CENSUS),
            picks: 0,
            local_picks: 0,
            rng: Rng::with_seed(seed),
        }
    }

    /// Carries out what a request callback returned. Returns whether the request may go on.
    pub fn take_step(
        &mut self,
        around: Around,
        context: ContextId,
        stream: &mut dyn Stream,
        step: Step,
        deadline: impl FnOnce() -> Micros,
    ) -> bool {
        match step {
            Step::Continue => true,
            Step::Hold => false,
            Step::Ask if self.owner.is_some() && self.unresponsive_at.is_none() => {
                let pick = self.exchanges.get(&context).and_then(Exchange::pick).cloned();
                self.outbox.push(Note { context, news: pick.map(News::Ask) });
                self.flush(around, None);
                self.last_deadlines = [deadline(), self.last_deadlines[0]];
                self.deadlines.push_back((self.last_deadlines[0], context));
                false
            }
            Step::Ask | Step::DecideNow => self.decide_locally(around, context, stream),
        }
    }

    /// Takes a request's progress, and forgets the request if it is over.
    pub fn collect(&mut self, around: Around, context: ContextId) {
        let Some(exchange) = self.exchanges.get_mut(&context) else { return };
        let progress = exchange.poll_progress();
        if exchange.is_idle() {
            self.exchanges.remove(&context);
        }
        let Some(progress) = progress else { return };
        // The next pick must know of a failure. On a quiet worker, there is nothing to wait for.
        let urgent = progress
            .attribution
            .as_ref()
            .is_some_and(|outcome| outcome.fallback || !outcome.failed.is_empty());
        self.outbox.push(Note { context, news: Some(News::Progress(progress)) });
        let is_quiet = self.exchanges.is_empty()
            && self.last_deadlines[0].abs_diff(self.last_deadlines[1]) > CLOSE_TOGETHER;
        if urgent || is_quiet {
            self.flush(around, None);
        }
    }

    pub fn handle_decision(&mut self, around: Around, from: VmId, context: ContextId, decision: Decision) {
        // A decision that comes late finds the request gone, or already on its way.
        let Some(exchange) = self.exchanges.get_mut(&context).filter(|exchange| exchange.pick().is_some())
        else {
            return;
        };
        let mut decision = Some(decision);
        around.host.with_paused(context, &mut |stream| {
            decision
                .take()
                .is_some_and(|decision| exchange.handle_decision(stream, decision) == Step::Continue)
        });
        self.picks += 1;
        if self.owner.is_some_and(|owner| owner.id != from) {
            self.outbox.push(Note { context, news: exchange.live(true).map(News::Live) });
        }
    }

    /// Follows the lease. The old owner gets the last news meant for it, and the new one a census.
    pub fn handle_roster(&mut self, around: Around) {
        let roster = &around.seat.roster;
        let owner = roster.owner();
        self.unresponsive_at.take_if(|beats| owner.is_some_and(|owner| owner.beats != *beats));
        let owner = owner
            .and_then(|owner| Some(Correspondent { id: owner.id, queue: owner.queue?, epoch: roster.epoch }));
        if owner != self.owner {
            self.flush(around, None);
            self.owner = owner;
            self.unresponsive_at = None;
            self.flush(around, Some(self.take_census(true)));
        }
    }

    pub fn handle_tick(&mut self, around: Around, now: Micros) {
        while let Some(&(deadline, context)) = self.deadlines.front() {
            let waiting = self.exchanges.get(&context).is_some_and(|exchange| exchange.pick().is_some());
            if waiting && now < deadline {
                break;
            }
            self.deadlines.pop_front();
            if waiting {
                self.unresponsive_at = around.seat.roster.owner().map(|owner| owner.beats);
                around.host.with_paused(context, &mut |stream| self.decide_locally(around, context, stream));
            }
        }
        let census = self.census.is_due(now).then(|| self.take_census(false));
        self.flush(around, census);
    }

    pub fn record_stats(&mut self, host: &dyn Host) {
        for (stat, count) in [(Stat::Picks, &mut self.picks), (Stat::LocalPicks, &mut self.local_picks)] {
            if *count > 0 {
                host.record(stat, mem::take(count));
            }
        }
    }

    pub fn flush(&mut self, around: Around, census: Option<Census>) {
        if self.outbox.is_empty() && census.is_none() {
            return;
        }
        let notes = mem::take(&mut self.outbox);
        if let Some(owner) = self.owner {
            Mail { notes, census, ..around.seat.mail_to(owner.id) }.send(around.host, owner.queue);
        }
    }

    fn decide_locally(&mut self, around: Around, context: ContextId, stream: &mut dyn Stream) -> bool {
        let Some(exchange) = self.exchanges.get_mut(&context) else { return true };
        let (Some(pick), Some(directory)) = (exchange.pick(), around.directory) else { return true };
        let decision =
            local::decide(directory, &PRESSURES.get(around.host).unwrap_or_default(), pick, &mut self.rng);
        let step = exchange.handle_decision(stream, decision);
        self.outbox.push(Note { context, news: exchange.live(true).map(News::Live) });
        self.picks += 1;
        self.local_picks += 1;
        step == Step::Continue
    }

    fn take_census(&self, with_hashes: bool) -> Census {
        let note = |(&context, exchange): (_, &Exchange)| Note {
            context,
            news: exchange.live(with_hashes).map(News::Live),
        };
        Census { requests: self.exchanges.iter().map(note).collect() }
    }
}
