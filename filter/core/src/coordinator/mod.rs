//! The one part of a gateway that every host drives: the Router, its stream to the controller, the requests that wait
//! and the timers.
//!
//! Events go in by `handle_*`. After any of them, the host takes what has come of it from the `poll_*` methods, and
//! carries that out. It asks [`Coordinator::poll_timeout`] last. The host decides nothing.

mod link;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use podpick_wire::config::PluginConfig;
use podpick_wire::state::{Kind, State};
use podpick_wire::stream::{Explanation, Hello, ToController, ToGateway};
use prost::Message;
use rustc_hash::FxHashMap;

use self::link::Link;
pub use self::link::{Closure, Effect};
use crate::directory::Directory;
use crate::event::{Decision, Hang, Live, Pick, Progress, RequestId};
use crate::router::{Reach, Router, snapshot};
use crate::shared::{LoadSummary, Snapshot};
use crate::{MILLISECOND, Micros, RELAY};

/// The time between reports, and between the Router's own ticks.
pub const UPKEEP: Micros = 100 * MILLISECOND;
/// The time between looks at the queues while requests wait. A pod's backlog shrinks with time alone.
const QUEUE_REVIEW: Micros = 10 * MILLISECOND;

/// A `Waiter` is whatever the host needs in order to resume a request that has been queued.
pub struct Coordinator<Waiter> {
    router: Router,
    link: Link,
    waiters: FxHashMap<RequestId, Waiter>,
    directory: Option<Arc<Directory>>,
    /// `directory` came from the controller, and the host has not taken it yet.
    has_new_state: bool,
    next_queue_review: Micros,
    next_upkeep: Micros,
    next_relay: Micros,
}

impl<Waiter> Coordinator<Waiter> {
    /// In `hello`, the host gives the gateway's id, and its epoch and its module if it has any.
    pub fn new(config: &PluginConfig, hello: Hello, seed: u64) -> Self {
        Self {
            router: Router::new(config.clone(), seed),
            link: Link::new(config, hello),
            waiters: FxHashMap::default(),
            directory: None,
            has_new_state: false,
            next_queue_review: 0,
            next_upkeep: 0,
            next_relay: 0,
        }
    }

    /// Takes another plugin_config, and starts a new stream for it. All that was learned and counted stays.
    pub fn handle_config(&mut self, now: Micros, config: &PluginConfig) {
        self.router.set_config(now, config.clone(), self.directory.as_deref());
        self.link.handle_config(config);
    }

    /// Takes a state that the host has kept from an earlier coordinator.
    pub fn handle_kept_state(&mut self, now: Micros, directory: Arc<Directory>) {
        self.router.handle_state(now, &directory);
        self.directory = Some(directory);
    }

    /// Decides where a request goes. After [`Decision::Queued`], `waiter` comes back from [`Self::poll_decision`].
    ///
    /// `other_config` is for a request that came under another plugin_config than the coordinator's.
    pub fn handle_pick(
        &mut self,
        now: Micros,
        id: RequestId,
        pick: Pick,
        other_config: Option<&PluginConfig>,
        waiter: impl FnOnce() -> Waiter,
    ) -> Decision {
        let decision = self.router.pick_under(other_config, now, id, pick);
        if decision == Decision::Queued {
            self.waiters.insert(id, waiter());
        } else {
            self.waiters.remove(&id);
        }
        decision
    }

    /// Counts a request that was sent without this coordinator's decision.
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

    /// Takes a message from the controller, or the reason why it could not be read.
    pub fn handle_message(&mut self, now: Micros, message: Result<ToGateway, String>) {
        let message = self.link.handle_message(now, message);
        self.router.set_reach(self.link.reach());
        let Some(ToGateway { state, loads, relayed, question, .. }) = message else { return };
        if let Some(state) = state {
            let version = state.version;
            match self.check(state) {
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
            let mut pick = Pick::decode(question.pick.as_slice()).unwrap_or_default();
            pick.prompt.check();
            let explanation = self.router.explain(now, &pick);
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

    /// Call it at the time that [`Self::poll_timeout`] gives. An earlier call does no harm.
    pub fn handle_timeout(&mut self, now: Micros) {
        self.next_queue_review = now + QUEUE_REVIEW;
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
            let requests = self.router.poll_records();
            self.link.send(ToController { reports, events, requests, ..ToController::default() });
        } else if self.link.reach() != Reach::Connected {
            // They would be stale by the time that the controller is back.
            drop(self.router.poll_events());
        }
        self.link.push(Effect::Upkeep);
    }

    /// Takes what an earlier coordinator left with [`Self::snapshot`].
    pub fn handle_snapshot(&mut self, now: Micros, snapshot: Snapshot) {
        snapshot::import(&mut self.router, now, snapshot);
    }

    /// A new coordinator will have heard what is in flight by `time`. See [`Router::await_census_until`].
    pub fn await_census_until(&mut self, time: Micros) {
        self.router.await_census_until(time);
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

    /// A request that its gate should move to another pod.
    pub fn poll_hang(&mut self) -> Option<Hang> {
        self.router.poll_hang()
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

    /// When the next timer is due. Any call of a `handle_*` method can bring that forward.
    pub fn poll_timeout(&self) -> Micros {
        let mut due = self.next_upkeep.min(self.link.deadline);
        if self.router.has_waiting() {
            due = due.min(self.next_queue_review);
        }
        if self.has_events_to_relay() {
            due = due.min(self.next_relay);
        }
        due
    }

    /// Whether the request is in the ledger or in a queue.
    pub fn knows(&self, id: RequestId) -> bool {
        self.router.knows(id)
    }

    /// What a worker needs in order to pick alone.
    pub fn load_summary(&self, now: Micros) -> LoadSummary {
        self.router.load_summary(now)
    }

    /// What has been learned and counted, for another coordinator to start from.
    pub fn snapshot(&mut self, now: Micros) -> Snapshot {
        snapshot::export(&mut self.router, now)
    }

    fn check(&self, state: State) -> Result<Directory, String> {
        let is_in_use = |kind: &Kind| self.directory.as_ref().is_some_and(|held| held.state().has(*kind));
        if let Some(kind) = state.unlisted().find(is_in_use) {
            return Err(format!("the controller has only just started, and cannot list {kind:?} yet"));
        }
        Directory::new(state)
    }

    fn has_events_to_relay(&self) -> bool {
        self.link.has_peers() && self.router.has_events()
    }
}
