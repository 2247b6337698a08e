//! What a replay runs on: the pods, and the rule that routes to them.

use podpick_sim::engine::Shape;
use podpick_wire::config::PluginConfig;

use super::rules::Rule;
use super::{PODS, SHAPE};

#[derive(Clone)]
pub struct Setup {
    pub rule: Rule,
    /// podpick's gateways, or a peer's replicas.
    pub gateways: usize,
    pub seed: u64,
    pub config: PluginConfig,
    pub pods: usize,
    /// The engines behind each pod's port.
    pub ranks: usize,
    pub shape: Shape,
    /// The pods' metrics give the size of their host tier.
    pub tells_host_tier: bool,
    /// How many times slower than the rest the first half of the pods is.
    pub slow_half: f64,
    /// Whether gateways can see a first token.
    pub streams: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            rule: Rule::Podpick,
            gateways: 4,
            seed: 0,
            config: PluginConfig::default(),
            pods: PODS,
            ranks: 1,
            shape: SHAPE,
            tells_host_tier: true,
            slow_half: 1.0,
            streams: true,
        }
    }
}

impl Setup {
    pub fn engines(&self) -> usize {
        self.pods * self.ranks
    }

    /// One replica of a peer, which all gateways ask.
    pub fn single(&self, rule: Rule) -> Self {
        Self { rule, gateways: 1, ..self.clone() }
    }

    pub fn with_seed(&self, seed: u64) -> Self {
        Self { seed, ..self.clone() }
    }
}
