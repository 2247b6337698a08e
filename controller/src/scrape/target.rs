//! Everything that decides how an endpoint is scraped.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use podpick_core::eligibility::ROLE_LABEL;
use podpick_engines::Hints;
use podpick_wire::state::Endpoint;

use super::Options;
use super::client::Client;
use super::origin::Origin;
use crate::model::PoolSpec;
use podpick_common::reach::Metrics;

const ENGINE_LABELS: [&str; 2] = ["llm-d.ai/engine-type", "inference.networking.k8s.io/engine-type"];

/// If any of this changes, the endpoint's probe starts anew.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Target {
    /// Where requests go.
    pub address: SocketAddr,
    metrics_address: SocketAddr,
    authority: Option<String>,
    base_path: String,
    h2c: bool,
    /// For the serving port, where that is not the metrics port.
    serving: Metrics,
    pub metrics: Metrics,
    pub hints: Hints,
    instance: u64,
    /// Scrapes must fail when requests do, so they take up a new key even while the old one works.
    server_key: Option<String>,
    mesh_certificates: Option<PathBuf>,
}

impl Target {
    pub fn of(spec: &PoolSpec, endpoint: &Endpoint, options: &Options) -> Self {
        let mut metrics = spec.metrics.clone().or(options.metrics.clone());
        if spec.is_denied_token {
            metrics.token_file = None;
        }
        // No address is published that does not parse.
        let address: SocketAddr = endpoint.address.parse().unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let port = spec.metrics_ports.get(&endpoint.address).copied().or(metrics.port);
        let mut serving = spec.tls.clone().map_or_else(Metrics::default, |tls| Metrics {
            tls: Some(true),
            ca_file: tls.ca_file,
            server_name: tls.server_name.or_else(|| spec.hosts.get(&endpoint.address).cloned()),
            insecure_skip_verify: Some(tls.insecure_skip_verify),
            ..Metrics::default()
        });
        serving.token_file = spec.server_keys.get(&endpoint.address).map(|key| key.file.clone());
        if port.is_none_or(|port| port == address.port()) {
            // The server's own key goes before `--metrics-token-file`, which is for all servers.
            metrics.token_file =
                spec.metrics.token_file.clone().or(serving.token_file.clone()).or(metrics.token_file);
            metrics = metrics.or(serving.clone());
        }
        let hints = Hints {
            engine: ENGINE_LABELS.iter().find_map(|label| endpoint.labels.get(*label)).cloned(),
            only_decodes: endpoint.labels.get(ROLE_LABEL).is_some_and(|role| role == "decode"),
        };
        Self {
            address,
            metrics_address: SocketAddr::new(address.ip(), port.unwrap_or(address.port())),
            authority: Some(endpoint.authority.clone()).filter(|name| !name.is_empty()),
            base_path: spec.pool.base_path.clone(),
            h2c: spec.is_h2c(),
            serving,
            metrics,
            hints,
            instance: endpoint.instance,
            server_key: spec.server_keys.get(&endpoint.address).map(|key| key.text.clone()),
            mesh_certificates: options.mesh_certificates.clone(),
        }
    }

    pub fn has_metrics_port(&self) -> bool {
        self.metrics_address != self.address
    }

    /// Whether the user has said where the metrics are, so that no other path is tried.
    pub fn has_own_metrics_place(&self) -> bool {
        self.metrics.path.is_some() || self.has_metrics_port()
    }

    pub fn metrics_client(&self) -> Client {
        let origin = Origin {
            address: self.metrics_address,
            authority: self.authority.clone().filter(|_| !self.has_metrics_port()),
            base_path: if self.has_own_metrics_place() { String::new() } else { self.base_path.clone() },
        };
        Client::new(origin, self.metrics.clone(), self.h2c, self.mesh_certificates.clone())
    }

    /// A token that is meant for another port stays away from this one.
    pub fn serving_client(&self) -> Client {
        let settings = if self.has_metrics_port() { self.serving.clone() } else { self.metrics.clone() };
        let origin = Origin {
            address: self.address,
            authority: self.authority.clone(),
            base_path: self.base_path.clone(),
        };
        Client::new(origin, settings, self.h2c, self.mesh_certificates.clone())
    }
}
