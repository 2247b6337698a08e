//! Counts a request's tokens, and learns from them: bytes to a token, output speed, and what the cache really has.

use podpick_wire::counters::Count;

use super::Entry;
use crate::Micros;
use crate::event::Usage;
use crate::router::pool::Pool;

/// A prediction of fewer tokens than this, past the last whole block, is lost in the error of counting by bytes.
const FEWEST_TOKENS_TO_CHECK: f64 = 64.0;
/// Counting by bytes can be off by this share of a prefix.
const COUNTING_ERROR: f64 = 0.2;
/// A pod that had less than this share of what the index predicted contradicts it.
const CONTRADICTING_SHARE: f64 = 0.5;
/// One that had more than this share bears it out.
const AGREEING_SHARE: f64 = 0.8;

impl Entry {
    pub(super) fn handle_usage(&mut self, now: Micros, pool: &mut Pool, usage: Usage) {
        let pick = &self.live.pick;
        let [prompt, output, cached] =
            [usage.prompt, usage.output, usage.cached].map(|count| u64::from(count.unwrap_or(0)));
        let was_computed = self.first_token_at.is_some() || !self.live.awaits_token;
        let estimated_prompt =
            if usage.prompt.is_none() && was_computed { pool.tokens(pick.prompt.bytes) as u64 } else { 0 };
        let predicted = match (&self.charge, usage.cached) {
            (Some(charge), Some(_)) => charge.cached_tokens,
            _ => 0,
        };
        self.count(pool, |counters| {
            counters.add(Count::PromptTokens, prompt);
            counters.add(Count::OutputTokens, output);
            counters.add(Count::CachedTokens, cached);
            counters.add(Count::EstimatedPromptTokens, estimated_prompt);
            counters.add(Count::EstimatedOutputTokens, usage.estimated_output.into());
            counters.add(Count::PredictedCachedTokens, predicted);
        });

        // The count for a continued response includes what was stored, which we did not read.
        if let (Some(tokens), None) = (usage.prompt, pick.continues) {
            pool.calibrate(&pick.prompt, tokens);
            if let Some(cached) = usage.cached {
                self.check_index(pool, tokens, cached);
            }
        }
        let output = usage.output.unwrap_or(usage.estimated_output);
        if pick.stream
            && pick.sequences() == 1
            && let Some(first_token_at) = self.first_token_at
            && let Some(pod) = self.charge.as_ref().and_then(|charge| charge.pod(pool))
        {
            let (tokens, elapsed) = (output.saturating_sub(1), now.saturating_sub(first_token_at));
            pod.observe_output(tokens, elapsed);
            if let Some(each) = elapsed.checked_div(tokens.into()) {
                self.count(pool, |counters| counters.add_output_token(each));
            }
        }
        if self.is_own() {
            pool.queue.charge(pick, output.into());
        }
        if let Some(charge) = &mut self.charge {
            charge.output_tokens = output;
        }
    }

    /// Believes the engine over the index, where the two disagree on what was cached.
    fn check_index(&self, pool: &mut Pool, prompt_tokens: u32, cached_tokens: u32) {
        let pick = &self.live.pick;
        pool.index.observe_cached_tokens(cached_tokens);
        // With a prefill pod or a batch, the count is not about this one prefix on this one pod.
        let (Some(charge), None, 0..=1) = (&self.charge, &self.live.prefill, pick.batch) else { return };
        let Some(pod) = pool.pods.get(charge.slot) else { return };
        let (hit, cache, block_tokens) = (charge.hit, charge.cache(), f64::from(pod.cache().block_tokens));
        let learns_size = pool.offload_tokens(pod).is_none();
        let tokens =
            |bytes: u32| f64::from(bytes) / f64::from(pick.prompt.bytes.max(1)) * f64::from(prompt_tokens);
        // Whether the engine had the `bytes` that follow the first `start`, if its count can tell.
        let had = |start: u32, bytes: u32| {
            let is_telling =
                tokens(bytes) >= (block_tokens + FEWEST_TOKENS_TO_CHECK).max(tokens(start) * COUNTING_ERROR);
            is_telling.then(|| f64::from(cached_tokens) >= tokens(start) + tokens(bytes) / 2.0)
        };
        if let Some(was_hit) = had(hit.confirmed_bytes, hit.evicted_bytes) {
            pool.index.observe_evicted_blocks(was_hit);
        }
        let on_gpu = hit.confirmed_bytes.saturating_sub(hit.offloaded_bytes);
        if learns_size && had(on_gpu, hit.offloaded_bytes) == Some(false) {
            return pool.index.observe_offload_miss();
        }

        let expected = tokens(hit.confirmed_bytes) - block_tokens;
        if expected < FEWEST_TOKENS_TO_CHECK {
            return;
        }
        let found = f64::from(cached_tokens) / expected;
        let tested_doubt = hit.sure_bytes <= hit.confirmed_bytes / 2;
        if found < CONTRADICTING_SHARE {
            // The first miss puts the pod's blocks in doubt, and a second one proves the loss.
            if tested_doubt && let Some(released) = hit.released {
                pool.index.handle_lost_block(cache, released);
            }
            pool.index.set_doubt(cache, Some(self.sent_at));
        } else if found > AGREEING_SHARE && tested_doubt {
            pool.index.set_doubt(cache, None);
        }
    }
}
