//! The recordings of real servers: podpick must read them right, and the simulated pods must follow them.

use std::collections::BTreeSet;

use podpick_core::request::parser::select;
use podpick_core::request::url::Url;
use podpick_core::response::Reader;
use podpick_core::response::outcome::OutcomeKind;
use podpick_harness::client::send;
use podpick_harness::pods_with;
use podpick_sim::Options;
use podpick_wire::config::ParserName::{Anthropic, Ollama, Openai, Sglang};

use super::apis::{Api, reported};
use super::profile::ENGINES;
use super::recording::{self, Answer, Exchange};
use super::*;

fn reader_for(api: Api) -> Reader {
    let api = select(&[Openai, Anthropic, Ollama, Sglang], &Url::new(api.path().as_bytes()));
    Reader::new(api.unwrap().response(), None)
}

#[test]
fn each_response_gives_its_counts_wherever_it_is_cut_and_half_of_it_is_no_answer() {
    for engine in &ENGINES {
        let exchanges = recording::load(engine).exchanges;
        assert_eq!(exchanges.len(), 2 * engine.apis.len());
        for Exchange { api, is_second, answer } in exchanges {
            let (body, name) = (answer.body(), format!("{} {api:?} {is_second}", engine.name));
            for size in [1, 7, body.len()] {
                let mut reader = reader_for(api);
                for chunk in body.as_bytes().chunks(size) {
                    reader.feed(chunk);
                }
                let usage = reader.usage();
                assert_eq!(
                    [usage.prompt, usage.output, usage.cached].map(|count| count.map(u64::from)),
                    reported(&body),
                    "{name}"
                );
                assert_eq!(reader.outcome_at_end().kind(), OutcomeKind::Delivered, "{name}");
                assert!(reader.has_token() || !(is_second && api.can_stream()), "{name}");
            }
            let mut reader = reader_for(api);
            reader.feed(&body.as_bytes()[..body.len() / 5]);
            assert_eq!(reader.outcome_at_end().kind(), OutcomeKind::Cut, "{name}");
        }
    }
}

#[tokio::test]
async fn each_engine_is_recognised_by_its_pages() {
    for engine in &ENGINES {
        let pages =
            recording::load(engine).pages.into_iter().map(|(path, page)| (path, (page.status, page.body())));
        let pods = pods_with(1, Options { recorded_pages: pages.collect(), ..Options::default() });
        let controller = podpick().pools(pool_of(&pods)).controller().await;
        let expected = json!({
            "engine": engine.name,
            "state": "ok",
            "hasLoad": engine.tells_load,
            "contextTokens": engine.tells_context_limit.then_some(SIZES[0].context_tokens),
            "scrapeError": null,
        });
        let seen = |pod: &Value| {
            json!({
                "engine": pod["engine"],
                "state": pod["state"],
                "hasLoad": pod["load"].is_object(),
                "contextTokens": pod["contextTokens"],
                "scrapeError": pod["scrapeError"],
            })
        };
        let status = controller.until(|status| seen(status.endpoint(pods[0].address())) == expected).await;
        if let Some(tokens) = engine.capacity_tokens {
            assert_eq!(status.endpoint(pods[0].address())["load"]["capacityTokens"], tokens);
        }
    }
}

/// The names of a page's metrics, or the paths of all keys in its JSON.
fn names_in(body: &str) -> BTreeSet<String> {
    fn collect(value: &Value, path: &str, names: &mut BTreeSet<String>) {
        for item in value.as_array().into_iter().flatten() {
            collect(item, path, names);
        }
        for (key, member) in value.as_object().into_iter().flatten() {
            names.insert(format!("{path}/{key}"));
            collect(member, &format!("{path}/{key}"), names);
        }
    }
    let mut names = BTreeSet::new();
    for line in
        body.lines().filter(|line| !line.is_empty() && !line.starts_with('#') && !line.contains("_bucket{"))
    {
        match serde_json::from_str(line.trim_start_matches("data: ")) {
            Ok(value) => collect(&value, "", &mut names),
            Err(_) => names.extend(line.split(['{', ' ']).next().map(str::to_owned)),
        }
    }
    names
}

#[tokio::test]
async fn a_simulated_pod_has_the_pages_and_the_counts_of_the_real_engine_and_no_key_of_its_own() {
    let mut differences = Vec::new();
    for engine in &ENGINES {
        let (recording, pods) =
            (recording::load(engine), pods_with(1, Options { flavor: engine.flavor, ..Options::default() }));
        let mut compare = |what: String, real: &Answer, simulated: Answer| {
            let (real_body, body) = (real.body(), simulated.body());
            let made_up =
                if real.status == 200 { &names_in(&body) - &names_in(&real_body) } else { BTreeSet::new() };
            let made_up = made_up.into_iter().filter(|_| !real_body.is_empty()).collect::<Vec<_>>();
            let shape =
                |answer: &Answer| (answer.status, reported(&answer.body()).map(|count| count.is_some()));
            if !made_up.is_empty() || shape(real) != shape(&simulated) {
                differences.push(format!(
                    "{} {what}: {made_up:?}, {:?} for {:?}",
                    engine.name,
                    shape(&simulated),
                    shape(real)
                ));
            }
        };
        for Exchange { api, is_second, answer } in &recording.exchanges {
            let simulated = Answer::of(&send(pods[0].address(), api.request(*is_second)).await);
            assert_eq!(simulated.content_type, answer.content_type, "{} {api:?}", engine.name);
            compare(format!("{api:?} {is_second}"), answer, simulated);
        }
        for (path, page) in &recording.pages {
            let reply = send(pods[0].address(), with_header(get(path), "user-agent", "podpick")).await;
            compare(path.clone(), page, Answer::of(&reply));
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
}
