//! How near a pool is to being full, as the EPP works that out. Autoscalers are set up for this measure.

use std::collections::BTreeMap;

use podpick_core::directory::Directory;
use podpick_core::eligibility::Role;
use podpick_wire::config::PluginConfig;
use podpick_wire::routing::Saturation;
use podpick_wire::state::Pool;

use super::document::EndpointStatus;

/// `endpoints` are in the pool's order. `config` is that of any gateway.
pub(super) fn by_stage(
    directory: &Directory,
    pool: &Pool,
    endpoints: &[EndpointStatus],
    config: Option<&PluginConfig>,
) -> BTreeMap<String, f64> {
    let id = pool.id();
    let routing = config.unwrap_or(&PluginConfig::default()).settings_of(&id, directory.owners_settings(&id));
    let mean = |is_in_stage: fn(Role) -> bool| {
        let members = pool.endpoints.iter().zip(endpoints);
        let in_stage = members.filter(|(spec, _)| is_in_stage(Role::of(&spec.labels, &routing.selector)));
        let scores: Vec<_> = in_stage.map(|(_, pod)| score(pod, &routing.saturation)).collect();
        (!scores.is_empty()).then(|| scores.iter().sum::<f64>() / scores.len() as f64)
    };
    let (decode, prefill) = (mean(|role| role.decode).unwrap_or(1.0), mean(|role| role.prefill));
    let stages = [
        ("decode", Some(decode)),
        ("prefill", prefill),
        ("effective", Some(decode.max(prefill.unwrap_or(0.0)))),
    ];
    stages.into_iter().filter_map(|(stage, value)| Some((stage.to_owned(), value?))).collect()
}

/// A pod without metrics counts as just full.
fn score(pod: &EndpointStatus, limits: &Saturation) -> f64 {
    let Some(load) = pod.load.as_ref().filter(|_| limits.kv_usage > 0.0) else { return 1.0 };
    let by_queue = f64::from(load.waiting) / load.ranks.max(1) as f64 / f64::from(limits.queue_depth);
    by_queue.max(f64::from(load.kv_usage) / limits.kv_usage)
}
