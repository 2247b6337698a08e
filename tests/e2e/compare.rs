//! `podpick compare`, on simulated pods.

use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use podpick_harness::process::{Process, descendants, is_running};
use podpick_harness::{envoy, free_address, pods, pods_with};
use podpick_sim::{Fault, Flavor, Options};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::*;

struct Run {
    process: Process,
    folder: TempDir,
}

impl Run {
    /// `files` are in the folder that it runs in.
    fn start(pods: &[Pod], flags: &[&str], files: &[(&str, &str)]) -> Self {
        let (folder, mut command) = (TempDir::new().unwrap(), Command::new(env!("CARGO_BIN_EXE_podpick")));
        for (name, content) in files {
            std::fs::write(folder.path().join(name), content).unwrap();
        }
        command.args(["compare", "--out=result", "--context-tokens=2048", "--load=20"]);
        command.args(["--module", &podpick_harness::podpick::module_under_test()]).args(flags);
        if !flags.iter().any(|flag| flag.starts_with("--trial-time")) {
            command.arg("--trial-time=300ms");
        }
        command.args(pods.iter().map(|pod| format!("--endpoint={}", pod.address())));
        command.env("ENVOY_PATH", envoy::program()).env("TMPDIR", folder.path()).current_dir(&folder);
        Self { process: Process::start(&mut command), folder }
    }

    async fn until_said(&self, text: &str) {
        eventually(async || if self.process.log().contains(text) { Ok(()) } else { Err(self.process.log()) })
            .await;
    }

    /// Whether it succeeded, and what it said.
    async fn finish(&mut self) -> (bool, String) {
        let exit = eventually(async || self.process.exit_status().ok_or_else(|| self.process.log())).await;
        (exit.success(), self.process.log())
    }

