//! The token that guards the state stream, xDS and the admin routes.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use http::{HeaderMap, header};
use parking_lot::Mutex;
use podpick_wire::names::{TOKEN_HEADER, TOKEN_VARIABLE};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::document;

/// A refusal shows in status for this long, and is logged no more often.
const REFUSAL_SHOWN: Duration = Duration::from_secs(30);
const TENANT_PREFIX: &str = "tenant:";

/// What a gateway has shown to get in.
#[derive(Clone, Default)]
pub struct Credential {
    /// The only namespace whose pools it may have. `None` for all.
    pub tenant: Option<String>,
    /// It stems from a token that has been replaced.
    pub is_previous: bool,
}

impl Credential {
    pub fn opens(&self, pool_id: &str) -> bool {
        self.tenant
            .as_deref()
            .is_none_or(|tenant| pool_id.split_once('/').is_some_and(|(own, _)| own == tenant))
    }
}

pub struct Access {
    pub token: Option<String>,
    /// The token, or else one that only the Envoys of `run` are told. It guards what other users of the machine must not
    /// read, such as the servers' keys.
    pub secret: String,
    /// Tokens that are still accepted, until all gateways have the new one.
    pub previous_tokens: Vec<String>,
    last_refusal: Mutex<Option<Instant>>,
}

/// The token in `file`, or else the one in the environment.
pub fn read_token(file: Option<&Path>) -> anyhow::Result<Option<String>> {
    let from_environment = || std::env::var(TOKEN_VARIABLE).ok().filter(|text| !text.trim().is_empty());
    let text = file.map(document::read).transpose()?.or_else(from_environment);
    text.map(|text| checked_token(text.trim())).transpose()
}

pub fn checked_token(token: &str) -> anyhow::Result<String> {
    // For a variable that is not set, Envoy sends `-`.
    ensure!(
        token.len() >= 8 && token.bytes().all(|byte| byte.is_ascii_graphic()),
        "the token must be at least 8 printable ASCII characters, without spaces"
    );
    Ok(token.to_owned())
}

/// The token that opens only the pools of one namespace. The chart works it out too, and Helm has no HMAC. The namespace
/// comes first, so that extending the hash cannot change it.
pub fn tenant_token(token: &str, namespace: &str) -> String {
    let proof = Sha256::digest(format!("podpick tenant {namespace} {token}"));
    format!("{TENANT_PREFIX}{namespace}:{}", hex::encode(proof))
}

/// 192 random bits, in hexadecimal.
pub fn new_secret() -> anyhow::Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("the system gives no random numbers: {error}"))?;
    Ok(hex::encode(bytes))
}

impl Access {
    /// Fails if one of the `listeners`, each with its flag, would be open to anyone, unless that `is_allowed`.
    pub fn new(
        token: Option<String>,
        listeners: [(SocketAddr, &str); 2],
        is_allowed: bool,
    ) -> anyhow::Result<Self> {
        for (address, flag) in listeners {
            ensure!(
                address.ip().is_loopback() || token.is_some() || is_allowed,
                "{flag} {address} would be open to the network. Set {TOKEN_VARIABLE} or --token-file, \
                 or pass --allow-unauthenticated if something else guards it"
            );
        }
        let secret = token.clone().map_or_else(new_secret, Ok)?;
        Ok(Self { token, secret, previous_tokens: Vec::new(), last_refusal: Mutex::default() })
    }

    pub fn allows(&self, headers: &HeaderMap) -> bool {
        self.token.is_none() || self.has_secret(headers)
    }

    pub fn has_secret(&self, headers: &HeaderMap) -> bool {
        presented(headers).any(|given| self.secrets().any(|secret| is_same(given, secret)))
    }

    /// `None` if the gateway may not come in. Without a token of our own, whatever guards the port vouches for a tenant.
    pub fn credential(&self, headers: &HeaderMap) -> Option<Credential> {
        for given in presented(headers) {
            let tenant = given.strip_prefix(TENANT_PREFIX).and_then(|rest| Some(rest.split_once(':')?.0));
            for secret in self.secrets() {
                let is_previous = *secret != self.secret;
                if is_same(given, secret) {
                    return Some(Credential { tenant: None, is_previous });
                }
                if tenant.is_some_and(|tenant| {
                    self.token.is_none() || is_same(given, &tenant_token(secret, tenant))
                }) {
                    return Some(Credential { tenant: tenant.map(str::to_owned), is_previous });
                }
            }
        }
        self.token.is_none().then(Credential::default)
    }

    fn secrets(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.secret).chain(&self.previous_tokens)
    }

    pub fn log_refusal(&self) {
        if self.warning().is_none() {
            *self.last_refusal.lock() = Some(Instant::now());
            tracing::warn!("{}", self.warning().unwrap_or_default());
        }
    }

    pub fn warning(&self) -> Option<String> {
        let is_recent = self.last_refusal.lock().is_some_and(|at| at.elapsed() < REFUSAL_SHOWN);
        is_recent.then(|| {
            format!("an Envoy was turned away: {TOKEN_VARIABLE} is missing or wrong in its environment")
        })
    }
}

fn presented(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let bearer = text(header::AUTHORIZATION.as_str()).and_then(|value| value.strip_prefix("Bearer "));
    text(TOKEN_HEADER).into_iter().chain(bearer).map(str::trim)
}

fn is_same(given: &str, expected: &str) -> bool {
    given.as_bytes().ct_eq(expected.as_bytes()).into()
}
