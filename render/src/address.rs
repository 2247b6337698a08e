//! A model server's address as a user writes it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

/// The ends of URLs that people paste in place of a base URL.
const API_PATHS: [&str; 9] = [
    "/completions",
    "/v1/chat",
    "/v1/embeddings",
    "/v1/messages",
    "/v1/models",
    "/v1/responses",
    "/api/chat",
    "/api/generate",
    "/api/tags",
];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Ip(SocketAddr),
    Name(String, u16),
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse()? {
            Server { scheme: Some(Scheme::Https), .. } => {
                Err(format!("bad address {text:?}: this port has no TLS"))
            }
            Server { address, base_path, .. } if base_path.is_empty() => Ok(address),
            _ => Err(format!("bad address {text:?}: it cannot have a path")),
        }
    }
}

impl Address {
    /// A port alone is on loopback, so that the controller's own `--admin` value works for commands too.
    pub fn of_admin(text: &str) -> Result<Self, String> {
        match text.trim_start_matches(':').parse::<u16>() {
            Ok(port) => format!("127.0.0.1:{port}").parse(),
            Err(_) => text.parse(),
        }
    }

    pub fn host(&self) -> String {
        match self {
            Self::Ip(address) => address.ip().to_string(),
            Self::Name(host, _) => host.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Http,
    Https,
}

/// A model server's address, and its scheme if it was written as a URL.
#[derive(Clone, Debug)]
pub struct Server {
    pub address: Address,
    pub scheme: Option<Scheme>,
    /// What comes before `/v1` in its paths. It is empty, or starts with a slash.
    pub base_path: String,
}

impl Server {
    pub fn is_https(&self) -> bool {
        self.scheme == Some(Scheme::Https)
    }
}

/// `http://` says no more than an address alone.
impl PartialEq for Server {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
            && self.is_https() == other.is_https()
            && self.base_path == other.base_path
    }
}

impl FromStr for Server {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.split('/').take(3).any(|part| part.contains('@') && part.contains(':')) {
            return Err("an address cannot have a user name and a password".to_owned());
        }
        let bad = |problem| format!("bad address {text:?}: {problem}");
        let (scheme, rest, default_port) = match text.trim().split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => {
                (Some(Scheme::Http), rest, Some("80"))
            }
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => {
                (Some(Scheme::Https), rest, Some("443"))
            }
            Some(_) => return Err(bad("only http:// and https:// URLs can be used")),
            None if ["http:/", "https:/", "http//", "https//"]
                .iter()
                .any(|typo| text.trim().starts_with(typo)) =>
            {
                return Err(bad("a URL starts with http:// or https://"));
            }
            None => (None, text.trim(), None),
        };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let address = parse(authority, default_port).map_err(bad)?;
        Ok(Self { address, scheme, base_path: base_path(path).map_err(bad)?.to_owned() })
    }
}

/// OpenAI's clients want a base URL that ends in `/v1`, so that is what people have at hand.
fn base_path(path: &str) -> Result<&str, &'static str> {
    let path = path.trim_end_matches('/');
    let base = path.strip_suffix("/v1").unwrap_or(path);
    let is_plain = |segment: &str| {
        !matches!(segment, "" | "." | "..")
            && segment.chars().all(|c| c.is_ascii_alphanumeric() || "-._~:@+=".contains(c))
    };
    if !base.split('/').skip(1).all(is_plain) {
        return Err(
            "each part of its path must be letters, digits and `-._~:@+=`, and it cannot have a query",
        );
    }
    if API_PATHS.iter().any(|api| base.ends_with(api)) {
        return Err("that is the URL of one API. Give the base URL, which ends before /v1 or /api");
    }
    Ok(base)
}

