//! Each request's pick and usage, in the access log and on its span.

use std::process::Command;

use http_body_util::BodyExt;
use podpick_harness::client::{CHAT, Connection, chat, chat_body, post, streamed_chat, with_header};
use podpick_harness::envoy::is_oldest;
use podpick_harness::process::Process;
use podpick_harness::{free_address, pods, pods_with, repository, tool};
use podpick_sim::{Fault, Options};
use serde_json::{Value, json};

use crate::*;

const TENANT: &str = "x-llm-d-inference-fairness-id";

/// The first `count` lines of JSON that a process prints.
async fn json_lines(process: &Process, count: usize) -> Vec<Value> {
    eventually(async || {
        let log = process.log();
        let lines: Vec<Value> = log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        if lines.len() >= count { Ok(lines) } else { Err(log) }
    })
    .await
}

fn number(line: &Value, name: &str) -> u64 {
    line[name].as_str().and_then(|text| text.parse().ok()).unwrap_or_else(|| panic!("no {name} in {line}"))
}

#[tokio::test]
async fn the_access_log_has_the_pick_and_the_pods_own_counts_and_none_of_the_prompt() {
    let pods = pods(1);
    let podpick = podpick().pools(pool_of(&pods)).config("accessLog: true").run(1).await;
    podpick.send(chat("otters", 3)).await.ok();
    let tenant = r#"a "tenant", %DURATION% \n"#;
    let request = post(&format!("{CHAT}?key=secret"), chat_body("otters", 4).to_string());
    let usage = podpick.send(with_header(request, TENANT, tenant)).await.ok().json()["usage"].take();

    let line = json_lines(&podpick.process, 2).await.remove(1);
    let address = pods[0].address().to_string();
    let texts = [
        ("path", CHAT),
        ("pool", "llama"),
        ("model", "sim"),
        ("tenant", tenant),
        ("reason", "Prefix"),
        ("list", &address),
        ("pod", &address),
        ("estimated", "false"),
        ("flags", "-"),
        ("wait_ms", "0"),
    ];
    for (name, text) in texts {
        assert_eq!(line[name], text, "{name} in {line}");
    }
    let counts =
        ["prompt_tokens", "output_tokens", "total_tokens", "cached_tokens"].map(|name| number(&line, name));
    let cached = &usage["prompt_tokens_details"]["cached_tokens"];
    assert_eq!(
        json!(counts),
        json!([usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"], cached])
    );
    assert!(number(&line, "predicted_cached_tokens") > 100, "{line}");
    assert!(number(&line, "first_token_ms") <= line["duration_ms"].as_u64().unwrap() + 1, "{line}");
    assert_eq!((&line["status"], line["request_id"].as_str().map(str::len)), (&json!(200), Some(36)));
    let log = podpick.process.log();
    assert!(!log.contains("otters") && !log.contains("secret"), "{log}");
}

#[tokio::test]
async fn a_stream_without_counts_or_an_end_is_estimated_and_a_failure_costs_nothing() {
    let pods = pods_with(1, Options { time_scale: 1.0, ..Options::default() });
    let podpick = podpick().pools(pool_of(&pods)).args(["--access-log"]).run(1).await;
    podpick.send(streamed_chat("whole", 20)).await.ok();
    let mut connection = Connection::open(podpick.address, false).await.unwrap();
    let mut events = connection.begin(streamed_chat("abandoned", 100_000)).await.unwrap().into_body();
    for _ in 0..30 {
        events.frame().await.unwrap().unwrap();
    }
    drop((events, connection));
    podpick.until(|status| status.total("served") == 2 && status.total("inFlight") == 0).await;
    pods[0].set_fault(Fault::Status(400));
    assert_eq!(podpick.send(chat("refused", 1)).await.status, 400);

    let lines = json_lines(&podpick.process, 3).await;
    for (line, output_tokens) in lines.iter().zip([19..=21, 15..=99_999]) {
        assert_eq!(line["estimated"], "true", "{line}");
        assert!(
            number(line, "prompt_tokens") > 100 && output_tokens.contains(&number(line, "output_tokens")),
            "{line}"
        );
    }
    assert_eq!(lines[1]["flags"], "DC");
    assert_eq!((number(&lines[2], "total_tokens"), &lines[2]["first_token_ms"]), (0, &Value::Null));
}

#[tokio::test]
async fn the_pick_is_on_the_span_that_an_otlp_receiver_gets() {
    let (pods, collector) = (pods(2), free_address().to_string());
    let setup = podpick().pools(pool_of(&pods)).args(["--otlp", &collector]);
    if is_oldest() {
        let run = ["run", "--endpoint=127.0.0.1:1", "--otlp", &collector, "--envoy"];
        let envoy = podpick_harness::envoy::program().display().to_string();
        return assert!(
            setup.output(run.iter().chain([&&*envoy])).error().contains("--otlp needs Envoy 1.37")
        );
    }
    let packages = std::env::join_paths([tool("otlp-package"), tool("grpcio-package")]).unwrap();
    let script = repository().join("tests/clients/otlp_receiver.py");
    let receiver =
        Process::start(Command::new("python3").arg(script).arg(&collector).env("PYTHONPATH", packages));
    eventually(async || if receiver.log().contains("listening") { Ok(()) } else { Err(receiver.log()) })
        .await;

    let podpick = setup.run(1).await;
    let home = podpick.send(chat("otters", 3)).await.ok().pod();
    pod_at(&pods, home).set_fault(Fault::Status(503));
    let trace = "0af7651916cd43dd8448eb211c80319c";
    let request = with_header(chat("otters", 4), "traceparent", format!("00-{trace}-b7ad6b7169203331-01"));
    let other = podpick.send(request).await.ok().pod();

    let spans = json_lines(&receiver, 2).await;
    let span = spans.iter().find(|span| span["trace"] == trace).unwrap();
    let tags = ["list", "reason", "attempts", "pod", "wait_ms"].map(|name| &span[format!("podpick.{name}")]);
    assert_eq!(json!(tags), json!([format!("{home},{other}"), "Prefix", "2", other.to_string(), "0"]));
    assert!(
        number(span, "podpick.predicted_cached_tokens") > 100 && number(span, "podpick.output_tokens") == 4
    );
    assert!(
        pod_at(&pods, other).last_request().unwrap().headers["traceparent"].to_str().unwrap().contains(trace)
    );
}
