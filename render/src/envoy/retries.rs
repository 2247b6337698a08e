//! When Envoy goes on to the next pod of the list.

use podpick_wire::config::PluginConfig;
use podpick_wire::names::RETRY_HEADER;
use serde_json::{Value, json};

/// When several pods die together, a whole list can be dead. Envoy then tries this many pods beyond it.
const SPARE_ATTEMPTS: u32 = 5;

#[derive(clap::Args, Clone, Copy, Default)]
#[group(skip)]
pub struct Retries {
    /// Without a gate, as behind the picker, also retry a request that a pod took and then dropped. A prompt that crashes one pod then crashes the whole list
    #[arg(long)]
    retry_taken: bool,
}

impl Retries {
    /// What plugin_config has unless the user says otherwise. A prompt that crashes its pod gets no spare attempts.
    pub fn config_defaults(self) -> Value {
        json!({"spareAttempts": if self.retry_taken { 0 } else { SPARE_ATTEMPTS }})
    }

    /// Envoy's retry conditions for HTTP. Those for gRPC are named apart.
    pub fn conditions(self) -> String {
        let reset = if self.retry_taken { "reset" } else { "reset-before-request" };
        format!("connect-failure,refused-stream,{reset},retriable-status-codes")
    }

    /// A route's `retry_policy`, with enough retries to reach the end of the longest list.
    pub fn policy(self, config: &PluginConfig) -> Value {
        json!({
            "retry_on": self.conditions() + ",unavailable,retriable-headers",
            "retriable_headers": [{"name": RETRY_HEADER, "present_match": true}],
            "retriable_status_codes": [503],
            "num_retries": longest_list(config) - 1,
            "retry_back_off": {"base_interval": "0.001s", "max_interval": "0.002s"},
            "host_selection_retry_max_attempts": 20,
            "retry_host_predicate": [{
                "name": "envoy.retry_host_predicates.previous_hosts",
                "typed_config": {"@type": "type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate"},
            }],
        })
    }
}

pub fn longest_list(config: &PluginConfig) -> u32 {
    config.pools.values().filter_map(|pool| pool.max_endpoints).fold(config.max_endpoints, u32::max)
}
