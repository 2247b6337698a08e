//! vLLM's scheduler: first come first served, with continuous batching and chunked prefill. A request needs room for
//! its prompt alone, and grows. When the cache is full, the newest request is preempted, and is computed again later.
//!
//! The engine has no clock: each step says how long it took.

#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::cache::Cache;
use crate::lru::Lru;
use crate::timing::{Batch, Timing};

/// The most tokens in one step.
const TOKEN_BUDGET: usize = 8192;
/// A cold engine is slow over this many prompts, while it compiles kernels.
const COLD_PROMPTS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub block_tokens: usize,
    pub blocks: usize,
    /// The size of the offload tier in host memory. It keeps a copy of what is on the GPU.
    pub host_blocks: usize,
    /// Its slots, as `--max-num-seqs` sets them.
    pub max_running: usize,
    /// As `--max-loras` sets it.
    pub adapter_slots: usize,
    /// The seconds that each of its first prompts takes longer.
    pub warm_up: f64,
    pub timing: Timing,
}

impl Shape {
    pub const DEFAULT: Self = Self {
        block_tokens: 16,
        blocks: 28_800,
        host_blocks: 0,
        max_running: 1024,
        adapter_slots: 2,
        warm_up: 0.0,
        timing: Timing::LLAMA_8B,
    };
}

#[derive(Default)]
pub struct Job {
    pub id: u64,
    /// One for each full block of the prompt, covering all before it.
    pub hashes: Vec<u64>,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    pub adapter: Option<u64>,
    /// vLLM reads no cache for a request with `prompt_logprobs`.
    pub skips_cache: bool,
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

#[derive(Clone, Copy, Default)]
pub struct Gauges {
    pub waiting: usize,
    pub running: usize,
    pub kv_usage: f64,
    pub generated_tokens: u64,
}

struct Sequence {
    /// Its hashes grow with its output.
    job: Job,
    /// All the blocks it holds, and those of them that are shared.
    blocks: usize,
    shared: usize,
    /// What was cached of its prompt when it was first admitted.
    cached_tokens: Option<usize>,
    computed: usize,
    generated: usize,
}

impl Sequence {
    fn length(&self) -> usize {
        self.job.prompt_tokens + self.generated
    }
}

pub struct Engine {
    shape: Shape,
    cache: Cache,
    host: Lru,
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
    /// The requests that the last step left waiting.
    left_waiting: usize,
    gauges: Gauges,
    /// The adapters on the GPU, most recently used last.
    adapters: Vec<u64>,
    admitted: usize,
}

impl Engine {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            cache: Cache::new(shape.blocks),
            host: Lru::default(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            left_waiting: 0,
            gauges: Gauges::default(),
            adapters: Vec::new(),
            admitted: 0,
        }
    }

