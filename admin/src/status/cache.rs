//! Shares one snapshot among readers. Anyone may ask for status, and must not be able to keep the controller busy.

use std::sync::Arc;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use super::document::Status;

/// After a snapshot, none is made for this many times as long as it took. So status takes a fifth of a thread at most.
const REST_FACTOR: u32 = 4;

struct Snapshot {
    status: Arc<Status>,
    begun: Instant,
    next_allowed: Instant,
}

#[derive(Default)]
pub struct StatusCache {
    latest: Mutex<Option<Snapshot>>,
}

impl StatusCache {
    /// A snapshot that is no older than this call. Readers that wait together get the same one.
    pub async fn get(&self, collect: impl FnOnce() -> Status) -> Arc<Status> {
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
        let status = Arc::new(collect());
        let next_allowed = Instant::now() + begun.elapsed() * REST_FACTOR;
        *latest = Some(Snapshot { status: status.clone(), begun, next_allowed });
        status
    }
}
