//! What one pod's pages and heartbeats add up to. It is told the time, and does no I/O.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use podpick_engines::{Engine, Gauges, ModelList};
use podpick_wire::state::{Absence, Load, LoadedModels, RankLoad, Scrape};
use tokio::time::Instant;

use super::client::Failure;
use super::pacing::{RETRY_OTHER_PATHS, shortest_pause};

/// A pod that has not answered for this long is silent. One lost connection is not enough.
const PATIENCE: Duration = Duration::from_secs(1);
/// The requests of a reading are mostly gone after this long.
const GAUGE_LIFETIME: Duration = Duration::from_secs(5);
/// SGLang moves its gauges every 40 decode steps, which take up to two seconds.
const HELD_GAUGE_LIFETIME: Duration = Duration::from_millis(2500);
/// A pod counts as busy for this long after its gauges last showed work.
const BUSY_FOR: Duration = Duration::from_secs(5);

/// The last page that could be read.
struct LastPage {
    load: Load,
    read_at: Instant,
    /// When its gauges last differed from those of the page before.
    moved_at: Instant,
    may_be_held: bool,
    is_asleep: bool,
    started_at: Option<f64>,
}

pub struct Observations {
    /// That of `--scrape-interval`.
    interval: Option<Duration>,
    /// The time between readings of its page.
    pub pause: Duration,
    pub models: Option<Arc<ModelList>>,
    /// The path for heartbeats, once the engine is known and if it has one.
    pub health_path: Option<String>,
    /// A page that the pod is known to be slow over may block all its answers until this time.
    pub blocked_until: Option<Instant>,
    pub engine: Option<String>,
    page: Option<LastPage>,
    /// What is known of an engine that has no metrics, and was recognised by its tags.
    by_tags: Option<Load>,
    /// Why the latest page could not be read.
    page_problem: Option<String>,
    /// What the heartbeats have found, and the cause in words.
    pub absence: Option<(Absence, String)>,
    last_answer: Instant,
    pub ever_answered: bool,
    /// A connection was refused since the last answer, so the process that gave it is gone.
    was_refused: bool,
    pub restarts: u32,
    busy_at: Option<Instant>,
    /// The last load that went to gateways. Status shows this, so that it is never ahead of their picks.
    pub published: Load,
}

/// A server answers 503 while it is not ready, and a sidecar answers any of these for an engine that is not there.
pub fn is_unavailable(status: StatusCode) -> bool {
    matches!(status.as_u16(), 502..=504)
}

impl LastPage {
    /// Its gauges have stopped moving, as those of this engine do when it is idle.
    fn is_held(&self) -> bool {
        self.may_be_held && self.read_at - self.moved_at >= HELD_GAUGE_LIFETIME
    }
}

impl Observations {
    pub fn new(now: Instant, interval: Option<Duration>) -> Self {
        Self {
            interval,
            pause: shortest_pause(interval, 0),
            models: None,
            health_path: None,
            blocked_until: None,
            engine: None,
            page: None,
            by_tags: None,
            page_problem: None,
            absence: None,
            last_answer: now,
            ever_answered: false,
            was_refused: false,
            restarts: 0,
            busy_at: None,
            published: Default::default(),
        }
    }

    pub fn handle_page(&mut self, now: Instant, gauges: Gauges) {
        let Gauges { engine, mut load, is_asleep, may_be_held, started_at } = gauges;
        let before = self.page.take();
        let levels = |load: &Load| (load.waiting, load.running, load.kv_usage);
        let mut moved_at = now;
        let mut has_worked = load.waiting > 0 || load.running > 0;
        load.reading = 1;
        if let Some(before) = before {
            load.reading = before.load.reading.checked_add(1).unwrap_or(1);
            if levels(&before.load) == levels(&load) {
                moved_at = before.moved_at;
            }
            has_worked |= load.generated_tokens != before.load.generated_tokens;
            // A page from several processes has no start time, but its counters start again too.
            let has_new_start = before.started_at.zip(started_at).is_some_and(|(old, new)| old != new);
            let has_recounted = load.generated_tokens < before.load.generated_tokens;
            self.was_refused |= has_new_start || has_recounted;
        }
        if has_worked {
            self.busy_at = Some(now);
        }
        self.engine = Some(engine.name.clone());
        self.health_path.clone_from(&engine.health_path);
        self.page = Some(LastPage { load, read_at: now, moved_at, may_be_held, is_asleep, started_at });
        self.page_problem = None;
        self.by_tags = None;
        self.handle_answer(now);
    }

    pub fn handle_tags(&mut self, now: Instant, engine: &Engine, loaded: Option<LoadedModels>) {
        if self.has_had_page_lately(now) {
            return;
        }
        self.engine = Some(engine.name.clone());
        self.health_path.clone_from(&engine.health_path);
        self.page = None;
        self.by_tags = Some(Load { loaded, ..engine.without_page() });
    }

    pub fn forget_tags(&mut self) {
        if self.by_tags.take().is_some() {
            (self.engine, self.health_path) = (None, None);
        }
    }

