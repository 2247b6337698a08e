//! What the servers can take: their model, caches and context limits, and how fast they are.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::future::join_all;
use podpick_admin::status::{EndpointState, EndpointStatus, LoadStatus};
use podpick_common::text::one_line;
use podpick_engines::Engines;
use podpick_measure::stats::quantile;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::client::{Client, Outcome};
use crate::contenders::{Contenders, ROUND_ROBIN};
use crate::options::Options;
use crate::prompts::Prompt;

/// Ollama's default, and Ollama is the engine that does not tell.
const ASSUMED_CONTEXT: u64 = 4096;
/// llama.cpp has this many slots by default.
const ASSUMED_CONTEXTS_IN_CACHE: u64 = 4;
/// The controller needs a few scrapes to learn all that a server tells. Some never tell their load.
const WAIT_FOR_LOAD: Duration = Duration::from_secs(2);
const WAIT_FOR_MODELS: Duration = Duration::from_secs(10);
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// A server may have to load its model first.
const PROBE_PATIENCE: Duration = Duration::from_secs(120);
const FIRST_PROBE_WORDS: usize = 32;
const PROBE_OUTPUT_TOKENS: usize = 16;
/// A first token shows the speed of prefill only if it takes this many times as long as that of a short prompt.
const TELLING_MULTIPLE: f64 = 4.0;
const LONGEST_PROBE_WORDS: usize = 8192;

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Servers {
    pub addresses: Vec<String>,
    pub engines: BTreeSet<String>,
    pub model: String,
    /// The mean of one server.
    pub cache_tokens: u64,
    /// The smallest.
    pub context_tokens: u64,
    /// Every contender of ours then gives each request a connection of its own.
    pub closes_connections: bool,
    #[serde(flatten)]
    pub speed: Speed,
}

/// Those of one server that has one request.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Speed {
    pub prefill_tokens_per_second: f64,
    pub output_tokens_per_second: f64,
    pub tokens_per_word: f64,
}

impl Servers {
    /// Sends them no request. What the user should know of the result goes into `notes`.
    pub async fn discover(
        options: &Options,
        contenders: &Contenders,
        notes: &mut Vec<String>,
    ) -> anyhow::Result<Self> {
        let endpoints = until_known(contenders).await?;
        ensure!(
            endpoints.len() > 1,
            "with one server there is nothing to choose. Give --endpoint two or more different ones"
        );
        let loads = || endpoints.iter().filter_map(|endpoint| endpoint.load.as_ref());
        if loads().any(|load| load.running + load.waiting > 0) {
            notes.push("The servers had other requests at the start, which add noise.".into());
        }
        let told_context =
            endpoints.iter().filter_map(|endpoint| endpoint.context_tokens).min().map(u64::from);
        let context_tokens = options.context_tokens.or(told_context).unwrap_or_else(|| {
            notes.push(format!("The servers tell no context limit, so it is taken as {ASSUMED_CONTEXT} tokens (--context-tokens)."));
            ASSUMED_CONTEXT
        });
        let caches: Vec<_> = loads().filter_map(told_cache_tokens).collect();
        let told_cache = caches.iter().sum::<u64>().checked_div(caches.len() as u64);
        let cache_tokens = options.cache_tokens.or(told_cache).unwrap_or_else(|| {
            let tokens = context_tokens.saturating_mul(ASSUMED_CONTEXTS_IN_CACHE);
            notes.push(format!(
                "The servers tell no size of cache, so it is taken as {tokens} tokens (--cache-tokens)."
            ));
            tokens
        });
        Ok(Self {
            addresses: endpoints.iter().map(|endpoint| endpoint.address.clone()).collect(),
            engines: endpoints.iter().filter_map(|endpoint| endpoint.engine.clone()).collect(),
            model: choose_model(options.model.as_ref(), &endpoints)?,
            cache_tokens,
            context_tokens: context_tokens.min(cache_tokens),
            closes_connections: endpoints.iter().any(|endpoint| endpoint.closes_connections),
            speed: Speed::default(),
        })
    }

    pub fn count(&self) -> usize {
        self.addresses.len()
    }

