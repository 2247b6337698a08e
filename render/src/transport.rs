//! How a pool's pods are reached: by HTTP/1.1 or HTTP/2, with TLS or without.

use std::collections::BTreeSet;
use std::net::IpAddr;

use podpick_common::reach::Tls;

/// In an endpoint's metadata: its host, as the user wrote it.
pub const TLS_HOST_KEY: &str = "host";

/// The namespace of an endpoint's metadata that has its API key, as the value of each header that carries that.
pub const KEY_NAMESPACE: &str = "podpick";
/// OpenAI's API reads the first of these headers, and Anthropic's the second. Each comes with its scheme.
pub const KEY_HEADERS: [(&str, &str); 2] = [("authorization", "Bearer "), ("x-api-key", "")];

#[derive(Clone, Default, PartialEq)]
pub struct Transport {
    pub h2c: bool,
    pub tls: Option<Tls>,
    /// The names for TLS handshakes. A certificate that is checked must have one of them, unless there are none.
    pub names: BTreeSet<String>,
}

impl Transport {
    /// `hosts` are those of the endpoints, as the user wrote them.
    pub fn new(h2c: bool, tls: Option<Tls>, hosts: impl Iterator<Item = String>) -> Self {
        let names = match &tls {
            Some(Tls { server_name: Some(name), .. }) => [name.clone()].into(),
            Some(Tls { insecure_skip_verify: false, .. }) => hosts.collect(),
            Some(_) => hosts.filter(|host| host.parse::<IpAddr>().is_err()).collect(),
            None => BTreeSet::new(),
        };
        Self { h2c, tls, names }
    }
}
