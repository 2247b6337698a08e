//! How a pool's pods are reached: by HTTP/1.1 or HTTP/2, with TLS or without.

use std::collections::BTreeSet;
use std::path::PathBuf;

use podpick_wire::lenient::boolean;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How the pods' certificates are checked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Tls {
    /// The certificates to trust, as PEM, in place of the system's
    pub ca_file: Option<PathBuf>,
    /// The name that the pods' certificates must have, if that is not their host
    pub server_name: Option<String>,
    /// Accept any certificate from a pod
    #[serde(deserialize_with = "boolean")]
    pub insecure_skip_verify: bool,
}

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
