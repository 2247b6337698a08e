//! The routing that a pool's owner sets on the pool itself.

use anyhow::ensure;
use podpick_wire::config::PoolConfig;

use crate::document;
use crate::model::PoolSpec;

/// Puts the settings, given as YAML or JSON, in `spec`. Bad ones are that pool's problem alone.
pub(super) fn apply(spec: &mut PoolSpec, text: &str) {
    if text.is_empty() {
        return;
    }
    match checked(text) {
        Ok(json) => spec.pool.routing = json,
        Err(error) => spec.routing_error = Some(format!("its routing cannot be used: {error:#}")),
    }
}

fn checked(text: &str) -> anyhow::Result<String> {
    let Some(settings) = document::parse::<Option<PoolConfig>>(text)? else { return Ok(String::new()) };
    // These must agree with the gateway's routes, or reach beyond the pool.
    ensure!(
        settings.max_endpoints.is_none() && settings.parsers.is_none() && settings.clusters.is_empty(),
        "maxEndpoints, parsers and clusters can be set only in plugin_config"
    );
    Ok(serde_json::to_string(&settings)?)
}
