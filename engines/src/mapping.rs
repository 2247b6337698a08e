//! What each kind of model server calls its gauges, and how their series add up to one load.

use podpick_wire::lenient::{Whole, boolean};
use podpick_wire::state::{Load, MAX_RANKS, RankLoad, Scrape};
use schemars::JsonSchema;
use serde::Deserialize;

use super::lora::LoraHistory;
use super::page::{Names, Page};
use super::series::Series;

const BUILT_IN: &str = include_str!("engines.yaml");
const START_TIME: &str = "process_start_time_seconds";
/// No server holds this many requests. A gauge that says so is broken.
const MAX_REQUESTS: f64 = 1e6;
const MAX_CAPACITY_TOKENS: f64 = 1e10;
const MAX_BLOCK_TOKENS: f64 = 1e6;
const MAX_GENERATED_TOKENS: f64 = 1e15;
/// Rounding takes some servers a little over 1.
const MAX_KV_USAGE: f64 = 1.05;

/// The kinds of model server that `--engines` adds.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EnginesFile {
    /// They are tried before the built-in ones, and replace any of the same name.
    pub engines: Vec<Engine>,
}

/// Where one kind of server reports its load. Each number lists alternatives, and the first found counts.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Engine {
    /// What the `llm-d.ai/engine-type` label calls it.
    pub name: String,
    /// Requests in the queue.
    #[serde(default)]
    waiting: Vec<Series>,
    /// Replaces `waiting` on a pod whose role is `decode`.
    #[serde(default)]
    decode_waiting: Vec<Series>,
    /// Further queues. All of these are added to `waiting`.
    #[serde(default)]
    also_waiting: Vec<Series>,
    /// Requests in the batch.
    #[serde(default)]
    running: Vec<Series>,
    /// The share of the KV cache in use, from 0 to 1.
    #[serde(default)]
    kv_usage: Vec<Series>,
    /// The size of the KV cache in tokens.
    #[serde(default)]
    capacity_tokens: Vec<Series>,
    /// Tokens to a block. With `blocks`, it stands in for `capacityTokens`.
    #[serde(default)]
    block_size: Vec<Series>,
    /// The size of the KV cache in blocks.
    #[serde(default)]
    blocks: Vec<Series>,
    /// The same, where each series already has the sum over all engines behind the port.
    #[serde(default)]
    total_blocks: Vec<Series>,
    /// The size of the KV cache in tokens, where the page does not tell.
    #[serde(default, with = "Whole::<1, { 1 << 32 }>")]
    default_capacity_tokens: Option<u64>,
    /// The size of the cache that the engine offloads to, in tokens.
    #[serde(default)]
    offload_tokens: Vec<Series>,
    /// The same in blocks.
    #[serde(default)]
    offload_blocks: Vec<Series>,
    /// `name@label`, where the label numbers the data-parallel ranks that `X-data-parallel-rank` chooses among.
    #[serde(default)]
    ranks: Vec<Series>,
    /// 0 or `False` if the server keeps no prefixes.
    #[serde(default)]
    prefix_caching: Vec<Series>,
    /// A counter of output tokens. It shows that the engine is working, and falls when it restarts.
    #[serde(default)]
    generated_tokens: Vec<Series>,
    /// That counter grows with each token, and not only when a request ends. A pod on which it stands still then hangs.
    #[serde(default, deserialize_with = "boolean")]
    counts_each_token: bool,
    /// 0 while the engine sleeps.
    #[serde(default)]
    awake: Vec<Series>,
    /// A gauge in the shape of `vllm:lora_requests_info`.
    #[serde(default)]
    lora: Vec<Series>,
    /// A page to read in place of `/metrics`, where the server has it and no path or port is set.
    pub load_path: Option<String>,
    /// A path that is cheap to ask for, and gives 503 until the server is ready. The default is `/v1/models`.
    pub health_path: Option<String>,
    /// The server keeps its last gauges when it goes idle, so gauges that stop moving are not believed.
    #[serde(default, deserialize_with = "boolean")]
    pub holds_gauges: bool,
    /// As a decode pod, the server refuses a request that names no prefill pod.
    #[serde(default, deserialize_with = "boolean")]
    needs_prefill_pod: bool,
}

/// What an endpoint's labels say of how to read its page.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Hints {
    pub engine: Option<String>,
    pub only_decodes: bool,
}

/// What one page said.
pub struct Gauges<'a> {
    pub engine: &'a Engine,
    pub load: Load,
    pub is_asleep: bool,
    pub started_at: Option<f64>,
}