fn parse(authority: &str, default_port: Option<&str>) -> Result<Address, &'static str> {
    let (host, port) = match authority.rsplit_once(':') {
        Some(parts) if !authority.ends_with(']') => parts,
        _ => (authority, default_port.ok_or("it needs a port, as in HOST:8000")?),
    };
    let ip = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(host) => Some(IpAddr::V6(host.parse().map_err(|_| "that is not an IPv6 address")?)),
        None if host.contains(':') => {
            return Err("an IPv6 address needs brackets and a port, as in [::1]:8000");
        }
        None => host.parse().ok(),
    };
    let port = port.parse().ok().filter(|&port| port != 0).ok_or("the port must be from 1 to 65535")?;
    match ip.map(|ip| ip.to_canonical()) {
        // Servers print the wildcard address that they listen on.
        Some(IpAddr::V4(Ipv4Addr::UNSPECIFIED)) => Ok(Address::Ip((Ipv4Addr::LOCALHOST, port).into())),
        Some(IpAddr::V6(Ipv6Addr::UNSPECIFIED)) => Ok(Address::Ip((Ipv6Addr::LOCALHOST, port).into())),
        Some(ip) => Ok(Address::Ip((ip, port).into())),
        None if is_host_name(host) => Ok(Address::Name(host.to_ascii_lowercase(), port)),
        None => Err("the host is neither an IP address nor a name"),
    }
}

/// Digits alone are a mistyped IP address, which the resolver would read in ways of its own.
fn is_host_name(host: &str) -> bool {
    host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        && host.chars().any(|c| c.is_ascii_alphabetic())
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Name(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

impl serde::Serialize for Server {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let version = if self.base_path.is_empty() { "" } else { "/v1" };
        serializer.collect_str(&format_args!(
            "{}{}{}{version}",
            if self.is_https() { "https://" } else { "" },
            self.address,
            self.base_path
        ))
    }
}

impl<'de> serde::Deserialize<'de> for Server {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_come_out_in_envoys_spelling() {
        for (written, expected) in [
            (" 10.0.0.1:8000 ", "10.0.0.1:8000"),
            ("http://10.0.0.1:8000/", "10.0.0.1:8000"),
            ("HTTP://GPU-1.local:8000/v1/", "gpu-1.local:8000"),
            ("http://vllm", "vllm:80"),
            ("http://0.0.0.0:8000", "127.0.0.1:8000"),
            ("[2001:DB8:0::1]:80", "[2001:db8::1]:80"),
            ("http://[::1]", "[::1]:80"),
            ("[::ffff:10.0.0.1]:80", "10.0.0.1:80"),
        ] {
            assert_eq!(written.parse::<Address>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_bad_address_says_what_is_wrong() {
        for (written, cause) in [
            ("10.0.0.1", "needs a port"),
            ("10.0.0.1:0", "1 to 65535"),
            ("10.0.0.1:99999", "1 to 65535"),
            ("10.0.0.256:80", "neither"),
            ("a b:80", "neither"),
            (":80", "neither"),
            ("::1:80", "brackets"),
            ("https://a:443", "no TLS"),
            ("grpc://a:443", "http:// and https://"),
            ("http://a:80/small/v1", "path"),
            ("http://a:80/v1/chat/completions", "the base URL"),
            ("http://a:80/x/../v1", "each part of its path"),
            ("http://a:80/v1?key=1", "query"),
            ("http://user:secret@a:80", "password"),
            ("http:/a:80", "starts with http://"),
        ] {
            assert!(written.parse::<Address>().unwrap_err().contains(cause), "{written}");
        }
    }

    #[test]
    fn a_base_url_has_the_same_path_with_or_without_its_version() {
        for written in
            ["http://a/llm/small", "http://a/llm/small/", "http://a/llm/small/v1", "a:80/llm/small/v1/"]
        {
            let server: Server = written.parse().unwrap();
            assert_eq!(server.base_path, "/llm/small");
            assert_eq!(serde_json::from_value::<Server>(serde_json::json!(server)).unwrap(), server);
        }
    }
}
