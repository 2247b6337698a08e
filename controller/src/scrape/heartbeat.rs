//! Asks a pod something cheap, often enough to notice its death, and now and then which models it serves.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::StatusCode;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::client::{Client, Failure};
use super::grid;
use super::models;
use super::observations::Observations;
use super::pacing::{Cost, HEARTBEAT, HEARTBEAT_TIMEOUT};
use super::target::Target;
use crate::lock::lock;

/// An adapter that has been loaded is known within this time, unless the list is dear to make.
const MODELS_EVERY: Duration = Duration::from_secs(2);
/// The pause is this many times what the list costs, so asking takes a third of a percent of the pod's core.
const MODELS_TIMES_COST: u32 = 300;
/// Even a list that is dear is read this often.
const MODELS_AT_LEAST_EVERY: Duration = Duration::from_secs(30);
/// Some servers close the connection after each response, which is no sign of their death.
const CLOSES_AFTER_RESPONSE: Duration = Duration::from_millis(50);
/// A serving port that is closed to the controller is tried again after this long.
const RETRY_SERVING_PORT: Duration = Duration::from_secs(30);

/// What the heartbeats wake the scraper for.
#[derive(Default)]
pub struct News {
    pub models_changed: Notify,
    /// A new pod has been asked for the first time. Gateways are waiting to hear of it.
    pub first_asked: Notify,
}

pub async fn ask_forever(target: Target, seen: Arc<Mutex<Observations>>, news: Arc<News>, first: Instant) {
    let mut heart = Heartbeat {
        serving: target.serving_client(),
        stand_in: target.has_metrics_port().then(|| target.metrics_client()),
        use_stand_in_until: first,
        seen: &seen,
        models_changed: &news.models_changed,
        models_due: first,
        models_cost: Cost::default(),
    };
    sleep_until(first).await;
    let (mut is_first, mut due) = (true, first);
    loop {
        let start = Instant::now();
        let result = heart.ask().await;
        let pause = {
            let mut seen = lock(&seen);
            let before = seen.absence().map(|&(absence, _)| absence);
            seen.handle_heartbeat(Instant::now(), result);
            match seen.absence() {
                Some((absence, cause)) if before != Some(*absence) => {
                    tracing::warn!("{} cannot take requests: {cause}", target.address);
                }
                None if before.is_some() => tracing::info!("{} answers again", target.address),
                _ => {}
            }
            if seen.absence().is_some() {
                // What comes back at this address may serve another model.
                heart.models_due = start;
            }
            seen.heartbeat_pause(start - due)
        };
        if std::mem::take(&mut is_first) {
            news.first_asked.notify_one();
        }
        due = grid::last_point_by(start + pause).max(Instant::now());
        sleep_until(grid::after(start, CLOSES_AFTER_RESPONSE, start).min(due)).await;
        let is_watching = pause == HEARTBEAT && heart.serving.is_connected();
        tokio::select! {
            () = sleep_until(due) => {}
            () = heart.serving.until_closed(), if is_watching => {}
        }
    }
}

struct Heartbeat<'a> {
    serving: Client,
    /// A mesh or a network policy may let the controller reach the metrics port alone. `None` once the serving port
    /// has answered.
    stand_in: Option<Client>,
    use_stand_in_until: Instant,
    seen: &'a Mutex<Observations>,
    models_changed: &'a Notify,
    models_due: Instant,
    models_cost: Cost,
}

impl Heartbeat<'_> {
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
        let (start, health_path) = (Instant::now(), lock(self.seen).health_path.clone());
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
        let is_absent = lock(self.seen).absence().is_some();
        match health_path {
            None => Ok(Some(status)),
            Some(path) if is_absent => self.serving.get(&path, HEARTBEAT_TIMEOUT, |_| {}).await.map(Some),
            Some(_) => Ok(None),
        }
    }

    fn set_models(&self, list: Option<models::ModelList>) {
        let mut seen = lock(self.seen);
        if seen.models.as_deref() != list.as_ref() {
            seen.models = list.map(Arc::new);
            self.models_changed.notify_one();
        }
    }
}
