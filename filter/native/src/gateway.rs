//! What all the workers and configs of one Envoy share. It lasts from one config to the next.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::time::Instant;

use podpick_core::budget::Reservations;
use podpick_core::coordinator::Coordinator;
use podpick_core::directory::Directory;
use podpick_core::event::{Decision, Hang, RequestId};
use podpick_core::{Micros, SECOND};
use podpick_wire::config::PluginConfig;
use podpick_wire::names::NODE_VARIABLE;
use podpick_wire::stream::Hello;
use rustc_hash::FxHashMap;

use crate::envoy::{MakeWay, Waker};
use crate::lock::lock;
use crate::stats::Picks;
use crate::ticker::Alarm;

/// The gateways of this Envoy, by the cluster of their controller. Listeners with different controllers share nothing.
static GATEWAYS: Mutex<BTreeMap<String, Weak<Gateway>>> = Mutex::new(BTreeMap::new());

pub static MAKE_WAY: MakeWay = make_way;

/// Workers go on using a replaced config for a moment. A request that comes this much later shows that it has stayed.
const STILL_IN_USE_AFTER: Micros = 5 * SECOND;
const NEVER: Micros = Micros::MAX;

extern "C" fn make_way() {
    let gateways: Vec<_> = lock(&GATEWAYS).values().filter_map(Weak::upgrade).collect();
    for gateway in gateways {
        gateway.made_way_at.store(gateway.now(), Ordering::Relaxed);
        let newest = lock(&gateway.shared).configs.last().map(|(_, waker)| waker.clone());
        if let Some(waker) = newest {
            waker.wake();
        }
    }
}

pub struct Gateway {
    started: Instant,
    /// Gives requests and configs their numbers.
    serial: AtomicU64,
    /// No other gateway was there when it began, so it may take over the state that an older module has left.
    pub is_first: bool,
    /// When another copy of the module came, or [`NEVER`].
    made_way_at: AtomicU64,
    reservations: Mutex<Reservations>,
    /// The requests that have an upload or a gate to check now and then. Each leaves before Envoy lets go of it.
    pub watched: Mutex<FxHashMap<RequestId, Waker>>,
    directory: RwLock<Option<Arc<Directory>>>,
    shared: Mutex<Shared>,
}

pub struct Shared {
    pub coordinator: Coordinator<Waiter>,
    /// The live configs by their serials, oldest first.
    pub configs: Vec<(u64, Arc<Waker>)>,
    /// The config that the coordinator has. It is the newest, once that has had its first tick.
    pub leader: Option<u64>,
    /// Wakes that config.
    pub alarm: Option<Alarm>,
    pub picks: Picks,
    /// The decisions on requests that have left a queue, until their own threads fetch them.
    pub decided: FxHashMap<RequestId, Decision>,
    /// The pods on which requests hang, likewise.
    pub hung: FxHashMap<RequestId, String>,
}

/// A request that is in a queue.
pub struct Waiter {
    pub id: RequestId,
    pub waker: Waker,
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
            let id = format!("{}#{:08x}", node.as_deref().unwrap_or("envoy"), seed as u32);
            let gateway = Arc::new(Self {
                started: Instant::now(),
                serial: AtomicU64::new(1),
                is_first,
                made_way_at: AtomicU64::new(NEVER),
                reservations: Mutex::default(),
                watched: Mutex::default(),
                directory: RwLock::default(),
                shared: Mutex::new(Shared {
                    coordinator: Coordinator::new(config, Hello { gateway: id, ..Hello::default() }, seed),
                    configs: Vec::new(),
                    leader: None,
                    alarm: None,
                    picks: Picks::default(),
                    decided: FxHashMap::default(),
                    hung: FxHashMap::default(),
                }),
            });
            *current = Arc::downgrade(&gateway);
            gateway
        })
    }

    pub fn now(&self) -> Micros {
        self.started.elapsed().as_micros() as Micros
    }

    /// Whether it must keep no stream open, since another copy of the module may have replaced it.
    pub fn has_made_way(&self) -> bool {
        self.made_way_at.load(Ordering::Relaxed) != NEVER
    }

    pub fn handle_new_config(&self) {
        self.made_way_at.store(NEVER, Ordering::Relaxed);
    }

    pub fn handle_new_request(&self) {
        let since = self.made_way_at.load(Ordering::Relaxed);
        if since != NEVER && self.now() >= since + STILL_IN_USE_AFTER {
            self.made_way_at.store(NEVER, Ordering::Relaxed);
        }
    }

    pub fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    pub fn directory(&self) -> Option<Arc<Directory>> {
        self.directory.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set_directory(&self, directory: Arc<Directory>) {
        // The old one is freed once the lock is open again.
        let _old = self.directory.write().unwrap_or_else(PoisonError::into_inner).replace(directory);
    }

    pub fn budget(&self) -> &Mutex<Reservations> {
        &self.reservations
    }

    /// Runs `act` under the lock, and wakes the requests that it has let out of a queue.
    pub fn with<T>(&self, act: impl FnOnce(&mut Shared, Micros) -> T) -> T {
        let mut guard = lock(&self.shared);
        let shared = &mut *guard;
        let now = self.now();
        let result = act(shared, now);
        while let Some((waiter, decision)) = shared.coordinator.poll_decision() {
            // A request tells the coordinator of its end, under this lock, before Envoy lets go of it. So the request is
            // still alive, and waking it cannot destroy it.
            waiter.waker.wake();
            shared.decided.insert(waiter.id, decision);
        }
        while let Some(Hang { id, address }) = shared.coordinator.poll_hang() {
            shared.hung.insert(id, address);
        }
        if let Some(alarm) = &mut shared.alarm {
            alarm.ring_by(now, shared.coordinator.poll_timeout());
        }
        result
    }
}
