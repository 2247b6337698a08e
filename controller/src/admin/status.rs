//! The `/status` document. `/readyz`, `/metrics` and the commands are all views of it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use podpick_wire::counters::{Count, Counters};
use podpick_wire::state::{Absence, Endpoint, Scrape};
use podpick_wire::stream::{Condition, Subject};
use serde::{Deserialize, Serialize};

use super::advice;
use super::readiness::mismatches;
use crate::gateways::{Gateway, Gateways, Traffic};
use crate::hub::{Hub, PoolSpec, Published, Role};
use crate::scrape::{Reading, Readings};

/// With round robin among two pods, half of all requests are served by the other.
const IGNORED_SHARE: f64 = 0.3;

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// `None` until the source has been read.
    pub version: Option<String>,
    /// This replica holds the Lease, or there is none.
    pub leader: bool,
    pub pools: Vec<PoolStatus>,
    pub gateways: Vec<GatewayStatus>,
    pub envoys: Vec<EnvoyStatus>,
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
    pub scrape_interval_ms: u64,
    /// The time since the pools last changed.
    pub state_age_ms: u64,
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
    /// Those of them that are neither absent nor failing.
    pub usable: usize,
    pub endpoints: Vec<EndpointStatus>,
    /// The requests that wait in gateways.
    pub queued: u64,
    /// Some gateway finds every pod full.
    pub saturated: bool,
    /// Envoy does not follow the lists.
    pub picks_ignored: bool,
    /// Requests that podpick refused, by `error.code`.
    pub refused: BTreeMap<String, u64>,
    /// It includes pods that have left.
    pub totals: Totals,
    pub by_model: BTreeMap<String, Totals>,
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
    #[serde(flatten)]
    pub totals: Totals,
    pub state: EndpointState,
    /// Why its state is not `ok`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Some gateway has it last in its lists, for some models or for all.
    pub failing: bool,
    /// It gets no new conversations.
    pub cordoned: bool,
    /// It does not answer scrapes.
    pub silent: bool,
    /// What it says that it serves. Empty if it has not said.
    pub models: Vec<String>,
    pub adapters: Vec<String>,
    /// `None` until it has been learned.
    pub prefill_tokens_per_second: Option<f32>,
    /// For one request. `None` until it has been learned.
    pub output_tokens_per_second: Option<f32>,
    /// The time between readings of its metrics page.
    pub scrape_interval_ms: u64,
    /// `None` without a fresh scrape.
    pub load: Option<LoadStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scrape_error: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum EndpointState {
    #[default]
    Ok,
    /// It has failed since it last delivered, but not so that it stands out.
    Doubted,
    Full,
    /// It turns down some models that its peers accept.
    Refusing,
    Failing,
    Silent,
    Loading,
    Asleep,
}

impl EndpointState {
    pub fn is_usable(self) -> bool {
        matches!(self, Self::Ok | Self::Doubted | Self::Full | Self::Refusing)
    }
}

