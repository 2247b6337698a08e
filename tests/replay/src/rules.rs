//! The rules that podpick's peers have published, written anew, at their defaults.

use std::collections::HashMap;

use clap::ValueEnum;
use fastrand::Rng;
use podpick_sim::engine::{Engine, Gauges, Shape, Token};
use podpick_sim::lru::Lru;
use rustc_hash::FxHashMap;

use crate::call::Call;

/// What Dynamo counts a block in host memory as, against one on the GPU.
const HOST_HIT: f64 = 0.75;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Rule {
    RoundRobin,
    LeastRequest,
    /// The EPP of v1.5, which matches 4,096 tokens.
    Epp,
    /// Today's, with no such cap.
    EppFull,
    /// SGLang's cache_aware, which vllm-router shares.
    Sglang,
    Smg,
    /// llm-d's guide.
    Llmd,
    /// The same, on an index fed by the engines' KV events.
    LlmdPrecise,
    /// Fed by KV events too.
    Dynamo,
    Lmetric,
    Podpick,
}

impl Rule {
    pub fn peers() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied().filter(|&rule| rule != Self::Podpick)
    }

    /// Whether it looks at neither prompts nor metrics.
    pub fn is_plain(self) -> bool {
        matches!(self, Self::RoundRobin | Self::LeastRequest)
    }

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

#[derive(Default)]
struct View {
    index: Lru,
    requests: f64,
    /// The uncached tokens of its requests that have no first token.
    prefilling: f64,
    /// The blocks of its requests, and how many hold each.
    active: FxHashMap<u64, u32>,
    load: Gauges,
    /// The number of its latest request.
    last_turn: usize,
}

/// One replica of a peer. It knows its own requests and the scrapes. It takes each rank for a pod of its own, and
/// is told the engines' speed and the size of their tiers.
pub struct Peer {
    rule: Rule,
    shape: Shape,
    pods: Vec<View>,
    /// Each request's pod, uncached tokens and blocks.
    open: HashMap<usize, (usize, f64, Vec<u64>)>,
    turn: usize,
    rng: Rng,
}

impl Peer {
    pub fn new(rule: Rule, pods: usize, shape: Shape, rng: Rng) -> Self {
        Self {
            rule,
            shape,
            pods: (0..pods).map(|_| View::default()).collect(),
            open: HashMap::new(),
            turn: 0,
            rng,
        }
    }

    /// Only the rules that KV events feed look at `engines`, and they get those events without delay.
    pub fn pick(
        &mut self,
        id: usize,
        call: &Call,
        engines: &[Engine],
        may_take: impl Fn(usize) -> bool,
    ) -> usize {
        let (tokens, block_tokens) = (call.prompt_tokens, self.shape.block_tokens);
        let blocks = if self.rule.is_plain() { &[] } else { &call.blocks[..] };
        let seen =
            if self.rule == Rule::Epp { &blocks[..blocks.len().min(4096 / block_tokens)] } else { blocks };
        let matched = |(view, engine): (&View, &Engine)| match self.rule {
            Rule::LlmdPrecise | Rule::Dynamo => {
                let (on_gpu, on_host) = engine.cached_blocks(seen);
                on_gpu as f64 + on_host as f64 * HOST_HIT
            }
            _ => view.index.matched(seen) as f64,
        };
        let matched: Vec<_> = self.pods.iter().zip(engines).map(matched).collect();
        let share: Vec<_> = matched.iter().map(|&count| count / seen.len().max(1) as f64).collect();
        let uncached: Vec<_> =
            matched.iter().map(|count| tokens as f64 - count * block_tokens as f64).collect();
        let costs = self.costs(&share, &uncached, blocks);
        let ties: Vec<_> = costs.iter().map(|_| self.rng.u32(..)).collect();
        let pod = (0..costs.len())
            .filter(|&pod| may_take(pod))
            .min_by(|&a, &b| costs[a].total_cmp(&costs[b]).then(ties[a].cmp(&ties[b])))
            .unwrap_or(0);

        self.turn += 1;
        let view = &mut self.pods[pod];
        // The radix trees are bounded by a node count that these traces never reach.
        let capacity = if matches!(self.rule, Rule::Sglang | Rule::Smg) {
            usize::MAX
        } else {
            self.shape.blocks.max(self.shape.host_blocks)
        };
        view.index.insert(seen, capacity);
        view.last_turn = self.turn;
        view.requests += 1.0;
        view.prefilling += uncached[pod];
        for &block in blocks {
            *view.active.entry(block).or_default() += 1;
        }
        self.open.insert(id, (pod, uncached[pod], blocks.to_vec()));
        pod
    }

