//! What each kind of model server calls its gauges, and how their series add up to one load.

use std::collections::{BTreeMap, BTreeSet};

use podpick_wire::state::{Load, Lora, Scrape};
use schemars::JsonSchema;
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_64;

use super::page::{Names, Page, Sample, parse_labels};

const BUILT_IN: &str = include_str!("engines.yaml");
const START_TIME: &str = "process_start_time_seconds";
/// Series that differ only in these labels are copies of one number.
const COPY_LABELS: [&str; 4] = ["tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank"];
/// No server holds this many requests. A gauge that says so is broken.
const MAX_REQUESTS: f64 = 1e6;
const MAX_CAPACITY_TOKENS: f64 = 1e10;

const MAX_ADAPTERS: usize = 256;

/// The kinds of model server that `--engines` adds.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EnginesFile {
    /// They are tried before the built-in ones, and replace any of the same name.
    engines: Vec<Engine>,
}

pub fn parse(text: &str) -> anyhow::Result<Vec<Engine>> {
    Ok(crate::document::parse::<EnginesFile>(text)?.engines)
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
    /// A gauge in the shape of `vllm:lora_requests_info`.
    #[serde(default)]
    lora: Vec<Series>,
}

/// `name`, `name{label=value,...}`, or either with `@label` after it for a number held in that label.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
struct Series {
    name: String,
    labels: Vec<(String, String)>,
    value_label: Option<String>,
}

impl TryFrom<String> for Series {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let problem = || format!("{text:?} is not of the form name, name{{label=value}} or name@label");
        let (name, rest) = text.trim().split_at(text.trim().find(['{', '@']).unwrap_or(text.trim().len()));
        let (labels, rest) =
            rest.strip_prefix('{').map_or(Some((Vec::new(), rest)), parse_labels).ok_or_else(problem)?;
        let value_label = rest.strip_prefix('@').map(str::to_owned);
        let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_:".contains(c));
        if !is_name || (value_label.is_none() && !rest.is_empty()) {
            return Err(problem());
        }
        Ok(Self { name: name.to_owned(), labels, value_label })
    }
}

impl Series {
    /// One sane value for each engine behind the port.
    fn values(&self, page: &Page, max: f64) -> Vec<f64> {
        let mut by_engine = BTreeMap::<Vec<_>, f64>::new();
        for sample in page.samples.iter().filter(|sample| self.matches(sample)) {
            let value = match &self.value_label {
                Some(label) => sample.label(label).and_then(|text| text.parse().ok()),
                None => Some(sample.value),
            };
            if let Some(value) = value.filter(|value| (0.0..=max).contains(value)) {
                let engine = sample.labels.iter().filter(|(name, _)| !COPY_LABELS.contains(&name.as_str()));
                let largest = by_engine.entry(engine.collect()).or_default();
                *largest = largest.max(value);
            }
        }
        by_engine.into_values().collect()
    }

    /// As in PromQL, a label that is absent is empty.
    fn matches(&self, sample: &Sample) -> bool {
        sample.name == self.name
            && self.labels.iter().all(|(name, value)| sample.label(name).unwrap_or_default() == value)
    }
}

/// What one page said.
pub struct Gauges {
    pub engine: String,
    pub load: Load,
    pub started_at: Option<f64>,
}

impl Engine {
    fn series(&self) -> impl Iterator<Item = &Series> {
        [
            &self.waiting,
            &self.running,
            &self.kv_usage,
            &self.capacity_tokens,
            &self.block_size,
            &self.blocks,
            &self.lora,
        ]
        .into_iter()
        .flatten()
    }

