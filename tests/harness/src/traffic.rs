//! Steady streaming load, for a test to change things under.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use crate::client::{streamed_chat, try_send, with_header};
use crate::eventually;

const CLIENTS: u64 = 4;
const PAUSE: Duration = Duration::from_millis(5);
/// It stops by itself after this long, even if nobody calls [`Traffic::stop`].
const LONGEST: Duration = Duration::from_secs(180);

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    sent: AtomicU64,
}

pub struct Traffic {
    shared: Arc<Shared>,
    clients: JoinSet<Vec<String>>,
}

impl Traffic {
    /// Each request is a new conversation on a new connection.
    pub fn start(address: SocketAddr) -> Self {
        Self::with_key(address, None)
    }

    pub fn with_key(address: SocketAddr, key: Option<&'static str>) -> Self {
        let shared = Arc::new(Shared::default());
        let clients =
            (0..CLIENTS).map(|client| send_until_stopped(address, key, client, shared.clone())).collect();
        Self { shared, clients }
    }

    /// Waits until this many more requests have ended.
    pub async fn advance(&self, requests: u64) {
        let goal = self.shared.sent.load(Relaxed) + requests;
        eventually(async || {
            if self.shared.sent.load(Relaxed) >= goal { Ok(()) } else { Err("traffic has stalled".into()) }
        })
        .await;
    }

    /// Asserts that every request succeeded, and returns their number.
    pub async fn stop(self) -> u64 {
        self.shared.stop.store(true, Relaxed);
        let failures = self.clients.join_all().await.concat();
        assert!(failures.is_empty(), "{} requests failed, the first with {}", failures.len(), failures[0]);
        self.shared.sent.load(Relaxed)
    }
}

async fn send_until_stopped(
    address: SocketAddr,
    key: Option<&str>,
    client: u64,
    shared: Arc<Shared>,
) -> Vec<String> {
    let (start, mut failures) = (Instant::now(), Vec::new());
    while !shared.stop.load(Relaxed) && start.elapsed() < LONGEST {
        let mut request = streamed_chat(format!("{client}/{:?}", start.elapsed()), 4);
        if let Some(key) = key {
            request = with_header(request, "x-api-key", key);
        }
        match try_send(address, request).await {
            Ok(reply) if reply.status == 200 && reply.body.ends_with(b"data: [DONE]\n\n") => {}
            outcome => failures.push(format!("{outcome:?}")),
        }
        shared.sent.fetch_add(1, Relaxed);
        tokio::time::sleep(PAUSE).await;
    }
    failures
}
