//! Holds back the start of a body that is let through while it is still arriving, in full duplex.
//!
//! Envoy resumes its filter chain with the first chunk that it reads after our answer to the headers. If it has got
//! any of the body back by then, it sends what its router has kept of that for retries to the pod a second time
//! (envoyproxy/envoy#46237). So nothing is handed back until Envoy has surely read such a chunk.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// A chunk that comes this long after the answer was read after it.
const ROUND_TRIP: Duration = Duration::from_millis(100);
/// So was one that comes after this many bytes, which are more than Envoy sends ahead.
const SENT_AHEAD_BYTES: usize = 4 << 20;

pub struct Holdback {
    answered_at: Instant,
    bytes_since: usize,
    reserved: OwnedSemaphorePermit,
}

impl Holdback {
    /// The headers have just been answered. `memory` has a permit for each byte that holdbacks may hold.
    pub fn new(memory: &Arc<Semaphore>) -> Option<Self> {
        let reserved = memory.clone().try_acquire_many_owned(0).ok()?;
        Some(Self { answered_at: Instant::now(), bytes_since: 0, reserved })
    }

    /// Takes note of a chunk, and returns whether the body may flow now.
    pub fn opens_with(&mut self, chunk_bytes: usize) -> bool {
        let is_open = self.bytes_since >= SENT_AHEAD_BYTES || self.answered_at.elapsed() >= ROUND_TRIP;
        self.bytes_since += chunk_bytes;
        is_open
    }

    /// Returns whether there is memory to hold this many bytes in all.
    pub fn reserve(&mut self, bytes: usize) -> bool {
        let more = bytes.saturating_sub(self.reserved.num_permits()) as u32;
        let permit = self.reserved.semaphore().clone().try_acquire_many_owned(more);
        permit.map(|permit| self.reserved.merge(permit)).is_ok()
    }
}
