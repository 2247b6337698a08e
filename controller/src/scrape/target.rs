//! Everything that decides how an endpoint is scraped.

use std::net::{Ipv4Addr, SocketAddr};

use podpick_core::eligibility::ROLE_LABEL;
use podpick_wire::state::Endpoint;

use super::client::Client;
use super::engines::Hints;
use super::settings::Metrics;
use crate::hub::PoolSpec;

const ENGINE_LABELS: [&str; 2] = ["llm-d.ai/engine-type", "inference.networking.k8s.io/engine-type"];

/// If any of this changes, the endpoint's probe starts anew.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Target {
    /// Where requests go.
    pub address: SocketAddr,
    metrics_address: SocketAddr,
    h2c: bool,
    pub metrics: Metrics,
    pub hints: Hints,
    instance: u64,
}

impl Target {
    pub fn of(spec: &PoolSpec, endpoint: &Endpoint, defaults: &Metrics) -> Self {
        let metrics = spec.metrics.clone().or(defaults.clone());
        // No address is published that does not parse.
        let address: SocketAddr = endpoint.address.parse().unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let port = spec.metrics_ports.get(&endpoint.address).copied().or(metrics.port);
        let hints = Hints {
            engine: ENGINE_LABELS.iter().find_map(|label| endpoint.labels.get(*label)).cloned(),
            only_decodes: endpoint.labels.get(ROLE_LABEL).is_some_and(|role| role == "decode"),
        };
        Self {
            address,
            metrics_address: SocketAddr::new(address.ip(), port.unwrap_or(address.port())),
            h2c: spec.is_h2c(),
            metrics,
            hints,
            instance: endpoint.instance,
        }
    }

    pub fn has_metrics_port(&self) -> bool {
        self.metrics_address != self.address
    }

    pub fn metrics_client(&self) -> Client {
        Client::new(self.metrics_address, self.metrics.clone(), self.h2c)
    }

    /// A token that is meant for another port stays away from this one.
    pub fn serving_client(&self) -> Client {
        let settings = if self.has_metrics_port() { Metrics::default() } else { self.metrics.clone() };
        Client::new(self.address, settings, self.h2c)
    }
}