    fn file(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    fn result(&self) -> Value {
        serde_json::from_str(&self.file("result.json")).unwrap()
    }

    async fn succeeded(&mut self) -> Value {
        let (success, said) = self.finish().await;
        assert!(success, "{said}");
        self.result()
    }
}

fn contenders(result: &Value, workload: usize) -> &[Value] {
    result["workloads"][workload]["contenders"].as_array().unwrap()
}

fn each_round(contender: &Value, figure: &str) -> Vec<f64> {
    contender["rounds"].as_array().unwrap().iter().map(|round| round[figure].as_f64().unwrap()).collect()
}

/// Prompts of 1,536 tokens, which differ in all of their blocks.
fn trace_without_repeats(requests: u64) -> String {
    let line = |n: u64| json!({"timestamp": n, "input_length": 1536, "output_length": 4, "hash_ids": [3 * n, 3 * n + 1, 3 * n + 2]});
    (0..requests).map(|n| format!("{}\n", line(n))).collect()
}

#[tokio::test]
async fn every_contender_gets_the_same_requests_and_none_finds_anothers_in_a_cache() {
    let pods = pods(3);
    let other = format!("--url=<b>one & only={}", pods[0].address());
    let files = [("trace.jsonl", &*trace_without_repeats(6))];
    let mut run =
        Run::start(&pods, &["--rounds=3", "--trace=trace.jsonl", "--workload=chats", &other], &files);
    let result = run.succeeded().await;
    for workload in 0..2 {
        let all = contenders(&result, workload);
        let names: Vec<_> = all.iter().map(|contender| &contender["name"]).collect();
        assert_eq!(names, ["round robin", "least request", "podpick", "<b>one & only"]);
        for contender in all {
            assert_eq!((&contender["failed"], each_round(contender, "requests").len()), (&json!(0), 3));
            assert_eq!(each_round(contender, "requests"), each_round(&all[0], "requests"));
        }
    }
    for contender in contenders(&result, 1) {
        assert_eq!(each_round(contender, "cachedPercent"), [0.0; 3]);
    }
    let (said, page) = (run.process.log(), run.file("result.html"));
    assert!(
        said.find("About to load the servers") < said.find("Round 1 of 3")
            && said.contains("Against round robin: ")
    );
    assert!(
        page.matches("<svg").count() == 2
            && page.contains("&lt;b&gt;one &amp; only")
            && !page.contains("<b>")
    );
    let origin = format!("Measured at {} on ", result["startedAt"].as_str().unwrap());
    let addresses = pods.iter().map(|pod| pod.address().to_string());
    for text in addresses.chain([origin, "--trial-time 0.3s".into(), "Conversations of one to five".into()]) {
        assert!(page.contains(&text), "{text}");
    }
}

#[tokio::test]
async fn with_its_policy_set_to_round_robin_podpick_spreads_one_prompt_over_all_pods() {
    let request = json!({"timestamp": 0, "input_length": 1536, "output_length": 4, "hash_ids": [1, 2, 3]});
    let files = [("trace.jsonl", &*format!("{request}\n").repeat(3)), ("config.yaml", "policy: round-robin")];
    let pods = pods(3);
    let flags = ["--rounds=3", "--trace=trace.jsonl", "--config=config.yaml"];
    let result = Run::start(&pods, &flags, &files).succeeded().await;
    let [round_robin, _, podpick] = contenders(&result, 0) else { panic!("{result}") };
    assert_eq!([round_robin, podpick].map(|one| each_round(one, "cachedPercent")), [[0.0; 3]; 2]);
    let note = json!("podpick has the settings in config.yaml, and not its defaults.");
    assert!(result["notes"].as_array().unwrap().contains(&note), "{result}");
}

#[tokio::test]
async fn no_contender_fails_a_request_on_servers_that_close_connections_unannounced() {
    let pods = pods_with(2, Options { flavor: Flavor::LlamaCpp, ..Options::default() });
    let result = Run::start(&pods, &["--rounds=3", "--workload=agents"], &[]).succeeded().await;
    assert!(contenders(&result, 0).iter().all(|one| one["failed"] == 0), "{result}");
}

#[tokio::test]
async fn agents_find_more_in_the_caches_behind_podpick_than_behind_round_robin() {
    let pods = pods_with(4, Options { time_scale: 1.0, ..Options::default() });
    let result =
        Run::start(&pods, &["--rounds=3", "--workload=agents", "--trial-time=1s"], &[]).succeeded().await;
    let hits: Vec<_> =
        contenders(&result, 0).iter().map(|one| one["cachedPercent"]["mean"].as_f64()).collect();
    assert!(hits[2] > hits[0], "{hits:?}");
}

#[tokio::test]
async fn it_stops_when_servers_fail_or_it_is_interrupted_and_keeps_the_finished_rounds() {
    for signal in [None, Some(Signal::SIGINT), Some(Signal::SIGHUP)] {
        let pods = pods(2);
        let mut run = Run::start(&pods, &["--rounds=100", "--workload=agents"], &[]);
        run.until_said("Round 2 of 100").await;
        let children = descendants(run.process.pid());
        if let Some(signal) = signal {
            run.process.signal(signal);
        } else {
            for pod in &pods {
                pod.set_fault(Fault::Status(500));
            }
        }
        let (success, said) = run.finish().await;
        let cause = if signal.is_some() { "interrupted" } else { "500" };
        assert!(!success && run.result()["stopped"].as_str().unwrap().contains(cause), "{said}");
        assert!(!each_round(&contenders(&run.result(), 0)[0], "requests").is_empty());
        assert!(children.len() >= 4 && !children.into_iter().any(is_running));
    }
}

#[tokio::test]
async fn the_failures_of_another_router_count_against_it_and_stop_nothing() {
    let (pods, other) = (pods(2), pods(1));
    let flags = ["--rounds=3", "--workload=agents", &format!("--url=other={}", other[0].address())];
    let mut run = Run::start(&pods, &flags, &[]);
    run.until_said("Round 1 of 3").await;
    other[0].set_fault(Fault::EmptyStream);
    let result = run.succeeded().await;
    let last_round = |place: usize| &contenders(&result, 0)[place]["rounds"][2];
    assert_eq!((&last_round(2)["failed"], &last_round(3)["failed"]), (&json!(0), &last_round(3)["requests"]));
    assert_eq!(last_round(3)["firstTokenMs"], 20_000.0);
    assert!(run.process.log().contains("A request failed through other: "));
}

#[tokio::test]
async fn a_mistake_is_named_before_any_load_is_sent() {
    let (pods, nobody) = (pods(2), free_address());
    for (flag, cause) in [
        (format!("--endpoint={nobody}"), format!("the server {nobody} is not usable")),
        (format!("--url=mine={nobody}"), format!("through mine at http://{nobody} failed")),
        (format!("--url=podpick={nobody}"), "there already is a contender named \"podpick\"".into()),
        (format!("--url={nobody}"), "it needs a name".into()),
        ("--trace=bad".into(), "bad: line 1: ".into()),
        ("--config=bad".into(), "polcy".into()),
    ] {
        let mut run = Run::start(&pods, &[&flag], &[("bad", "polcy: default")]);
        let (success, said) = run.finish().await;
        assert!(!success && said.contains(&cause) && !said.contains("About to load"), "{flag}: {said}");
        assert!(!Path::exists(&run.folder.path().join("result.json")));
    }
}

#[tokio::test]
async fn an_error_that_repeats_the_key_is_shown_without_it() {
    let (pods, listener) = (pods(2), tokio::net::TcpListener::bind(free_address()).await.unwrap());
    let other = format!("--url=other={}", listener.local_addr().unwrap());
    let echo = async |headers: http::HeaderMap| (http::StatusCode::UNAUTHORIZED, format!("{headers:?}"));
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(echo)).into_future());
    let (success, said) =
        Run::start(&pods, &[&other, "--api-key-file=key"], &[("key", "s3cret\r\n")]).finish().await;
    assert!(!success && said.contains("Bearer (the key)") && !said.contains("s3cret"), "{said}");
}
