//! Responses and metrics pages that were recorded from vLLM 0.32, through the readers.

use std::path::PathBuf;

use podpick_core::request::parser::select;
use podpick_core::request::url::Url;
use podpick_core::response::Reader;
use podpick_core::response::outcome::OutcomeKind;
use podpick_harness::{given, pods};
use podpick_sim::Fault;
use podpick_wire::config::PluginConfig;
use serde_json::Value;

use crate::*;

fn recordings(prefix: &str) -> Vec<(PathBuf, String)> {
    let paths = std::fs::read_dir(given("VLLM_RECORDINGS")).unwrap().map(|entry| entry.unwrap().path());
    let wanted = paths.filter(|path| path.file_name().unwrap().to_string_lossy().starts_with(prefix));
    let found: Vec<_> = wanted.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect();
    assert!(!found.is_empty(), "there is no recording named {prefix}*");
    found
}

fn reader_for(path: &str) -> Reader {
    Reader::new(
        select(&PluginConfig::default().parsers, &Url::new(path.as_bytes())).unwrap().response(),
        None,
    )
}

/// The prompt, output and cached tokens of a usage object, in any API's spelling.
fn counts(usage: &Value) -> [Option<u32>; 3] {
    let first = |pointers: &[&str]| Some(pointers.iter().find_map(|at| usage.pointer(at)?.as_u64())? as u32);
    let apart =
        ["/cache_read_input_tokens", "/cache_creation_input_tokens"].map(|at| first(&[at]).unwrap_or(0));
    [
        first(&["/prompt_tokens", "/input_tokens"]).map(|tokens| tokens + apart[0] + apart[1]),
        first(&["/completion_tokens", "/output_tokens"]),
        first(&[
            "/prompt_tokens_details/cached_tokens",
            "/input_tokens_details/cached_tokens",
            "/cache_read_input_tokens",
        ]),
    ]
}

/// The payload of one read from the socket, which holds whole HTTP chunks.
fn unchunk(mut wire: &str) -> String {
    let mut payload = String::new();
    while let Some((size, rest)) = wire.split_once("\r\n") {
        let size = usize::from_str_radix(size, 16).unwrap();
        payload += &rest[..size];
        wire = &rest[size + 2..];
    }
    payload
}

#[test]
#[ignore = "needs the recordings: make test-recordings VLLM_RECORDINGS=folder"]
fn each_stream_gives_its_first_token_its_counts_and_an_orderly_end_only_when_it_has_them() {
    for (file, text) in recordings("sse-") {
        let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let mut reader = reader_for(lines[0]["path"].as_str().unwrap());
        let mut so_far = String::new();
        for read in &lines[2..] {
            let payload = unchunk(read["wire"].as_str().unwrap());
            reader.feed(payload.as_bytes());
            so_far += &payload;
            let has_any = |marks: &[&str]| marks.iter().any(|mark| so_far.contains(mark));
            assert_eq!(reader.has_token(), has_any(&["\"choices\"", "\"delta\""]), "{file:?}");
            let is_over = has_any(&["\"finish_reason\":\"", "message_stop", "response.completed"]);
            assert_eq!(reader.outcome_at_end().kind() == OutcomeKind::Delivered, is_over, "{file:?}");
        }
        let events =
            so_far.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok());
        let usage =
            |event: Value| ["/usage", "/response/usage"].iter().find_map(|at| event.pointer(at).cloned());
        let last = events.filter_map(usage).rfind(Value::is_object);
        let ours = reader.usage();
        match last {
            Some(usage) => assert_eq!([ours.prompt, ours.output, ours.cached], counts(&usage), "{file:?}"),
            None => assert_eq!(lines[0]["request"]["max_tokens"], ours.estimated_output, "{file:?}"),
        }
    }
}

#[test]
#[ignore = "needs the recordings: make test-recordings VLLM_RECORDINGS=folder"]
fn each_whole_response_gives_its_counts() {
    for (file, text) in recordings("json-") {
        let mut reader = reader_for("/v1/chat/completions");
        reader.feed(text.as_bytes());
        let (ours, response) = (reader.usage(), serde_json::from_str::<Value>(&text).unwrap());
        assert_eq!([ours.prompt, ours.output, ours.cached], counts(&response["usage"]), "{file:?}");
        assert!(
            ours.prompt > Some(0) && reader.outcome_at_end().kind() == OutcomeKind::Delivered,
            "{file:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs the recordings: make test-recordings VLLM_RECORDINGS=folder"]
async fn each_metrics_page_is_read_as_an_engine_that_is_awake() {
    let pages = recordings("vllm-0.32-metrics");
    let pods = pods(pages.len());
    for (pod, (_, page)) in pods.iter().zip(&pages) {
        pod.set_fault(Fault::MetricsPage(page.clone()));
    }
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let is_read = |pod: &Value| pod["load"]["engine"] == "vllm" && pod["state"] == "ok";
    let status = controller.until(|status| status.endpoints().all(is_read)).await;
    assert!(status.endpoints().any(|pod| pod["load"]["capacityTokens"] == 182 * 128), "{status:?}");
}
