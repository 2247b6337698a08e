//! Asks a pod something cheap, often enough to notice its death, and now and then which models it serves.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use podpick_wire::state::Absence;
use tokio::sync::watch;
use tokio::time::Instant;

use super::client::{Client, Failure};
use super::observations::Observations;
use super::pacing::{self, Cost, HEARTBEAT_TIMEOUT};
use super::target::Target;
use super::{Scraper, models};

/// An adapter that has been loaded is known within this time, unless the list is dear to make.
const MODELS_EVERY: Duration = Duration::from_secs(2);
/// The pause is this many times what the list costs, so asking takes a third of a percent of the pod's core.
const MODELS_TIMES_COST: u32 = 300;
/// Even a list that is dear is read this often.
const MODELS_AT_LEAST_EVERY: Duration = Duration::from_secs(30);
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
    models_due: Instant,
    models_cost: Cost,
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
            models_due: Instant::now(),
            models_cost: Cost::default(),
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
                // What comes back at this address may serve another model.
                self.models_due = start;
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

    async fn ask_serving_port(&mut self) -> Result<Option<StatusCode>, Failure> {
        let (start, health_path) = (Instant::now(), self.seen.lock().health_path.clone());
        if start < self.models_due
            && let Some(path) = &health_path
        {
            return self.serving.get(path, HEARTBEAT_TIMEOUT, |_| {}).await.map(Some);
        }
        let mut body = Vec::new();
        let result = self.serving.get(models::PATH, HEARTBEAT_TIMEOUT, |bytes| body.extend(bytes)).await;
        self.models_cost.add(start.elapsed());
        let pause = self.models_cost.estimate() * MODELS_TIMES_COST;
        self.models_due = start + pause.clamp(MODELS_EVERY, MODELS_AT_LEAST_EVERY);
        let status = result?;
        if !status.is_server_error() {
            self.set_models(if status.is_success() { models::parse(&body) } else { None });
        }
        // Only one path may say that the pod is not ready, or two that disagree would make it come and go.
        let is_absent = self.seen.lock().absence.is_some();
        match health_path {
            None => Ok(Some(status)),
            Some(path) if is_absent => self.serving.get(&path, HEARTBEAT_TIMEOUT, |_| {}).await.map(Some),
            Some(_) => Ok(None),
        }
    }

    fn set_models(&self, list: Option<models::ModelList>) {
        let mut seen = self.seen.lock();
        if seen.models.as_deref() != list.as_ref() {
            seen.models = list.map(Arc::new);
            self.scraper.models_changed.notify_one();
        }
    }
}
