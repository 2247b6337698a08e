//! The settings that bound the memory of an Envoy that we configure. docs/limits.md has the formula.

use podpick_wire::config::{MIB, PluginConfig};

use crate::module::EnvoyVersion;

/// What Envoy buffers for a client that does not read, or for a pod that does not.
pub const BACK_PRESSURE_BYTES: usize = MIB;
/// From this version on, a route's buffer limit holds for the filters too, and not only for retries.
const ROUTE_LIMIT_SINCE: EnvoyVersion = (1, 37);
/// The heap that Envoy may use apart from large bodies.
const BASE_HEAP_BYTES: u64 = 2 << 30;

#[derive(clap::Args, Clone)]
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
pub fn connection_buffer_limit(config: &PluginConfig, envoy: EnvoyVersion) -> usize {
    if envoy >= ROUTE_LIMIT_SINCE { BACK_PRESSURE_BYTES } else { buffer_limit(config) }
}
