//! What it takes to reach a pod, and its metrics page.

use std::path::PathBuf;

use podpick_wire::lenient::{Whole, boolean};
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Metrics {
    /// The path of the metrics page, if it is not /metrics
    pub path: Option<String>,
    /// Its port, if that is not the endpoint's own
    #[serde(with = "Whole::<1, 65535>", skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// Read it over TLS
    #[serde(deserialize_with = "boolean", skip_serializing_if = "Option::is_none")]
    pub tls: Option<bool>,
    /// The certificates to trust, as PEM, in place of the system's. Turns TLS on
    pub ca_file: Option<PathBuf>,
    /// The name that the certificate must have, if that is not the pod's IP address. Turns TLS on
    pub server_name: Option<String>,
    /// Accept any certificate. Turns TLS on
    #[serde(deserialize_with = "boolean", skip_serializing_if = "Option::is_none")]
    pub insecure_skip_verify: Option<bool>,
    /// A file with a bearer token. It is read again whenever a request fails
    pub token_file: Option<PathBuf>,
}

impl Metrics {
    /// These settings, and those of `defaults` where there are none.
    pub fn or(self, defaults: Self) -> Self {
        Self {
            path: self.path.or(defaults.path),
            port: self.port.or(defaults.port),
            tls: self.tls.or(defaults.tls),
            ca_file: self.ca_file.or(defaults.ca_file),
            server_name: self.server_name.or(defaults.server_name),
            insecure_skip_verify: self.insecure_skip_verify.or(defaults.insecure_skip_verify),
            token_file: self.token_file.or(defaults.token_file),
        }
    }

    pub fn uses_tls(&self) -> bool {
        self.tls.unwrap_or(
            self.ca_file.is_some() || self.server_name.is_some() || self.insecure_skip_verify == Some(true),
        )
    }

    pub fn path(&self) -> String {
        format!("/{}", self.path.as_deref().unwrap_or("metrics").trim_start_matches('/'))
    }
}

/// What the route to a fallback pool adds to the requests that other pools pass on.
#[derive(Clone, Debug, PartialEq)]
pub struct FallbackTarget {
    /// The variable in Envoy's environment that has the pool's API key.
    pub key_variable: Option<String>,
}

/// The key that a server asks of its callers.
#[derive(Clone, PartialEq)]
pub struct ServerKey {
    pub file: PathBuf,
    pub text: String,
}

impl std::fmt::Debug for ServerKey {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the key in {}", self.file.display())
    }
}