    pub fn requests(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    /// As of the end of the last step. They lack the requests that came during it or since.
    pub fn gauges(&self) -> Gauges {
        self.gauges
    }

    /// The adapters of its running and its waiting requests.
    pub fn adapters_asked_for(&self) -> Vec<u64> {
        let adapters = self.running.iter().chain(&self.waiting).filter_map(|sequence| sequence.job.adapter);
        Vec::from_iter(adapters.collect::<BTreeSet<_>>())
    }

    fn adapters_in_use(&self) -> Vec<u64> {
        let is_used =
            |&adapter: &u64| self.running.iter().any(|sequence| sequence.job.adapter == Some(adapter));
        self.adapters.iter().copied().filter(is_used).collect()
    }

    /// How many of the leading blocks are on the GPU, and how many more in host memory, as KV events would tell.
    pub fn cached_blocks(&self, hashes: &[u64]) -> (usize, usize) {
        let on_gpu = self.cache.cached(hashes);
        (on_gpu, self.host.matched(&hashes[on_gpu..]))
    }

    /// The prompt tokens that are still to be computed.
    pub fn unfilled_tokens(&self) -> usize {
        let unfilled = |sequence: &Sequence| {
            let cached = self.cache.cached(&sequence.job.hashes) * self.shape.block_tokens;
            sequence.job.prompt_tokens.saturating_sub(sequence.computed.max(cached))
        };
        self.waiting.iter().chain(&self.running).map(unfilled).sum()
    }

    /// Returns false for a job that the cache could never hold.
    pub fn submit(&mut self, job: Job) -> bool {
        let fits = job.prompt_tokens + job.output_tokens <= self.shape.blocks * self.shape.block_tokens;
        if fits {
            self.waiting.push_back(Sequence {
                job,
                blocks: 0,
                shared: 0,
                cached_tokens: None,
                computed: 0,
                generated: 0,
            });
        }
        fits
    }

    pub fn cancel(&mut self, id: u64) {
        self.waiting.retain(|sequence| sequence.job.id != id);
        self.retire(|sequence| sequence.job.id == id);
    }

    /// Runs one batch, and gives `emit` the tokens that are ready after it. Returns its seconds, or `None` when idle.
    pub fn step(&mut self, mut emit: impl FnMut(Token)) -> Option<f64> {
        self.retire(|sequence| sequence.generated >= sequence.job.output_tokens);
        let waiting = self.left_waiting.min(self.waiting.len());
        self.gauges =
            Gauges { waiting, running: self.running.len(), kv_usage: self.cache.usage(), ..self.gauges };

        let may_admit = !self.grow_or_preempt();
        let (mut batch, mut place) = (Batch::default(), 0);
        while batch.tokens < TOKEN_BUDGET
            && (place < self.running.len() || (may_admit && self.admit(&mut batch)))
        {
            if let Some(token) = self.compute(place, &mut batch) {
                self.gauges.generated_tokens += 1;
                emit(token);
            }
            place += 1;
        }
        self.left_waiting = self.waiting.len();
        (self.requests() > 0).then(|| self.shape.timing.seconds(&batch))
    }

    /// Gives each running request the blocks for its next token. Returns whether any had to be preempted for that.
    fn grow_or_preempt(&mut self) -> bool {
        let (mut place, running_before) = (0, self.running.len());
        while let Some(sequence) = self.running.get_mut(place) {
            if sequence.length() <= sequence.blocks * self.shape.block_tokens {
                place += 1;
            } else if self.cache.reserve(1) {
                sequence.blocks += 1;
            } else if let Some(newest) = self.running.pop() {
                self.release(&newest);
                self.waiting.push_front(Sequence { blocks: 0, shared: 0, computed: 0, ..newest });
            }
        }
        self.running.len() < running_before
    }

    fn admit(&mut self, batch: &mut Batch) -> bool {
        let block_tokens = self.shape.block_tokens;
        let Some(place) = self.next_to_admit() else { return false };
        let next = &self.waiting[place];
        let blocks = next.length().div_ceil(block_tokens);
        let hashes = if next.job.skips_cache { &[] } else { &next.job.hashes[..] };
        let Some(shared) = self.cache.admit(hashes, blocks) else { return false };
        let loaded = self.host.matched(&hashes[shared..]);
        batch.loaded_tokens += loaded * block_tokens;
        // The last token is always computed, since the next output comes from it.
        let computed = ((shared + loaded) * block_tokens).min(next.length() - 1);
        let next = self.waiting.remove(place).expect("it was there a moment ago");
        if let Some(adapter) = next.job.adapter {
            self.load_adapter(adapter, batch);
        }
        self.admitted += 1;
        if self.admitted <= COLD_PROMPTS {
            batch.pause += self.shape.warm_up;
        }
        let cached_tokens = next.cached_tokens.or(Some(computed));
        self.running.push(Sequence { blocks, shared, cached_tokens, computed, ..next });
        true
    }

    /// The place of the first waiting request that has a slot. One whose adapter has no room is passed over.
    fn next_to_admit(&self) -> Option<usize> {
        if self.running.len() >= self.shape.max_running || self.waiting.is_empty() {
            return None;
        }
        let in_use = self.adapters_in_use();
        let has_room = |adapter| in_use.len() < self.shape.adapter_slots || in_use.contains(&adapter);
        self.waiting.iter().position(|sequence| sequence.job.adapter.is_none_or(has_room))
    }

    fn load_adapter(&mut self, adapter: u64, batch: &mut Batch) {
        if !self.adapters.contains(&adapter) {
            batch.loaded_adapters += 1;
            let in_use = self.adapters_in_use();
            let idle = self.adapters.iter().position(|loaded| !in_use.contains(loaded));
            if let Some(place) = idle.filter(|_| self.adapters.len() >= self.shape.adapter_slots) {
                self.adapters.remove(place);
            }
        }
        self.adapters.retain(|&loaded| loaded != adapter);
        self.adapters.push(adapter);
    }

    /// Adds as much of a running request to the batch as fits.
    fn compute(&mut self, place: usize, batch: &mut Batch) -> Option<Token> {
        let sequence = &mut self.running[place];
        let chunk = (sequence.length() - sequence.computed).min(TOKEN_BUDGET - batch.tokens);
        batch.tokens += chunk;
        if chunk == 1 {
            batch.context_tokens += sequence.computed;
        } else {
            batch.token_pairs += chunk as f64 * (sequence.computed as f64 + chunk as f64 / 2.0);
        }
        sequence.computed += chunk;
        let job = &mut sequence.job;
        while (sequence.shared + 1) * self.shape.block_tokens <= sequence.computed {
            if sequence.shared == job.hashes.len() {
                // Output stays cached too. No later prompt matches it, as when a template drops reasoning.
                job.hashes.push(xxh3_64_with_seed(&sequence.shared.to_le_bytes(), job.id));
            }
            self.cache.publish(&job.hashes[sequence.shared..=sequence.shared]);
            sequence.shared += 1;
        }
        if sequence.computed < sequence.length() {
            return None;
        }
        sequence.generated += 1;
        Some(Token {
            id: sequence.job.id,
            index: sequence.generated - 1,
            last: sequence.generated >= sequence.job.output_tokens,
            cached_tokens: sequence.cached_tokens.unwrap_or(0),
        })
    }

    fn retire(&mut self, is_done: impl Fn(&Sequence) -> bool) {
        while let Some(place) = self.running.iter().position(&is_done) {
            let sequence = self.running.remove(place);
            self.release(&sequence);
        }
    }

    fn release(&mut self, sequence: &Sequence) {
        let shared = &sequence.job.hashes[..sequence.shared];
        self.cache.release(shared, sequence.blocks - sequence.shared);
        if self.shape.host_blocks > 0 {
            self.host.insert(shared, self.shape.host_blocks);
        }
    }
}
