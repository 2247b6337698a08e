//! Envoy gives a module no timer, so each config has a thread that wakes it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use podpick_core::Micros;
use podpick_core::engine::IDLE_TICK;

const STOPPED: Micros = 0;

pub struct Ticker {
    period: Arc<AtomicU64>,
    thread: Option<JoinHandle<()>>,
}

impl Ticker {
    /// The first tick comes at once.
    pub fn start(tick: impl Fn() + Send + 'static) -> std::io::Result<Self> {
        let period = Arc::new(AtomicU64::new(IDLE_TICK));
        let shared = period.clone();
        let thread = thread::Builder::new().name("podpick".into()).spawn(move || {
            while let period @ 1.. = shared.load(Ordering::Relaxed) {
                tick();
                thread::park_timeout(Duration::from_micros(period));
            }
        })?;
        Ok(Self { period, thread: Some(thread) })
    }

    pub fn set_period(&self, period: Micros) {
        if self.period.swap(period, Ordering::Relaxed) > period
            && let Some(handle) = &self.thread
        {
            handle.thread().unpark();
        }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.set_period(STOPPED);
        // A tick can be what destroys its config. The thread then ends by itself.
        if let Some(thread) = self.thread.take_if(|ours| ours.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}
