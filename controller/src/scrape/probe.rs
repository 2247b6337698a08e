//! Watches one endpoint for as long as it is in a pool.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use podpick_wire::state::Load;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::Scraper;
use super::client::Client;
use super::heartbeat::Heartbeat;
use super::observations::Observations;
use super::pages::PageReader;
use super::target::Target;

pub struct Probe {
    pub(super) target: Target,
    seen: Arc<Mutex<Observations>>,
    /// Dropping this stops the probe.
    _task: JoinSet<((), ())>,
}

impl Probe {
    pub(super) fn start(target: Target, scraper: Arc<Scraper>) -> Self {
        let seen = Arc::new(Mutex::new(Observations::new(Instant::now(), scraper.options.interval)));
        let (mut task, own_target, own_seen) = (JoinSet::new(), target.clone(), seen.clone());
        task.spawn(async move {
            let (answers, is_answering) = watch::channel(false);
            tokio::join!(
                Heartbeat::new(&own_target, &scraper, &own_seen).run(answers),
                PageReader::new(&own_target, &scraper, &own_seen).run(is_answering),
            )
        });
        Self { target, seen, _task: task }
    }

    /// The probe waits for as long as this is held.
    pub fn seen(&self) -> impl Deref<Target = Observations> {
        self.seen.lock()
    }

    /// A new client for the endpoint's serving port, with the TLS settings and the token of its heartbeats.
    pub fn serving_client(&self) -> Client {
        self.target.serving_client()
    }

    pub(crate) fn publish(&self, now: Instant) -> Load {
        self.seen.lock().publish(now)
    }

    /// Whether it is known if the pod can take requests.
    pub(crate) fn has_been_tried(&self) -> bool {
        let seen = self.seen.lock();
        seen.ever_answered || seen.absence.is_some()
    }
}
