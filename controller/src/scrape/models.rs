//! Reads one pod's lists of its models, as often as their cost allows.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use podpick_engines::{Engine, ModelList};
use tokio::time::Instant;

use super::Scraper;
use super::client::{Client, Failure, MODELS_PATH};
use super::observations::Observations;
use super::pacing::{Cost, HEARTBEAT_TIMEOUT, RETRY_OTHER_PATHS};

/// An adapter that has been loaded is known within this time, unless the list is dear to make.
const EVERY: Duration = Duration::from_secs(2);
/// The pause is this many times what the list costs, so asking takes a third of a percent of the pod's core.
const TIMES_COST: u32 = 300;
/// Even a list that is dear is read this often.
const AT_LEAST_EVERY: Duration = Duration::from_secs(30);

pub struct ModelReader<'a> {
    scraper: &'a Scraper,
    seen: &'a Mutex<Observations>,
    /// The engines that the pod may be.
    candidates: &'a [Engine],
    due: Instant,
    try_tags_at: Instant,
    cost: Cost,
}

impl<'a> ModelReader<'a> {
    pub fn new(scraper: &'a Scraper, seen: &'a Mutex<Observations>, label: Option<&str>) -> Self {
        let (now, candidates) = (Instant::now(), scraper.options.engines.candidates(label));
        Self { scraper, seen, candidates, due: now, try_tags_at: now, cost: Cost::default() }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.due || self.should_try_tags()
    }

    /// What comes back at the pod's address may be another server.
    pub fn start_again(&mut self) {
        (self.due, self.try_tags_at) = (Instant::now(), Instant::now());
    }

    /// Returns the status of `/v1/models`.
    pub async fn read(&mut self, client: &mut Client) -> Result<StatusCode, Failure> {
        let (start, tries_tags) = (Instant::now(), self.should_try_tags());
        if tries_tags {
            self.try_tags_at = start + RETRY_OTHER_PATHS;
        }
        let result = fetch(client, MODELS_PATH).await;
        self.cost.add(start.elapsed());
        self.due = start + (self.cost.estimate() * TIMES_COST).clamp(EVERY, AT_LEAST_EVERY);
        let (status, body) = result?;
        if status.is_server_error() {
            return Ok(status);
        }
        let before = self.seen.lock().models.clone();
        let mut list = ModelList::parse(&body, before.as_deref()).filter(|_| status.is_success());
        if let Some(list) = &mut list {
            self.add_short_names(list);
        }
        let known =
            self.seen.lock().engine_by_tags().map(|name| self.scraper.options.engines.candidates(Some(name)));
        if let Some(list) = &mut list
            && let Some(engines) = known.or(tries_tags.then_some(self.candidates))
            && self.add_tags(client, list, engines).await.is_err()
            && known.is_some()
        {
            // The last lists stay in force while the pod is slow over its tags.
            return Ok(status);
        }
        if before.as_deref() != list.as_ref() {
            self.seen.lock().models = list.map(Arc::new);
            self.scraper.models_changed.notify_one();
        }
        Ok(status)
    }

    fn should_try_tags(&self) -> bool {
        let now = Instant::now();
        now >= self.try_tags_at && self.seen.lock().is_unrecognised(now)
    }

    /// This does not wait until the engine is known. A list without those names would keep requests from the pod.
    fn add_short_names(&self, list: &mut ModelList) {
        let engine = self.seen.lock().engine.clone();
        let engines =
            engine.map_or(self.candidates, |name| self.scraper.options.engines.candidates(Some(&name)));
        for tag in engines.iter().filter_map(|engine| engine.default_tag.as_deref()) {
            list.add_names_without(tag);
        }
    }

    async fn add_tags(
        &self,
        client: &mut Client,
        list: &mut ModelList,
        engines: &[Engine],
    ) -> Result<(), Failure> {
        for engine in engines {
            let Some(path) = &engine.tags_path else { continue };
            if list.add_tags(&fetch(client, path).await?.1) {
                let loaded = match &engine.loaded_path {
                    Some(path) => list.loaded(&fetch(client, path).await?.1),
                    None => None,
                };
                self.seen.lock().handle_tags(Instant::now(), engine, loaded);
                return Ok(());
            }
        }
        self.seen.lock().forget_tags();
        Ok(())
    }
}

async fn fetch(client: &mut Client, path: &str) -> Result<(StatusCode, Vec<u8>), Failure> {
    let mut body = Vec::new();
    let status = client.get(path, HEARTBEAT_TIMEOUT, |bytes| body.extend(bytes)).await?;
    Ok((status, body))
}
