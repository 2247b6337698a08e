//! Pools, as a source describes them.

pub mod rewrite;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use podpick_wire::config::PoolConfig;
use podpick_wire::names::H2C;
use podpick_wire::state::{ClientKeys, Kind, Pool};
use sha2::{Digest, Sha256};

use podpick_common::document;
use podpick_common::reach::{FallbackTarget, Metrics, ServerKey, Tls};

/// All that a source knows.
#[derive(Clone, Default)]
pub struct Specs {
    pub pools: Vec<PoolSpec>,
    /// What it has not been able to list since it began, a short while ago.
    pub unlisted: Vec<Kind>,
    /// `None` if clients need no key.
    pub client_keys: Option<ClientKeys>,
}

/// Takes a source's specs, whenever one changes.
pub type Sink = Box<dyn Fn(Specs) + Send + Sync>;

/// A pool as a source describes it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolSpec {
    /// What gateways are told.
    pub pool: Pool,
    /// What the source found odd about it.
    pub warnings: Vec<String>,
    /// Why the routing that its owner has set cannot be used.
    pub routing_error: Option<String>,
    /// The version of the Kubernetes object that the pool came from.
    pub resource_version: Option<String>,
    /// The ports that its pods' containers declare, to help when they do not answer.
    pub declared_ports: BTreeSet<u16>,
    /// Where its pods' metrics are, as far as that differs from the flags.
    pub metrics: Metrics,
    /// For endpoints that have a metrics port of their own, by address.
    pub metrics_ports: BTreeMap<String, u16>,
    /// For endpoints that have an API key, by address.
    pub server_keys: BTreeMap<String, ServerKey>,
    /// `None` if its pods are reached without TLS.
    pub tls: Option<Tls>,
    /// The host of each endpoint as the user wrote it, by address, for certificates to be checked against.
    pub hosts: BTreeMap<String, String>,
    /// It is a Service that is a pool only by its annotation, which any tenant can set.
    pub is_annotated: bool,
    /// When its Kubernetes object was created, in seconds. Otherwise 0.
    pub created: i64,
    /// The names of the endpoints that are left out because they are our own Envoys.
    pub own_endpoints: Vec<String>,
    /// The pool may not have the token of `--metrics-token-file`.
    pub is_denied_token: bool,
    /// `None` unless it gets only the requests that other pools pass on to it.
    pub as_fallback: Option<FallbackTarget>,
}

impl PoolSpec {
    pub fn is_h2c(&self) -> bool {
        self.pool.app_protocol() == H2C
    }

    /// Takes the routing that the pool's owner has set, as YAML or JSON. Bad settings are that pool's problem alone.
    pub fn set_routing(&mut self, text: &str) {
        match checked_routing(text) {
            Ok(json) => self.pool.routing = json,
            Err(error) => self.routing_error = Some(format!("its routing cannot be used: {error:#}")),
        }
    }
}

fn checked_routing(text: &str) -> anyhow::Result<String> {
    let Some(settings) = document::parse::<Option<PoolConfig>>(text)? else { return Ok(String::new()) };
    // These must agree with the gateway's routes, or reach beyond the pool.
    ensure!(
        settings.max_endpoints.is_none() && settings.parsers.is_none() && settings.clusters.is_empty(),
        "maxEndpoints, parsers and clusters can be set only in plugin_config"
    );
    ensure!(
        settings.fallback.is_none(),
        "a fallback is named beside `routing` in a pools file, or in plugin_config"
    );
    Ok(serde_json::to_string(&settings)?)
}

/// The name of the Service that Istio makes for a pool. It fits 63 characters.
pub fn istio_service(pool: &str) -> String {
    let hash = format!("{:x}", Sha256::digest(pool));
    format!("{pool:.51}-ip-{hash:.8}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn istios_service_has_the_start_of_the_name_and_of_its_hash() {
        assert_eq!(istio_service("pool-a"), "pool-a-ip-8934303d");
        assert_eq!(istio_service(&"a".repeat(80)).len(), 63);
    }
}