    /// Whether it is there, and has long had no page of any use. SGLang has tags too, so one failed page is not enough.
    pub fn is_unrecognised(&self, now: Instant) -> bool {
        self.page_problem.is_some()
            && self.absence.is_none()
            && self.by_tags.is_none()
            && !self.has_had_page_lately(now)
    }

    /// Its engine, if that is of a kind that has no page.
    pub fn engine_by_tags(&self) -> Option<&str> {
        self.engine.as_deref().filter(|_| self.by_tags.is_some())
    }

    /// The process behind a sidecar cannot be reached, so what comes back is another.
    pub fn handle_lost_engine(&mut self) {
        self.was_refused |= self.absence.is_none();
    }

    /// The next page comes from another path, whose counters cannot be compared with those of the last.
    pub fn handle_new_path(&mut self) {
        if let Some(page) = &mut self.page {
            page.load.generated_tokens = 0;
        }
    }

    /// A page that fails costs only its numbers. The heartbeats say whether the pod is there.
    pub fn handle_page_failure(&mut self, now: Instant, failure: Failure) {
        if matches!(failure, Failure::Unusable(_)) {
            self.handle_answer(now);
        } else if self.page.as_ref().is_some_and(|page| now - page.read_at < GAUGE_LIFETIME) {
            // A pod that has died must not look idle until its next heartbeat.
            return;
        }
        self.page_problem = Some(failure.into_text());
    }

    /// The status is `None` for an answer that shows no more than that the pod is alive.
    pub fn handle_heartbeat(&mut self, now: Instant, result: Result<Option<StatusCode>, Failure>) {
        match result {
            Ok(Some(status)) if is_unavailable(status) => {
                self.handle_answer(now);
                self.absence = Some((Absence::NotReady, format!("it answers {status}")));
            }
            Ok(_) | Err(Failure::Unusable(_)) => {
                self.handle_answer(now);
                self.absence = None;
            }
            Err(Failure::Refused(cause)) => {
                self.was_refused = true;
                self.page_problem = Some(cause.clone());
                self.absence = Some((Absence::NoAnswer, cause));
            }
            Err(Failure::NoAnswer(cause)) => {
                let may_be_blocked = self.blocked_until.is_some_and(|until| now < until);
                if now - self.last_answer >= PATIENCE && !may_be_blocked {
                    self.absence = Some((Absence::NoAnswer, cause));
                }
            }
        }
    }

    pub fn is_busy(&self, now: Instant) -> bool {
        self.busy_at.is_some_and(|at| now - at < BUSY_FOR)
    }

    /// The load to tell gateways.
    pub fn publish(&mut self, now: Instant) -> Load {
        let context_tokens = self.models.as_ref().map_or(0, |list| list.context_tokens);
        self.published = Load { context_tokens, ..self.load(now) };
        self.published.clone()
    }

    fn load(&self, now: Instant) -> Load {
        let last = self.page.as_ref();
        let mut blank = Load {
            restarts: self.restarts,
            is_untried: !self.ever_answered,
            ..self.by_tags.clone().unwrap_or_default()
        };
        if let Some(page) = last {
            blank.capacity_tokens = page.load.capacity_tokens;
        }
        let is_asleep = self.page_problem.is_none() && last.is_some_and(|page| page.is_asleep);
        let absence = self.absence.as_ref().map(|&(absence, _)| absence);
        if let Some(absence) = absence.or(is_asleep.then_some(Absence::Asleep)) {
            blank.set_scrape(Scrape::Silent);
            blank.set_absence(absence);
            return blank;
        }
        match last {
            Some(page) if self.page_problem.is_none() && self.why_outdated(now).is_none() => {
                let load = Load { restarts: self.restarts, ..page.load.clone() };
                if page.is_held() {
                    let ranks = vec![RankLoad::default(); load.ranks.len()];
                    Load { waiting: 0, running: 0, kv_usage: 0.0, ranks, ..load }
                } else {
                    load
                }
            }
            _ => blank,
        }
    }

    /// Why the load is not fresh.
    pub fn problem(&self, now: Instant) -> Option<String> {
        let absence = self.absence.as_ref().map(|(_, cause)| cause.as_str());
        let of_page = self.page_problem.as_deref().filter(|_| self.by_tags.is_none());
        absence.or(of_page).or(self.why_outdated(now)).map(Into::into)
    }

    /// Why the last page's gauges no longer count. Those of an idle pod can mislead nobody, and stay.
    fn why_outdated(&self, now: Instant) -> Option<&'static str> {
        let page = self.page.as_ref()?;
        let lifetime = (2 * self.interval.unwrap_or_default()).max(GAUGE_LIFETIME);
        if page.load.waiting == 0 && page.load.running == 0 && page.load.kv_usage == 0.0 {
            None
        } else if now - page.read_at > lifetime {
            Some("its metrics page is slow, and the last reading is out of date")
        } else {
            None
        }
    }

    fn has_had_page_lately(&self, now: Instant) -> bool {
        self.page.as_ref().is_some_and(|page| now - page.read_at < RETRY_OTHER_PATHS)
    }

    fn handle_answer(&mut self, now: Instant) {
        if std::mem::take(&mut self.was_refused) && self.ever_answered {
            self.restarts += 1;
        }
        self.ever_answered = true;
        self.last_answer = now;
    }
}
