use fastrand::Rng;
use serde_json::json;

use super::outcome::{Outcome, OutcomeKind};
use super::*;
use crate::event::Usage;
use crate::portable_test;
use crate::request::json::generate::{damage, value};
use crate::request::parser::select;
use crate::request::url::Url;

const JSON: Format = Format::Json { stored: true };

/// Prompt, output, cached, and the estimate of the output.
type Counts = (Option<u32>, Option<u32>, Option<u32>, u32);

#[derive(Debug, PartialEq)]
struct Findings {
    output: Vec<u8>,
    usage: Counts,
    id: Option<u64>,
    has_token: bool,
    ending: Outcome,
}

fn read<'a>(format: Format, model: Option<&str>, chunks: impl IntoIterator<Item = &'a [u8]>) -> Findings {
    let mut reader = Reader::new(format, model);
    let output = chunks.into_iter().flat_map(|chunk| reader.feed(chunk).unwrap_or(chunk.to_vec())).collect();
    let Usage { prompt, output: counted, cached, estimated_output, .. } = reader.usage();
    Findings {
        output,
        usage: (prompt, counted, cached, estimated_output),
        id: reader.take_id(),
        has_token: reader.has_token(),
        ending: reader.outcome_at_end(),
    }
}

/// Reads `bytes` whole, a byte at a time, and cut at each byte, and checks that all give the same.
fn read_every_way(format: Format, model: Option<&str>, bytes: &[u8]) -> Findings {
    let whole = read(format, model, [bytes]);
    assert_eq!(read(format, model, bytes.chunks(1)), whole);
    for (head, tail) in (0..bytes.len()).step_by(1 + bytes.len() / 1000).map(|cut| bytes.split_at(cut)) {
        assert_eq!(read(format, model, [head, tail]), whole, "cut at {}", head.len());
    }
    whole
}

fn events(data: &[&str]) -> String {
    data.iter().map(|data| format!("event: x\ndata: {data}\n\n")).collect()
}

