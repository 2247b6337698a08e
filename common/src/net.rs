//! Listening and accepting, for all of podpick's ports.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::anyhow;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};

/// How long to wait when no connection can be accepted, most likely for want of a file descriptor.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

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

pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) if stream.set_nodelay(true).is_ok() => return (stream, peer),
            _ => tokio::time::sleep(ACCEPT_PAUSE).await,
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
