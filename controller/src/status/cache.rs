//! Shares one snapshot among readers. Anyone may ask for status, and must not be able to keep the controller busy.

use std::sync::Arc;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use super::collect::{Inputs, collect};
use super::document::Status;

/// After a snapshot, none is made for this many times as long as it took. So status takes a fifth of a thread at most.
const REST_FACTOR: u32 = 4;

struct Snapshot {
    status: Arc<Status>,
    begun: Instant,
    next_allowed: Instant,
}

#[derive(Clone)]
pub struct StatusCache {
    inputs: Arc<Inputs>,
    latest: Arc<Mutex<Option<Snapshot>>>,
}

impl StatusCache {
    pub(crate) fn new(inputs: Inputs) -> Self {
        Self { inputs: Arc::new(inputs), latest: Arc::default() }
    }

    /// A snapshot that is no older than this call. Readers that wait together get the same one.
    pub async fn get(&self) -> Arc<Status> {
        let asked = Instant::now();
        let mut latest = self.latest.lock().await;
        match &*latest {
            Some(snapshot) if snapshot.begun >= asked => return snapshot.status.clone(),
            Some(snapshot) if snapshot.next_allowed > Instant::now() => {
                sleep_until(snapshot.next_allowed).await
            }
            _ => {}
        }
        let begun = Instant::now();
        let status = Arc::new(collect(&self.inputs));
        let next_allowed = Instant::now() + begun.elapsed() * REST_FACTOR;
        *latest = Some(Snapshot { status: status.clone(), begun, next_allowed });
        status
    }
}
