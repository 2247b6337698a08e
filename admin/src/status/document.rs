//! The `/status` document. `/readyz`, `/metrics` and the commands are all views of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use podpick_standalone::supervisor::EnvoyStatus;
use podpick_wire::counters::{Count, Counters};
pub use podpick_wire::report::EndpointState;
use podpick_wire::report::{Class, Flow};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// `None` until the source has been read.
    pub version: Option<String>,
    /// This replica holds the Lease, or there is none.
    pub leader: bool,
    /// When this process began.
    pub started_at: String,
    pub uptime_ms: u64,
    /// `podpick run` takes no new connection, and will stop once its open requests have ended.
    pub draining: bool,
    pub pools: Vec<PoolStatus>,
    /// `None` if clients need no key.
    pub teams: Option<BTreeMap<String, TeamStatus>>,
    pub gateways: Vec<GatewayStatus>,
    pub missing_gateways: Vec<MissingGateway>,
    pub envoys: Vec<EnvoyStatus>,
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
    /// Requests that gateways refused without asking for a pod, by `error.code`.
    pub refused: BTreeMap<String, u64>,
    pub scrape_interval_ms: u64,
    /// The time since the pools last changed.
    pub state_age_ms: u64,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolStatus {
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    pub app_protocol: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_version: Option<String>,
    /// The models that it lists.
    pub models: Vec<String>,
    /// Every name that leads a client to it, whether listed, learned from its pods or an alias.
    pub model_names: Vec<String>,
    /// More than one if gateways differ, and none until a gateway has connected.
    pub policies: BTreeSet<String>,
    /// As far as the controller can tell, its requests do not come to podpick. It has no metrics then.
    pub on_epp: bool,
    /// It names the Service of one of podpick's pickers, and none of those is connected.
    pub picker_lost: bool,
    /// The endpoints that the source counts as ready, whether they answer or not.
    pub ready: usize,
    /// Those of them that are neither absent nor failing.
    pub usable: usize,
    pub endpoints: Vec<EndpointStatus>,
    /// The requests that wait in gateways.
    pub queued: u64,
    /// Some gateway finds every pod full.
    pub saturated: bool,
    /// By stage, and `effective` for the higher of the two. 1 is the point at which pods count as full.
    pub saturation: BTreeMap<String, f64>,
    pub sessions: SessionsStatus,
    /// Envoy does not follow the lists.
    pub picks_ignored: bool,
    /// Requests that podpick refused, by `error.code`.
    pub refused: BTreeMap<String, u64>,
    /// The totals include pods that have left.
    pub totals: Totals,
    pub by_model: BTreeMap<String, Totals>,
    #[serde(skip)]
    pub classes: Classes,
    /// Why it is not healthy.
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

/// A pool's requests by model, tenant and priority, for `/metrics`.
#[derive(Clone, Default)]
pub struct Classes {
    pub queued: Vec<Flow>,
    /// Those that are open on pods which have left the pool.
    pub on_departed_pods: Vec<Flow>,
    pub measured: Vec<(Class, Counters)>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TeamStatus {
    pub keys: usize,
    #[serde(flatten)]
    pub totals: Totals,
    /// Requests that were refused at a limit of their key, by `error.code`.
    pub refused: BTreeMap<String, u64>,
}

/// Conversations with long prompts, such as those of agents.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SessionsStatus {
    /// They have a turn running, or had one a moment ago.
    pub live: u32,
    /// They wait in gateways for room in a cache.
    pub waiting: u32,
    /// They have had to give up their room. Each also counts as waiting once its next turn has come.
    pub displaced: u32,
    /// The cache that the live and the waiting sessions need.
    pub needed_tokens: u64,
    /// The cache that the pods have for them.
    pub capacity_tokens: u64,
}

impl PoolStatus {
    pub fn id(&self) -> String {
        if self.namespace.is_empty() {
            self.name.clone()
        } else {
            format!("{}/{}", self.namespace, self.name)
        }
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointStatus {
    pub address: String,
    pub name: String,
    pub in_flight: u64,
    #[serde(flatten)]
    pub totals: Totals,
    pub state: EndpointState,
    /// Why its state is not `ok`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Some gateway has it last in its lists, for some models or for all.
    pub failing: bool,
    /// It gets no new conversations.
    pub cordoned: bool,
    /// It does not answer scrapes.
    pub silent: bool,
    /// What it says that it serves. Empty if it has not said.
    pub models: Vec<String>,
    /// It closes its connection after a stream, although it has promised to keep it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub closes_connections: bool,
    pub adapters: Vec<String>,
    /// `None` until it has been learned.
    pub prefill_tokens_per_second: Option<f32>,
    /// For one request. `None` until it has been learned.
    pub output_tokens_per_second: Option<f32>,
    /// The time between readings of its metrics page.
    pub scrape_interval_ms: u64,
    /// `None` without a fresh scrape.
    pub load: Option<LoadStatus>,
    /// `None` until it has been recognised.
    pub engine: Option<String>,
    /// It loads models as they are asked for, so its like often have different ones.
    #[serde(skip)]
    pub loads_on_demand: bool,
    /// `None` if its model list does not tell.
    pub context_tokens: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scrape_error: Option<String>,
    /// For `/metrics`.
    #[serde(skip)]
    pub flows: Vec<Flow>,
}

/// The fields are those of [`Count`].
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Totals {
    pub served: u64,
    pub failed: u64,
    pub fallbacks: u64,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
    pub cached_tokens: u64,
    /// `None` unless some response has had a count of cached tokens.
    pub cached_share: Option<f64>,
    pub estimated_prompt_tokens: u64,
    pub estimated_output_tokens: u64,
    pub predicted_cached_tokens: u64,
    pub prefills: u64,
    /// The requests that have had a first token.
    pub first_tokens: u64,
    /// `None` before the first.
    pub mean_first_token_ms: Option<f64>,
    /// All of them, for `/metrics`.
    #[serde(skip)]
    pub counters: Counters,
}

impl From<Counters> for Totals {
    fn from(counters: Counters) -> Self {
        let (timed, prompt) = (counters.first_token_count(), counters.get(Count::PromptTokens));
        let is_cache_counted = prompt > counters.get(Count::PromptTokensWithoutCacheCount);
        Self {
            served: counters.get(Count::Served),
            failed: counters.get(Count::Failed),
            fallbacks: counters.get(Count::Fallbacks),
            prompt_tokens: counters.get(Count::PromptTokens),
            output_tokens: counters.get(Count::OutputTokens),
            cached_tokens: counters.get(Count::CachedTokens),
            cached_share: is_cache_counted
                .then(|| (counters.get(Count::CachedTokens) as f64 / prompt as f64).min(1.0)),
            estimated_prompt_tokens: counters.get(Count::EstimatedPromptTokens),
            estimated_output_tokens: counters.get(Count::EstimatedOutputTokens),
            predicted_cached_tokens: counters.get(Count::PredictedCachedTokens),
            prefills: counters.get(Count::Prefills),
            first_tokens: timed,
            mean_first_token_ms: counters
                .get(Count::FirstTokenMicros)
                .checked_div(timed)
                .map(|micros| micros as f64 / 1e3),
            counters,
        }
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LoadStatus {
    pub engine: String,
    pub waiting: u32,
    pub running: u32,
    pub kv_usage: f32,
    pub capacity_tokens: u64,
    /// The size of the cache that the engine offloads to, or 0 if it does not tell.
    pub offload_tokens: u64,
    /// The data-parallel ranks behind the port.
    pub ranks: usize,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GatewayStatus {
    pub id: String,
    pub version: Option<String>,
    pub current: bool,
    pub connected: bool,
    #[serde(skip)]
    pub last_connected: Option<Instant>,
    /// The SHA-256 of its module, if its configuration gives one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    /// Newest last.
    pub history: Vec<Held>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejected: Option<Rejected>,
    /// For how long it has been behind.
    pub lag_ms: u64,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Held {
    pub version: String,
    pub at: String,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Rejected {
    pub version: String,
    pub reason: String,
}

/// A pod of a Gateway that should be running podpick's current module, and is not.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct MissingGateway {
    pub namespace: String,
    /// The Gateway's name.
    pub gateway: String,
    pub pod: String,
    pub cause: String,
}
