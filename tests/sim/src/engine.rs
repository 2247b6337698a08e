//! First come first served, with continuous batching and chunked prefill. It has no clock: each step says
//! how long it took.

use std::collections::VecDeque;

use crate::cache::Cache;

const PREFILL_CHUNK: usize = 8192;
const STEP_SECONDS: f64 = 6e-3;
const PREFILL_SECONDS_PER_TOKEN: f64 = 28e-6;
const DOUBLING_POSITION: f64 = 30_000.0;
const SECONDS_PER_SEQUENCE: f64 = 30e-6;
const SECONDS_PER_CONTEXT_TOKEN: f64 = 0.043e-6;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub block_tokens: usize,
    pub blocks: usize,
    pub max_running: usize,
}

impl Default for Shape {
    fn default() -> Self {
        Self { block_tokens: 16, blocks: 28_800, max_running: 256 }
    }
}

pub struct Job {
    pub id: u64,
    /// One for each full block of the prompt, covering all before it.
    pub hashes: Vec<u64>,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
}

/// One more token of a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Token {
    pub id: u64,
    /// From 0.
    pub index: usize,
    pub last: bool,
    pub cached_tokens: usize,
}

struct Running {
    job: Job,
    /// All the blocks it holds, and those of them that are shared.
    blocks: usize,
    shared: usize,
    cached_tokens: usize,
    prefilled: usize,
    generated: usize,
}

pub struct Engine {
    shape: Shape,
    cache: Cache,
    waiting: VecDeque<Job>,
    running: Vec<Running>,
}

impl Engine {
    pub fn new(shape: Shape) -> Self {
        Self { shape, cache: Cache::new(shape.blocks), waiting: VecDeque::new(), running: Vec::new() }
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn kv_usage(&self) -> f64 {
        self.cache.usage()
    }

    /// How many of the leading blocks are cached, as the KV events of a real engine would tell.
    pub fn cached_blocks(&self, hashes: &[u64]) -> usize {
        self.cache.cached(hashes)
    }

    /// The prompt tokens that are still to be computed.
    pub fn unfilled_tokens(&self) -> usize {
        let uncached =
            |job: &Job| job.prompt_tokens - self.cached_blocks(&job.hashes) * self.shape.block_tokens;
        let begun = self.running.iter().map(|running| running.job.prompt_tokens - running.prefilled);
        self.waiting.iter().map(uncached).chain(begun).sum()
    }

    /// Returns false for a job that the cache could never hold.
    pub fn submit(&mut self, job: Job) -> bool {
        let fits = self.blocks_for(&job) <= self.shape.blocks;
        self.waiting.extend(fits.then_some(job));
        fits
    }

    pub fn reset_prefix_cache(&mut self) {
        self.cache.reset();
    }

    pub fn cancel(&mut self, id: u64) {
        self.waiting.retain(|job| job.id != id);
        self.retire(|running| running.job.id == id);
    }

    /// Runs one batch. Returns the seconds it took and the tokens ready after them, or `None` when idle.
    pub fn step(&mut self) -> Option<(f64, Vec<Token>)> {
        self.retire(|running| running.generated >= running.job.output_tokens);
        let (mut seconds, mut budget, mut tokens) = (STEP_SECONDS, PREFILL_CHUNK, Vec::new());
        for index in 0.. {
            if index == self.running.len() && (budget == 0 || !self.admit()) {
                break;
            }
            let running = &mut self.running[index];
            let job = &running.job;
            let chunk = (job.prompt_tokens - running.prefilled).min(budget);
            let position = running.prefilled as f64 + chunk as f64 / 2.0;
            seconds += SECONDS_PER_SEQUENCE
                + chunk as f64 * PREFILL_SECONDS_PER_TOKEN * (1.0 + position / DOUBLING_POSITION);
            budget -= chunk;
            running.prefilled += chunk;
            let computed =
                (running.prefilled / self.shape.block_tokens).clamp(running.shared, job.hashes.len());
            self.cache.publish(&job.hashes[running.shared..computed]);
            running.shared = computed;
            if running.prefilled == job.prompt_tokens {
                if chunk == 0 {
                    seconds += (job.prompt_tokens + running.generated) as f64 * SECONDS_PER_CONTEXT_TOKEN;
                }
                let last = running.generated + 1 >= job.output_tokens;
                tokens.push(Token {
                    id: job.id,
                    index: running.generated,
                    last,
                    cached_tokens: running.cached_tokens,
                });
                running.generated += 1;
            }
        }
        (!self.running.is_empty()).then_some((seconds, tokens))
    }

    fn admit(&mut self) -> bool {
        let Some(job) = self.waiting.front().filter(|_| self.running.len() < self.shape.max_running) else {
            return false;
        };
        let blocks = self.blocks_for(job);
        let Some(shared) = self.cache.admit(&job.hashes, blocks) else { return false };
        let job = self.waiting.pop_front().expect("it was there a moment ago");
        // The last token is always computed, since the first output comes from it.
        let cached_tokens = (shared * self.shape.block_tokens).min(job.prompt_tokens.saturating_sub(1));
        self.running.push(Running {
            job,
            blocks,
            shared,
            cached_tokens,
            prefilled: cached_tokens,
            generated: 0,
        });
        true
    }

    fn retire(&mut self, done: impl Fn(&Running) -> bool) {
        for running in self.running.extract_if(.., |running| done(running)) {
            self.cache.release(&running.job.hashes[..running.shared], running.blocks - running.shared);
        }
    }

    fn blocks_for(&self, job: &Job) -> usize {
        (job.prompt_tokens + job.output_tokens).div_ceil(self.shape.block_tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(id: u64, blocks: std::ops::Range<u64>) -> Job {
        Job {
            id,
            prompt_tokens: blocks.clone().count() * 100 + 1,
            hashes: blocks.collect(),
            output_tokens: 3,
        }
    }

    fn engine() -> Engine {
        Engine::new(Shape { block_tokens: 100, blocks: 10, max_running: 8 })
    }

    /// The job's time to first token and its cached tokens.
    fn run(engine: &mut Engine, job: Job) -> (f64, usize) {
        assert!(engine.submit(job));
        let steps: Vec<_> = std::iter::from_fn(|| engine.step()).collect();
        assert_eq!((steps.len(), engine.kv_usage()), (3, 0.0));
        (steps[0].0, steps[0].1[0].cached_tokens)
    }

    #[test]
    fn a_cached_prefix_is_faster_until_it_is_evicted_from_its_end() {
        let mut engine = engine();
        let (cold, warm) = (run(&mut engine, job(1, 0..6)), run(&mut engine, job(2, 0..6)));
        assert!((cold.1, warm.1) == (0, 600) && warm.0 < cold.0 / 2.0);
        run(&mut engine, job(3, 100..106));
        assert_eq!(run(&mut engine, job(4, 0..6)).1, 300);
    }

    #[test]
    fn a_job_waits_for_room_and_gets_it_when_another_is_cancelled() {
        let mut engine = engine();
        assert!(
            engine.submit(job(1, 0..6)) && engine.submit(job(2, 10..16)) && !engine.submit(job(3, 20..40))
        );
        engine.step();
        assert_eq!((engine.running(), engine.waiting()), (1, 1));
        engine.cancel(1);
        assert_eq!(engine.step().unwrap().1[0].id, 2);
    }
}