    pub fn handle_token(&mut self, token: Token) {
        let id = token.id as usize;
        if token.index == 0 {
            let (pod, uncached, _) = &self.open[&id];
            self.pods[*pod].prefilling -= uncached;
        }
        if token.last {
            self.handle_end(id);
        }
    }

    pub fn handle_end(&mut self, id: usize) {
        let (pod, _, blocks) = self.open.remove(&id).expect("a request ends once");
        let view = &mut self.pods[pod];
        view.requests -= 1.0;
        for block in blocks {
            if let Some(holders @ 2..) = view.active.remove(&block) {
                view.active.insert(block, holders - 1);
            }
        }
    }

    pub fn handle_scrape(&mut self, gauges: impl Iterator<Item = Gauges>) {
        for (view, load) in self.pods.iter_mut().zip(gauges) {
            view.load = load;
        }
    }

    fn costs(&self, share: &[f64], uncached: &[f64], blocks: &[u64]) -> Vec<f64> {
        let each = |cost: &dyn Fn(usize, &View) -> f64| {
            self.pods.iter().enumerate().map(|(pod, view)| cost(pod, view)).collect::<Vec<_>>()
        };
        let (least, most) = (
            |all: &[f64]| all.iter().copied().fold(f64::MAX, f64::min),
            |all: &[f64]| all.iter().copied().fold(0.0, f64::max),
        );
        let requests = each(&|_, view| view.requests);
        let best_match = each(&|pod, view| view.requests * 1e-9 - share[pod]);
        match self.rule {
            Rule::RoundRobin | Rule::Podpick => each(&|_, view| view.last_turn as f64),
            Rule::LeastRequest => requests,
            Rule::Epp | Rule::EppFull => {
                let queues = each(&|_, view| view.load.waiting as f64);
                let queue =
                    |pod: usize| (queues[pod] - least(&queues)) / (most(&queues) - least(&queues)).max(1.0);
                each(&|pod, view| 2.0 * queue(pod) + 2.0 * view.load.kv_usage - 3.0 * share[pod])
            }
            Rule::Sglang => {
                let is_uneven =
                    most(&requests) - least(&requests) > 64.0 && most(&requests) > 1.5 * least(&requests);
                if is_uneven || most(share) <= 0.3 { requests } else { best_match }
            }
            Rule::Smg => {
                let mean = requests.iter().sum::<f64>() / requests.len() as f64;
                let deviation = (requests.iter().map(|count| (count - mean).powi(2)).sum::<f64>()
                    / requests.len() as f64)
                    .sqrt();
                let bound = (1.5 * mean).max(mean + (2.0 * deviation).clamp(4.0, 64.0));
                let holder = best_match.iter().position(|&cost| cost == least(&best_match)).unwrap_or(0);
                if share[holder] > 0.3 && requests[holder] <= bound {
                    best_match
                } else {
                    each(&|_, view| view.requests + if view.load.waiting >= 8 { 1e6 } else { 0.0 })
                }
            }
            Rule::Llmd | Rule::LlmdPrecise => {
                let speed = self.shape.timing.prefill_tokens_per_second();
                let waits = |sticky: bool| {
                    least(&each(&|pod, view| {
                        if (share[pod] >= 0.8) == sticky { view.prefilling / speed } else { f64::MAX }
                    }))
                };
                let sticks = most(share) >= 0.8 && waits(true) - waits(false) <= 18.0;
                each(&|pod, view| {
                    if sticks && share[pod] < 0.8 { f64::MAX } else { view.prefilling + uncached[pod] }
                })
            }
            Rule::Dynamo => each(&|pod, view| {
                let active = view.active.len()
                    + blocks.iter().filter(|block| !view.active.contains_key(block)).count();
                (view.prefilling + uncached[pod]) / self.shape.block_tokens as f64 + active as f64
            }),
            Rule::Lmetric => each(&|pod, view| (view.prefilling + uncached[pod]) * (view.requests + 1.0)),
        }
    }
}
