//! The `/status` document. `/readyz`, `/metrics` and the commands are all views of it.

use std::net::SocketAddr;

use podpick_wire::state::{Endpoint, Scrape};
use serde::{Deserialize, Serialize};

use super::readiness::mismatches;
use crate::gateways::{Gateway, Gateways};
use crate::hub::{Hub, PoolSpec};
use crate::scrape::Readings;

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// `None` until the source has been read.
    pub version: Option<String>,
    pub pools: Vec<PoolStatus>,
    pub gateways: Vec<GatewayStatus>,
    pub envoys: Vec<EnvoyStatus>,
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
    pub scrape_interval_ms: u64,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolStatus {
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    pub app_protocol: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_version: Option<String>,
    pub models: Vec<String>,
    /// The endpoints that the source counts as ready, whether they answer or not.
    pub ready: usize,
    pub endpoints: Vec<EndpointStatus>,
    /// Why it is not healthy.
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

impl PoolStatus {
    pub fn id(&self) -> String {
        if self.namespace.is_empty() {
            self.name.clone()
        } else {
            format!("{}/{}", self.namespace, self.name)
        }
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointStatus {
    pub address: String,
    pub name: String,
    pub in_flight: u64,
    pub served: u64,
    pub failed: u64,
    pub fallbacks: u64,
    /// Some gateway has it last in its lists.
    pub failing: bool,
    /// It does not answer scrapes.
    pub silent: bool,
    /// `None` without a fresh scrape.
    pub load: Option<LoadStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scrape_error: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LoadStatus {
    pub engine: String,
    pub waiting: u32,
    pub running: u32,
    pub kv_usage: f32,
    pub capacity_tokens: u64,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GatewayStatus {
    pub id: String,
    pub version: Option<String>,
    pub current: bool,
    pub connected: bool,
    /// Newest last.
    pub history: Vec<Held>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejected: Option<Rejected>,
}

#[derive(Deserialize, Serialize)]
pub struct Held {
    pub version: String,
    pub at: String,
}

#[derive(Deserialize, Serialize)]
pub struct Rejected {
    pub version: String,
    pub reason: String,
}

/// A child of `podpick run`.
#[derive(Clone, Deserialize, Serialize)]
pub struct EnvoyStatus {
    pub listen: SocketAddr,
    /// The start of its gateway's id.
    pub node: String,
    pub pid: Option<u32>,
    /// Envoy's own admin port.
    pub admin: Option<SocketAddr>,
    pub listening: bool,
}

pub fn collect(hub: &Hub, envoys: Vec<EnvoyStatus>) -> Status {
    let published = hub.published();
    let version = published.as_ref().map(|published| published.version());
    let specs = published.iter().flat_map(|published| &published.specs);
    let (errors, warnings) = (hub.problems(), hub.warnings());
    let (gateways, readings) = (hub.gateways(), hub.readings());
    Status {
        version: version.map(|version| version.to_string()),
        pools: specs.map(|spec| pool(spec, &gateways, &readings)).collect(),
        gateways: gateways.present().map(|(id, held)| gateway(id, held, version)).collect(),
        envoys,
        errors,
        warnings,
        scrape_interval_ms: readings.interval.as_millis() as u64,
    }
}

fn pool(spec: &PoolSpec, gateways: &Gateways, readings: &Readings) -> PoolStatus {
    let id = spec.pool.id();
    let endpoints: Vec<_> =
        spec.pool.endpoints.iter().map(|member| endpoint(&id, member, gateways, readings)).collect();
    let mut warnings = spec.warnings.clone();
    warnings.extend(readings.pool_warning(spec));
    PoolStatus {
        name: spec.pool.name.clone(),
        namespace: spec.pool.namespace.clone(),
        app_protocol: spec.app_protocol().to_owned(),
        resource_version: spec.resource_version.clone(),
        errors: mismatches(spec, gateways),
        models: spec.pool.models.clone(),
        ready: endpoints.len(),
        endpoints,
        warnings,
    }
}

fn endpoint(pool_id: &str, endpoint: &Endpoint, gateways: &Gateways, readings: &Readings) -> EndpointStatus {
    let key = (pool_id.to_owned(), endpoint.address.clone());
    let (traffic, reading) = (gateways.traffic(&key), readings.get(&key));
    let load = reading.load;
    EndpointStatus {
        address: key.1,
        name: endpoint.name.clone(),
        in_flight: traffic.in_flight,
        served: traffic.counters.served,
        failed: traffic.counters.failed,
        fallbacks: traffic.counters.fallbacks,
        failing: traffic.failing,
        silent: load.scrape() == Scrape::Silent,
        load: (load.scrape() == Scrape::Fresh).then(|| LoadStatus {
            engine: reading.engine.unwrap_or_default(),
            waiting: load.waiting,
            running: load.running,
            kv_usage: load.kv_usage,
            capacity_tokens: load.capacity_tokens,
        }),
        scrape_error: reading.problem,
    }
}

pub(super) fn gateway(id: &str, gateway: &Gateway, current: Option<u64>) -> GatewayStatus {
    let held = |&(version, at): &(u64, _)| Held {
        version: version.to_string(),
        at: humantime::format_rfc3339_millis(at).to_string(),
    };
    GatewayStatus {
        id: id.to_owned(),
        version: gateway.version().map(|version| version.to_string()),
        current: current.is_some() && gateway.version() == current,
        connected: gateway.is_connected(),
        history: gateway.history.iter().map(held).collect(),
        rejected: gateway
            .rejection
            .as_ref()
            .map(|ack| Rejected { version: ack.version.to_string(), reason: ack.rejection.clone() }),
    }
}
