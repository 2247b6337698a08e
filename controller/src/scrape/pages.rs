//! Reads one pod's metrics page, again and again, at the path that costs the pod least.

use std::time::Duration;

use parking_lot::Mutex;
use podpick_engines::{Gauges, LoraHistory, Page};
use tokio::sync::watch;
use tokio::time::Instant;

use super::Scraper;
use super::client::{Client, Failure};
use super::observations::Observations;
use super::pacing::{self, Cost};
use super::target::Target;

/// Prometheus's own default. A busy server can take seconds over its page.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A path that the server did not have is tried again after this long. Each try is a line in its log.
const RETRY_OTHER_PATHS: Duration = Duration::from_secs(60);

pub struct PageReader<'a> {
    target: &'a Target,
    scraper: &'a Scraper,
    client: Client,
    seen: &'a Mutex<Observations>,
    path: String,
    lora: LoraHistory,
    cost: Cost,
    try_other_paths_at: Instant,
    /// As the usual page last gave it. SGLang's other page lacks it.
    offload_tokens: u64,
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
            offload_tokens: 0,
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
        }
        seen.pause = self.cost.pause(self.scraper.options.interval, seen.is_busy(now));
        seen.pause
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
        let is_set = self.target.metrics.path.is_some() || self.target.has_metrics_port();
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
            return Err(Failure::Unusable(format!("the metrics page gave {status}")));
        }
        page.feed(b"\n", names);
        let mut gauges = self
            .scraper
            .options
            .engines
            .read(&page, &self.target.hints, &mut self.lora)
            .map_err(Failure::Unusable)?;
        if path == self.target.metrics.path() {
            self.offload_tokens = gauges.load.offload_tokens;
        }
        gauges.load.offload_tokens = gauges.load.offload_tokens.max(self.offload_tokens);
        Ok(gauges)
    }
}
