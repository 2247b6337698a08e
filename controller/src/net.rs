//! Listening, accepting and one-off HTTP requests, for all the controller's ports and commands.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};

pub const DEFAULT_LISTEN: &str = "127.0.0.1:8080";
pub const DEFAULT_ADMIN: &str = "127.0.0.1:9090";
pub const DEFAULT_GRPC: &str = "127.0.0.1:9002";

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// An address to listen on: `ip:port`, `host:port`, `:port` for every interface, or a port on loopback.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let has_ipv6 = || std::net::UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
    let full = match text.strip_prefix(':') {
        // This takes IPv4 too.
        Some(port) if has_ipv6() => format!("[::]:{port}"),
        Some(port) => format!("0.0.0.0:{port}"),
        None if text.parse::<u16>().is_ok() => format!("127.0.0.1:{text}"),
        None => text.to_owned(),
    };
    let addresses = full.to_socket_addrs().map_err(|error| format!("expected IP:PORT ({error})"))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "the name has no address".to_owned())
}

pub async fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.map_err(|error| {
        anyhow!("cannot listen on {address}: {error}. Free that address, or choose another with {flag}")
    })
}

pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) if stream.set_nodelay(true).is_ok() => return stream,
            // Most likely there is no file descriptor left, for now.
            _ => tokio::time::sleep(Duration::from_millis(50)).await,
        }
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
pub async fn exchange(authority: &str, mut request: Request<Bytes>) -> anyhow::Result<Response<Bytes>> {
    let exchange = async {
        let io = TokioIo::new(TcpStream::connect(authority).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(io).await?;
        tokio::spawn(connection);
        request.headers_mut().insert(header::HOST, authority.parse()?);
        let (head, body) = sender.send_request(request.map(Full::new)).await?.into_parts();
        Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
    };
    tokio::time::timeout(REQUEST_TIMEOUT, exchange).await.context("no answer in time")?
}
