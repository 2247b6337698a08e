//! Metrics pages with vLLM's names and about its size, or with SGLang's or llama.cpp's names.

use std::fmt::Write;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::engine::{Gauges, Shape};
use crate::fault::Fault;
use crate::pod::{Flavor, Record, Server};

const MODEL: &str = r#"model_name="meta-llama/Llama-3.1-8B-Instruct""#;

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
            writeln!(
                page,
                "vllm:{name}_bucket{{engine=\"0\",{MODEL},le=\"{}.0\"}} {}.0",
                bucket * bucket,
                bucket * 977
            )
            .unwrap();
        }
        writeln!(page, "vllm:{name}_count{{{MODEL}}} 26379.0\nvllm:{name}_sum{{{MODEL}}} 91234.5").unwrap();
    }
    page
});

/// How long an idle SGLang keeps its last gauges.
const SGLANG_HOLDS_FOR: Duration = Duration::from_secs(30);

/// The gauges of each rank. Extra load counts on the first.
fn gauges(server: &Server) -> Vec<Gauges> {
    let mut ranks: Vec<_> = server.ranks.iter().map(|rank| rank.gauges()).collect();
    let (waiting, running) = server.record().extra_load;
    ranks[0].waiting += waiting;
    ranks[0].running += running;
    ranks
}

pub fn page(server: &Server) -> String {
    let (ranks, shape) = (gauges(server), server.options.shape);
    let mut record = server.record();
    if let Fault::MetricsPage(page) = &record.fault {
        return page.clone();
    }
    if server.options.flavor == Flavor::Vllm {
        return vllm_page(shape, &ranks, &record);
    }
    if server.options.flavor == Flavor::LlamaCpp {
        let (Gauges { waiting, running, .. }, tokens) = (ranks[0], record.generated_tokens);
        return format!(
            "llamacpp:requests_deferred {waiting}\nllamacpp:requests_processing {running}\nllamacpp:tokens_predicted_total {tokens}\n"
        );
    }
    if ranks[0].running > 0 {
        record.held_gauges = Some((ranks[0], Instant::now()));
    }
    let held = record.held_gauges.filter(|(_, at)| at.elapsed() < SGLANG_HOLDS_FOR);
    let Gauges { waiting, running, kv_usage, .. } = held.map_or(ranks[0], |(gauges, _)| gauges);
    let [on_gpu, on_host] = [shape.blocks, shape.host_blocks].map(|blocks| blocks * shape.block_tokens);
    let host_tier =
        if on_host > 0 { format!("sglang:hicache_host_total_tokens {on_host}\n") } else { String::new() };
    format!(
        "sglang:num_queue_reqs {waiting}\nsglang:num_running_reqs {running}\nsglang:token_usage {kv_usage}\n\
         sglang:max_total_num_tokens {on_gpu}\nsglang:page_size {}\n{host_tier}",
        shape.block_tokens
    )
}

/// It says nothing of a host tier, like vLLM with its OffloadingConnector.
fn vllm_page(shape: Shape, ranks: &[Gauges], record: &Record) -> String {
    let mut page = String::with_capacity(HISTOGRAMS.len() + 2048);
    let cache =
        format!(r#"block_size="{}",num_gpu_blocks="{}""#, shape.block_tokens, shape.blocks * ranks.len());
    let awake = format!(r#"{MODEL},sleep_state="awake""#);
    for (engine, gauges) in ranks.iter().enumerate() {
        let total = |count: u64| if engine == 0 { count as f64 } else { 0.0 };
        for (name, kind, labels, value) in [
            ("num_requests_running", "gauge", MODEL, gauges.running as f64),
            ("num_requests_waiting", "gauge", MODEL, gauges.waiting as f64),
            ("kv_cache_usage_perc", "gauge", MODEL, gauges.kv_usage),
            ("engine_sleep_state", "gauge", &awake, f64::from(record.fault != Fault::Asleep)),
            ("prefix_cache_queries_total", "counter", MODEL, total(record.prompt_tokens)),
            ("prefix_cache_hits_total", "counter", MODEL, total(record.cached_tokens)),
            ("generation_tokens_total", "counter", MODEL, total(record.generated_tokens)),
            ("request_success_total", "counter", MODEL, total(record.served)),
            ("cache_config_info", "gauge", &cache, 1.0),
        ] {
            if engine == 0 {
                writeln!(page, "# TYPE vllm:{name} {kind}").unwrap();
            }
            writeln!(page, "vllm:{name}{{engine=\"{engine}\",{labels}}} {value:?}").unwrap();
        }
    }
    page + &HISTOGRAMS
}

/// SGLang's `/v1/loads?format=prometheus`.
pub fn loads_page(server: &Server) -> String {
    let (mut page, shape) = (String::new(), server.options.shape);
    let computed = server.record().computed_tokens;
    for (rank, gauges) in gauges(server).into_iter().enumerate() {
        for (name, value) in [
            ("num_waiting_reqs", gauges.waiting as f64),
            ("queues_waiting", gauges.waiting as f64),
            ("num_running_reqs", gauges.running as f64),
            ("total_prefill_uncached_tokens", if rank == 0 { computed as f64 } else { 0.0 }),
            ("token_usage", gauges.kv_usage),
            ("max_total_num_tokens", (shape.blocks * shape.block_tokens) as f64),
        ] {
            writeln!(page, "sglang_{name}{{dp_rank=\"{rank}\"}} {value}").unwrap();
        }
    }
    page
}

/// SGLang's `/v1/loads`, which `smg` polls.
pub fn loads(server: &Server) -> serde_json::Value {
    let shape = server.options.shape;
    let capacity = shape.blocks * shape.block_tokens;
    let loads = server.ranks.iter().enumerate().map(|(number, rank)| {
        let Gauges { waiting, running, kv_usage: usage, .. } = rank.gauges();
        serde_json::json!({
            "dp_rank": number, "num_running_reqs": running, "num_waiting_reqs": waiting, "num_total_reqs": running + waiting,
            "num_used_tokens": (usage * capacity as f64) as u64, "max_total_num_tokens": capacity, "token_usage": usage,
            "num_waiting_uncached_tokens": rank.unfilled_tokens(),
            "gen_throughput": 0.0, "cache_hit_rate": 0.0, "utilization": usage, "max_running_requests": shape.max_running,
        })
    });
    serde_json::json!({"timestamp": "", "dp_rank_count": server.ranks.len(), "loads": loads.collect::<Vec<_>>()})
}
