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
    /// A counter of the tokens that it has computed. It shows that the engine is working, and falls when it restarts.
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
    /// For a server without metrics: a list of its models in the shape of Ollama's `/api/tags`, by which it is recognised.
    pub tags_path: Option<String>,
    /// A list in the same shape, of the models that are in memory.
    pub loaded_path: Option<String>,
    /// A model that is listed as `NAME:TAG` with this tag also answers to `NAME`.
    pub default_tag: Option<String>,
    /// The metrics page keeps its last gauges when the server goes idle, so gauges that stop moving there are not believed.
    #[serde(default, deserialize_with = "boolean")]
    holds_gauges: bool,
    /// The server does not count cached tokens, so a 0 in its responses is no miss.
    #[serde(default, deserialize_with = "boolean")]
    lacks_cached_count: bool,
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
    /// They may be left over from before the engine went idle.
    pub may_be_held: bool,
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
    /// What holds for any server of this kind.
    pub fn without_page(&self) -> Load {
        Load {
            capacity_tokens: self.default_capacity_tokens.unwrap_or(0),
            lacks_cached_count: self.lacks_cached_count,
            needs_prefill_pod: self.needs_prefill_pod,
            ..Load::default()
        }
    }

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
            capacity_tokens: self.capacity(page).or(self.default_capacity_tokens).unwrap_or(0),
            block_tokens: block_tokens.unwrap_or(0.0) as u32,
            lacks_prefix_cache: sum(page, &self.prefix_caching, 1.0) == Some(0.0),
            counts_each_token: self.counts_each_token
                && values(page, &self.generated_tokens, MAX_GENERATED_TOKENS).is_some(),
            generated_tokens: sum(page, &self.generated_tokens, MAX_GENERATED_TOKENS).unwrap_or(0.0) as u64,
            ..self.without_page()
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
            may_be_held: engine.holds_gauges,
            is_asleep: sum(page, &engine.awake, 1.0) == Some(0.0),
            started_at: started_at.map(|sample| sample.value).filter(|time| time.is_finite()),
        })
    }
}
