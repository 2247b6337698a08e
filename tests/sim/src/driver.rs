//! Runs an [`Engine`] against the real clock.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use crate::engine::{Engine, Gauges, Job, Shape, Token};

pub struct Driver {
    state: Mutex<State>,
    work: Notify,
}

struct State {
    engine: Engine,
    listeners: HashMap<u64, mpsc::UnboundedSender<Token>>,
}

impl Driver {
    pub fn new(shape: Shape) -> Self {
        Self {
            state: Mutex::new(State { engine: Engine::new(shape), listeners: HashMap::new() }),
            work: Notify::new(),
        }
    }

    /// The job's tokens as they are made, or `None` if it is too long. Dropping them cancels the job.
    pub fn submit(&self, job: Job) -> Option<mpsc::UnboundedReceiver<Token>> {
        let (mut state, id) = (self.state.lock().unwrap(), job.id);
        let (sender, receiver) = mpsc::unbounded_channel();
        state.engine.submit(job).then(|| state.listeners.insert(id, sender))?;
        self.work.notify_one();
        Some(receiver)
    }

    pub fn gauges(&self) -> Gauges {
        self.state.lock().unwrap().engine.gauges()
    }

    pub fn requests(&self) -> usize {
        self.state.lock().unwrap().engine.requests()
    }

    pub fn unfilled_tokens(&self) -> usize {
        self.state.lock().unwrap().engine.unfilled_tokens()
    }

    /// Each simulated second takes `time_scale` real ones.
    pub async fn run(&self, time_scale: f64) {
        let mut clock = Instant::now();
        loop {
            let Some((seconds, tokens)) = self.step() else {
                self.work.notified().await;
                clock = Instant::now();
                continue;
            };
            clock += Duration::from_secs_f64(seconds * time_scale);
            if clock > Instant::now() {
                tokio::time::sleep_until(clock).await;
            } else {
                tokio::task::yield_now().await;
            }
            let listeners = &mut self.state.lock().unwrap().listeners;
            for token in tokens {
                if listeners.get(&token.id).is_some_and(|listener| listener.send(token).is_ok()) && token.last
                {
                    listeners.remove(&token.id);
                }
            }
        }
    }

    fn step(&self) -> Option<(f64, Vec<Token>)> {
        let State { engine, listeners } = &mut *self.state.lock().unwrap();
        listeners.extract_if(|_, listener| listener.is_closed()).for_each(|(id, _)| engine.cancel(id));
        let mut tokens = Vec::new();
        engine.step(|token| tokens.push(token)).map(|seconds| (seconds, tokens))
    }
}
