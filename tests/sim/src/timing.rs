//! How long an engine takes over one step, from the sizes of a model and the data sheet of an H100.

/// Dense 16-bit arithmetic, and memory bandwidth.
const FLOPS: f64 = 989e12;
const BYTES_PER_SECOND: f64 = 3.35e12;
/// At this share of the peak, Qwen3-32B on two GPUs prefills the 15,928 tokens a second that llm-d has published.
const COMPUTE_EFFICIENCY: f64 = 0.6;
/// These three are estimates.
const MEMORY_EFFICIENCY: f64 = 0.85;
const OVERHEAD_SECONDS: f64 = 1e-3;
const HOST_BYTES_PER_SECOND: f64 = 25e9;
/// An adapter takes as long to load as the KV of this many tokens: about 30 ms. It is an estimate too.
const ADAPTER_TOKENS: usize = 6000;

/// All in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// Scheduling and sampling, once a step.
    pub overhead: f64,
    /// Reading the weights, once a step.
    pub weights: f64,
    /// Multiplying one token by the weights. This overlaps with reading them.
    pub per_token: f64,
    /// Attention in prefill, for one token and one token before it.
    pub per_token_pair: f64,
    /// Attention in decoding, which reads the KV of each token of the context.
    pub per_context_token: f64,
    /// Copying one token's KV from host memory.
    pub per_loaded_token: f64,
}

/// The work of one step.
#[derive(Default)]
pub struct Batch {
    pub tokens: usize,
    pub token_pairs: f64,
    pub context_tokens: usize,
    pub loaded_tokens: usize,
    pub loaded_adapters: usize,
    /// Seconds in which it does none of that.
    pub pause: f64,
}

struct Model {
    parameters: f64,
    layers: f64,
    /// The widths of a layer's queries and of its keys.
    query_width: f64,
    key_width: f64,
}

impl Timing {
    /// Llama 3.1 8B on one GPU.
    pub const LLAMA_8B: Self =
        Self::of(Model { parameters: 8.03e9, layers: 32.0, query_width: 4096.0, key_width: 1024.0 }, 1.0);
    /// Qwen3-32B on two.
    pub const QWEN_32B: Self =
        Self::of(Model { parameters: 32.8e9, layers: 64.0, query_width: 8192.0, key_width: 1024.0 }, 2.0);

    const fn of(model: Model, gpus: f64) -> Self {
        let flops = gpus * FLOPS * COMPUTE_EFFICIENCY;
        let bandwidth = gpus * BYTES_PER_SECOND * MEMORY_EFFICIENCY;
        // A key and a value in each layer, of two bytes a number.
        let kv_bytes = 4.0 * model.layers * model.key_width;
        Self {
            overhead: OVERHEAD_SECONDS,
            weights: 2.0 * model.parameters / bandwidth,
            per_token: 2.0 * model.parameters / flops,
            per_token_pair: 4.0 * model.layers * model.query_width / flops,
            per_context_token: kv_bytes / bandwidth,
            per_loaded_token: kv_bytes / (gpus * HOST_BYTES_PER_SECOND),
        }
    }

    pub fn faster(self, times: f64) -> Self {
        Self {
            overhead: self.overhead / times,
            weights: self.weights / times,
            per_token: self.per_token / times,
            per_token_pair: self.per_token_pair / times,
            per_context_token: self.per_context_token / times,
            per_loaded_token: self.per_loaded_token / times,
        }
    }

    pub fn seconds(&self, batch: &Batch) -> f64 {
        self.overhead
            + self.weights.max(batch.tokens as f64 * self.per_token)
            + batch.token_pairs * self.per_token_pair
            + batch.context_tokens as f64 * self.per_context_token
            + (batch.loaded_tokens + batch.loaded_adapters * ADAPTER_TOKENS) as f64 * self.per_loaded_token
            + batch.pause
    }

    /// As llm-d calibrates it: over a prompt of 8,192 tokens.
    pub fn prefill_tokens_per_second(&self) -> f64 {
        8192.0 / self.seconds(&Batch { tokens: 8192, token_pairs: 8192.0 * 4096.0, ..Batch::default() })
    }
}
