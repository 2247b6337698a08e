//! The parts of plugin_config that say how a pool's pods are chosen, and when requests must wait.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::lenient::{Decimal, Whole, boolean};

/// One pool's settings, with the top-level ones filled in where it has none of its own.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolSettings {
    pub policy: PolicyName,
    pub scorers: Scorers,
    pub selector: Selector,
    pub saturation: Saturation,
    pub flow_control: Option<FlowControl>,
    pub min_prefill_tokens: u32,
    pub always_split: bool,
    pub prefill_tokens_per_second: Option<u32>,
    pub offload_tokens: Option<u64>,
    pub route_to_ranks: bool,
    pub spare_attempts: u32,
    pub fails_open: bool,
}

impl PoolSettings {
    pub fn session_admission(&self) -> Option<SessionAdmission> {
        self.flow_control.as_ref()?.sessions
    }

    /// Whether podpick chooses among the data-parallel ranks behind a port.
    pub fn names_ranks(&self) -> bool {
        self.route_to_ranks && self.policy != PolicyName::RoundRobin
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum PolicyName {
    #[default]
    Default,
    Weighted,
    #[serde(rename = "round-robin", alias = "roundRobin")]
    RoundRobin,
}

impl std::fmt::Display for PolicyName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// Which of a request's tools and system prompt the model's chat template puts first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum PromptOrder {
    #[default]
    ToolsFirst,
    SystemFirst,
}

/// A scorer that is left out has weight 0.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Scorers {
    /// 1 for the shortest scraped queue, 0 for the longest.
    #[serde(with = "Decimal::<1000>")]
    pub queue: f64,
    /// The share of the KV cache that is free.
    #[serde(with = "Decimal::<1000>")]
    pub kv: f64,
    /// The share of the prompt that is cached.
    #[serde(with = "Decimal::<1000>")]
    pub prefix: f64,
    /// 1 with the request's adapter, 0.8 with room for it.
    #[serde(with = "Decimal::<1000>")]
    pub lora: f64,
    /// 1 for no requests in flight, 0 for the most.
    #[serde(with = "Decimal::<1000>")]
    pub active_requests: f64,
    /// 1 for the pod of the request's session.
    #[serde(with = "Decimal::<1000>")]
    pub session: f64,
}

/// Where a pool's requests go when it cannot serve them.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Fallback {
    /// The other pool, by `name` or `namespace/name`.
    pub pool: String,
    /// The model to ask for there. The default is the one that the client asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// Requests that would be shed with 429 go there too.
    #[serde(default, deserialize_with = "boolean")]
    pub when_shed: bool,
}

/// Fails if following the fallbacks of some pool leads back to it. Each pair is a pool and its fallback pool.
pub fn check_fallbacks(fallbacks: &BTreeMap<&str, &str>) -> Result<(), String> {
    for &start in fallbacks.keys() {
        let mut path = vec![start];
        let mut pool = start;
        while let Some(&next) = fallbacks.get(pool).filter(|_| path.len() <= fallbacks.len()) {
            path.push(next);
            if next == start {
                return Err(format!("the fallback pools form a cycle: {}", path.join(" -> ")));
            }
            pool = next;
        }
    }
    Ok(())
}

/// As in Kubernetes.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Selector {
    /// Labels that a pod must have.
    pub match_labels: BTreeMap<String, String>,
    /// Conditions that must all hold.
    pub match_expressions: Vec<Expression>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Expression {
    /// The label's name.
    pub key: String,
    /// How it is tested.
    pub operator: Operator,
    /// For `In` and `NotIn`.
    #[serde(default)]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        let holds = |expression: &Expression| {
            let value = labels.get(&expression.key);
            let is_listed = value.is_some_and(|value| expression.values.contains(value));
            match expression.operator {
                Operator::In => is_listed,
                Operator::NotIn => !is_listed,
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        };
        self.match_labels.iter().all(|(name, value)| labels.get(name) == Some(value))
            && self.match_expressions.iter().all(holds)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Saturation {
    /// A pod with this many requests waiting is full.
    #[serde(with = "Whole::<1, { 1 << 30 }>")]
    pub queue_depth: u32,
    /// A pod that uses this share of its KV cache is full.
    #[serde(with = "Decimal::<1>")]
    pub kv_usage: f64,
    /// A pod with this many requests in flight is full. 0 means no limit.
    #[serde(with = "Whole::<0, { 1 << 30 }>")]
    pub max_requests: u32,
}

impl Default for Saturation {
    fn default() -> Self {
        Self { queue_depth: 5, kv_usage: 0.8, max_requests: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct FlowControl {
    /// `false` turns it off for one pool when it is on at the top level.
    #[serde(deserialize_with = "boolean")]
    pub enabled: bool,
    /// The most requests that may wait for the pool, in each Envoy.
    #[serde(with = "Whole::<1, 100_000>")]
    pub max_requests: u32,
    /// The most bytes that their bodies may add up to.
    #[serde(with = "Whole::<1, { 1 << 40 }>")]
    pub max_bytes: u64,
    /// The longest that a request may wait.
    #[serde(with = "Whole::<1, 3_600_000>")]
    pub timeout_ms: u64,
    /// A pod with this much prefill ahead of it has no room. Requests in a pod's own queue cannot be overtaken.
    #[serde(with = "Whole::<1, 3_600_000>")]
    pub max_backlog_ms: u64,
    /// Requests also wait while the pool has no usable pod, as when it scales from zero or its servers restart.
    #[serde(deserialize_with = "boolean")]
    pub hold_when_empty: bool,
    /// New sessions also wait while live ones fill the pods' caches. `{}` turns it on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sessions: Option<SessionAdmission>,
}

impl Default for FlowControl {
    fn default() -> Self {
        Self {
            enabled: true,
            max_requests: 5000,
            max_bytes: 256 << 20,
            timeout_ms: 60_000,
            max_backlog_ms: 200,
            hold_when_empty: true,
            sessions: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SessionAdmission {
    /// The longest that a session waits for room. It then takes the place of the one that has been live longest.
    #[serde(with = "Whole::<1, 3_600_000>")]
    pub max_wait_ms: u64,
    /// A session keeps its room for this long after each answer.
    #[serde(with = "Whole::<1, 3_600_000>")]
    pub idle_ms: u64,
}

impl Default for SessionAdmission {
    fn default() -> Self {
        Self { max_wait_ms: 300_000, idle_ms: 15_000 }
    }
}
