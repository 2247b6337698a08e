//! plugin_config: the filter's own settings. Pool state is not here; it comes from the controller.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::lenient::{Whole, boolean, header_value};
use crate::names::{CONTROLLER_CLUSTER, H2C, HTTP};
use crate::paths::AllowedPath;
use crate::routing::{
    Fallback, FlowControl, PolicyName, PoolSettings, PromptOrder, Saturation, Scorers, Selector,
};
use crate::state::Pool;

pub const MIB: usize = 1 << 20;
pub const DEFAULT_MAX_BODY_BYTES: usize = 32 * MIB;

/// The filter's settings. Every key is optional.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PluginConfig {
    /// The length of the list of pods, from 1 to 16. 1 suits ORIGINAL_DST clusters.
    #[serde(with = "Whole::<1, 16>")]
    pub max_endpoints: u32,
    /// After the list, Envoy may try this many other pods. For routes that retry only what no pod has taken. The commands and the chart set 5, or 0 with `--retry-taken`.
    #[serde(with = "Whole::<0, 16>")]
    pub spare_attempts: u32,
    /// Paths that clients may reach besides those for inference, each as `PATH` or `METHOD PATH`. A final `*` matches any ending.
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub allow_paths: Vec<AllowedPath>,
    /// Let a request's headers choose its priority in the model server, its data-parallel rank and its model rewrite.
    #[serde(deserialize_with = "boolean")]
    pub trust_clients: bool,
    /// The request formats to read. A path that none of them claims is routed by load.
    pub parsers: Vec<ParserName>,
    /// Add `x-gateway-destination-endpoint-served` to responses. On by default under `podpick run`.
    #[serde(deserialize_with = "boolean")]
    pub expose_served: bool,
    /// What a pool route does without state for its pool: answer 503, or let Envoy choose a pod. The chart, `render istio` and `render envoy-gateway` set FailOpen.
    pub failure_mode: FailureMode,
    /// A larger body that the filter would have read gets 413. With the default, it is passed on unread if nothing depends on it. At most 1 GiB.
    #[serde(with = "Whole::<1, { 1 << 30 }>")]
    pub max_body_bytes: usize,
    /// What one Envoy may hold of bodies over 1 MiB. Past it, the client that holds the most has a body go unread, or gets 503.
    #[serde(with = "Whole::<0, { 1 << 40 }>")]
    pub body_budget_bytes: u64,
    /// A request gets 408 if no more of its body comes for this long.
    #[serde(with = "Whole::<1, 3_600_000>")]
    pub upload_timeout_ms: u64,
    /// How long a worker waits for the Router's decision before it picks by itself.
    #[serde(with = "Whole::<1, 10_000>")]
    pub pick_timeout_ms: u64,
    /// Read no request body, and pick by load and session. For hosts that cannot hold headers.
    #[serde(deserialize_with = "boolean")]
    pub headers_only: bool,
    /// Envoy's `retry_on` conditions for pool requests, added to the route's own. For routes that others generate.
    #[serde(deserialize_with = "header_value")]
    pub retry_on: String,
    /// Request headers that name a session. The first of them that is present counts.
    pub session_headers: Vec<String>,
    /// Control headers that clients may not use. They are removed and have no effect.
    pub ignore_headers: Vec<ControlHeader>,
    /// Record each request's pick and tokens where Envoy's access logs, traces and rate limits can read them.
    #[serde(deserialize_with = "boolean")]
    pub annotations: bool,
    /// The same, and the Envoy of `run` or `render envoy` logs each request to standard output.
    #[serde(deserialize_with = "boolean")]
    pub access_log: bool,
    /// How pods are ranked.
    pub policy: PolicyName,
    /// The weights of the `weighted` policy. A scorer that is left out has weight 0.
    pub scorers: Scorers,
    /// Only pods with these labels get requests.
    pub selector: Selector,
    /// When a pod is full. A pool is saturated for a request when all the pods that could take it are.
    pub saturation: Saturation,
    /// Make requests wait in the gateway while the pool is saturated. `{}` turns it on.
    pub flow_control: Option<FlowControl>,
    /// With prefill pods: one is used if the decode pod lacks at least this many tokens. 0 means never.
    #[serde(with = "Whole::<0, { 1 << 30 }>")]
    pub min_prefill_tokens: u32,
    /// Name a prefill pod however short the prompt, and answer 503 if there is none. SGLang pods get this anyway.
    #[serde(deserialize_with = "boolean")]
    pub always_split: bool,
    /// A pod's prefill speed, until it has been learned. The default suits an 8B model on one H100.
    #[serde(with = "Whole::<1, 10_000_000>", skip_serializing_if = "Option::is_none")]
    pub prefill_tokens_per_second: Option<u32>,
    /// The tokens of KV cache that a pod can offload, as to host memory. By default it is read from metrics, or learned.
    #[serde(with = "Whole::<0, { 1 << 32 }>", skip_serializing_if = "Option::is_none")]
    pub offload_tokens: Option<u64>,
    /// Choose among the data-parallel ranks behind a port. `false` leaves that to the engine.
    #[serde(deserialize_with = "boolean")]
    pub route_to_ranks: bool,
    /// Whether the model's chat template puts the tools or the system prompt first.
    pub prompt_order: PromptOrder,
    /// How the filter reaches the controller.
    pub controller: ControllerConfig,
    /// Settings for single pools, by `name` or `namespace/name`.
    pub pools: BTreeMap<String, PoolConfig>,
}

