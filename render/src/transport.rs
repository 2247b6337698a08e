//! How a pool's pods are reached: by HTTP/1.1 or HTTP/2, with TLS or without.

use std::collections::BTreeSet;

use podpick_common::reach::Tls;

#[derive(Clone, Default, PartialEq)]
pub struct Transport {
    pub h2c: bool,
    pub tls: Option<Tls>,
    /// Under TLS, a certificate must have one of these. If there are none, it must only be trusted.
    pub names: BTreeSet<String>,
}

impl Transport {
    /// `hosts` are those of the endpoints, as the user wrote them.
    pub fn new(h2c: bool, tls: Option<Tls>, hosts: impl Iterator<Item = String>) -> Self {
        let names = match &tls {
            Some(Tls { server_name: Some(name), .. }) => [name.clone()].into(),
            Some(Tls { insecure_skip_verify: false, .. }) => hosts.collect(),
            _ => BTreeSet::new(),
        };
        Self { h2c, tls, names }
    }
}
