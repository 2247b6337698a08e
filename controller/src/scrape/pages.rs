//! Reads one pod's metrics page, again and again, at the path that costs the pod least.

use std::time::Duration;

use parking_lot::Mutex;
use podpick_engines::{Gauges, LoraHistory, Page};
use tokio::sync::watch;
use tokio::time::Instant;

use super::Scraper;
use super::client::{Client, Failure};
use super::observations::Observations;
use super::pacing::{self, Cost, RETRY_OTHER_PATHS};
use super::target::Target;

const KEY_ADVICE: &str = ". The key is missing or wrong. Give podpick the server's key, as apiKeyFile in the pools file or by --metrics-token-file";
/// Prometheus's own default. A busy server can take seconds over its page.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The first pause before the usual page is read again for the sizes that it did not have yet. It then doubles.
const RETRY_SIZES: Duration = Duration::from_secs(2);

/// What only the usual page tells. SGLang has it there once it has warmed up, and never on its other page.
#[derive(Clone, Copy)]
enum Sizes {
    Known { offload_tokens: u64, block_tokens: u32 },
    Unknown { try_at: Instant, pause: Duration },
}

impl Sizes {
    fn unknown(pause: Duration) -> Self {
        Self::Unknown { try_at: Instant::now() + pause, pause }
    }
}

pub struct PageReader<'a> {
    target: &'a Target,
    scraper: &'a Scraper,
    client: Client,
    seen: &'a Mutex<Observations>,
    path: String,
    lora: LoraHistory,
    cost: Cost,
    try_other_paths_at: Instant,
    sizes: Sizes,
    /// The pod's count at the last reading.
    restarts: u32,
}

impl<'a> PageReader<'a> {
    pub fn new(target: &'a Target, scraper: &'a Scraper, seen: &'a Mutex<Observations>) -> Self {
        Self {
            target,
            scraper,
            client: target.metrics_client(),
            seen,
            path: target.metrics.path(),
            lora: LoraHistory::default(),
            cost: Cost::default(),
            try_other_paths_at: Instant::now(),
            sizes: Sizes::unknown(RETRY_SIZES),
            restarts: 0,
        }
    }

    /// Reads the page for as long as the heartbeats find that the pod `is_answering`, and at once when it comes back.
    pub async fn run(mut self, mut is_answering: watch::Receiver<bool>) {
        while is_answering.wait_for(|&is_answering| is_answering).await.is_ok() {
            self.scraper.pages.turn().await;
            let start = Instant::now();
            let pause = self.read().await;
            tokio::select! {
                () = pacing::rest(start, pause) => {}
                _ = is_answering.changed() => {}
            }
        }
    }

    /// Returns the pause before the next reading.
    async fn read(&mut self) -> Duration {
        let usual_path = self.target.metrics.path();
        if self.path != usual_path {
            self.look_for_sizes(&usual_path).await;
        }
        let mut result = self.fetch(&self.path.clone()).await;
        if self.path != usual_path {
            if matches!(result, Err(Failure::Unusable(_))) {
                result = self.fetch(&usual_path).await;
                self.switch_to(usual_path);
            }
        } else if let Some(gauges) = self.try_other_paths(&result).await {
            result = Ok(gauges);
        }

        let (now, mut seen) = (Instant::now(), self.seen.lock());
        match result {
            Ok(gauges) => seen.handle_page(now, gauges),
            Err(failure) => seen.handle_page_failure(now, failure),
        }
        if std::mem::replace(&mut self.restarts, seen.restarts) != seen.restarts {
            // The new process may be a different server.
            self.cost = Cost::default();
            self.try_other_paths_at = now;
            self.sizes = Sizes::unknown(RETRY_SIZES);
        }
        seen.pause = self.cost.pause(self.scraper.options.interval, seen.is_busy(now));
        if seen.engine_by_tags().is_some() { RETRY_OTHER_PATHS } else { seen.pause }
    }

    async fn look_for_sizes(&mut self, usual_path: &str) {
        let Sizes::Unknown { try_at, pause } = self.sizes else { return };
        if Instant::now() >= try_at {
            let own_cost = std::mem::take(&mut self.cost);
            // A page that can be read leaves its sizes behind.
            if self.fetch(usual_path).await.is_err() {
                self.sizes = Sizes::unknown(2 * pause);
            }
            self.cost = own_cost;
        }
    }

    /// Tries the `loadPath` of the engine that gave the usual page, or of each engine if that page was of no use.
    async fn try_other_paths(&mut self, usual: &Result<Gauges<'a>, Failure>) -> Option<Gauges<'a>> {
        let engines = match usual {
            Ok(gauges) => std::slice::from_ref(gauges.engine),
            Err(Failure::Unusable(_)) => {
                self.scraper.options.engines.candidates(self.target.hints.engine.as_deref())
            }
            Err(_) => return None,
        };
        let is_set = self.target.has_own_metrics_place();
        if is_set || Instant::now() < self.try_other_paths_at || self.seen.lock().absence.is_some() {
            return None;
        }
        self.try_other_paths_at = Instant::now() + RETRY_OTHER_PATHS;
        let usual_cost = std::mem::take(&mut self.cost);
        for path in engines.iter().filter_map(|engine| engine.load_path.as_ref()) {
            if let Ok(gauges) = self.fetch(path).await {
                self.switch_to(path.clone());
                return Some(gauges);
            }
        }
        self.cost = usual_cost;
        None
    }

    fn switch_to(&mut self, path: String) {
        self.path = path;
        self.cost = Cost::default();
        self.seen.lock().handle_new_path();
    }

    async fn fetch(&mut self, path: &str) -> Result<Gauges<'a>, Failure> {
        let (start, names) = (Instant::now(), self.scraper.options.engines.names());
        let mut page = Page::default();
        self.seen.lock().blocked_until = Some(start + 2 * self.cost.latest());
        let status = self.client.get(path, TIMEOUT, |bytes| page.feed(bytes, names)).await;
        self.seen.lock().blocked_until = None;
        if matches!(status, Ok(_) | Err(Failure::Unusable(_))) {
            self.cost.add(start.elapsed());
        }
        let status = status?;
        if !status.is_success() {
            let advice = if matches!(status.as_u16(), 401 | 403) { KEY_ADVICE } else { "" };
            return Err(Failure::Unusable(format!("the metrics page gave {status}{advice}")));
        }
        page.feed(b"\n", names);
        let mut gauges = self
            .scraper
            .options
            .engines
            .read(&page, &self.target.hints, &mut self.lora)
            .map_err(Failure::Unusable)?;
        gauges.may_be_held &= gauges.engine.load_path.as_deref() != Some(path);
        let load = &mut gauges.load;
        if path == self.target.metrics.path() {
            self.sizes =
                Sizes::Known { offload_tokens: load.offload_tokens, block_tokens: load.block_tokens };
        } else if let Sizes::Known { offload_tokens, block_tokens } = self.sizes {
            load.offload_tokens = load.offload_tokens.max(offload_tokens);
            load.block_tokens = load.block_tokens.max(block_tokens);
        }
        Ok(gauges)
    }
}
