//! Makes the status document from what the controller's parts know.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use podpick_wire::counters::Count;
use podpick_wire::report::{Condition, Subject, WHOLE_GATEWAY};
use podpick_wire::state::{Absence, Endpoint, Scrape};
use tokio::sync::watch;

use super::document::{
    EndpointState, EndpointStatus, EnvoyStatus, GatewayStatus, Held, LoadStatus, MissingGateway, PoolStatus,
    Rejected, SessionsStatus, Status,
};
use super::{advice, saturation};
use crate::access::Access;
use crate::diagnostics::Diagnostics;
use crate::leader::{Leadership, Role};
use crate::model::{PoolSpec, Published, States};
use crate::scrape::{Reading, Readings};
use crate::sync::{Gateway, Gateways, SharedGateways, Traffic};
use crate::xds::Acks;

/// Above this share of requests at unexpected pods, Envoy is taken to ignore the lists. Round robin among two pods
/// gives a half.
const IGNORED_SHARE: f64 = 0.3;
/// Whole blocks and counting by bytes never explain this few of the predicted cache hits.
const DOUBTFUL_SHARE: f64 = 0.5;
const GATEWAY_REFUSALS: [(&str, Count); 3] = [
    ("path_not_allowed", Count::RefusedPath),
    ("body_budget_exhausted", Count::RefusedBodyBudget),
    ("loop_detected", Count::RefusedLoop),
];

/// What status is read from. Nothing here is changed through it.
pub struct Inputs {
    pub states: States,
    pub readings: watch::Receiver<Readings>,
    pub gateways: SharedGateways,
    pub acks: Acks,
    pub leadership: Leadership,
    pub diagnostics: Diagnostics,
    pub access: Arc<Access>,
    pub envoys: watch::Receiver<Vec<EnvoyStatus>>,
    pub missing_gateways: watch::Receiver<Vec<MissingGateway>>,
}

pub fn collect(inputs: &Inputs) -> Status {
    let published = inputs.states.current();
    let version = published.as_ref().map(|published| published.version());
    let readings = inputs.readings.borrow().clone();
    let clusters = inputs.acks.clusters();
    let mut status = Status {
        version: version.map(|version| version.to_string()),
        leader: inputs.leadership.role() == Role::Leader,
        missing_gateways: inputs.missing_gateways.borrow().clone(),
        envoys: inputs.envoys.borrow().clone(),
        errors: inputs.diagnostics.errors().into_iter().chain(inputs.acks.rejections()).collect(),
        warnings: inputs.diagnostics.warnings(),
        scrape_interval_ms: readings.interval.as_millis() as u64,
        state_age_ms: published.as_ref().map_or(0, |published| published.since.elapsed().as_millis() as u64),
        ..Status::default()
    };
    inputs.gateways.with(|gateways| {
        status.gateways = gateways.present().map(|(id, held)| gateway(id, held, version)).collect();
        for (id, gateway) in gateways.present() {
            status.warnings.extend(gateway.warnings.iter().map(|warning| format!("{id}: {warning}")));
        }
        let counters = gateways.traffic(&(WHOLE_GATEWAY.to_owned(), Subject::Pool)).counters;
        status.refused = GATEWAY_REFUSALS.map(|(code, count)| (code.to_owned(), counters.get(count))).into();
        let Some(Published { specs, directory, .. }) = published.as_deref() else { return };
        let mut configs: Vec<_> = gateways.configs().collect();
        configs.dedup();
        status.warnings.extend(advice::on_gateways(directory, &configs));
        for spec in specs {
            let mut pool = pool(spec, gateways, &readings);
            pool.warnings.extend(advice::on_pool(directory, &spec.pool, &configs, &clusters));
            pool.saturation =
                saturation::by_stage(directory, &spec.pool, &pool.endpoints, configs.first().copied());
            status.pools.push(pool);
        }
    });
    for MissingGateway { namespace, gateway, pod, cause } in &status.missing_gateways {
        status.warnings.push(format!("the pod {pod} of the Gateway {namespace}/{gateway} {cause}"));
    }
    status.warnings.extend(inputs.access.warning());
    status
}

