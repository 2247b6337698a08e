//! Envoy gives a module no timer, so each config has a thread that wakes it.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use podpick_core::Micros;
use podpick_core::coordinator::UPKEEP;

use crate::envoy::Waker;

/// The thread is told how long to sleep from now, or `None` to end.
type Orders = Sender<Option<Duration>>;

pub struct Ticker {
    orders: Orders,
    thread: Option<thread::JoinHandle<()>>,
}

/// Brings a ticker's next tick forward.
pub struct Alarm {
    orders: Orders,
    set_for: Micros,
}

impl Ticker {
    /// The first tick comes at once. Without an alarm the others come slowly, for a config that may get the coordinator.
    pub fn start(waker: Arc<Waker>) -> std::io::Result<Self> {
        let (orders, received) = mpsc::channel();
        let thread = thread::Builder::new().name("podpick".into()).spawn(move || {
            let mut pause = Duration::ZERO;
            loop {
                pause = match received.recv_timeout(pause) {
                    Ok(Some(pause)) => pause,
                    Err(RecvTimeoutError::Timeout) => {
                        waker.wake();
                        Duration::from_micros(UPKEEP)
                    }
                    Ok(None) | Err(RecvTimeoutError::Disconnected) => return,
                };
            }
        })?;
        Ok(Self { orders, thread: Some(thread) })
    }

    /// It is not set for any time yet.
    pub fn alarm(&self) -> Alarm {
        Alarm { orders: self.orders.clone(), set_for: Micros::MAX }
    }
}

impl Alarm {
    pub fn ring_by(&mut self, now: Micros, due: Micros) {
        if due < self.set_for {
            self.set_for = due;
            // The ticker may have gone with its config.
            let _ = self.orders.send(Some(Duration::from_micros(due.saturating_sub(now))));
        }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        let _ = self.orders.send(None);
        // A tick can be what destroys its config. The thread then ends by itself.
        if let Some(thread) = self.thread.take_if(|ours| ours.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}
