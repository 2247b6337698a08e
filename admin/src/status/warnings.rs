//! What scrapes and traffic show to be wrong with a pool.

use std::collections::BTreeSet;
use std::sync::Arc;

use podpick_common::text::one_line;
use podpick_controller::model::PoolSpec;
use podpick_controller::publish::Published;
use podpick_controller::scrape::{HUNG_UP, Probe};
use podpick_controller::stream::Gateways;
use podpick_wire::report::SessionLevels;
use tokio::time::Instant;

use super::document::{EndpointState, EndpointStatus};

/// Above this share of requests at unexpected pods, Envoy is taken to ignore the lists. Round robin among two pods
/// gives a half.
pub const IGNORED_SHARE: f64 = 0.3;
/// Whole blocks and counting by bytes never explain this few of the predicted cache hits.
const DOUBTFUL_SHARE: f64 = 0.5;

pub const NO_GATE: &str = "its requests pass no gate, so a pod that fails before the first token fails the client. Envoy's \
    router needs podpick.gate in its upstream_http_filters, with the same module as the filter, and the pool's cluster \
    must have no http_filters of its own. `podpick render` writes that";

/// Logs [`on_scrapes`] for each pool that is not in `warned` yet, and keeps that set current.
pub fn log_new(published: &Published, warned: &mut BTreeSet<String>) {
    let before = std::mem::take(warned);
    for (spec, probes) in published.specs.iter().zip(&published.probes) {
        let (id, Some(warning)) = (spec.pool.id(), on_scrapes(spec, probes)) else { continue };
        if !before.contains(&id) {
            tracing::warn!("pool {id}: {}", one_line(&warning));
        }
        warned.insert(id);
    }
}

/// What to tell an operator when no endpoint of a pool has metrics.
pub fn on_scrapes(spec: &PoolSpec, probes: &[Arc<Probe>]) -> Option<String> {
    let problems: Vec<_> =
        probes.iter().map(|probe| probe.seen().problem(Instant::now())).collect::<Option<_>>()?;
    let (pod, problem) = (&spec.pool.endpoints.first()?.address, problems.first()?);
    let mut warning =
        format!("no endpoint has metrics, so routing goes by the gateways' own counts ({pod}: {problem})");
    if problems.iter().all(|problem| problem.ends_with(HUNG_UP)) {
        warning += ". Pods do that under a mesh's STRICT mutual TLS: install the chart with auth.mode=mesh, or \
                    pass --mesh-certificates. If they serve TLS themselves, pass --metrics-tls";
    } else if probes.iter().all(|probe| !probe.seen().ever_answered) {
        warning += ". None has ever answered: do the pods listen on another port?";
        if !spec.declared_ports.is_empty() {
            warning += &format!(" Their containers declare {:?}", Vec::from_iter(&spec.declared_ports));
        }
    } else if let Some(listed) = spec.pool.endpoints.first().filter(|pod| !pod.authority.is_empty())
        && probes.iter().all(|probe| probe.seen().models.is_none())
    {
        let url = format!(
            "{}://{}{}",
            if spec.tls.is_some() { "https" } else { "http" },
            listed.authority,
            spec.pool.base_path
        );
        warning += &format!(". Nor could {url}/v1/models be read, so check that URL and the API key");
    }
    Some(warning)
}

/// What is wrong with a pool's endpoints taken together.
pub fn on_endpoints(endpoints: &[EndpointStatus]) -> Vec<String> {
    let mut warnings = Vec::new();
    let usable: Vec<_> = endpoints.iter().filter(|endpoint| endpoint.state.is_usable()).collect();
    if usable.is_empty() && !endpoints.is_empty() {
        warnings.push(format!("none of its {} endpoints is usable", endpoints.len()));
    } else if let Some(first) = usable.first()
        && usable.iter().all(|endpoint| endpoint.state == EndpointState::Doubted)
    {
        let example = first.reason.as_deref().unwrap_or_default();
        warnings
            .push(format!("every endpoint is resting after a failed request ({} {example})", first.address));
    }
    let models: BTreeSet<_> =
        endpoints.iter().filter(|pod| !pod.loads_on_demand).filter_map(|pod| pod.models.first()).collect();
    if let [first, second, ..] = Vec::from_iter(models)[..] {
        warnings.push(format!(
            "its endpoints serve different models, such as {first} and {second}. Requests go to those that \
             serve theirs, but they share one queue: give each model a pool of its own"
        ));
    }
    warnings
}

pub fn on_traffic(id: &str, gateways: &Gateways, sessions: SessionLevels) -> Vec<String> {
    let (mut warnings, unexpected) = (Vec::new(), gateways.totals.unexpected_share(id));
    if unexpected > IGNORED_SHARE {
        warnings.push(format!(
            "picks are being ignored: {:.0}% of recent requests went to another pod than was picked. Most likely the \
             cluster has no override_host policy that reads x-gateway-destination-endpoint (under Istio: the \
             header_to_metadata patch is missing), or Envoy knows these pods by other addresses, as it does in \
             Istio's ambient mode",
            unexpected * 100.0
        ));
    }
    if sessions.thrashing {
        warnings.push(format!(
            "its {} live sessions need {} tokens of cache and its pods have {}, so the sessions evict each other. \
             Add pods, or set flowControl.sessions to make new sessions wait",
            sessions.live, sessions.live_tokens, sessions.capacity_tokens
        ));
    } else if let Some(share) =
        gateways.totals.share_of_predicted_hits(id).filter(|&share| share < DOUBTFUL_SHARE)
    {
        warnings.push(format!(
            "the pods report only {:.0}% of the cache hits that podpick predicts. Most likely promptOrder does not \
             match the model's chat template, or other traffic shares these pods' caches",
            share * 100.0
        ));
    }
    warnings
}
