//! Steady streaming load that keeps what became of every request.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fastrand::Rng;
use podpick_harness::client::{streamed_chat, try_send, with_header};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// Envoy logs this header, which ties a failure to the pod that had the request.
pub const ID_HEADER: &str = "x-chaos-id";
pub const CLIENTS: usize = 12;
/// Longer than any stall that a request should live through.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// Longer than it takes to move a request off a pod that hangs.
pub const PATIENCE_FOR_A_HANG: Duration = Duration::from_secs(10);
const LONGEST: Duration = Duration::from_secs(120);

pub struct Sent {
    pub id: u64,
    pub began: Instant,
    pub took: Duration,
    pub failure: Option<String>,
}

impl Sent {
    pub fn was_open_in(&self, span: &Range<Instant>) -> bool {
        self.began <= span.end && span.start <= self.began + self.took
    }
}

pub struct Load {
    stop: Arc<AtomicBool>,
    clients: JoinSet<Vec<Sent>>,
}

impl Load {
    pub fn start(address: SocketAddr, patience: Duration, rng: &mut Rng) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        Self {
            clients: (0..CLIENTS).map(|_| client(address, patience, rng.fork(), stop.clone())).collect(),
            stop,
        }
    }

    pub async fn stop(self) -> Vec<Sent> {
        self.stop.store(true, Relaxed);
        self.clients.join_all().await.into_iter().flatten().collect()
    }
}

async fn client(address: SocketAddr, patience: Duration, mut rng: Rng, stop: Arc<AtomicBool>) -> Vec<Sent> {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let (start, mut sent) = (Instant::now(), Vec::new());
    while !stop.load(Relaxed) && start.elapsed() < LONGEST {
        let (id, began) = (NEXT.fetch_add(1, Relaxed), Instant::now());
        let request = with_header(streamed_chat(rng.u32(..200), rng.usize(4..40)), ID_HEADER, id.to_string());
        let failure = match timeout(patience, try_send(address, request)).await {
            Ok(Ok(reply)) if reply.status == 200 && reply.body.ends_with(b"data: [DONE]\n\n") => None,
            Ok(Ok(reply)) => Some(format!("{} {}", reply.status, reply.text())),
            Ok(Err(error)) => Some(error.to_string()),
            Err(_) => Some("no end in time".to_owned()),
        };
        sent.push(Sent { id, began, took: began.elapsed(), failure });
        sleep(Duration::from_millis(rng.u64(5..30))).await;
    }
    sent
}
