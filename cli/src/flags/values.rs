//! Parsers for the addresses and times that flags take.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

/// A longer time could overflow a deadline, and means "for ever" anyway.
const LONGEST_DURATION: Duration = Duration::from_secs(365 * 86_400);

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

/// A number of seconds, or a time with its unit.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = match text.parse().map(Duration::try_from_secs_f64) {
        Ok(Ok(seconds)) => seconds,
        _ => humantime::parse_duration(text).map_err(|error| error.to_string())?,
    };
    Ok(duration.min(LONGEST_DURATION))
}

pub fn scrape_interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
    if allowed.contains(&interval) { Ok(interval) } else { Err("it must be from 10ms to 1h".to_owned()) }
}
