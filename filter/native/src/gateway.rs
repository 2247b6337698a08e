//! What all the workers and configs of one Envoy share. It lasts from one config to the next.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::time::Instant;

use podpick_core::Micros;
use podpick_core::budget::{Budget, ConnectionId, Limits, Reservations};
use podpick_core::directory::Directory;
use podpick_core::event::{Decision, Pick, RequestId, Verdict};
use podpick_core::link::Link;
use podpick_core::router::Router;
use podpick_wire::config::PluginConfig;
use podpick_wire::names::NODE_VARIABLE;
use rustc_hash::FxHashMap;

use crate::config::Context;
use crate::envoy::Waker;
use crate::lock;
use crate::stats::Picks;

/// By the cluster of their controller. Listeners with different controllers share nothing.
static GATEWAYS: Mutex<BTreeMap<String, Weak<Gateway>>> = Mutex::new(BTreeMap::new());

pub struct Gateway {
    pub id: String,
    started: Instant,
    /// Gives requests, configs and epochs their numbers.
    serial: AtomicU64,
    /// No other was there when it began, so it may take over the state that an older module has left.
    pub is_first: bool,
    reservations: Mutex<Reservations>,
    /// The requests whose body is still to come, to be woken now and then. Each leaves before Envoy lets go of it.
    pub uploads: Mutex<FxHashMap<RequestId, Waker>>,
    directory: RwLock<Option<Arc<Directory>>>,
    shared: Mutex<Shared>,
}

pub struct Shared {
    pub router: Router,
    /// The live configs, oldest first. The last one leads.
    pub configs: Vec<u64>,
    /// The stream to the controller, and the config that has it.
    pub link: Option<(u64, Link)>,
    /// Wakes that config. It is here while the config ticks slowly, for whoever first needs it to hurry.
    pub alarm: Option<Arc<Waker>>,
    pub picks: Picks,
    /// The requests in the Router's queues, and those that have yet to fetch their decision.
    waiting: FxHashMap<RequestId, (Waker, Option<Decision>)>,
}

impl Gateway {
    /// The one that other configs use, or a new one.
    #[expect(clippy::disallowed_methods, reason = "Envoy gives a module no clock")]
    pub fn get(config: &PluginConfig) -> Arc<Self> {
        let mut gateways = lock(&GATEWAYS);
        gateways.retain(|_, gateway| gateway.strong_count() > 0);
        let is_first = gateways.is_empty();
        let current = gateways.entry(config.controller.cluster.clone()).or_default();
        current.upgrade().unwrap_or_else(|| {
            let seed = RandomState::new().hash_one(0);
            // Envoy does not tell a module its node id.
            let node =
                [NODE_VARIABLE, "POD_NAME", "HOSTNAME"].into_iter().find_map(|name| std::env::var(name).ok());
            let gateway = Arc::new(Self {
                id: format!("{}#{:08x}", node.as_deref().unwrap_or("envoy"), seed as u32),
                started: Instant::now(),
                serial: AtomicU64::new(1),
                is_first,
                reservations: Mutex::default(),
                uploads: Mutex::default(),
                directory: RwLock::default(),
                shared: Mutex::new(Shared {
                    router: Router::new(config.clone(), seed),
                    configs: Vec::new(),
                    link: None,
                    alarm: None,
                    picks: Picks::default(),
                    waiting: FxHashMap::default(),
                }),
            });
            *current = Arc::downgrade(&gateway);
            gateway
        })
    }

    pub fn now(&self) -> Micros {
        self.started.elapsed().as_micros() as Micros
    }

    pub fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    pub fn directory(&self) -> Option<Arc<Directory>> {
        self.directory.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set_directory(&self, directory: Directory) {
        // The old one is freed once the lock is open again.
        let _old =
            self.directory.write().unwrap_or_else(PoisonError::into_inner).replace(Arc::new(directory));
    }

    pub fn budget(&self) -> SharedBudget<'_> {
        SharedBudget(&self.reservations)
    }

    /// Runs `act` under the lock, and wakes the requests that it has let out of a queue.
    pub fn with<T>(&self, act: impl FnOnce(&mut Shared, Micros) -> T) -> T {
        let mut guard = lock(&self.shared);
        let shared = &mut *guard;
        let result = act(shared, self.now());
        while let Some((id, decision)) = shared.router.poll_decision() {
            if let Some((waker, slot)) = shared.waiting.get_mut(&id) {
                // A request leaves `waiting` before Envoy lets go of it, so this cannot destroy it.
                waker.wake();
                *slot = Some(decision);
            }
        }
        let alarm = shared
            .alarm
            .take_if(|_| shared.link.as_ref().is_some_and(|(_, link)| link.is_busy(&shared.router)));
        drop(guard);
        alarm.inspect(|alarm| alarm.wake());
        result
    }
}

impl Shared {
    /// `waker` is called if the request has to wait.
    pub fn pick(
        &mut self,
        context: &Context,
        now: Micros,
        id: RequestId,
        pick: &Pick,
        waker: impl FnOnce() -> Waker,
    ) -> Decision {
        let decision = if self.link.as_ref().is_some_and(|(leader, _)| *leader == context.serial) {
            self.router.pick(now, id, pick.clone())
        } else {
            self.router.pick_under(&context.config, now, id, pick.clone())
        };
        if decision.verdict() == Verdict::Queued {
            self.waiting.insert(id, (waker(), None));
        } else {
            self.stop_waiting(id);
            self.picks.add(&pick.pool, decision.verdict());
        }
        decision
    }

    /// The decision on a request that was queued, if it has been made.
    pub fn take_decision(&mut self, id: RequestId, pool: &str) -> Option<Decision> {
        let decision = self.waiting.get_mut(&id)?.1.take()?;
        self.stop_waiting(id);
        self.picks.add(pool, decision.verdict());
        Some(decision)
    }

    pub fn stop_waiting(&mut self, id: RequestId) {
        self.waiting.remove(&id);
    }
}

pub struct SharedBudget<'a>(&'a Mutex<Reservations>);

impl Budget for SharedBudget<'_> {
    fn reserve(&mut self, connection: ConnectionId, bytes: u64, limits: Limits) -> bool {
        lock(self.0).reserve(connection, bytes, limits)
    }

    fn release(&mut self, connection: ConnectionId, bytes: u64) {
        lock(self.0).release(connection, bytes);
    }
}