/// The values of the first of `alternatives` that the page has, one for each engine behind the port.
fn values(page: &Page, alternatives: &[Series], max: f64) -> Option<Vec<f64>> {
    alternatives.iter().map(|series| series.values(page, max)).find(|values| !values.is_empty())
}

fn sum(page: &Page, alternatives: &[Series], max: f64) -> Option<f64> {
    values(page, alternatives, max).map(|values| values.iter().sum())
}

fn mean(page: &Page, alternatives: &[Series], max: f64) -> Option<f64> {
    values(page, alternatives, max).map(|values| values.iter().sum::<f64>() / values.len() as f64)
}

impl Engine {
    fn series(&self) -> impl Iterator<Item = &Series> {
        [
            &self.waiting,
            &self.decode_waiting,
            &self.also_waiting,
            &self.running,
            &self.kv_usage,
            &self.capacity_tokens,
            &self.block_size,
            &self.blocks,
            &self.total_blocks,
            &self.offload_tokens,
            &self.offload_blocks,
            &self.ranks,
            &self.prefix_caching,
            &self.generated_tokens,
            &self.awake,
            &self.lora,
        ]
        .into_iter()
        .flatten()
    }

    /// `None` if the page has none of this engine's load gauges.
    fn read_gauges(&self, page: &Page, hints: &Hints) -> Option<RankLoad> {
        let for_role = if hints.only_decodes { sum(page, &self.decode_waiting, MAX_REQUESTS) } else { None };
        let waiting = for_role.or_else(|| sum(page, &self.waiting, MAX_REQUESTS));
        let running = sum(page, &self.running, MAX_REQUESTS);
        let kv_usage = mean(page, &self.kv_usage, MAX_KV_USAGE);
        waiting.or(running).or(kv_usage)?;
        let also_waiting: f64 =
            self.also_waiting.iter().flat_map(|series| series.values(page, MAX_REQUESTS)).sum();
        Some(RankLoad {
            waiting: (waiting.unwrap_or(0.0) + also_waiting) as u32,
            running: running.unwrap_or(0.0) as u32,
            kv_usage: kv_usage.unwrap_or(0.0).min(1.0) as f32,
        })
    }

    /// The gauges of each rank, if there are several. The header counts a port's own ranks from 0, whatever their labels.
    fn read_ranks(&self, page: &Page, hints: &Hints) -> Option<Vec<RankLoad>> {
        let (label, numbers) = self.ranks.iter().find_map(|series| series.label_numbers(page))?;
        if !(2..=MAX_RANKS).contains(&numbers.len()) {
            return None;
        }
        numbers
            .iter()
            .map(|number| self.read_gauges(&page.with_label(label, &number.to_string()), hints))
            .collect()
    }

    fn read(&self, page: &Page, hints: &Hints) -> Option<Load> {
        let RankLoad { waiting, running, kv_usage } = self.read_gauges(page, hints)?;
        let block_tokens = mean(page, &self.block_size, MAX_BLOCK_TOKENS);
        let offload_tokens = sum(page, &self.offload_tokens, MAX_CAPACITY_TOKENS)
            .or_else(|| Some(sum(page, &self.offload_blocks, MAX_CAPACITY_TOKENS)? * block_tokens?));
        Some(Load {
            scrape: Scrape::Fresh.into(),
            waiting,
            running,
            kv_usage,
            ranks: self.read_ranks(page, hints).unwrap_or_default(),
            offload_tokens: offload_tokens.unwrap_or(0.0) as u64,
            needs_prefill_pod: self.needs_prefill_pod,
            capacity_tokens: self.capacity(page).or(self.default_capacity_tokens).unwrap_or(0),
            block_tokens: block_tokens.unwrap_or(0.0) as u32,
            lacks_prefix_cache: sum(page, &self.prefix_caching, 1.0) == Some(0.0),
            counts_each_token: self.counts_each_token
                && values(page, &self.generated_tokens, MAX_GENERATED_TOKENS).is_some(),
            generated_tokens: sum(page, &self.generated_tokens, MAX_GENERATED_TOKENS).unwrap_or(0.0) as u64,
            ..Load::default()
        })
    }

    fn capacity(&self, page: &Page) -> Option<u64> {
        let in_blocks = || {
            let total =
                || values(page, &self.total_blocks, MAX_CAPACITY_TOKENS)?.into_iter().reduce(f64::max);
            let blocks = sum(page, &self.blocks, MAX_CAPACITY_TOKENS).or_else(total)?;
            Some(blocks * mean(page, &self.block_size, MAX_BLOCK_TOKENS)?)
        };
        let tokens = sum(page, &self.capacity_tokens, MAX_CAPACITY_TOKENS).or_else(in_blocks)?;
        (tokens <= MAX_CAPACITY_TOKENS).then_some(tokens as u64)
    }
}

