//! Accepts connections to the admin port, which anyone who can reach it may open and leave idle.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::{Extension, Router};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::Failure;
use axum::http::StatusCode;
use podpick_common::access::Access;
use podpick_common::port::Port;

/// Past this many, the oldest is closed, so that a probe always gets in.
const MAX_CONNECTIONS: usize = 256;
/// After this long a connection takes no further request.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// A request that is under way then gets this much longer.
const LAST_REQUEST: Duration = Duration::from_secs(20);

/// The other end of a connection. Each of its requests has this as an extension.
#[derive(Clone)]
pub(super) struct Caller {
    ip: IpAddr,
    is_kept_open: Arc<AtomicBool>,
}

impl Caller {
    /// For the routes that act. `--allow-unauthenticated` must not open those to the network.
    pub fn check_is_trusted(&self, access: &Access) -> Result<(), Failure> {
        if access.token.is_some() || self.ip.to_canonical().is_loopback() {
            return Ok(());
        }
        Err((StatusCode::FORBIDDEN, "without a token, this is served on loopback only\n".to_owned()))
    }

    /// Lets a request that has passed the guard take as long as it needs.
    pub fn keep_open(&self) {
        self.is_kept_open.store(true, Relaxed);
    }

    fn is_kept_open(&self) -> bool {
        self.is_kept_open.load(Relaxed)
    }
}

pub async fn serve(port: Port, routes: Router) -> anyhow::Result<()> {
    let (mut tasks, mut oldest_first) = (JoinSet::new(), VecDeque::<(Caller, AbortHandle)>::new());
    loop {
        let (socket, peer) = port.accept().await;
        while tasks.try_join_next().is_some() {}
        oldest_first.retain(|(caller, task)| !task.is_finished() && !caller.is_kept_open());
        if oldest_first.len() >= MAX_CONNECTIONS
            && let Some((_, oldest)) = oldest_first.pop_front()
        {
            oldest.abort();
        }
        let caller = Caller { ip: peer.ip(), is_kept_open: Arc::default() };
        oldest_first.push_back((
            caller.clone(),
            tasks.spawn(serve_one(socket, caller, routes.clone(), port.clone())),
        ));
    }
}

async fn serve_one(socket: TcpStream, caller: Caller, routes: Router, port: Port) {
    let builder = auto::Builder::new(TokioExecutor::new());
    let service = TowerToHyperService::new(routes.layer(Extension(caller.clone())));
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
    tokio::select! {
        _ = connection.as_mut() => return,
        () = sleep(KEEP_ALIVE) => {}
        // Its next request belongs to the podpick that has the port now.
        () = port.until_closed() => {}
    }
    connection.as_mut().graceful_shutdown();
    if timeout(LAST_REQUEST, connection.as_mut()).await.is_err() && caller.is_kept_open() {
        let _ = connection.await;
    }
}