    /// `None` if the page has none of this engine's load gauges.
    fn read(&self, page: &Page) -> Option<Load> {
        let values = |alternatives: &[Series], max| {
            alternatives.iter().map(|series| series.values(page, max)).find(|values| !values.is_empty())
        };
        let sum = |alternatives, max| values(alternatives, max).map(|values| values.iter().sum::<f64>());
        let mean = |alternatives, max| {
            values(alternatives, max).map(|all| all.iter().sum::<f64>() / all.len() as f64)
        };
        let (waiting, running) = (sum(&self.waiting, MAX_REQUESTS), sum(&self.running, MAX_REQUESTS));
        // Rounding takes some servers a little over 1.
        let kv_usage = mean(&self.kv_usage, 1.05);
        waiting.or(running).or(kv_usage)?;
        let in_blocks = || Some(sum(&self.blocks, MAX_CAPACITY_TOKENS)? * mean(&self.block_size, 1e6)?);
        let capacity = sum(&self.capacity_tokens, MAX_CAPACITY_TOKENS).or_else(in_blocks);
        Some(Load {
            scrape: Scrape::Fresh.into(),
            waiting: waiting.unwrap_or(0.0) as u32,
            running: running.unwrap_or(0.0) as u32,
            kv_usage: kv_usage.unwrap_or(0.0).min(1.0) as f32,
            capacity_tokens: capacity.filter(|&tokens| tokens <= MAX_CAPACITY_TOKENS).unwrap_or(0.0) as u64,
            lora: self.read_lora(page),
            ..Load::default()
        })
    }

    /// Each set of adapters that there ever was stays on the page. The value is the time, so the largest counts.
    fn read_lora(&self, page: &Page) -> Option<Lora> {
        let samples = page.samples.iter().filter(|sample| {
            sample.value.is_finite() && self.lora.iter().any(|series| series.matches(sample))
        });
        let newest = samples.max_by(|a, b| a.value.total_cmp(&b.value))?;
        let names = ["running_lora_adapters", "waiting_lora_adapters"]
            .into_iter()
            .filter_map(|label| newest.label(label));
        let names = names.flat_map(|list| list.split(',')).map(str::trim).filter(|name| !name.is_empty());
        let active: BTreeSet<_> = names.take(MAX_ADAPTERS).map(|name| xxh3_64(name.as_bytes())).collect();
        let base_model = page.samples.iter().find_map(|sample| sample.label("model_name"));
        Some(Lora {
            slots: newest.label("max_lora")?.parse().ok()?,
            active: active.into_iter().collect(),
            base_model: base_model.map_or(0, |name| xxh3_64(name.as_bytes())),
        })
    }
}

pub struct Engines {
    list: Vec<Engine>,
    names: Names,
}

impl Engines {
    /// The user's own, and then the built-in ones.
    pub fn new(mut list: Vec<Engine>) -> Self {
        let mut built_in = parse(BUILT_IN).expect("engines.yaml is tested");
        built_in.retain(|engine| list.iter().all(|own| own.name != engine.name));
        list.extend(built_in);
        let mut names = Names::default();
        list.iter().flat_map(Engine::series).for_each(|series| names.insert(&series.name));
        names.insert(START_TIME);
        Self { list, names }
    }

    pub fn names(&self) -> &Names {
        &self.names
    }

    /// Reads the page as the engine named by `label`, or else as the first engine whose gauges it has.
    pub fn read(&self, page: &Page, label: Option<&str>) -> Result<Gauges, String> {
        let named = self
            .list
            .iter()
            .find(|engine| label.is_some_and(|label| engine.name.eq_ignore_ascii_case(label)));
        let candidates = named.map_or(self.list.as_slice(), std::slice::from_ref);
        let found = candidates.iter().find_map(|engine| Some((engine.name.clone(), engine.read(page)?)));
        let (engine, load) = found.ok_or_else(|| {
            format!(
                "the metrics page has no usable load gauge of {}",
                named.map_or("a known engine", |e| &e.name)
            )
        })?;
        let started_at =
            page.samples.iter().find(|sample| sample.name == START_TIME).map(|sample| sample.value);
        Ok(Gauges { engine, load, started_at: started_at.filter(|time| time.is_finite()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The engine, and its waiting, running, KV usage and capacity.
    fn read(text: &str, label: Option<&str>) -> Result<(String, [f64; 4]), String> {
        let (engines, mut page) = (Engines::new(Vec::new()), Page::default());
        page.feed(format!("{text}\n").as_bytes(), engines.names());
        let Gauges { engine, load, .. } = engines.read(&page, label)?;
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
            (vllm, "vllm", [3.0, 4.0, 0.5, 3200.0]),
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
                [1.0, 2.0, 0.0, 0.0],
            ),
        ] {
            assert_eq!(read(page, None), Ok((engine.into(), numbers)));
        }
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
