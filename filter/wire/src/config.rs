//! plugin_config: the filter's own settings. Pool state is not here; it comes from the controller.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::lenient::{boolean, number, some_number};
use crate::names::CONTROLLER_CLUSTER;

pub const MIB: usize = 1 << 20;

/// The filter's settings. Every key is optional.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PluginConfig {
    /// The length of the list of pods, from 1 to 16. 1 suits ORIGINAL_DST clusters.
    #[serde(deserialize_with = "number::<_, _, 1, 16>")]
    pub max_endpoints: u32,
    /// The request formats to read. A path that none of them claims is routed by load.
    pub parsers: Vec<ParserName>,
    /// Add `x-gateway-destination-endpoint-served` to responses. On by default under `podpick run`.
    #[serde(deserialize_with = "boolean")]
    pub expose_served: bool,
    /// What a pool route does while there is no state for its pool. Other routes always pass.
    pub failure_mode: FailureMode,
    /// A larger body that the filter would have read gets 413. At most 1 GiB.
    #[serde(deserialize_with = "number::<_, _, 1, { 1 << 30 }>")]
    pub max_body_bytes: usize,
    /// What one Envoy may hold of bodies over 1 MiB. Past it, such a request is routed by load, unread.
    #[serde(deserialize_with = "number::<_, _, 0, { 1 << 40 }>")]
    pub body_budget_bytes: u64,
    /// How long a worker waits for the Router's decision before it picks by itself.
    #[serde(deserialize_with = "number::<_, _, 1, 10_000>")]
    pub pick_timeout_ms: u64,
    /// How the filter reaches the controller.
    pub controller: ControllerConfig,
    /// Settings for single pools, by `name` or `namespace/name`.
    pub pools: BTreeMap<String, PoolConfig>,
}

impl Default for PluginConfig {
    fn default() -> Self {
        Self {
            max_endpoints: 3,
            parsers: vec![ParserName::Openai, ParserName::Anthropic, ParserName::Passthrough],
            expose_served: false,
            failure_mode: FailureMode::FailClose,
            max_body_bytes: 32 * MIB,
            body_budget_bytes: 256 * MIB as u64,
            pick_timeout_ms: 100,
            controller: ControllerConfig::default(),
            pools: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ParserName {
    Openai,
    Anthropic,
    Sglang,
    VllmGrpc,
    Passthrough,
}

impl std::fmt::Display for ParserName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum FailureMode {
    /// Answer 503.
    FailClose,
    /// Let Envoy choose a pod.
    FailOpen,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ControllerConfig {
    /// The Envoy cluster that leads to the controller's gRPC port.
    pub cluster: String,
}

impl Default for ControllerConfig {
    fn default() -> Self {
        Self { cluster: CONTROLLER_CLUSTER.to_owned() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PoolConfig {
    /// Replaces the top-level `maxEndpoints`.
    #[serde(deserialize_with = "some_number::<_, _, 1, 16>", skip_serializing_if = "Option::is_none")]
    pub max_endpoints: Option<u32>,
    /// Replaces the top-level `parsers`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parsers: Option<Vec<ParserName>>,
    /// Further Envoy clusters whose routes lead to this pool.
    pub clusters: Vec<String>,
}

impl PluginConfig {
    /// Reads the bytes that Envoy hands to the filter. No bytes at all mean the defaults.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        match bytes.trim_ascii_start().first() {
            None => Ok(Self::default()),
            Some(b'{') => serde_json::from_slice(bytes).map_err(|error| error.to_string()),
            Some(_) => Err("expected a JSON object".to_owned()),
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn parsers_of(&self, pool_id: &str) -> &[ParserName] {
        self.pool(pool_id).and_then(|pool| pool.parsers.as_deref()).unwrap_or(&self.parsers)
    }

    pub fn max_endpoints_of(&self, pool_id: &str) -> u32 {
        self.pool(pool_id).and_then(|pool| pool.max_endpoints).unwrap_or(self.max_endpoints)
    }

    fn pool(&self, id: &str) -> Option<&PoolConfig> {
        self.pools.get(id).or_else(|| self.pools.get(id.split_once('/')?.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<PluginConfig, String> {
        PluginConfig::parse(text.as_bytes())
    }

    #[test]
    fn nothing_and_an_empty_object_mean_the_defaults() {
        for text in ["", " \n", "{}", "\u{feff}{}"] {
            assert_eq!(parse(text), Ok(PluginConfig::default()));
        }
    }

    #[test]
    fn an_unknown_key_is_named() {
        assert!(parse(r#"{"maxEndpionts": 2}"#).unwrap_err().contains("maxEndpionts"));
        assert!(parse(r#"{"pools": {"a": {"parser": []}}}"#).unwrap_err().contains("`parser`"));
    }

    #[test]
    fn numbers_may_be_quoted_or_floats_but_not_out_of_range() {
        for text in [r#"{"maxEndpoints": "2"}"#, r#"{"maxEndpoints": 2.0}"#] {
            assert_eq!(parse(text).unwrap().max_endpoints, 2);
        }
        for text in [r#"{"maxEndpoints": 0}"#, r#"{"maxEndpoints": 2.5}"#, r#"{"maxEndpoints": "NaN"}"#] {
            assert!(parse(text).unwrap_err().contains("from 1 to 16"), "{text}");
        }
    }

    #[test]
    fn a_pool_is_found_by_its_id_before_its_name() {
        let config = parse(r#"{"pools": {"a": {"maxEndpoints": 1}, "x/a": {"maxEndpoints": 2}}}"#).unwrap();
        assert_eq!(["x/a", "y/a", "a", "b"].map(|id| config.max_endpoints_of(id)), [2, 1, 1, 3]);
        assert_eq!(parse(&config.to_json()), Ok(config));
    }
}
