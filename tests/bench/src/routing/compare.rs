//! podpick's four gateways beside the peers: on each workload, on other engines, and with tiers and ranks.

use podpick_core::request::prompt::mix;
use podpick_replay::rules::Rule;
use podpick_replay::setup::Setup;
use podpick_replay::summary::{Class, HEADING, Summary, measured};
use podpick_replay::trace::Trace;
use podpick_replay::{in_parallel, replay};
use podpick_sim::engine::Shape;
use podpick_sim::lru::Lru;

use crate::plot::{self, Bar};

/// How fast the engines are. The load grows with their speed.
const SPEEDS: [(&str, f64); 3] = [("1/3", 1.0 / 3.0), ("1", 1.0), ("3", 3.0)];
const BYTES_PER_TOKEN: [usize; 3] = [2, 4, 6];
const HOST_TIER_MULTIPLE: usize = 4;

pub struct Comparison<'a> {
    pub podpick: Setup,
    pub peers: Vec<Rule>,
    pub seeds: &'a [u64],
}

impl Comparison<'_> {
    /// A table for each trace, with every rule.
    pub fn by_rule(&self, traces: &[Trace]) -> anyhow::Result<()> {
        let mut panels = Vec::new();
        for trace in traces {
            let (name, rate, pooled) = (&trace.name, trace.rate, pooled_hits(&self.podpick, trace));
            println!(
                "\nSimulated: {name} at {rate} requests/s/pod, in ms. One pooled cache would hit {pooled:.1}%.\n"
            );
            println!(
                "| Rule | {HEADING} | As four replicas: first token | hits |\n|---|---|---|---|---|---|"
            );
            let mut bars = Vec::new();
            for rule in self.peers.iter().copied().chain([Rule::Podpick]) {
                let four = self.measure(&Setup { rule, ..self.podpick.clone() }, trace, 1.0);
                let is_ours = rule == Rule::Podpick;
                let main = if is_ours { four } else { self.measure(&self.podpick.single(rule), trace, 1.0) };
                println!("| {} | {} | {} | {:.1}% |", rule.name(), main.cells(), four.mean_cell(), four.hits);
                bars.push(Bar { name: rule.name(), value: main.mean, margin: main.margin, is_ours });
            }
            panels.push((name.clone(), bars));
        }
        plot::bars("routing-replay", "Mean time to first token, in ms, simulated", &panels)
    }

    /// One row for each trace and speed.
    pub fn by_engine(&self, traces: &[Trace]) {
        println!(
            "\nSimulated: mean time to first token in ms, and podpick's as a share of the best single peer's.\n"
        );
        println!(
            "| Workload | Speed | Best peer | podpick, at 2 / 4 / 6 bytes a token | Worst share |\n|---|---|---|---|---|"
        );
        let mut shares = Vec::new();
        for trace in traces {
            let variants = BYTES_PER_TOKEN.map(|bytes| trace.with_bytes_per_token(bytes));
            for (label, speed) in SPEEDS {
                let shape = Shape { timing: self.podpick.shape.timing.faster(speed), ..self.podpick.shape };
                let setup = Setup { shape, ..self.podpick.clone() };
                let (peer, best) = self.best_peer(&setup, trace, speed);
                let ours = variants.each_ref().map(|variant| self.measure(&setup, variant, speed));
                let worst = ours.iter().map(|summary| summary.mean / best.mean).fold(0.0, f64::max);
                let cells = ours.map(|summary| summary.mean_cell()).join(" / ");
                println!(
                    "| {} | {label} | {}, {peer} | {cells} | {worst:.2} |",
                    trace.name,
                    best.mean_cell()
                );
                shares.extend(ours.map(|summary| summary.mean / best.mean));
            }
        }
        let mean = (shares.iter().map(|share| share.ln()).sum::<f64>() / shares.len() as f64).exp();
        println!("\nThe geometric mean of all {} shares is {mean:.3}.", shares.len());
    }

    /// `ranked` has the traces for `ranks` engines behind each of `pods` ports.
    pub fn by_cache(&self, traces: &[Trace], ranked: &[Trace], pods: usize, ranks: usize) {
        println!("\nSimulated: mean time to first token in ms, and cache hits.\n");
        println!(
            "| Pods | Workload | Pooled hits | Best single peer | hits | podpick | hits |\n|---|---|---|---|---|---|---|"
        );
        let shape =
            Shape { host_blocks: HOST_TIER_MULTIPLE * self.podpick.shape.blocks, ..self.podpick.shape };
        let tiered = Setup { shape, ..self.podpick.clone() };
        let some_pods = self.podpick.pods.iter().step_by(self.podpick.pods.len() / pods).cloned().collect();
        let cases = [
            ("host tier", tiered.clone(), traces),
            ("host tier, which podpick must learn", Setup { tells_host_tier: false, ..tiered }, traces),
            ("ranks", Setup { pods: some_pods, ranks, ..self.podpick.clone() }, ranked),
        ];
        for (name, setup, traces) in cases {
            for trace in traces {
                let ((peer, best), ours) =
                    (self.best_peer(&setup, trace, 1.0), self.measure(&setup, trace, 1.0));
                println!(
                    "| {name} | {} | {:.1}% | {}, {peer} | {:.1}% | {} | {:.1}% |",
                    trace.name,
                    pooled_hits(&setup, trace),
                    best.mean_cell(),
                    best.hits,
                    ours.mean_cell(),
                    ours.hits
                );
            }
        }
    }

    fn best_peer(&self, setup: &Setup, trace: &Trace, load: f64) -> (String, Summary) {
        let results =
            self.peers.iter().map(|&rule| (rule.name(), self.measure(&setup.single(rule), trace, load)));
        results.min_by(|(_, a), (_, b)| a.mean.total_cmp(&b.mean)).unwrap_or_default()
    }

    /// The mean over the seeds, at `load` times the trace's own rate.
    fn measure(&self, setup: &Setup, trace: &Trace, load: f64) -> Summary {
        let rate = trace.rate * setup.engines() as f64 * load;
        Summary::mean_of(&in_parallel(self.seeds, |&seed| {
            Summary::of(measured(&replay::run(&setup.with_seed(seed), trace, rate, |_| {
                Some(Class::default())
            })))
        }))
    }
}

/// The hit rate of one cache as large as all the engines' together. Like theirs, it keeps the output too.
fn pooled_hits(setup: &Setup, trace: &Trace) -> f64 {
    let (mut cache, shape) = (Lru::default(), setup.shape);
    let mut hits = Vec::new();
    for (call, number) in trace.calls.iter().zip(0..) {
        hits.push((cache.matched(&call.blocks) * shape.block_tokens, call.prompt_tokens));
        let all_blocks = (call.prompt_tokens + call.output_tokens) / shape.block_tokens;
        let output = (call.blocks.len()..all_blocks).map(|place| mix(number, place as u64));
        let blocks: Vec<_> = call.blocks.iter().copied().chain(output).collect();
        cache.insert(&blocks, setup.engines() * shape.blocks.max(shape.host_blocks));
    }
    let (cached, tokens) = measured(&hits).iter().fold((0, 0), |sum, hit| (sum.0 + hit.0, sum.1 + hit.1));
    100.0 * cached as f64 / tokens as f64
}