pub struct Engines {
    list: Vec<Engine>,
    names: Names,
}

impl Engines {
    /// The user's own, and then the built-in ones.
    pub fn new(mut list: Vec<Engine>) -> Self {
        let mut built_in =
            serde_saphyr::from_str::<EnginesFile>(BUILT_IN).expect("engines.yaml is tested").engines;
        built_in.retain(|engine| list.iter().all(|own| own.name != engine.name));
        list.extend(built_in);
        let of_engines = list.iter().flat_map(Engine::series).map(|series| series.name.as_str());
        let names = of_engines.chain([START_TIME]).map(|name| name.as_bytes().to_vec()).collect();
        Self { list, names }
    }

    pub fn names(&self) -> &Names {
        &self.names
    }

    /// The engine of this name, or else all of them.
    pub fn candidates(&self, name: Option<&str>) -> &[Engine] {
        let named = name.and_then(|name| self.list.iter().find(|one| one.name.eq_ignore_ascii_case(name)));
        named.map_or(&self.list, std::slice::from_ref)
    }

    /// Reads the page as the engine that `hints` names, or else as the first engine whose gauges it has.
    pub fn read(&self, page: &Page, hints: &Hints, lora: &mut LoraHistory) -> Result<Gauges<'_>, String> {
        let candidates = self.candidates(hints.engine.as_deref());
        let found = candidates.iter().find_map(|engine| Some((engine, engine.read(page, hints)?)));
        let Some((engine, load)) = found else {
            let expected = if let [only] = candidates { &only.name } else { "a known engine" };
            return Err(format!("the metrics page has no usable load gauge of {expected}"));
        };
        let started_at = page.samples.iter().find(|sample| sample.name == START_TIME);
        Ok(Gauges {
            engine,
            load: Load { lora: lora.read(page, &engine.lora), ..load },
            is_asleep: sum(page, &engine.awake, 1.0) == Some(0.0),
            started_at: started_at.map(|sample| sample.value).filter(|time| time.is_finite()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The engine, its load, and whether it is asleep.
    fn read_with(text: &str, hints: &Hints, lora: &mut LoraHistory) -> Result<(String, Load, bool), String> {
        let (engines, mut page) = (Engines::new(Vec::new()), Page::default());
        page.feed(format!("{text}\n").as_bytes(), engines.names());
        let Gauges { engine, load, is_asleep, .. } = engines.read(&page, hints, lora)?;
        Ok((engine.name.clone(), load, is_asleep))
    }

    /// The engine, and its waiting, running, KV usage and capacity.
    fn read(text: &str, label: Option<&str>) -> Result<(String, [f64; 4]), String> {
        let hints = Hints { engine: label.map(Into::into), only_decodes: false };
        let (engine, load, _) = read_with(text, &hints, &mut LoraHistory::default())?;
        Ok((
            engine,
            [load.waiting.into(), load.running.into(), load.kv_usage.into(), load.capacity_tokens as f64],
        ))
    }

    #[test]
    fn each_server_is_told_by_its_page() {
        let vllm = r#"vllm:num_requests_waiting{engine="0"} 1
            vllm:num_requests_waiting{engine="1"} 2
            vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 50
            vllm:num_requests_running{engine="0"} 4.0
            vllm:kv_cache_usage_perc{engine="0"} 0.25
            vllm:kv_cache_usage_perc{engine="1"} 0.75
            vllm:gpu_cache_usage_perc{engine="0"} 0.25
            vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="100"} 1
            vllm:cache_config_info{block_size="16",engine="1",num_gpu_blocks="100"} 1"#;
        let old_vllm = "vllm:gpu_cache_usage_perc 0.5\nvllm:cache_config_info{block_size=\"16\",num_gpu_blocks=\"None\"} 1";
        let sglang = r#"sglang:num_queue_reqs{tp_rank="0",dp_rank="0"} 3
            sglang:num_queue_reqs{tp_rank="1",dp_rank="0"} 3
            sglang:num_queue_reqs{tp_rank="2",dp_rank="1"} 1
            sglang:num_running_reqs{priority=""} 5
            sglang:num_running_reqs{priority="1"} 5
            sglang:token_usage 0.5
            sglang:page_size 2
            sglang:num_pages 50"#;
        let triton = r#"nv_inference_pending_request_count{model="a"} 9
            nv_trt_llm_request_metrics{request_type="waiting"} 1
            nv_trt_llm_request_metrics{request_type="scheduled"} 2
            nv_trt_llm_request_metrics{request_type="max"} 64
            nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="fraction"} 0.5
            nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="tokens_per"} 64
            nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="max"} 10"#;
        let trtllm = "trtllm_num_requests_waiting 1\ntrtllm_kv_cache_tokens_per_block 32\ntrtllm_kv_cache_max_blocks 2";
        for (page, engine, numbers) in [
            (vllm, "vllm", [3.0, 4.0, 0.5, 1600.0]),
            (
                &vllm.replace("num_gpu_blocks=\"100\"", "kv_cache_size_tokens=\"900\""),
                "vllm",
                [3.0, 4.0, 0.5, 1800.0],
            ),
            (
                "sglang_num_waiting_reqs{dp_rank=\"0\"} 1\nsglang_num_waiting_reqs{dp_rank=\"1\"} 2\nsglang_token_usage 0.5",
                "sglang",
                [3.0, 0.0, 0.5, 0.0],
            ),
            (
                "sglang:num_queue_reqs 1\nsglang:num_decode_prealloc_queue_reqs 2\nsglang:num_prefill_bootstrap_queue_reqs 4",
                "sglang",
                [7.0, 0.0, 0.0, 0.0],
            ),
            (old_vllm, "vllm", [0.0, 0.0, 0.5, 0.0]),
            (sglang, "sglang", [4.0, 5.0, 0.5, 100.0]),
            (triton, "triton-tensorrt-llm", [1.0, 2.0, 0.5, 640.0]),
            (trtllm, "trtllm-serve", [1.0, 0.0, 0.0, 64.0]),
            (
                "nv_inference_pending_request_count 9\nnv_inference_exec_count 77",
                "triton",
                [9.0, 0.0, 0.0, 0.0],
            ),
            (
                "llamacpp:requests_processing 2\nllamacpp:requests_deferred 1",
                "llama.cpp",
                [1.0, 2.0, 0.0, 32768.0],
            ),
        ] {
            assert_eq!(read(page, None), Ok((engine.into(), numbers)));
        }
    }

    #[test]
    fn vllm_tells_of_sleep_its_prefix_cache_and_why_requests_wait() {
        let page = r#"vllm:num_requests_waiting 6
            vllm:num_requests_waiting_by_reason{reason="capacity"} 1
            vllm:num_requests_waiting_by_reason{reason="deferred"} 5
            vllm:engine_sleep_state{sleep_state="awake"} 0
            vllm:engine_sleep_state{sleep_state="discard_all"} 1
            vllm:cache_config_info{block_size="16",enable_prefix_caching="False"} 1"#;
        for (only_decodes, waiting) in [(false, 6), (true, 1)] {
            let hints = Hints { engine: None, only_decodes };
            let (_, load, is_asleep) = read_with(page, &hints, &mut LoraHistory::default()).unwrap();
            assert_eq!((load.waiting, load.lacks_prefix_cache, is_asleep), (waiting, true, true));
        }
    }

    #[test]
    fn the_current_adapters_are_those_of_the_series_that_changed() {
        let history = &mut LoraHistory::default();
        let mut adapters = |empty: f64, one: f64| {
            let series = |names, value| {
                format!(
                    "vllm:lora_requests_info{{max_lora=\"2\",running_lora_adapters=\"{names}\"}} {value}\n"
                )
            };
            let page = format!("vllm:num_requests_running 1\n{}{}", series("", empty), series("sql", one));
            read_with(&page, &Hints::default(), history).unwrap().1.lora.unwrap().active.len()
        };
        // Two API processes have each written the empty set, and one the other.
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        let old = 2.0 * (now - 100.0);
        assert_eq!([adapters(old, now), adapters(old + 1.0, now), adapters(old + 1.0, now)], [1, 0, 0]);
    }

    #[test]
    fn a_label_decides_between_engines_and_an_unknown_label_leaves_it_to_the_page() {
        let page = "vllm:num_requests_waiting 1\nsglang:num_queue_reqs 2";
        assert_eq!(read(page, Some("SGLang")).unwrap().1[0], 2.0);
        assert_eq!(read(page, Some("homegrown")).unwrap().1[0], 1.0);
        assert!(read(page, Some("triton")).unwrap_err().contains("gauge of triton"));
    }

    #[test]
    fn absurd_values_count_as_missing() {
        for value in ["NaN", "+Inf", "-1", "1e30"] {
            let page = format!("vllm:num_requests_waiting {value}\nvllm:kv_cache_usage_perc {value}");
            assert!(read(&page, None).is_err());
            assert_eq!(
                read(&format!("{page}\nvllm:num_requests_running 2"), None).unwrap().1,
                [0.0, 2.0, 0.0, 0.0]
            );
        }
    }
}
