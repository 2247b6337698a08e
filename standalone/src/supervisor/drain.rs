//! Lets the Envoys finish the requests that they have, and take no more.

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use http::Method;
use podpick_common::http::fetch;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::EnvoyStatus;

const POLL: Duration = Duration::from_millis(50);
/// The requests that are open, and what has yet to be sent to clients.
const BUSY: &str = "http.podpick.downstream_(rq_active%7Ccx_tx_bytes_buffered)";
const CONNECTIONS: &str = "http.podpick.downstream_cx_active";
const STOPPED_LISTENERS: &str = "listener_manager.listener_stopped";

/// Fails readiness, and returns once the Envoys' ports are closed. Calling it again does no harm.
pub async fn stop_listening(envoys: &watch::Sender<Vec<EnvoyStatus>>) {
    envoys.send_modify(|envoys| {
        for envoy in envoys {
            envoy.draining = true;
        }
    });
    join_all(admin_ports(envoys).into_iter().map(close_port)).await;
}

/// Returns once the Envoys have no request. A connection that is open without one gets `quiet` to send it.
pub async fn until_idle(envoys: &watch::Sender<Vec<EnvoyStatus>>, quiet: Duration) {
    let of_one = async |admin| {
        let mut last_busy = Instant::now();
        loop {
            if has_any(admin, BUSY).await == Some(true) {
                last_busy = Instant::now();
            } else if last_busy.elapsed() >= quiet || has_any(admin, CONNECTIONS).await != Some(true) {
                return;
            }
            sleep(POLL).await;
        }
    };
    join_all(admin_ports(envoys).into_iter().map(of_one)).await;
}

fn admin_ports(envoys: &watch::Sender<Vec<EnvoyStatus>>) -> Vec<SocketAddr> {
    envoys.borrow().iter().filter_map(|envoy| envoy.admin).collect()
}

async fn close_port(admin: SocketAddr) {
    // The first closes kept-alive connections after their next response, and the second stops accepting.
    for path in ["/healthcheck/fail", "/drain_listeners"] {
        if let Err(error) = fetch(&admin.to_string(), Method::POST, path).await {
            return tracing::warn!("cannot drain Envoy: {error:#}");
        }
    }
    while has_any(admin, STOPPED_LISTENERS).await == Some(false) {
        sleep(POLL).await;
    }
}

/// Whether any stat that matches `pattern` is above 0. `None` if Envoy has gone.
async fn has_any(admin: SocketAddr, pattern: &str) -> Option<bool> {
    let page = fetch(&admin.to_string(), Method::GET, &format!("/stats?filter={pattern}")).await.ok()?;
    Some(String::from_utf8_lossy(&page).lines().any(|line| !line.ends_with(": 0")))
}