impl Default for PluginConfig {
    fn default() -> Self {
        Self {
            max_endpoints: 3,
            spare_attempts: 0,
            allow_paths: Vec::new(),
            trust_clients: false,
            parsers: vec![ParserName::Openai, ParserName::Anthropic, ParserName::Ollama],
            expose_served: false,
            failure_mode: FailureMode::FailClose,
            max_body_bytes: DEFAULT_MAX_BODY_BYTES,
            body_budget_bytes: 256 * MIB as u64,
            upload_timeout_ms: 20_000,
            pick_timeout_ms: 100,
            headers_only: false,
            retry_on: String::new(),
            session_headers: [
                "x-session-id",
                "x-session-affinity",
                "x-claude-code-session-id",
                "session-id",
                "session_id",
            ]
            .map(String::from)
            .into(),
            ignore_headers: Vec::new(),
            annotations: false,
            access_log: false,
            policy: PolicyName::Default,
            scorers: Scorers { queue: 2.0, kv: 2.0, prefix: 3.0, ..Scorers::default() },
            selector: Selector::default(),
            saturation: Saturation::default(),
            flow_control: None,
            min_prefill_tokens: 256,
            always_split: false,
            prefill_tokens_per_second: None,
            offload_tokens: None,
            route_to_ranks: true,
            prompt_order: PromptOrder::ToolsFirst,
            controller: ControllerConfig::default(),
            pools: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum ParserName {
    Openai,
    Anthropic,
    Ollama,
    Sglang,
    VllmGrpc,
    // It claims no path. Stored files may list it.
    Passthrough,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum ControlHeader {
    #[serde(alias = "priority")]
    Objective,
    Fairness,
    Rewrite,
}

impl ParserName {
    /// The values of `appProtocol` that it works with. `None` for all.
    pub fn protocols(self) -> Option<&'static [&'static str]> {
        match self {
            Self::Openai | Self::Anthropic | Self::Ollama | Self::Sglang => Some(&[HTTP, H2C]),
            Self::VllmGrpc => Some(&[H2C]),
            Self::Passthrough => None,
        }
    }
}

impl std::fmt::Display for ParserName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum FailureMode {
    FailClose,
    FailOpen,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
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
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PoolConfig {
    /// Replaces the top-level `maxEndpoints`.
    #[serde(with = "Whole::<1, 16>", skip_serializing_if = "Option::is_none")]
    pub max_endpoints: Option<u32>,
    /// Replaces the top-level `parsers`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parsers: Option<Vec<ParserName>>,
    /// Replaces the top-level `policy`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<PolicyName>,
    /// Replaces the top-level `scorers`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scorers: Option<Scorers>,
    /// Replaces the top-level `selector`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<Selector>,
    /// Replaces the top-level `saturation`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saturation: Option<Saturation>,
    /// Replaces the top-level `flowControl`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flow_control: Option<FlowControl>,
    /// Replaces the top-level `minPrefillTokens`.
    #[serde(with = "Whole::<0, { 1 << 30 }>", skip_serializing_if = "Option::is_none")]
    pub min_prefill_tokens: Option<u32>,
    /// Replaces the top-level `alwaysSplit`.
    #[serde(deserialize_with = "boolean", skip_serializing_if = "Option::is_none")]
    pub always_split: Option<bool>,
    /// Replaces the top-level `prefillTokensPerSecond`.
    #[serde(with = "Whole::<1, 10_000_000>", skip_serializing_if = "Option::is_none")]
    pub prefill_tokens_per_second: Option<u32>,
    /// Replaces the top-level `offloadTokens`.
    #[serde(with = "Whole::<0, { 1 << 32 }>", skip_serializing_if = "Option::is_none")]
    pub offload_tokens: Option<u64>,
    /// Replaces the top-level `routeToRanks`.
    #[serde(deserialize_with = "boolean", skip_serializing_if = "Option::is_none")]
    pub route_to_ranks: Option<bool>,
    /// Replaces the top-level `promptOrder`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_order: Option<PromptOrder>,
    /// The pool that takes this one's requests while it has no usable pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Fallback>,
    /// Further Envoy clusters whose routes lead to this pool. A final `*` matches any ending.
    pub clusters: Vec<String>,
}

impl PluginConfig {
    /// Only routes that others generate need `retryOn`.
    pub fn is_for_our_routes(&self) -> bool {
        self.retry_on.is_empty()
    }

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

    /// Those of a pool's parsers that cannot work with its `appProtocol`.
    pub fn unfit_parsers(&self, pool: &Pool) -> impl Iterator<Item = ParserName> {
        self.parsers_of(&pool.id())
            .iter()
            .copied()
            .filter(|parser| parser.protocols().is_some_and(|known| !known.contains(&pool.app_protocol())))
    }

    pub fn max_endpoints_of(&self, pool_id: &str) -> u32 {
        self.pool(pool_id).and_then(|pool| pool.max_endpoints).unwrap_or(self.max_endpoints)
    }

    /// The operator's settings for the pool come first, then those of the pool's `owner`, and then the top-level ones.
    pub fn settings_of(&self, pool_id: &str, owner: &PoolConfig) -> PoolSettings {
        let own = self.pool(pool_id).cloned().unwrap_or_default();
        let owner = owner.clone();
        // Waiting bodies take the gateway's memory, so only the operator can allow more of them.
        let most_bytes = self.flow_control.clone().unwrap_or_default().max_bytes;
        let owners_flow =
            owner.flow_control.map(|flow| FlowControl { max_bytes: flow.max_bytes.min(most_bytes), ..flow });
        let flow_control = own.flow_control.or(owners_flow).or_else(|| self.flow_control.clone());
        PoolSettings {
            policy: own.policy.or(owner.policy).unwrap_or(self.policy),
            scorers: own.scorers.or(owner.scorers).unwrap_or_else(|| self.scorers.clone()),
            selector: own.selector.or(owner.selector).unwrap_or_else(|| self.selector.clone()),
            saturation: own.saturation.or(owner.saturation).unwrap_or_else(|| self.saturation.clone()),
            flow_control: flow_control.filter(|flow| flow.enabled),
            min_prefill_tokens: own
                .min_prefill_tokens
                .or(owner.min_prefill_tokens)
                .unwrap_or(self.min_prefill_tokens),
            prefill_tokens_per_second: own
                .prefill_tokens_per_second
                .or(owner.prefill_tokens_per_second)
                .or(self.prefill_tokens_per_second),
            always_split: own.always_split.or(owner.always_split).unwrap_or(self.always_split),
            offload_tokens: own.offload_tokens.or(owner.offload_tokens).or(self.offload_tokens),
            route_to_ranks: own.route_to_ranks.or(owner.route_to_ranks).unwrap_or(self.route_to_ranks),
            spare_attempts: self.spare_attempts,
            fails_open: self.failure_mode == FailureMode::FailOpen,
        }
    }

    pub fn prompt_order_of(&self, pool_id: &str, owner: &PoolConfig) -> PromptOrder {
        let own = self.pool(pool_id).and_then(|pool| pool.prompt_order);
        own.or(owner.prompt_order).unwrap_or(self.prompt_order)
    }

    pub fn has_flow_control(&self, pool_id: &str, owner: &PoolConfig) -> bool {
        let own = self.pool(pool_id).and_then(|pool| pool.flow_control.as_ref());
        own.or(owner.flow_control.as_ref()).or(self.flow_control.as_ref()).is_some_and(|flow| flow.enabled)
    }

    /// `listed` has what the pools file says of the pool. Only a whole id counts, since anyone can give a pool a name.
    pub fn fallback_of<'a>(&'a self, pool_id: &str, listed: &'a PoolConfig) -> Option<&'a Fallback> {
        self.pools.get(pool_id).and_then(|pool| pool.fallback.as_ref()).or(listed.fallback.as_ref())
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
    fn a_pools_owner_comes_after_the_operators_entry_and_cannot_raise_the_queues_memory() {
        let config = parse(r#"{"minPrefillTokens": 1, "pools": {"a": {"minPrefillTokens": 2}}}"#).unwrap();
        let owner =
            serde_json::from_str(r#"{"minPrefillTokens": 3, "flowControl": {"maxBytes": 1e12}}"#).unwrap();
        assert_eq!(["a", "b"].map(|id| config.settings_of(id, &owner).min_prefill_tokens), [2, 3]);
        assert_eq!(config.settings_of("b", &owner).flow_control, Some(FlowControl::default()));
    }

    #[test]
    fn a_pool_is_found_by_its_id_before_its_name() {
        let config = parse(r#"{"pools": {"a": {"maxEndpoints": 1}, "x/a": {"maxEndpoints": 2}}}"#).unwrap();
        assert_eq!(["x/a", "y/a", "a", "b"].map(|id| config.max_endpoints_of(id)), [2, 1, 1, 3]);
        assert_eq!(parse(&config.to_json()), Ok(config));
    }
}
