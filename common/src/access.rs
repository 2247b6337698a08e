//! The token that guards the state stream, xDS and the admin routes.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use http::{HeaderMap, header};
use parking_lot::Mutex;
use podpick_wire::names::{TOKEN_HEADER, TOKEN_VARIABLE};
use subtle::ConstantTimeEq;

use crate::document;

/// A refusal shows in status for this long, and is logged no more often.
const REFUSAL_SHOWN: Duration = Duration::from_secs(30);

pub struct Access {
    pub token: Option<String>,
    /// The token, or else one that only the Envoys of `run` are told. It guards what other users of the machine must not
    /// read, such as the servers' keys.
    pub secret: String,
    last_refusal: Mutex<Option<Instant>>,
}

/// The token in `file`, or else the one in the environment.
pub fn read_token(file: Option<&Path>) -> anyhow::Result<Option<String>> {
    let from_environment = || std::env::var(TOKEN_VARIABLE).ok().filter(|text| !text.trim().is_empty());
    let text = file.map(document::read).transpose()?.or_else(from_environment);
    let token = text.map(|text| text.trim().to_owned());
    // For a variable that is not set, Envoy sends `-`.
    let is_fit = |token: &String| token.len() >= 8 && token.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(
        token.as_ref().is_none_or(is_fit),
        "the token must be at least 8 printable ASCII characters, without spaces"
    );
    Ok(token)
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
        Ok(Self { token, secret, last_refusal: Mutex::default() })
    }

    pub fn allows(&self, headers: &HeaderMap) -> bool {
        self.token.is_none() || self.has_secret(headers)
    }

    pub fn has_secret(&self, headers: &HeaderMap) -> bool {
        let bearer =
            headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        let own = headers.get(TOKEN_HEADER).map(|value| value.as_bytes());
        bearer.into_iter().chain(own).any(|given| given.trim_ascii().ct_eq(self.secret.as_bytes()).into())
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
