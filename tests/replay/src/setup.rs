//! What a replay runs on: the pods, and the rule that routes to them.

use std::ops::Range;

use podpick_sim::engine::Shape;
use podpick_wire::config::PluginConfig;
use serde::{Deserialize, Serialize};

use crate::rules::Rule;
use podpick_measure::trace::BLOCK_TOKENS;

pub const PODS: usize = 8;
pub const SHAPE: Shape = Shape { block_tokens: BLOCK_TOKENS, blocks: 900, ..Shape::DEFAULT };

#[derive(Clone)]
pub struct Setup {
    pub rule: Rule,
    /// podpick's gateways, or a peer's replicas.
    pub gateways: usize,
    pub seed: u64,
    pub config: PluginConfig,
    pub pods: Vec<PodSetup>,
    /// The engines behind each pod's port.
    pub ranks: usize,
    /// That of a usual pod's engines.
    pub shape: Shape,
    /// The pods' metrics give the size of their host tier.
    pub tells_host_tier: bool,
    /// Responses count their cached tokens.
    pub tells_cached_tokens: bool,
    pub gauges: Readings,
    /// Whether gateways can see a first token.
    pub streams: bool,
}

/// What pods' metrics say of their load.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Readings {
    Fresh,
    Late,
    Absent,
    /// A tenth of the KV cache shows as used even while the pod is idle.
    NeverZero,
}

/// What sets one pod apart. Times are in seconds.
#[derive(Clone)]
pub struct PodSetup {
    /// How many times slower than a usual pod it is.
    pub slowness: f64,
    /// Its cache and its slots, as multiples of a usual pod's.
    pub cache_multiple: f64,
    pub slot_multiple: f64,
    /// It refuses a request with more tokens than this, output included.
    pub context_tokens: Option<usize>,
    /// Its base model, and then its adapters. Without any, it serves every name.
    pub models: Vec<String>,
    /// When it is in the pool. After that it only finishes its requests.
    pub membership: Range<f64>,
    pub cordoned_at: f64,
    /// It is a new process at the address of this pod.
    pub replaces: Option<usize>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            rule: Rule::Podpick,
            gateways: 4,
            seed: 0,
            config: PluginConfig::default(),
            pods: vec![PodSetup::default(); PODS],
            ranks: 1,
            shape: SHAPE,
            tells_host_tier: true,
            tells_cached_tokens: true,
            gauges: Readings::Fresh,
            streams: true,
        }
    }
}

impl Default for PodSetup {
    fn default() -> Self {
        Self {
            slowness: 1.0,
            cache_multiple: 1.0,
            slot_multiple: 1.0,
            context_tokens: None,
            models: Vec::new(),
            membership: 0.0..f64::INFINITY,
            cordoned_at: f64::INFINITY,
            replaces: None,
        }
    }
}

impl Setup {
    pub fn engines(&self) -> usize {
        self.pods.len() * self.ranks
    }

    pub fn pod_of(&self, engine: usize) -> &PodSetup {
        &self.pods[engine / self.ranks]
    }

    pub fn shape_of(&self, pod: &PodSetup) -> Shape {
        Shape {
            blocks: (self.shape.blocks as f64 * pod.cache_multiple) as usize,
            max_running: (self.shape.max_running as f64 * pod.slot_multiple).ceil() as usize,
            timing: self.shape.timing.faster(pod.slowness.recip()),
            ..self.shape
        }
    }

    /// One replica of a peer, which all gateways ask.
    pub fn single(&self, rule: Rule) -> Self {
        Self { rule, gateways: 1, ..self.clone() }
    }

    pub fn with_seed(&self, seed: u64) -> Self {
        Self { seed, ..self.clone() }
    }
}

impl PodSetup {
    pub fn serves(&self, model: &str) -> bool {
        self.models.is_empty() || self.models.iter().any(|name| name == model)
    }

    pub fn has_context_for(&self, tokens: usize) -> bool {
        self.context_tokens.is_none_or(|limit| tokens <= limit)
    }
}
