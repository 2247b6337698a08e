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

fn gauges(engine: &Engine, load: Load) -> Gauges<'_> {
    Gauges { engine, load, is_asleep: false, may_be_held: engine.name == "sglang", started_at: None }
}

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
                seen.handle_page(now, gauges(engine, load));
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
            let (now, load) = (start + Duration::from_millis(millis), Load { running, ..Load::default() });
            seen.handle_page(now, gauges(engine, load));
            seen.load(now).running
        });
        assert_eq!(believed, expected, "{name}");
    }
}

#[test]
fn a_pod_with_a_page_is_not_known_by_its_tags_though_one_reading_fails() {
    let (now, engines) = (Instant::now(), Engines::new(Vec::new()));
    let [sglang, ollama] = ["sglang", "ollama"].map(|name| &engines.candidates(Some(name))[0]);
    let mut seen = Observations::new(now, None);
    let fail = |seen: &mut Observations| seen.handle_page_failure(now, Failure::Unusable(String::new()));
    fail(&mut seen);
    assert!(seen.is_unrecognised(now));
    seen.handle_tags(now, ollama, None);
    seen.handle_page(now, gauges(sglang, Load::default()));
    fail(&mut seen);
    seen.handle_tags(now, ollama, None);
    assert_eq!(
        (seen.is_unrecognised(now), seen.engine_by_tags(), seen.engine.as_deref()),
        (false, None, Some("sglang"))
    );
}

#[test]
fn an_engine_that_its_sidecar_has_lost_has_restarted_once() {
    let now = Instant::now();
    let mut seen = Observations::new(now, None);
    seen.handle_heartbeat(now, Ok(None));
    for _ in 0..3 {
        seen.handle_lost_engine();
        seen.handle_heartbeat(now, Ok(Some(StatusCode::SERVICE_UNAVAILABLE)));
    }
    assert_eq!(seen.restarts, 1);
}
