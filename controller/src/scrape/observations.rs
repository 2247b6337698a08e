//! What one pod's pages and heartbeats add up to. It is told the time, and does no I/O.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use podpick_engines::Gauges;
use podpick_wire::state::{Absence, Load, RankLoad, Scrape};
use tokio::time::Instant;

use super::client::Failure;
use super::models::ModelList;
use super::pacing::shortest_pause;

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
    holds_gauges: bool,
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

impl LastPage {
    /// Its gauges have stopped moving, as those of this engine do when it is idle.
    fn is_held(&self) -> bool {
        self.holds_gauges && self.read_at - self.moved_at >= HELD_GAUGE_LIFETIME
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
        let Gauges { engine, mut load, is_asleep, started_at } = gauges;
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
        let holds_gauges = engine.holds_gauges;
        self.page = Some(LastPage { load, read_at: now, moved_at, holds_gauges, is_asleep, started_at });
        self.page_problem = None;
        self.handle_answer(now);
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
            // A sidecar answers 502 or 504 for an engine that is not there.
            Ok(Some(status)) if matches!(status.as_u16(), 502..=504) => {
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
            capacity_tokens: last.map_or(0, |page| page.load.capacity_tokens),
            restarts: self.restarts,
            is_untried: !self.ever_answered,
            ..Load::default()
        };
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
        absence.or(self.page_problem.as_deref()).or(self.why_outdated(now)).map(Into::into)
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

    fn handle_answer(&mut self, now: Instant) {
        if std::mem::take(&mut self.was_refused) && self.ever_answered {
            self.restarts += 1;
        }
        self.ever_answered = true;
        self.last_answer = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use podpick_engines::Engines;

    enum Event {
        Page { running: u32, generated: u64 },
        SlowPage,
        Heartbeat(u16),
        Timeout,
        Refusal,
    }
    use Event::*;

    /// Checks the scrape and the number of restarts after each event, at its time in milliseconds.
    fn check(engine: &str, events: Vec<(u64, Event, Scrape, u32)>) {
        let (start, engines) = (Instant::now(), Engines::new(Vec::new()));
        let mut seen = Observations::new(start, None);
        for (millis, event, scrape, restarts) in events {
            let now = start + Duration::from_millis(millis);
            match event {
                Page { running, generated } => {
                    let load = Load { scrape: 1, running, generated_tokens: generated, ..Load::default() };
                    let engine = &engines.candidates(Some(engine))[0];
                    seen.handle_page(now, Gauges { engine, load, is_asleep: false, started_at: None });
                }
                SlowPage => seen.handle_page_failure(now, Failure::NoAnswer(String::new())),
                Heartbeat(status) => seen.handle_heartbeat(now, Ok(StatusCode::from_u16(status).ok())),
                Timeout => seen.handle_heartbeat(now, Err(Failure::NoAnswer(String::new()))),
                Refusal => seen.handle_heartbeat(now, Err(Failure::Refused(String::new()))),
            }
            let load = seen.load(now);
            assert_eq!((load.scrape(), load.restarts), (scrape, restarts), "at {millis} ms");
        }
    }

    #[test]
    fn heartbeats_say_whether_a_pod_is_there_and_a_refusal_or_a_fallen_counter_means_a_restart() {
        use Scrape::{Fresh, Silent, Unknown};
        check(
            "vllm",
            vec![
                (0, Refusal, Silent, 0),
                (100, Heartbeat(503), Silent, 0),
                (200, Heartbeat(401), Unknown, 0),
                (300, Page { running: 1, generated: 9 }, Fresh, 0),
                (500, Timeout, Fresh, 0),
                (1400, Timeout, Silent, 0),
                (1500, Heartbeat(200), Fresh, 0),
                (1600, SlowPage, Fresh, 0),
                (1700, Refusal, Silent, 0),
                (1800, Heartbeat(200), Unknown, 1),
                (1900, Page { running: 1, generated: 9 }, Fresh, 1),
                (2000, Page { running: 1, generated: 2 }, Fresh, 2),
                (7100, Heartbeat(200), Unknown, 2),
                (7200, Page { running: 0, generated: 2 }, Fresh, 2),
                (12_100, SlowPage, Fresh, 2),
                (12_200, SlowPage, Unknown, 2),
            ],
        );
    }

    #[test]
    fn status_has_a_load_only_once_gateways_have_been_told() {
        let now = Instant::now();
        let mut seen = Observations::new(now, None);
        seen.handle_heartbeat(now, Err(Failure::Refused("refused".to_owned())));
        assert_eq!(seen.published.scrape(), Scrape::Unknown);
        assert_eq!(seen.publish(now).scrape(), Scrape::Silent);
        assert_eq!(seen.published.scrape(), Scrape::Silent);
        assert_eq!(seen.problem(now).as_deref(), Some("refused"));
    }

    #[test]
    fn gauges_that_stand_still_are_dropped_only_for_an_engine_that_holds_them() {
        let (start, engines) = (Instant::now(), Engines::new(Vec::new()));
        for (name, expected) in [("vllm", [2, 2, 2, 3]), ("sglang", [2, 2, 0, 3])] {
            let (engine, mut seen) = (&engines.candidates(Some(name))[0], Observations::new(start, None));
            let believed = [(0, 2), (2000, 2), (3000, 2), (3500, 3)].map(|(millis, running)| {
                let (now, load) =
                    (start + Duration::from_millis(millis), Load { running, ..Load::default() });
                seen.handle_page(now, Gauges { engine, load, is_asleep: false, started_at: None });
                seen.load(now).running
            });
            assert_eq!(believed, expected, "{name}");
        }
    }
}