fn samples() -> Vec<(String, Counts)> {
    let token =
        r#"{"model":"t","choices":[{"delta":{"content":"\"usage\":{\"prompt_tokens\":9}"}}],"usage":null}"#;
    let usage = r#"{"choices":[],"usage":{"prompt_tokens":30,"completion_tokens":2,"prompt_tokens_details":{"cached_tokens":16}}}"#;
    let start = r#"{"type":"message_start","message":{"model":"t","usage":{"input_tokens":5,"cache_read_input_tokens":20,"cache_creation_input_tokens":3,"output_tokens":1}}}"#;
    let delta = r#"{"type":"content_block_delta","delta":{"text":"a"}}"#;
    let completed = r#"{"response":{"usage":{"input_tokens":8,"input_tokens_details":{"cached_tokens":4},"output_tokens":1}}}"#;
    let role = r#"{"choices":[{"delta":{"role":"assistant","content":""}}]}"#;
    let word = r#"{"choices":[{"delta":{"content":" otters"}}]}"#;
    let whole_at_start = r#"{"message":{"usage":{"input_tokens":10000,"output_tokens":0}}}"#;
    let parts_at_end = r#"{"usage":{"input_tokens":16,"cache_read_input_tokens":8000,"cache_creation_input_tokens":1984,"output_tokens":7}}"#;
    let counted = (Some(30), Some(2), Some(16), 0);
    vec![
        (format!("\n {usage}"), counted),
        (events(&[token, token, usage, "[DONE]"]), counted),
        (events(&[token, usage]).replace('\n', "\r\n").replace("data: ", "data:"), counted),
        (events(&["{\"broken\": [\"", &usage.replace("\"usage\":", "\ndata: \"usage\":")]), counted),
        (events(&[role, word, word, word, "[DONE]"]), (None, None, None, 3)),
        (events(&[token, token, "[DONE]"]), (None, None, None, 15)),
        (events(&[whole_at_start, delta, parts_at_end]), (Some(10_000), Some(7), Some(8000), 0)),
        (events(&[start, delta, r#"{"delta":{},"usage":{"input_tokens":0,"output_tokens":7}}"#]), (Some(28), Some(7), Some(20), 0)),
        (events(&[start, delta, delta, delta, delta]), (Some(28), None, Some(20), 4)),
        (events(&[r#"{"response":{"id":"resp_1","usage":null}}"#, r#"{"delta":"a"}"#, completed]), (Some(8), Some(1), Some(4), 0)),
        (r#"{"text":"a","meta_info":{"prompt_tokens":"6","completion_tokens":2.0,"cached_tokens":0}}"#.into(), (Some(6), Some(2), Some(0), 0)),
        (r#"{"results":[{"usage":{"total_tokens":1}}],"usage":{"total_tokens":12}}"#.into(), (Some(12), None, None, 0)),
        (events(&[token, r#"{"choices":[],"timings":{"cache_n":40,"prompt_n":2,"predicted_n":9}}"#]), (Some(42), Some(9), Some(40), 0)),
        (r#"{"usage":{"prompt_tokens":-1,"completion_tokens":1e99,"total_tokens":{"a":[1]},"cached_tokens":"NaN"}}"#.into(), (None, None, None, 0)),
        (r#"{"usage":[{"prompt_tokens":3}],"meta_info":"none"}"#.into(), (None, None, None, 0)),
    ]
}

#[portable_test]
fn each_format_gives_its_counts_unchanged_wherever_it_is_cut() {
    for (response, expected) in samples() {
        let outcome = read_every_way(JSON, None, response.as_bytes());
        assert_eq!((outcome.usage, outcome.output), (expected, response.clone().into()), "{response}");
    }
}

#[portable_test]
fn the_first_token_is_not_an_opening_event_and_the_id_is_the_responses_own() {
    let opening = events(&[r#"{"response":{"output":[{"id":"msg_1"}],"id":"resp_1"}}"#]);
    let outcome = read_every_way(JSON, None, opening.as_bytes());
    assert_eq!((outcome.has_token, outcome.id), (false, id_hash(b"resp_1")));
    assert!(read(JSON, None, [opening.as_bytes(), b"data: {\"delta\":\"a\"}"]).has_token);
    let progress = events(&[r#"{"choices":[{"delta":{}}],"prompt_progress":{"total":9}}"#]);
    assert!(!read_every_way(JSON, None, progress.as_bytes()).has_token);
    for (rest, is_token) in [
        ("", false),
        (r#","content":"""#, false),
        (r#","content":null,"tool_calls":null"#, false),
        (r#","content":"a""#, true),
        (r#","reasoning_content":"a""#, true),
        (r#","content":"","tool_calls":[{}]"#, true),
    ] {
        let event = events(&[&format!(r#"{{"choices":[{{"delta":{{"role":"assistant"{rest}}}}}]}}"#)]);
        assert_eq!(read_every_way(JSON, None, event.as_bytes()).has_token, is_token, "{event}");
    }
}

#[portable_test]
fn a_response_is_judged_by_its_errors_and_its_ending() {
    use OutcomeKind::{Cut, Delivered, Failed, Full, Refused};
    let word = r#"{"choices":[{"delta":{"content":"a","tool_calls":[{"error":{}}]},"finish_reason":null}]}"#;
    let last = r#"{"choices":[{"delta":{},"finish_reason":"stop"}],"error":null}"#;
    let abort = r#"{"text":"","meta_info":{"finish_reason":{"type":"abort","status_code":503}}}"#;
    for (response, expected) in [
        (events(&[word, "[DONE]"]), Delivered),
        (events(&[word, last]), Delivered),
        (events(&[r#"{"delta":{"text":"a"}}"#, r#"{"type":"message_stop"}"#]), Delivered),
        (
            events(&[r#"{"delta":"a"}"#, r#"{"response":{"error":null},"type":"response.completed"}"#]),
            Delivered,
        ),
        (last.to_owned(), Delivered),
        ("some other format".to_owned(), Delivered),
        (events(&[word, word]), Cut),
        (events(&["[DONE]"]), Cut),
        (": ping\n\n".to_owned(), Cut),
        (String::new(), Cut),
        (r#"{"choices":[{"#.to_owned(), Cut),
        (events(&[word, r#"{"error":{"code":500}}"#, "[DONE]"]), Failed),
        (events(&[r#"{"error":"out of memory"}"#]), Failed),
        (events(&[r#"{"type":"error","error":{"type":"internal_error"}}"#]), Failed),
        (events(&[r#"{"type":"response.failed","response":{"error":{"code":"server_error"}}}"#]), Failed),
        (events(&[r#"{"choices":[{"finish_reason":"abort"}]}"#, "[DONE]"]), Delivered),
        (r#"{"error":{"message":"no"}}"#.to_owned(), Failed),
        (events(&[r#"{"error":{"message":"The request queue is full.","code":503}}"#]), Full),
        (events(&[r#"{"type":"error","error":{"type":"overloaded_error"}}"#]), Full),
        (events(&[abort]), Full),
        (events(&[r#"{"object":"error","code":"400"}"#]), Refused),
    ] {
        assert_eq!(read_every_way(JSON, None, response.as_bytes()).ending.kind(), expected, "{response}");
    }
}

#[portable_test]
fn only_the_responses_own_model_gets_the_clients_name_back() {
    for seed in 0..25 {
        let rng = &mut Rng::with_seed(seed);
        let mut response = json!({"model": "tar\"get", "content": [{"input": {"model": "tar\"get"}}], "other": value(rng, 1), "message": {"model": ""}});
        let output = read_every_way(JSON, Some("mi\\ne"), format!("{response:#}").as_bytes()).output;
        let output: serde_json::Value = serde_json::from_slice(&output).unwrap();
        for pointer in ["/model", "/message/model"] {
            *response.pointer_mut(pointer).unwrap() = json!("mi\\ne");
        }
        assert_eq!(output, response, "seed {seed}");
    }
}

fn field(number: u8, content: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, content.len() as u8], content].concat()
}

fn frame(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

fn grpc(path: &str) -> Format {
    select(&[podpick_wire::config::ParserName::VllmGrpc], &Url::new(path.as_bytes())).unwrap().response()
}

fn grpc_samples() -> [(Format, Vec<u8>); 2] {
    let chunk = frame(&field(1, &field(1, &[0x18, 0x18])));
    let complete = frame(&field(2, &[0x18, 0xac, 0x02, 0x20, 2, 0x28, 64]));
    let finish = field(2, &field(8, &[0x08, 2, 0x48, 64]));
    [
        (
            grpc("/vllm.grpc.engine.VllmEngine/Generate"),
            [chunk, vec![1, 0, 0, 0, 2, 0xff, 0xff], frame(&[]), complete].concat(),
        ),
        (
            grpc("/vllm.Inference/GenerateStream"),
            [frame(&field(1, &[0x08, 0xac, 0x02])), frame(&finish)].concat(),
        ),
    ]
}

#[portable_test]
fn grpc_gives_its_counts_wherever_it_is_cut() {
    for (format, response) in grpc_samples() {
        assert_eq!(read_every_way(format, None, &response).usage, (Some(300), Some(2), Some(64), 0));
        let endless = [&[0, 0xff, 0xff, 0xff, 0xfe, 0x12], &[0xff; 30][..], &response].concat();
        assert_eq!(read_every_way(format, None, &endless).usage.3, 1);
    }
}

#[portable_test]
fn damaged_responses_read_the_same_wherever_they_are_cut() {
    let samples: Vec<_> =
        samples().into_iter().map(|(text, _)| (JSON, text.into_bytes())).chain(grpc_samples()).collect();
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let (format, sample) = &samples[seed as usize % samples.len()];
        let bytes = damage(rng, sample);
        assert_eq!(
            read(*format, Some("m"), bytes.chunks(rng.usize(1..40))),
            read(*format, Some("m"), [&bytes[..]]),
            "seed {seed}"
        );
    }
}

/// A reader that gets one byte at a time never sees a whole event, so it cannot use a pattern.
#[portable_test]
fn events_that_repeat_a_pattern_count_as_if_each_had_been_read() {
    let shapes = [
        r#"{"id":"1","choices":[{"delta":{"content":"TEXT"},"finish_reason":null}],"usage":null}"#,
        r#"{"choices":[{"delta":{"content":"","reasoning":"TEXT"}}]}"#,
        r#"{"choices":[{"delta":{"content":"TEXT","reasoning":"both"}}]}"#,
        r#"{"choices":[{"text":"TEXT"}],"usage":{"prompt_tokens":9,"completion_tokens":2}}"#,
        r#"{"choices":[{"text":"TEXT"}],"prompt_progress":{}}"#,
        r#"{"type":"content_block_delta","delta":{"text":"TEXT"}}"#,
    ];
    let texts =
        ["", "a", "a much longer text than one token", r#"\""#, r"\\", r"\", "a\nb", r#"a","error":"b"#];
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        let (mut shape, mut bytes) = (shapes[rng.usize(..shapes.len())], Vec::new());
        for _ in 0..12 {
            if rng.u8(..6) == 0 {
                shape = shapes[rng.usize(..shapes.len())];
            }
            let event = events(&[&shape.replace("TEXT", texts[rng.usize(..texts.len())])]).into_bytes();
            bytes.extend(if rng.u8(..8) == 0 { damage(rng, &event) } else { event });
        }
        let expected = read(JSON, None, bytes.chunks(1));
        assert_eq!(read(JSON, None, [&bytes[..]]), expected, "seed {seed}");
        assert_eq!(read(JSON, None, bytes.chunks(rng.usize(50..400))), expected, "seed {seed}");
    }
}
