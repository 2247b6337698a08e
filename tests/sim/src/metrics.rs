//! Metrics pages with vLLM's names and about its size, or with SGLang's names.

use std::fmt::Write;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::engine::Shape;
use crate::fault::Fault;
use crate::pod::{Flavor, Record, Server};

const LABELS: &str = r#"engine="0",model_name="meta-llama/Llama-3.1-8B-Instruct""#;

/// The histograms that make up most of a real page: 50 KB that a scraper must pass over.
static HISTOGRAMS: LazyLock<String> = LazyLock::new(|| {
    let names = "time_to_first_token_seconds inter_token_latency_seconds e2e_request_latency_seconds \
        request_queue_time_seconds request_inference_time_seconds request_prefill_time_seconds \
        request_decode_time_seconds request_time_per_output_token_seconds request_prompt_tokens \
        request_generation_tokens iteration_tokens_total request_max_num_generation_tokens request_params_n \
        request_params_max_tokens request_prefill_kv_computed_tokens";
    let mut page = String::new();
    for name in names.split_whitespace() {
        writeln!(page, "# HELP vllm:{name} A histogram.\n# TYPE vllm:{name} histogram").unwrap();
        for bucket in 1..=27 {
            writeln!(page, "vllm:{name}_bucket{{{LABELS},le=\"{}.0\"}} {}.0", bucket * bucket, bucket * 977)
                .unwrap();
        }
        writeln!(page, "vllm:{name}_count{{{LABELS}}} 26379.0\nvllm:{name}_sum{{{LABELS}}} 91234.5").unwrap();
    }
    page
});

/// How long an idle SGLang keeps its last gauges.
const SGLANG_HOLDS_FOR: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Gauges {
    waiting: usize,
    running: usize,
    kv_usage: f64,
}

impl Gauges {
    fn of(server: &Server) -> Self {
        let (waiting, running, kv_usage) = server.driver.gauges();
        let (more_waiting, more_running) = server.record().extra_load;
        Self { waiting: waiting + more_waiting, running: running + more_running, kv_usage }
    }
}

pub fn page(server: &Server) -> String {
    let gauges = Gauges::of(server);
    let mut record = server.record();
    if let Fault::MetricsPage(page) = &record.fault {
        return page.clone();
    }
    if server.options.flavor == Flavor::Vllm {
        return vllm_page(server.options.shape, gauges, &record);
    }
    if gauges.running > 0 {
        record.held_gauges = Some((gauges, Instant::now()));
    }
    let held = record.held_gauges.filter(|(_, at)| at.elapsed() < SGLANG_HOLDS_FOR);
    let Gauges { waiting, running, kv_usage } = held.map_or(gauges, |(gauges, _)| gauges);
    format!(
        "sglang:num_queue_reqs {waiting}\nsglang:num_running_reqs {running}\nsglang:token_usage {kv_usage}\n"
    )
}

fn vllm_page(shape: Shape, gauges: Gauges, record: &Record) -> String {
    let cache =
        format!(r#"block_size="{}",engine="0",num_gpu_blocks="{}""#, shape.block_tokens, shape.blocks);
    let awake = format!(r#"{LABELS},sleep_state="awake""#);
    let mut page = String::with_capacity(HISTOGRAMS.len() + 2048);
    for (name, kind, labels, value) in [
        ("num_requests_running", "gauge", LABELS, gauges.running as f64),
        ("num_requests_waiting", "gauge", LABELS, gauges.waiting as f64),
        ("kv_cache_usage_perc", "gauge", LABELS, gauges.kv_usage),
        ("engine_sleep_state", "gauge", &awake, f64::from(record.fault != Fault::Asleep)),
        ("prefix_cache_queries_total", "counter", LABELS, record.prompt_tokens as f64),
        ("prefix_cache_hits_total", "counter", LABELS, record.cached_tokens as f64),
        ("generation_tokens_total", "counter", LABELS, record.generated_tokens as f64),
        ("request_success_total", "counter", LABELS, record.served as f64),
        ("cache_config_info", "gauge", &cache, 1.0),
    ] {
        writeln!(page, "# TYPE vllm:{name} {kind}\nvllm:{name}{{{labels}}} {value:?}").unwrap();
    }
    page + &HISTOGRAMS
}

/// SGLang's `/v1/loads?format=prometheus`.
pub fn loads_page(server: &Server) -> String {
    let Gauges { waiting, running, kv_usage } = Gauges::of(server);
    let line = |(name, value)| format!("sglang_{name}{{dp_rank=\"0\"}} {value}\n");
    [("num_waiting_reqs", waiting as f64), ("num_running_reqs", running as f64), ("token_usage", kv_usage)]
        .map(line)
        .concat()
}

/// SGLang's `/v1/loads`, which `smg` polls.
pub fn loads(server: &Server) -> serde_json::Value {
    let ((waiting, running, usage), shape) = (server.driver.gauges(), server.options.shape);
    let capacity = shape.blocks * shape.block_tokens;
    serde_json::json!({"timestamp": "", "dp_rank_count": 1, "loads": [{
        "dp_rank": 0, "num_running_reqs": running, "num_waiting_reqs": waiting, "num_total_reqs": running + waiting,
        "num_used_tokens": (usage * capacity as f64) as u64, "max_total_num_tokens": capacity, "token_usage": usage,
        "num_waiting_uncached_tokens": server.driver.unfilled_tokens(),
        "gen_throughput": 0.0, "cache_hit_rate": 0.0, "utilization": usage, "max_running_requests": shape.max_running,
    }]})
}
