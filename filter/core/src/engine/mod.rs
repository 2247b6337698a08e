//! The one part of a gateway that every host drives: the Router, its stream to the controller, the requests that wait
//! and the pace of ticks.
//!
//! Events go in by `handle_*`. After any of them, the host takes what has come of it from the `poll_*` methods, and
//! carries that out. The host decides nothing.

mod link;
#[cfg(test)]
mod tests;
mod ticks;

use std::sync::Arc;

use podpick_wire::config::PluginConfig;
use podpick_wire::stream::{Explanation, ToController, ToGateway};
use rustc_hash::FxHashMap;

use self::link::Link;
pub use self::link::{Closure, Effect, Identity};
pub use self::ticks::{BUSY_TICK, IDLE_TICK, TickPolicy};
use crate::directory::Directory;
use crate::event::{Decision, Live, Pick, Progress, RequestId};
use crate::local::LoadSummary;
use crate::router::{Reach, Router, Snapshot};
use crate::{MILLISECOND, Micros};

/// The time between reports. It is a little under [`IDLE_TICK`], since a tick can come a hair early.
const UPKEEP: Micros = 95 * MILLISECOND;
/// The time between batches of events while there are other gateways. It is a little under [`BUSY_TICK`].
const RELAY: Micros = 9 * MILLISECOND;

/// A `Waiter` is whatever the host needs in order to resume a request that has been queued.
pub struct Engine<Waiter> {
    router: Router,
    link: Link,
    waiters: FxHashMap<RequestId, Waiter>,
    directory: Option<Arc<Directory>>,
    /// `directory` came from the controller, and the host has not taken it yet.
    has_new_state: bool,
    ticks: TickPolicy,
    next_upkeep: Micros,
    next_relay: Micros,
}

impl<Waiter> Engine<Waiter> {
    pub fn new(config: &PluginConfig, identity: Identity, seed: u64) -> Self {
        Self {
            router: Router::new(config.clone(), seed),
            link: Link::new(config, identity),
            waiters: FxHashMap::default(),
            directory: None,
            has_new_state: false,
            ticks: TickPolicy::default(),
            next_upkeep: 0,
            next_relay: 0,
        }
    }

    /// Takes another plugin_config, and starts a new stream for it. All that was learned and counted stays.
    pub fn handle_config(&mut self, now: Micros, config: &PluginConfig, identity: Identity) {
        self.router.set_config(now, config.clone(), self.directory.as_deref());
        self.link = Link::new(config, identity);
    }

    /// Takes a state that the host has kept from an earlier engine.
    pub fn handle_kept_state(&mut self, now: Micros, directory: Arc<Directory>) {
        self.router.handle_state(now, &directory);
        self.directory = Some(directory);
    }

    /// Decides where a request goes. After [`Decision::Queued`], `waiter` comes back from [`Self::poll_decision`].
    ///
    /// `other_config` is for a request that came under another plugin_config than the engine's.
    pub fn handle_pick(
        &mut self,
        now: Micros,
        id: RequestId,
        pick: Pick,
        other_config: Option<&PluginConfig>,
        waiter: impl FnOnce() -> Waiter,
    ) -> Decision {
        let decision = match other_config {
            Some(config) => self.router.pick_under(config, now, id, pick),
            None => self.router.pick(now, id, pick),
        };
        if decision == Decision::Queued {
            self.waiters.insert(id, waiter());
        } else {
            self.waiters.remove(&id);
        }
        decision
    }

    /// Counts a request that was sent without this engine's decision.
    pub fn handle_live(&mut self, now: Micros, id: RequestId, live: Live) {
        self.waiters.remove(&id);
        self.router.adopt(now, id, live);
    }

    pub fn handle_progress(&mut self, now: Micros, id: RequestId, progress: &Progress) {
        if progress.finished {
            self.waiters.remove(&id);
        }
        self.router.handle_progress(now, id, progress);
    }

    /// Releases the requests that `is_lost` picks out: those whose end will never be reported.
    pub fn handle_lost(&mut self, now: Micros, is_lost: impl Fn(RequestId) -> bool) {
        self.waiters.retain(|&id, _| !is_lost(id));
        self.router.release_lost(now, is_lost);
    }

