//! Counts a request's tokens, and learns from them: bytes to a token, output speed, and what the cache really has.

use podpick_wire::counters::Count;

use super::Entry;
use crate::Micros;
use crate::cache::Evidence;
use crate::event::Usage;
use crate::pod::model_engine;
use crate::pool::Pool;

/// A shorter stream may come in one piece.
const FEWEST_TOKENS_TO_TIME: u32 = 9;

impl Entry {
    pub fn handle_usage(&mut self, now: Micros, pool: &mut Pool, mut usage: Usage) {
        usage.cached = self.cached_tokens(pool, usage);
        let pick = &self.live.pick;
        let [prompt, output, cached] =
            [usage.prompt, usage.output, usage.cached].map(|count| u64::from(count.unwrap_or(0)));
        let was_computed = self.first_token_at.is_some() || !self.live.awaits_token;
        let estimated_prompt = if usage.prompt.is_none() && was_computed {
            pool.calibration.tokens(pick.prompt.bytes) as u64
        } else {
            0
        };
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
            if usage.cached.is_none() {
                counters.add(Count::PromptTokensWithoutCacheCount, prompt);
            }
        });
        self.record.prompt_tokens = Some(prompt + estimated_prompt);
        self.record.output_tokens = Some(output + u64::from(usage.estimated_output));
        self.record.cached_tokens = usage.cached.map(u64::from);
        self.record.is_estimate = estimated_prompt > 0 || usage.estimated_output > 0;

        // The count for a continued response includes what was stored, which we did not read. A list with several answers
        // to one prompt counts that prompt each time.
        if let (Some(tokens), None) = (usage.prompt, pick.continues)
            && usage.items <= pick.batch.max(1)
        {
            pool.calibration.observe(&pick.prompt, tokens);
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
            pod.speed.observe_output(tokens, elapsed);
            if let Some(each) = elapsed.checked_div(tokens.into()) {
                self.count(pool, |counters| counters.add_output_token(each));
            }
        }
        self.time_answer(now, pool, output);
        if self.is_own() {
            pool.lanes.charge(pick, output.into());
        }
        if let Some(charge) = &mut self.charge {
            charge.output_tokens = output;
        }
    }

    /// An answer of `output` tokens has ended. Without a stream, its time includes that of its prefill.
    fn time_answer(&self, now: Micros, pool: &mut Pool, output: u32) {
        let (pick, typical) = (&self.live.pick, pool.typical());
        let Some(charge) = self.charge.as_ref().filter(|_| pick.sequences() == 1 && !self.was_moved) else {
            return;
        };
        let (start, prefill) = match (self.first_token_at, charge.nominal_seconds) {
            (Some(first_token_at), _) if pick.stream && output >= FEWEST_TOKENS_TO_TIME => {
                (first_token_at, 0.0)
            }
            (_, Some(prefill)) if !pick.stream && output > 1 => (self.sent_at, prefill),
            _ => return,
        };
        let resident_tokens = charge.rank(pool).map_or(0.0, |rank| rank.resident_tokens(typical));
        if let Some(pod) = charge.pod(pool) {
            pod.speed.observe_answer(
                prefill + model_engine::answer_seconds(output, resident_tokens),
                now.saturating_sub(start),
            );
        }
    }

    /// What the response tells of the cache, which is not always what it says.
    fn cached_tokens(&self, pool: &mut Pool, usage: Usage) -> Option<u32> {
        if self
            .charge
            .as_ref()
            .and_then(|charge| charge.pod(pool))
            .is_some_and(|pod| pod.server.lacks_cached_count)
        {
            return None;
        }
        if !usage.may_omit_miss || usage.prompt.is_none() {
            return usage.cached;
        }
        pool.tells_hits_on_messages |= usage.cached.is_some();
        usage.cached.or(pool.tells_hits_on_messages.then_some(0))
    }

    fn check_index(&self, pool: &mut Pool, prompt_tokens: u32, cached_tokens: u32) {
        // With a prefill pod or a batch, the count is not about this one prefix on this one pod.
        if self.live.prefill.is_some() || self.live.pick.batch > 1 {
            return;
        }
        let Some(charge) = &self.charge else { return };
        let Some(pod) = pool.pods.get(charge.slot) else { return };
        let evidence = Evidence {
            predicted: charge.hit,
            prompt_bytes: self.live.pick.prompt.bytes,
            prompt_tokens,
            cached_tokens,
            block_tokens: pod.server.block_tokens,
            learns_size: pool.offload_tokens(pod).is_none(),
        };
        evidence.correct(&mut pool.index);
    }
}