fn pool(spec: &PoolSpec, gateways: &Gateways, readings: &Readings) -> PoolStatus {
    let id = spec.pool.id();
    let endpoints: Vec<_> =
        spec.pool.endpoints.iter().map(|member| endpoint(&id, member, gateways, readings)).collect();
    let mut warnings = spec.warnings.clone();
    warnings.extend(readings.pool_warning(spec));
    warnings.extend(endpoint_warnings(&endpoints));
    let (traffic, unexpected) =
        (gateways.traffic(&(id.clone(), Subject::Pool)), gateways.totals.unexpected_share(&id));
    if unexpected > IGNORED_SHARE {
        warnings.push(format!(
            "picks are being ignored: {:.0}% of recent requests went to another pod than was picked. Most likely the \
             cluster has no override_host policy that reads x-gateway-destination-endpoint (under Istio: the \
             header_to_metadata patch is missing), or Envoy knows these pods by other addresses, as it does in \
             Istio's ambient mode",
            unexpected * 100.0
        ));
    }
    let sessions = traffic.sessions;
    if sessions.thrashing {
        warnings.push(format!(
            "its {} live sessions need {} tokens of cache and its pods have {}, so the sessions evict each other. \
             Add pods, or set flowControl.sessions to make new sessions wait",
            sessions.live, sessions.live_tokens, sessions.capacity_tokens
        ));
    } else if let Some(share) =
        gateways.totals.share_of_predicted_hits(&id).filter(|&share| share < DOUBTFUL_SHARE)
    {
        warnings.push(format!(
            "the pods report only {:.0}% of the cache hits that podpick predicts. Most likely promptOrder does not \
             match the model's chat template, or other traffic shares these pods' caches",
            share * 100.0
        ));
    }
    let refusals = [
        ("no_endpoints", Count::RefusedNoEndpoints),
        ("saturated", Count::RefusedSaturated),
        ("queue_full", Count::RefusedQueueFull),
        ("queue_timeout", Count::RefusedExpired),
    ];
    PoolStatus {
        queued: traffic.queued,
        saturated: traffic.saturated,
        saturation: BTreeMap::new(),
        sessions: SessionsStatus {
            live: sessions.live,
            waiting: sessions.waiting,
            displaced: sessions.displaced,
            needed_tokens: sessions.live_tokens.saturating_add(sessions.waiting_tokens),
            capacity_tokens: sessions.capacity_tokens,
        },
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
        errors: advice::mismatches(spec, gateways),
        models: spec.pool.models.clone(),
        ready: endpoints.len(),
        usable: endpoints.iter().filter(|endpoint| endpoint.state.is_usable()).count(),
        endpoints,
        warnings,
    }
}

fn endpoint(pool_id: &str, endpoint: &Endpoint, gateways: &Gateways, readings: &Readings) -> EndpointStatus {
    let traffic = gateways.traffic(&(pool_id.to_owned(), Subject::Endpoint(endpoint.address.clone())));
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
            offload_tokens: load.offload_tokens,
            ranks: load.ranks.len().max(1),
        }),
        scrape_error: reading.problem,
        flows: traffic.flows,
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

pub fn gateway(id: &str, gateway: &Gateway, current: Option<u64>) -> GatewayStatus {
    let held = |&(version, at): &(u64, _)| Held {
        version: version.to_string(),
        at: humantime::format_rfc3339_millis(at).to_string(),
    };
    GatewayStatus {
        id: id.to_owned(),
        version: gateway.version().map(|version| version.to_string()),
        current: current.is_some() && gateway.version() == current,
        connected: gateway.is_connected(),
        module: gateway.module.clone(),
        lag_ms: gateway.behind_since.map_or(0, |since| since.elapsed().as_millis() as u64),
        history: gateway.history.iter().map(held).collect(),
        rejected: gateway
            .rejection
            .as_ref()
            .map(|ack| Rejected { version: ack.version.to_string(), reason: ack.rejection.clone() }),
    }
}