    /// Takes a message from the controller. `bytes` is `None` for one that was too large to take in.
    pub fn handle_message(&mut self, now: Micros, bytes: Option<&[u8]>) {
        let message = self.link.handle_message(now, bytes);
        self.router.set_reach(self.link.reach());
        let Some(ToGateway { state, loads, relayed, question, .. }) = message else { return };
        if let Some(state) = state {
            let version = state.version;
            match Directory::new(state) {
                Ok(directory) => {
                    self.handle_kept_state(now, Arc::new(directory));
                    self.has_new_state = true;
                    self.link.handle_accepted_state();
                }
                Err(cause) => self.link.reject(version, cause),
            }
        }
        if let Some(loads) = loads {
            self.router.handle_loads(now, &loads);
        }
        for batch in relayed {
            self.router.handle_relayed(now, &batch);
        }
        if let Some(question) = question {
            let explanation = self.router.explain(now, &question.pick.unwrap_or_default().into());
            let explanation = Some(Explanation { id: question.id, ..explanation });
            self.link.send(ToController { explanation, ..ToController::default() });
        }
    }

    /// Every worker routes by the state of this version.
    pub fn handle_state_in_use(&mut self, version: u64) {
        self.link.acknowledge(version);
    }

    pub fn handle_stream_closed(&mut self, now: Micros, closure: Closure) {
        self.link.handle_close(now, closure);
        self.router.set_reach(self.link.reach());
    }

    /// Call it every [`Self::tick_period`].
    pub fn handle_tick(&mut self, now: Micros) {
        self.link.handle_tick(now, self.router.last_relayed());
        self.router.set_reach(self.link.reach());
        if now < self.next_upkeep {
            self.router.serve_queues(now);
            return;
        }
        self.next_upkeep = now + UPKEEP;
        self.router.handle_tick(now);
        if let Some(scope) = self.link.take_report_scope() {
            let events = self.router.poll_events();
            let reports = self.router.poll_reports(now, scope).into_iter().map(Into::into).collect();
            self.link.send(ToController { reports, events, ..ToController::default() });
        } else if self.link.reach() != Reach::Connected {
            // They would be stale by the time that the controller is back.
            drop(self.router.poll_events());
        }
        self.link.push(Effect::Upkeep);
    }

    /// Takes what an earlier engine left with [`Self::snapshot`].
    pub fn handle_snapshot(&mut self, now: Micros, snapshot: Snapshot) {
        self.router.import(now, snapshot);
    }

    /// Lets no request out of a queue before `time`. A new engine needs that until it has heard what is in flight.
    pub fn hold_queues_until(&mut self, time: Micros) {
        self.router.open_queues_at(time);
    }

    /// Shows the host's own warnings in the controller's status. Call it again and again, as streams come and go.
    pub fn set_warnings(&mut self, warnings: Vec<String>) {
        self.link.set_warnings(warnings);
    }

    /// The decision on a request that has left a queue.
    pub fn poll_decision(&mut self) -> Option<(Waiter, Decision)> {
        loop {
            let (id, decision) = self.router.poll_decision()?;
            if let Some(waiter) = self.waiters.remove(&id) {
                return Some((waiter, decision));
            }
        }
    }

    /// A state from the controller, for the workers. Once they all have it, call [`Self::handle_state_in_use`].
    pub fn poll_state(&mut self) -> Option<Arc<Directory>> {
        if std::mem::take(&mut self.has_new_state) { self.directory.clone() } else { None }
    }

    pub fn poll_effect(&mut self, now: Micros) -> Option<Effect> {
        if now >= self.next_relay && self.has_events_to_relay() {
            self.next_relay = now + RELAY;
            self.link.send(ToController { events: self.router.poll_events(), ..ToController::default() });
        }
        self.link.poll_effect()
    }

    /// How long the host should wait before its next call of [`Self::handle_tick`].
    pub fn tick_period(&mut self, now: Micros) -> Micros {
        if self.is_busy() {
            self.ticks.handle_work(now);
        }
        self.ticks.period(now)
    }

    /// Whether something waits for a tick, so that a host which ticks slowly should ask for [`Self::tick_period`].
    pub fn is_busy(&self) -> bool {
        self.router.has_waiting() || self.has_events_to_relay()
    }

    /// Whether the request is in the ledger or in a queue.
    pub fn knows(&self, id: RequestId) -> bool {
        self.router.knows(id)
    }

    /// What a worker needs in order to pick alone.
    pub fn load_summary(&self, now: Micros) -> LoadSummary {
        self.router.load_summary(now)
    }

    /// What has been learned and counted, for another engine to start from.
    pub fn snapshot(&mut self, now: Micros) -> Snapshot {
        self.router.export(now)
    }

    fn has_events_to_relay(&self) -> bool {
        self.link.has_peers() && self.router.has_events()
    }
}
