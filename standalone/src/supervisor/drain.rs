//! Lets an Envoy finish the requests that it has, and take no more.

use std::net::SocketAddr;
use std::time::Duration;

use http::Method;
use tokio::time::sleep;

use podpick_common::http::fetch;

const POLL: Duration = Duration::from_millis(50);
/// The requests that are open, and what has yet to be sent to clients.
const BUSY_GAUGES: &str = "/stats?filter=http.podpick.downstream_(rq_active%7Ccx_tx_bytes_buffered)";

/// Returns once the Envoy with this admin address is idle or gone.
pub async fn drain(admin: SocketAddr) {
    let call = async |method, path| fetch(&admin.to_string(), method, path).await;
    // The first closes kept-alive connections after their next response, and the second stops accepting.
    for path in ["/healthcheck/fail", "/drain_listeners"] {
        if let Err(error) = call(Method::POST, path).await {
            return tracing::warn!("cannot drain Envoy: {error:#}");
        }
    }
    while let Ok(page) = call(Method::GET, BUSY_GAUGES).await {
        if String::from_utf8_lossy(&page).lines().all(|line| line.ends_with(": 0")) {
            break;
        }
        sleep(POLL).await;
    }
}
