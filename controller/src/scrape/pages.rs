//! Reads one pod's metrics page, again and again, at the path that costs the pod least.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::client::{Client, Failure};
use super::engines::{Engines, Gauges};
use super::grid;
use super::lora::LoraHistory;
use super::observations::Observations;
use super::pacing::Cost;
use super::page::Page;
use super::target::Target;
use crate::lock::lock;

/// Prometheus's own default. A busy server can take seconds over its page.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A path that the server did not have is tried again after this long. Each try is a line in its log.
const RETRY_OTHER_PATHS: Duration = Duration::from_secs(60);
/// A pod that was absent may have a page in a moment.
const RETRY_ABSENT: Duration = Duration::from_millis(250);

pub async fn read_forever(
    target: Target,
    engines: Arc<Engines>,
    seen: Arc<Mutex<Observations>>,
    first: Instant,
) {
    let mut reader = Reader {
        client: target.metrics_client(),
        path: target.metrics.path(),
        target,
        engines: &engines,
        seen: &seen,
        lora: LoraHistory::default(),
        cost: Cost::default(),
        try_other_paths_at: first,
        offload_tokens: 0,
    };
    let mut due = first;
    loop {
        sleep_until(due).await;
        let pause = reader.read(due.elapsed()).await;
        due = grid::after(due, pause, Instant::now());
    }
}

struct Reader<'a> {
    target: Target,
    client: Client,
    engines: &'a Engines,
    seen: &'a Mutex<Observations>,
    path: String,
    lora: LoraHistory,
    cost: Cost,
    try_other_paths_at: Instant,
    /// As the usual page last gave it. SGLang's other page lacks it.
    offload_tokens: u64,
}

impl<'a> Reader<'a> {
    /// Returns the pause before the next reading. This one starts `late`.
    async fn read(&mut self, late: Duration) -> Duration {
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

        let (now, mut seen) = (Instant::now(), lock(self.seen));
        let is_refused = matches!(result, Err(Failure::Refused(_)));
        match result {
            Ok(gauges) => seen.handle_page(now, gauges),
            Err(failure) => seen.handle_page_failure(now, failure),
        }
        seen.pause = self.cost.pause(seen.schedule, seen.is_busy(now));
        if is_refused {
            // The next process may be a different server.
            self.cost = Cost::default();
            self.try_other_paths_at = now;
            return seen.schedule.shortest_pause().max(RETRY_ABSENT).max(seen.schedule.absent_pause(late));
        }
        seen.pause
    }

    /// Tries the `loadPath` of the engine that gave the usual page, or of each engine if that page was of no use.
    async fn try_other_paths(&mut self, usual: &Result<Gauges<'a>, Failure>) -> Option<Gauges<'a>> {
        let engines = match usual {
            Ok(gauges) => std::slice::from_ref(gauges.engine),
            Err(Failure::Unusable(_)) => self.engines.candidates(self.target.hints.engine.as_deref()),
            Err(_) => return None,
        };
        let is_set = self.target.metrics.path.is_some() || self.target.has_metrics_port();
        if is_set || Instant::now() < self.try_other_paths_at || lock(self.seen).absence().is_some() {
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
        lock(self.seen).handle_new_path();
    }

    async fn fetch(&mut self, path: &str) -> Result<Gauges<'a>, Failure> {
        let (start, names) = (Instant::now(), self.engines.names());
        let mut page = Page::default();
        lock(self.seen).blocked_until = Some(start + 2 * self.cost.latest());
        let status = self.client.get(path, TIMEOUT, |bytes| page.feed(bytes, names)).await;
        lock(self.seen).blocked_until = None;
        if matches!(status, Ok(_) | Err(Failure::Unusable(_))) {
            self.cost.add(start.elapsed());
        }
        let status = status?;
        if !status.is_success() {
            return Err(Failure::Unusable(format!("the metrics page gave {status}")));
        }
        page.feed(b"\n", names);
        let mut gauges =
            self.engines.read(&page, &self.target.hints, &mut self.lora).map_err(Failure::Unusable)?;
        if path == self.target.metrics.path() {
            self.offload_tokens = gauges.load.offload_tokens;
        }
        gauges.load.offload_tokens = gauges.load.offload_tokens.max(self.offload_tokens);
        Ok(gauges)
    }
}
