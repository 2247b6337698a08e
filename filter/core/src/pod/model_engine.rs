//! How long prefills and answers take on one engine. Each pod's speed is a multiple of it.

/// Prefill speed of an 8B model on one H100.
const SECONDS_PER_TOKEN: f64 = 28e-6;
/// Attention makes a token at this position twice as slow as the first.
const DOUBLING_POSITION: f64 = 30_000.0;
/// One step of decoding on that engine, and what each token in the batch adds to it.
const DECODE_SECONDS: f64 = 6.6e-3;
const DECODE_SECONDS_PER_RESIDENT_TOKEN: f64 = 46e-9;
/// Loading a token from an offload tier takes about this share of the time to compute it. Dynamo assumes the same.
pub const OFFLOAD_COST: f64 = 0.25;

/// The seconds it takes the model engine to prefill the last `uncached` of `tokens` tokens, in `batch` prompts.
pub fn nominal_seconds(tokens: f64, uncached: f64, batch: u32) -> f64 {
    let position = (tokens - uncached / 2.0) / f64::from(batch.max(1));
    uncached * SECONDS_PER_TOKEN * (1.0 + position * DOUBLING_POSITION.recip())
}

/// The seconds it takes the model engine to give `tokens` tokens, in a batch that holds `resident_tokens`.
pub fn answer_seconds(tokens: u32, resident_tokens: f64) -> f64 {
    f64::from(tokens) * (DECODE_SECONDS + resident_tokens * DECODE_SECONDS_PER_RESIDENT_TOKEN)
}

/// The seconds it takes the model engine to bring `tokens` offloaded tokens back to the GPU.
pub fn loading_seconds(tokens: f64) -> f64 {
    tokens * SECONDS_PER_TOKEN * OFFLOAD_COST
}

/// Converts a slowdown to tokens a second, or the reverse.
pub fn invert(slowdown_or_speed: f64) -> f64 {
    (SECONDS_PER_TOKEN * slowdown_or_speed).recip()
}