    /// Gives each server a few requests, one at a time and each longer than the last. The first only warms it up.
    pub async fn measure_speed(&mut self, contenders: &Contenders, client: &Client) -> anyhow::Result<()> {
        let url = &contenders.named(ROUND_ROBIN).base_urls[0];
        let probe_all = async |words| {
            let probes = join_all((0..self.count()).map(|_| probe(client, url, words))).await;
            probes
                .into_iter()
                .collect::<anyhow::Result<Vec<_>>>()
                .context("a first request to the servers failed")
        };
        let most_words = LONGEST_PROBE_WORDS.min(self.context_tokens as usize / 3);
        let (mut words, mut shortest) = (FIRST_PROBE_WORDS, None);
        probe_all(words).await?;
        loop {
            let outcomes = probe_all(words).await?;
            let median = |figure: fn(&Outcome) -> Option<f64>| {
                let figures: Vec<_> =
                    outcomes.iter().filter_map(figure).filter(|&figure| figure > 0.0).collect();
                (!figures.is_empty()).then(|| quantile(&figures, 0.5))
            };
            let prefill = median(|outcome| outcome.first_token).context("no first token was timed")?;
            if prefill < TELLING_MULTIPLE * *shortest.get_or_insert(prefill) && words < most_words {
                words = most_words.min(4 * words);
                continue;
            }
            let tokens = median(|outcome| Some(outcome.prompt_tokens? as f64)).unwrap_or(words as f64);
            self.speed = Speed {
                prefill_tokens_per_second: tokens / prefill,
                output_tokens_per_second: median(Outcome::seconds_per_token).unwrap_or(prefill).recip(),
                tokens_per_word: tokens / words as f64,
            };
            return Ok(());
        }
    }
}

/// One request that shares nothing with any other.
pub async fn probe(client: &Client, base_url: &str, words: usize) -> anyhow::Result<Outcome> {
    let prompt = Prompt { block_ids: vec![0], block_words: words, words }.text(fastrand::u64(..));
    let outcome = client.complete(base_url, prompt, PROBE_OUTPUT_TOKENS, PROBE_PATIENCE).await;
    match outcome.failure {
        Some(cause) => bail!(cause),
        None => Ok(outcome),
    }
}

/// Fails if a server has gone, or is failing.
pub async fn check_health(contenders: &Contenders) -> anyhow::Result<()> {
    check(&endpoints(contenders).await?)
}

/// Returns what is wrong, as soon as a server has gone or is failing.
pub async fn until_unhealthy(contenders: &Contenders) -> anyhow::Error {
    loop {
        sleep(CHECK_EVERY).await;
        if let Err(cause) = check_health(contenders).await {
            return cause;
        }
    }
}

/// For some engines, status shows only a guess.
fn told_cache_tokens(load: &LoadStatus) -> Option<u64> {
    let engines = Engines::new(Vec::new());
    let guess =
        engines.candidates(Some(&load.engine)).first().map(|engine| engine.without_page().capacity_tokens);
    Some(load.capacity_tokens).filter(|&tokens| tokens > 0 && Some(tokens) != guess)
}

fn check(endpoints: &[EndpointStatus]) -> anyhow::Result<()> {
    use EndpointState::{Asleep, Failing, Loading, Silent};
    match endpoints.iter().find(|endpoint| matches!(endpoint.state, Failing | Silent | Loading | Asleep)) {
        Some(EndpointStatus { name, reason, .. }) => {
            bail!("the server {name} is not usable: {}", reason.as_deref().unwrap_or("it gives no answer"))
        }
        None => Ok(()),
    }
}

async fn endpoints(contenders: &Contenders) -> anyhow::Result<Vec<EndpointStatus>> {
    let pool = contenders.status().await?.pools.pop().context("podpick has no pool")?;
    if let Some(warning) = pool.warnings.iter().find(|warning| warning.starts_with("cannot resolve")) {
        bail!("{warning}");
    }
    Ok(pool.endpoints)
}

async fn until_known(contenders: &Contenders) -> anyhow::Result<Vec<EndpointStatus>> {
    let start = Instant::now();
    loop {
        let endpoints = endpoints(contenders).await?;
        let is_known = |endpoint: &EndpointStatus| {
            !endpoint.models.is_empty() && (endpoint.load.is_some() || start.elapsed() > WAIT_FOR_LOAD)
        };
        check(&endpoints)?;
        if endpoints.iter().all(is_known) || start.elapsed() > WAIT_FOR_MODELS {
            return Ok(endpoints);
        }
        sleep(Duration::from_millis(100)).await;
    }
}

fn choose_model(given: Option<&String>, endpoints: &[EndpointStatus]) -> anyhow::Result<String> {
    if let Some(model) = given {
        return Ok(model.clone());
    }
    if let Some(EndpointStatus { name, scrape_error, .. }) =
        endpoints.iter().find(|one| one.models.is_empty())
    {
        let cause = scrape_error.as_deref().map(|error| format!(" ({error})")).unwrap_or_default();
        bail!(
            "the server {name} lists no model{cause}. Check its address, and whether it needs --api-key-file or --model"
        );
    }
    let is_on_all = |model: &&String| endpoints.iter().all(|endpoint| endpoint.models.contains(model));
    match Vec::from_iter(endpoints[0].models.iter().filter(is_on_all).cloned()).as_slice() {
        [] => bail!("the servers list no model in common. Name one with --model"),
        [model] => Ok(model.clone()),
        several => bail!("choose one of the servers' models with --model: {}", one_line(&several.join(", "))),
    }
}
