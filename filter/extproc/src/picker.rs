//! What all the sessions of one picker share: the coordinator, the pools, the config and the body budget.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use podpick_core::budget::Reservations;
use podpick_core::coordinator::Coordinator;
use podpick_core::directory::Directory;
use podpick_core::event::Decision;
use podpick_core::{Micros, SECOND};
use podpick_wire::config::PluginConfig;
use podpick_wire::stream::Hello;
use tokio::sync::{Notify, Semaphore, oneshot, watch};

use crate::pools::Pools;
use crate::unheard::Unheard;

/// An idle stream costs a few KiB. Past this many, requests are refused.
const MAX_STREAMS: usize = 65_536;
/// What may be held of bodies that pass unread, apart from the body budget.
const HOLDBACK_BYTES: usize = 1 << 30;
/// A warning shows in status for this long after its cause was last seen.
const WARNING_LASTS: Micros = 60 * SECOND;
/// Many gateways could each have one.
const MOST_WARNINGS: usize = 16;
/// A caller can name any Service.
const MOST_SERVICES: usize = 256;

/// How far the picker is on its way to stopping.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Stage {
    Serving,
    /// Its health says so, and it still takes requests.
    Leaving,
    /// It finishes the requests that it has.
    Draining,
}

pub struct Picker {
    started: Instant,
    last_serial: AtomicU64,
    shared: Mutex<Shared>,
    pub(crate) budget: std::sync::Mutex<Reservations>,
    pub(crate) streams: Arc<Semaphore>,
    pub(crate) holdback_memory: Arc<Semaphore>,
    /// Wakes the link when the coordinator needs its next tick sooner than planned.
    pub(crate) tick_sooner: Notify,
    pub(crate) stage: watch::Sender<Stage>,
    /// Changes with each state and each config.
    pub(crate) view: watch::Sender<View>,
}

/// What a request is handled by.
#[derive(Clone)]
pub(crate) struct View {
    pub config: Arc<PluginConfig>,
    /// `None` until the controller's first state arrives.
    pub pools: Option<Arc<Pools>>,
}

pub(crate) struct Shared {
    pub coordinator: Coordinator<oneshot::Sender<Decision>>,
    /// When the link will wake by itself.
    pub next_tick: Micros,
    /// The Services that gateways call it through, each as `NAME.NAMESPACE:PORT`.
    pub services: BTreeSet<String>,
    pub unheard: Unheard,
    /// Each with the time at which it was last seen.
    warnings: BTreeMap<String, Micros>,
    config_error: Option<String>,
}

impl Picker {
    /// Its id as a gateway starts with `name`.
    #[expect(clippy::disallowed_methods, reason = "this host is its own process, and keeps the clock")]
    pub fn new(name: &str, config: PluginConfig) -> Arc<Self> {
        let seed = RandomState::new().hash_one(name);
        let id = format!("{name}#{:08x}", seed as u32);
        let coordinator = Coordinator::new(&config, Hello { gateway: id, ..Hello::default() }, seed);
        Arc::new(Self {
            started: Instant::now(),
            last_serial: AtomicU64::new(0),
            shared: Mutex::new(Shared {
                coordinator,
                next_tick: 0,
                services: BTreeSet::new(),
                unheard: Unheard::default(),
                warnings: BTreeMap::new(),
                config_error: None,
            }),
            budget: std::sync::Mutex::default(),
            streams: Arc::new(Semaphore::new(MAX_STREAMS)),
            holdback_memory: Arc::new(Semaphore::new(HOLDBACK_BYTES)),
            tick_sooner: Notify::new(),
            stage: watch::Sender::new(Stage::Serving),
            view: watch::Sender::new(View { config: Arc::new(config), pools: None }),
        })
    }

    pub fn set_config(&self, config: PluginConfig) {
        self.with(|shared, now| {
            shared.config_error = None;
            shared.coordinator.handle_config(now, &config);
        });
        self.view.send_modify(|view| view.config = Arc::new(config));
    }

    /// Shows in status why a new config is not in force, until a good one comes.
    pub fn refuse_config(&self, cause: &str) {
        let error = format!("{cause} (the last good config stays in force)");
        tracing::error!("{}", error.escape_debug());
        self.with(|shared, _| shared.config_error = Some(error));
    }

    /// Tells the controller that this picker is behind a Service, so that it can see when none is left there.
    pub fn add_service(&self, id: &str) {
        let services = &mut self.shared.lock().services;
        if !services.contains(id) && services.len() < MOST_SERVICES {
            services.insert(id.to_owned());
        }
    }

    pub fn set_stage(&self, stage: Stage) {
        self.stage.send_replace(stage);
    }

    pub(crate) fn set_directory(&self, directory: Arc<Directory>) {
        let pools = Arc::new(Pools::new(directory));
        self.view.send_modify(|view| view.pools = Some(pools));
    }

    pub(crate) fn now(&self) -> Micros {
        self.started.elapsed().as_micros() as Micros
    }

    /// Each is greater than the one before.
    pub(crate) fn next_serial(&self) -> u64 {
        self.last_serial.fetch_add(1, Relaxed) + 1
    }

    /// Runs `act` on the coordinator, and then passes on the decisions that have come of it.
    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut Shared, Micros) -> T) -> T {
        let mut shared = self.shared.lock();
        let result = act(&mut shared, self.now());
        while let Some((waiter, decision)) = shared.coordinator.poll_decision() {
            // A session that has gone has told the coordinator of its end.
            let _ = waiter.send(decision);
        }
        let due = shared.coordinator.poll_timeout();
        if due < shared.next_tick {
            shared.next_tick = due;
            self.tick_sooner.notify_one();
        }
        result
    }
}

impl Shared {
    /// Shows `warning` in the controller's status for a while.
    pub fn warn(&mut self, now: Micros, warning: String) {
        if self.warnings.len() < MOST_WARNINGS || self.warnings.contains_key(&warning) {
            self.warnings.insert(warning, now);
        }
    }

    pub fn report_warnings(&mut self, now: Micros) {
        self.warnings.retain(|_, seen| now < *seen + WARNING_LASTS);
        self.coordinator
            .set_warnings(self.config_error.iter().chain(self.warnings.keys()).cloned().collect());
    }
}
