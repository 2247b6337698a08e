//! What a pod's metrics page tells of the model server itself, apart from its load.

use podpick_wire::state::Load;

use super::adapters::Adapters;
use super::loaded::Loaded;
use crate::{MILLISECOND, Micros};

/// Assumed for a pod that does not report the size of its KV cache.
const DEFAULT_CAPACITY_TOKENS: u64 = 460_000;
/// No KV cache is larger, so a pod that says so is broken.
const MAX_CAPACITY_TOKENS: u64 = 1 << 32;
/// Assumed for a pod that does not report the size of its blocks. Few engines have larger ones.
const DEFAULT_BLOCK_TOKENS: u32 = 128;
/// A reading can be this old when it arrives. The controller sends what it has read every 50 ms.
const READING_LAG: Micros = 150 * MILLISECOND;

/// The numbers on a metrics page that move while the engine works.
#[derive(Clone, Copy, Default)]
struct Reading {
    generated_tokens: u64,
    requests: u32,
    kv_usage: f32,
}

/// Sizes are those of all its ranks together.
pub struct Server {
    pub capacity_tokens: u64,
    pub offload_tokens: Option<u64>,
    pub block_tokens: u32,
    /// The most tokens that a request may have, with its output.
    pub context_tokens: u32,
    pub keeps_prefixes: bool,
    /// A count of cached tokens in its responses means nothing.
    pub lacks_cached_count: bool,
    /// As a decode pod, it refuses a request that names no prefill pod.
    pub needs_prefill_pod: bool,
    pub adapters: Adapters,
    pub loaded: Loaded,
    /// When its metrics last showed that it had done some work.
    pub last_progress: Option<Micros>,
    /// Up to this time, its metrics would have shown every token. `None` if they count only whole requests.
    pub watched_until: Option<Micros>,
    last_reading: Reading,
    restarts: Option<u32>,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            capacity_tokens: DEFAULT_CAPACITY_TOKENS,
            offload_tokens: None,
            block_tokens: DEFAULT_BLOCK_TOKENS,
            context_tokens: u32::MAX,
            keeps_prefixes: true,
            lacks_cached_count: false,
            needs_prefill_pod: false,
            adapters: Adapters::default(),
            loaded: Loaded::default(),
            last_progress: None,
            watched_until: None,
            last_reading: Reading::default(),
            restarts: None,
        }
    }
}

impl Server {
    /// Takes what every scrape has, fresh or not. Returns whether the server has restarted.
    pub fn handle_scrape(&mut self, load: &Load) -> bool {
        if load.capacity_tokens > 0 {
            self.capacity_tokens = load.capacity_tokens.min(MAX_CAPACITY_TOKENS);
        }
        self.context_tokens = if load.context_tokens > 0 { load.context_tokens } else { u32::MAX };
        self.lacks_cached_count = load.lacks_cached_count;
        self.loaded.set(load.loaded.as_ref());
        // A new controller counts from zero again, which is no restart.
        self.restarts.replace(load.restarts).is_some_and(|before| load.restarts > before)
    }

    pub fn handle_new_reading(&mut self, now: Micros, load: &Load) {
        self.adapters.set(load.lora.as_ref());
        self.needs_prefill_pod = load.needs_prefill_pod;
        self.keeps_prefixes = !load.lacks_prefix_cache;
        self.offload_tokens = (load.offload_tokens > 0).then(|| load.offload_tokens.min(MAX_CAPACITY_TOKENS));
        if load.block_tokens > 0 {
            self.block_tokens = load.block_tokens;
        }
        let reading = Reading {
            generated_tokens: load.generated_tokens,
            requests: load.waiting.saturating_add(load.running),
            kv_usage: load.kv_usage,
        };
        let before = std::mem::replace(&mut self.last_reading, reading);
        // A long prefill makes no token, but it fills the cache.
        let is_prefilling = reading.requests == before.requests && reading.kv_usage > before.kv_usage;
        if reading.generated_tokens > before.generated_tokens || is_prefilling {
            self.last_progress = Some(now);
        }
        self.watched_until = load.counts_each_token.then_some(now.saturating_sub(READING_LAG));
    }
}
