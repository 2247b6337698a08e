//! Accepts connections to the admin port, which anyone who can reach it may open and leave idle.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use crate::net::accept;

/// Past this many, the oldest is closed, so that a probe always gets in.
const MAX_CONNECTIONS: usize = 256;
/// After this long a connection takes no further request.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// A request that is under way then gets this much longer.
const LAST_REQUEST: Duration = Duration::from_secs(20);

pub async fn serve(listener: TcpListener, routes: Router) -> anyhow::Result<()> {
    let (mut tasks, mut oldest_first) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        let socket = accept(&listener).await;
        while tasks.try_join_next().is_some() {}
        oldest_first.retain(|task| !task.is_finished());
        if oldest_first.len() >= MAX_CONNECTIONS
            && let Some(oldest) = oldest_first.pop_front()
        {
            oldest.abort();
        }
        oldest_first.push_back(tasks.spawn(serve_one(socket, routes.clone())));
    }
}

async fn serve_one(socket: TcpStream, routes: Router) {
    let builder = auto::Builder::new(TokioExecutor::new());
    let mut connection =
        pin!(builder.serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes)));
    if timeout(KEEP_ALIVE, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(LAST_REQUEST, connection).await;
    }
}