impl std::fmt::Display for EndpointState {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The fields are those of [`Count`].
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Totals {
    pub served: u64,
    pub failed: u64,
    pub fallbacks: u64,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
    pub cached_tokens: u64,
    pub estimated_prompt_tokens: u64,
    pub estimated_output_tokens: u64,
    pub predicted_cached_tokens: u64,
    pub prefills: u64,
    /// `None` before the first.
    pub mean_first_token_ms: Option<f64>,
    /// All of them, for `/metrics`.
    #[serde(skip)]
    pub counters: Counters,
}

impl From<Counters> for Totals {
    fn from(counters: Counters) -> Self {
        let timed = counters.first_tokens.iter().fold(0, |sum: u64, &count| sum.saturating_add(count));
        Self {
            served: counters.get(Count::Served),
            failed: counters.get(Count::Failed),
            fallbacks: counters.get(Count::Fallbacks),
            prompt_tokens: counters.get(Count::PromptTokens),
            output_tokens: counters.get(Count::OutputTokens),
            cached_tokens: counters.get(Count::CachedTokens),
            estimated_prompt_tokens: counters.get(Count::EstimatedPromptTokens),
            estimated_output_tokens: counters.get(Count::EstimatedOutputTokens),
            predicted_cached_tokens: counters.get(Count::PredictedCachedTokens),
            prefills: counters.get(Count::Prefills),
            mean_first_token_ms: counters
                .get(Count::FirstTokenMicros)
                .checked_div(timed)
                .map(|micros| micros as f64 / 1e3),
            counters,
        }
    }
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
    /// For how long it has been behind.
    pub lag_ms: u64,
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
    #[serde(default)]
    pub draining: bool,
}

pub fn collect(hub: &Hub, envoys: Vec<EnvoyStatus>) -> Status {
    let published = hub.published();
    let version = published.as_ref().map(|published| published.version());

    let (errors, mut warnings, clusters) = (hub.problems(), hub.warnings(), hub.acks.clusters());
    let (gateways, readings) = (hub.gateways(), hub.readings());
    let mut configs: Vec<_> = gateways.configs().collect();
    configs.dedup();
    let mut pools = Vec::new();
    if let Some(Published { specs, directory, .. }) = published.as_deref() {
        warnings.extend(advice::on_gateways(directory, &configs));
        for spec in specs {
            let mut status = pool(spec, &gateways, &readings);
            status.warnings.extend(advice::on_pool(directory, &spec.pool, &configs, &clusters));
            pools.push(status);
        }
    }
    Status {
        version: version.map(|version| version.to_string()),
        leader: hub.role() == Role::Leader,
        pools,
        gateways: gateways.present().map(|(id, held)| gateway(id, held, version)).collect(),
        envoys,
        errors,
        warnings,
        scrape_interval_ms: readings.interval.as_millis() as u64,
        state_age_ms: published.as_ref().map_or(0, |published| published.since.elapsed().as_millis() as u64),
    }
}

fn pool(spec: &PoolSpec, gateways: &Gateways, readings: &Readings) -> PoolStatus {
    let id = spec.pool.id();
    let endpoints: Vec<_> =
        spec.pool.endpoints.iter().map(|member| endpoint(&id, member, gateways, readings)).collect();
    let mut warnings = spec.warnings.clone();
    warnings.extend(readings.pool_warning(spec));
    warnings.extend(endpoint_warnings(&endpoints));
    let (traffic, unexpected) =
        (gateways.traffic(&(id.clone(), None)), gateways.totals.unexpected_share(&id));
    warnings.extend((unexpected > IGNORED_SHARE).then(|| format!(
"picks are being ignored: {:.0}% of recent requests went to another pod than was picked. Most likely the \
             cluster has no override_host policy that reads x-gateway-destination-endpoint (under Istio: the \
             header_to_metadata patch is missing), or Envoy does not know these pods' addresses", unexpected * 100.0)));
    let refusals = [
        ("no_endpoints", Count::RefusedNoEndpoints),
        ("saturated", Count::RefusedSaturated),
        ("queue_full", Count::RefusedQueueFull),
        ("queue_timeout", Count::RefusedExpired),
    ];
    PoolStatus {
        queued: traffic.in_flight,
        saturated: traffic.failing,
        picks_ignored: unexpected > IGNORED_SHARE,
        refused: refusals.map(|(code, count)| (code.to_owned(), traffic.counters.get(count))).into(),
        totals: traffic.counters.into(),
        by_model: gateways
            .totals
            .models(&id)
            .map(|(model, counters)| (model.to_owned(), counters.clone().into()))
            .collect(),
        name: spec.pool.name.clone(),
        namespace: spec.pool.namespace.clone(),
        app_protocol: spec.app_protocol().to_owned(),
        resource_version: spec.resource_version.clone(),
        errors: mismatches(spec, gateways),
        models: spec.pool.models.clone(),
        ready: endpoints.len(),
        usable: endpoints.iter().filter(|endpoint| endpoint.state.is_usable()).count(),
        endpoints,
        warnings,
    }
}

fn endpoint(pool_id: &str, endpoint: &Endpoint, gateways: &Gateways, readings: &Readings) -> EndpointStatus {
    let traffic = gateways.traffic(&(pool_id.to_owned(), Some(Subject::Endpoint(endpoint.address.clone()))));
    let reading = readings.get(pool_id, &endpoint.address);
    let (state, reason) = state_of(&reading, &traffic);
    let (load, condition) = (reading.load, traffic.condition);
    let (list, learned) = (reading.models.unwrap_or_default(), |speed: f32| (speed > 0.0).then_some(speed));
    EndpointStatus {
        state,
        reason,
        models: list.models.iter().cloned().collect(),
        adapters: list.adapters.iter().cloned().collect(),
        prefill_tokens_per_second: learned(condition.prefill_tokens_per_second),
        output_tokens_per_second: learned(condition.output_tokens_per_second),
        scrape_interval_ms: reading.pause.as_millis() as u64,
        address: endpoint.address.clone(),
        name: endpoint.name.clone(),
        in_flight: traffic.in_flight,
        totals: traffic.counters.into(),
        failing: traffic.failing || !condition.refused_models.is_empty(),
        cordoned: endpoint.cordoned,
        silent: state == EndpointState::Silent,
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

fn state_of(reading: &Reading, traffic: &Traffic) -> (EndpointState, Option<String>) {
    let Condition { failures, last_failure, refused_models, full, .. } = &traffic.condition;
    let (state, reason) = match (reading.load.scrape(), reading.load.absence()) {
        (Scrape::Silent, Absence::NoAnswer) => (EndpointState::Silent, reading.problem.clone()),
        (Scrape::Silent, Absence::NotReady) => (EndpointState::Loading, reading.problem.clone()),
        (Scrape::Silent, Absence::Asleep) => (EndpointState::Asleep, None),
        _ if traffic.failing => (EndpointState::Failing, Some(last_failure.clone())),
        _ if !refused_models.is_empty() => {
            (EndpointState::Refusing, Some(format!("{last_failure} for {}", refused_models.join(", "))))
        }
        _ if *full => (EndpointState::Full, Some("it turned a request away".to_owned())),
        _ if *failures > 0 => (EndpointState::Doubted, Some(last_failure.clone())),
        _ => (EndpointState::Ok, None),
    };
    (state, reason.filter(|reason| !reason.is_empty()))
}

/// What is wrong with a pool's endpoints taken together.
fn endpoint_warnings(endpoints: &[EndpointStatus]) -> Vec<String> {
    let mut warnings = Vec::new();
    let usable: Vec<_> = endpoints.iter().filter(|endpoint| endpoint.state.is_usable()).collect();
    if usable.is_empty() && !endpoints.is_empty() {
        warnings.push(format!("none of its {} endpoints is usable", endpoints.len()));
    } else if let Some(first) = usable.first()
        && usable.iter().all(|endpoint| endpoint.state == EndpointState::Doubted)
    {
        let example = first.reason.as_deref().unwrap_or_default();
        warnings
            .push(format!("the latest request to each endpoint has failed ({} {example})", first.address));
    }
    let models: BTreeSet<_> = endpoints.iter().filter_map(|endpoint| endpoint.models.first()).collect();
    if let [first, second, ..] = Vec::from_iter(models)[..] {
        warnings.push(format!(
            "its endpoints serve different models, such as {first} and {second}. Requests go to those that \
             serve theirs, but they share one queue: give each model a pool of its own"
        ));
    }
    warnings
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
        lag_ms: gateway.behind_since.map_or(0, |since| since.elapsed().as_millis() as u64),
        history: gateway.history.iter().map(held).collect(),
        rejected: gateway
            .rejection
            .as_ref()
            .map(|ack| Rejected { version: ack.version.to_string(), reason: ack.rejection.clone() }),
    }
}
