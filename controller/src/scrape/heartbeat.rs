//! Asks a pod something cheap, often enough to notice its death, and now and then which models it serves.

use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use podpick_wire::state::Absence;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Scraper;
use super::client::{Client, Failure};
use super::models::ModelReader;
use super::observations::{Observations, is_unavailable};
use super::pacing::{self, HEARTBEAT_TIMEOUT};
use super::target::Target;

/// A serving port that is closed to the controller is tried again after this long.
const RETRY_SERVING_PORT: Duration = Duration::from_secs(30);

pub struct Heartbeat<'a> {
    target: &'a Target,
    scraper: &'a Scraper,
    seen: &'a Mutex<Observations>,
    serving: Client,
    /// A mesh or a network policy may let the controller reach the metrics port alone. `None` once the serving port
    /// has answered.
    stand_in: Option<Client>,
    use_stand_in_until: Instant,
    models: ModelReader<'a>,
}

impl<'a> Heartbeat<'a> {
    pub fn new(target: &'a Target, scraper: &'a Scraper, seen: &'a Mutex<Observations>) -> Self {
        Self {
            target,
            scraper,
            seen,
            serving: target.serving_client(),
            stand_in: target.has_metrics_port().then(|| target.metrics_client()),
            use_stand_in_until: Instant::now(),
            models: ModelReader::new(scraper, seen, target.hints.engine.as_deref()),
        }
    }

    /// Keeps `answers` current: whether anything answers at the pod's address, ready or not.
    pub async fn run(mut self, answers: watch::Sender<bool>) {
        self.scraper.new_endpoints.turn().await;
        loop {
            let start = Instant::now();
            let result = self.ask().await;
            let (absence, is_answering) = self.record(result);
            answers.send_if_modified(|before| std::mem::replace(before, is_answering) != is_answering);
            if absence.is_some() {
                self.models.start_again();
            }
            pacing::rest(start, pacing::heartbeat_pause(self.scraper.options.interval)).await;
            if !is_answering {
                self.scraper.dead_endpoints.turn().await;
            }
        }
    }

    /// Returns why the pod cannot take requests, and whether it answers.
    fn record(&self, result: Result<Option<StatusCode>, Failure>) -> (Option<Absence>, bool) {
        let (mut seen, address) = (self.seen.lock(), self.target.address);
        let before = seen.absence.as_ref().map(|&(absence, _)| absence);
        seen.handle_heartbeat(Instant::now(), result);
        let after = seen.absence.as_ref().map(|&(absence, _)| absence);
        match &seen.absence {
            _ if before == after => {}
            Some((_, cause)) => tracing::warn!("{address} cannot take requests: {cause}"),
            None => tracing::info!("{address} answers again"),
        }
        (after, seen.ever_answered && after != Some(Absence::NoAnswer))
    }

    /// Returns the status, if that says whether the pod is ready.
    async fn ask(&mut self) -> Result<Option<StatusCode>, Failure> {
        if Instant::now() >= self.use_stand_in_until {
            let result = self.ask_serving_port().await;
            match result {
                Err(Failure::NoAnswer(_)) if self.stand_in.is_some() => {
                    self.use_stand_in_until = Instant::now() + RETRY_SERVING_PORT;
                }
                Ok(_) => {
                    self.stand_in = None;
                    return result;
                }
                Err(_) => return result,
            }
        }
        let client = self.stand_in.as_mut().unwrap_or(&mut self.serving);
        client.get("/health", HEARTBEAT_TIMEOUT, |_| {}).await.map(Some)
    }

    /// Either path can say that the pod is not ready: llm-d's sidecar answers `/health` itself, and a draining SGLang
    /// still lists its models. A pod that is absent is asked both, so it returns only once they agree.
    async fn ask_serving_port(&mut self) -> Result<Option<StatusCode>, Failure> {
        let health_path = self.seen.lock().health_path.clone();
        let Some(health_path) = health_path else {
            return self.models.read(&mut self.serving).await.map(Some);
        };
        if self.models.is_due() {
            let status = self.models.read(&mut self.serving).await?;
            if is_unavailable(status) {
                self.seen.lock().handle_lost_engine();
                return Ok(Some(status));
            }
            if self.seen.lock().absence.is_none() {
                return Ok(None);
            }
        }
        self.serving.get(&health_path, HEARTBEAT_TIMEOUT, |_| {}).await.map(Some)
    }
}
