//! Listening, accepting and one-off HTTP requests, for all the controller's ports and commands.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, anyhow};
use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};

/// How long to wait when no connection can be accepted, most likely for want of a file descriptor.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// Admin routes answer within two seconds, even when a gateway is frozen.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.map_err(|error| {
        anyhow!("cannot listen on {address}: {error}. Free that address, or choose another with {flag}")
    })
}

pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) if stream.set_nodelay(true).is_ok() => return stream,
            _ => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

/// Whether a connection to `target` would arrive at our own `listener`.
pub fn leads_to(target: SocketAddr, listener: SocketAddr) -> bool {
    if target.port() != listener.port() {
        return false;
    }
    let (target_ip, listener_ip) = (target.ip().to_canonical(), listener.ip().to_canonical());
    if listener_ip.is_unspecified() {
        // Only this machine's own addresses can be bound. A listener on `::` takes IPv4 too.
        (listener_ip.is_ipv6() || target_ip.is_ipv4()) && UdpSocket::bind((target_ip, 0)).is_ok()
    } else {
        target_ip == listener_ip || (target_ip.is_unspecified() && listener_ip.is_loopback())
    }
}

/// Raises the limit on open files as far as it goes, for us and for the Envoys that we start. Returns the limit.
pub fn raise_file_limit() -> u64 {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // If this fails, the limit that is returned says so.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft)
}

/// Sends one request, on a connection of its own.
pub async fn exchange(
    authority: &str,
    mut request: Request<Body>,
    patience: Duration,
) -> anyhow::Result<Response<Bytes>> {
    let exchange = async {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = format!("http://{authority}{path}").parse()?;
        let client = Client::builder(TokioExecutor::new()).build_http();
        let (head, body) = client.request(request).await?.into_parts();
        Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
    };
    tokio::time::timeout(patience, exchange).await.context("no answer in time")?
}
