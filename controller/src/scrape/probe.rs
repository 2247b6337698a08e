//! Watches one endpoint for as long as it is in a pool.

use std::sync::{Arc, Mutex};

use podpick_wire::state::Load;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::engines::Engines;
use super::heartbeat::{self, News};
use super::observations::{Observations, Reading};
use super::pacing::Schedule;
use super::pages;
use super::target::Target;
use crate::lock::lock;

pub struct Probe {
    pub target: Target,
    seen: Arc<Mutex<Observations>>,
    /// Dropping this stops the probe.
    _tasks: JoinSet<()>,
}

impl Probe {
    pub fn start(
        target: Target,
        engines: Arc<Engines>,
        schedule: Schedule,
        first: Instant,
        news: Arc<News>,
    ) -> Self {
        let seen = Arc::new(Mutex::new(Observations::new(Instant::now(), schedule)));
        let mut tasks = JoinSet::new();
        tasks.spawn(heartbeat::ask_forever(target.clone(), seen.clone(), news, first));
        tasks.spawn(pages::read_forever(target.clone(), engines, seen.clone(), first));
        Self { target, seen, _tasks: tasks }
    }

    pub fn reading(&self) -> Reading {
        lock(&self.seen).reading()
    }

    pub fn publish(&self, now: Instant) -> Load {
        lock(&self.seen).publish(now)
    }

    /// It has answered, and has not stopped.
    pub fn is_present(&self) -> bool {
        lock(&self.seen).is_present()
    }

    pub fn set_schedule(&self, schedule: Schedule) {
        lock(&self.seen).schedule = schedule;
    }
}
