//! The settings that bound the memory of an Envoy that we configure. docs/access.md has the formula.

use podpick_wire::config::{MIB, PluginConfig};
use serde_json::{Value, json};

use crate::module::Version;

/// What Envoy buffers for a client that does not read, or for a pod that does not.
pub const BACK_PRESSURE_BYTES: usize = MIB;
/// From this version on, a route's buffer limit holds for the filters too, and not only for retries.
const ROUTE_LIMIT_SINCE: Version = Version { major: 1, minor: 37 };
/// The heap that Envoy may use apart from large bodies.
const BASE_HEAP_BYTES: u64 = 2 << 30;
/// The rest of the heap is for the requests that are already open.
const NEARLY_FULL: f64 = 0.9;

#[derive(Default, clap::Args, Clone)]
pub struct HeapArgs {
    /// Near this much heap, Envoy refuses new requests and ends stuck ones [default: 2 GiB and twice bodyBudgetBytes]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u64).range(64..=1 << 30))]
    heap_limit_mib: Option<u64>,
}

impl HeapArgs {
    pub fn bytes(&self, config: &PluginConfig) -> u64 {
        self.heap_limit_mib.map_or(BASE_HEAP_BYTES + 2 * config.body_budget_bytes, |mib| mib * MIB as u64)
    }
}

/// Envoy's own limit lies a little above ours, so that a body past the cap gets our 413, with its cause.
pub fn buffer_limit(config: &PluginConfig) -> usize {
    config.max_body_bytes + 4 * MIB
}

/// Envoy 1.36 counts a body that was held twice against this limit, and gives up retrying past it.
pub fn retry_buffer_limit(config: &PluginConfig) -> usize {
    2 * buffer_limit(config)
}

/// An older Envoy can hold a body only if its connection may buffer as much, in both directions.
pub fn connection_buffer_limit(config: &PluginConfig, envoy: Version) -> usize {
    if envoy >= ROUTE_LIMIT_SINCE { BACK_PRESSURE_BYTES } else { buffer_limit(config) }
}

/// Near `heap_limit`, Envoy refuses requests and shortens its idle timeouts. At the limit, it refuses connections.
pub fn overload_manager(heap_limit: u64) -> Value {
    const HEAP: &str = "envoy.resource_monitors.fixed_heap";
    let at = |share: f64| json!([{"name": HEAP, "threshold": {"value": share}}]);
    json!({
        "refresh_interval": "0.25s",
        "resource_monitors": [{
            "name": HEAP,
            "typed_config": {
                "@type": "type.googleapis.com/envoy.extensions.resource_monitors.fixed_heap.v3.FixedHeapConfig",
                "max_heap_size_bytes": heap_limit,
            },
        }],
        "actions": [
            {"name": "envoy.overload_actions.stop_accepting_requests", "triggers": at(NEARLY_FULL)},
            {
                "name": "envoy.overload_actions.reduce_timeouts",
                "triggers": at(NEARLY_FULL),
                "typed_config": {
                    "@type": "type.googleapis.com/envoy.config.overload.v3.ScaleTimersOverloadActionConfig",
                    "timer_scale_factors": [
                        {"timer": "HTTP_DOWNSTREAM_STREAM_IDLE", "min_timeout": "10s"},
                        {"timer": "HTTP_DOWNSTREAM_CONNECTION_IDLE", "min_timeout": "2s"},
                    ],
                },
            },
            {"name": "envoy.overload_actions.stop_accepting_connections", "triggers": at(1.0)},
        ],
    })
}
