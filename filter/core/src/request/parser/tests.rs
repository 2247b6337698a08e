use fastrand::Rng;
use podpick_wire::config::ParserName::*;
use serde_json::{Value, json};

use super::*;
use crate::portable_test;
use crate::request::body::Windowed;
use crate::request::json::generate::{damage, respell, text, value};
use crate::request::url::Url;

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

fn read(path: &str, body: &dyn Body) -> Result<Prompt, Unreadable> {
    let request = select(&[Openai, Anthropic, Sglang], &Url::new(path.as_bytes())).unwrap().read(body)?;
    Ok(request.prompt(7, request.model.as_deref().unwrap_or_default(), PromptOrder::ToolsFirst))
}

fn prompt(path: &str, body: Value) -> Prompt {
    read(path, &body.to_string().as_bytes()).unwrap()
}

fn chat(messages: Value) -> Prompt {
    prompt(CHAT, json!({"model": "m", "messages": messages}))
}

fn shared_bytes(a: &Prompt, b: &Prompt) -> u32 {
    let blocks = a.hashes.iter().zip(&b.hashes).take_while(|(a, b)| a == b).count();
    a.ends[..blocks].last().copied().unwrap_or(0)
}

fn random_turn(rng: &mut Rng) -> Value {
    match rng.u32(..4) {
        0 => json!({"role": "assistant", "content": null, "tool_calls": [value(rng, 2)]}),
        1 => json!({"role": "user", "content": [
            {"type": "text", "text": text(rng, 300)},
            {"type": "image_url", "image_url": {"url": text(rng, 3000), "detail": "low"}},
            {"text": text(rng, 99), "content": text(rng, 99)},
        ]}),
        _ => json!({"role": "user", "content": text(rng, 5000)}),
    }
}

fn random_chat(rng: &mut Rng) -> Value {
    let turns: Value = (0..rng.u32(1..6)).map(|_| random_turn(rng)).collect();
    json!({"model": text(rng, 9), "tools": [value(rng, 3)], "messages": turns, "other": value(rng, 2)})
}

#[portable_test]
fn a_prompt_hashes_the_same_whatever_its_key_order_whitespace_escapes_or_windows() {
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let body = random_chat(rng);
        let spelt = respell(rng, &body);
        let respelt = read(CHAT, &Windowed(spelt.as_bytes(), rng.usize(1..3000)));
        assert_eq!(respelt, Ok(prompt(CHAT, body)), "seed {seed}");
    }
}

/// Runs natively and on wasm32 with SIMD, so both must arrive at these numbers. Gateways of different
/// releases share hashes too, so changing them costs every cache hit for the length of a rollout.
#[portable_test]
fn every_build_gives_the_same_hashes() {
    let rng = &mut Rng::with_seed(1);
    let hashes: Vec<u64> = (0..40).flat_map(|_| prompt(CHAT, random_chat(rng)).hashes).collect();
    assert_eq!((hashes.len(), hashes.into_iter().fold(0, mix)), (614, 9_412_106_348_804_402_602));
}

#[portable_test]
fn each_turn_of_a_conversation_shares_nearly_all_of_the_turn_before() {
    for seed in 0..20 {
        let rng = &mut Rng::with_seed(seed);
        let mut turns = vec![json!({"role": "user", "content": "hi"})];
        let mut before = chat(json!(turns));
        for _ in 0..12 {
            turns.push(random_turn(rng));
            let after = chat(json!(turns));
            assert!(shared_bytes(&before, &after) >= before.bytes - before.bytes / 128, "seed {seed}");
            assert_eq!(after.conversation, before.conversation);
            before = after;
        }
    }
}

#[portable_test]
fn a_longer_completion_prompt_shares_all_but_the_last_block() {
    let long: String = (0..60_000).map(|n| format!("{n} ")).collect();
    let whole = prompt(COMPLETIONS, json!({"prompt": long}));
    for length in [100, 1000, 20_000, 300_000] {
        let start = prompt(COMPLETIONS, json!({"prompt": long[..length]}));
        assert_eq!(start.bytes as usize, length);
        assert_eq!(shared_bytes(&start, &whole), start.ends[start.ends.len() - 2]);
    }
    assert!(whole.hashes.len() < 250);
}

#[portable_test]
fn the_model_salt_tools_and_role_all_change_the_first_block() {
    let base = json!({"model": "m", "messages": [{"role": "user", "content": "hello"}]});
    let with = |key: &str, value: Value| {
        let mut body = base.clone();
        body[key] = value;
        shared_bytes(&prompt(CHAT, body), &prompt(CHAT, base.clone()))
    };
    assert_eq!(with("model", json!("other")), 0);
    assert_eq!(with("cache_salt", json!("tenant")), 0);
    assert_eq!(with("tools", json!([{"name": "f"}])), 0);
    assert_eq!(with("messages", json!([{"role": "system", "content": "hello"}])), 0);
    for (key, value) in [("temperature", json!(0.5)), ("tools", json!([])), ("cache_salt", json!(null))] {
        assert_eq!(with(key, value), 21);
    }
}

#[portable_test]
fn equivalent_shapes_are_the_same_prompt() {
    let user = |content: Value| json!([{"role": "user", "content": content}]);
    assert_eq!(chat(user(json!("hi"))), chat(user(json!([{"type": "text", "text": "hi"}]))));
    let completion = |value: Value| prompt(COMPLETIONS, json!({"prompt": value}));
    assert_eq!(completion(json!("hi")), completion(json!(["hi"])));
    assert_eq!(completion(json!([1, 2, 3])), completion(json!([[1, 2, 3]])));
    assert_ne!(completion(json!([1, 2, 3])), completion(json!([1, 23])));
    assert_eq!(completion(json!([[1, 2, 3], [4]])).bytes, 16);
    let response = |input: Value| prompt("/v1/responses", json!({"input": input}));
    assert_eq!(response(json!("hi")), response(user(json!([{"type": "input_text", "text": "hi"}]))));
}

#[portable_test]
fn media_counts_by_its_content_and_not_by_its_length() {
    let image = |data: String| chat(json!([{"role": "user", "content": [{"image_url": {"url": data}}]}]));
    let (a, b) = (image("a".repeat(500_000)), image("a".repeat(499_999) + "b"));
    assert!(a.bytes < 5000);
    assert_eq!(shared_bytes(&a, &b), 0);
}

#[portable_test]
fn embeddings_count_as_media_and_media_with_a_uuid_is_known_by_that() {
    let part = |part: Value| chat(json!([{"role": "user", "content": [part]}]));
    for key in ["video_embeds", "audio_embeds", "data"] {
        assert!((4000..5000).contains(&part(json!({key: "a".repeat(100_000)})).bytes), "{key}");
    }
    assert_eq!(part(json!({"image_url": {"url": "a"}, "uuid": "u"})), part(json!({"uuid": "u"})));
    assert!(prompt(COMPLETIONS, json!({"prompt_embeds": "abc"})).bytes > 4000);
    assert_eq!(prompt("/generate", json!({"token_ids": [1, 2]})).bytes, 8);
    assert_eq!(prompt("/generate", json!({"image_data": ["a", "b"], "video_data": "c"})).bytes, 3 * 4096);
}

#[portable_test]
fn a_request_says_how_many_sequences_it_is_and_names_its_session() {
    let read = |path: &str, body: Value| {
        select(&[Openai], &Url::new(path.as_bytes())).unwrap().read(&body.to_string().as_bytes()).unwrap()
    };
    let counts = |request: Request| (request.batch, request.choices);
    assert_eq!(counts(read(COMPLETIONS, json!({"prompt": ["a", "b"], "n": 16}))), (2, 16));
    assert_eq!(counts(read("/embeddings", json!({"input": [1, 2, 3], "n": -1}))), (0, 0));
    assert_eq!(counts(read(CHAT, json!({"messages": [{"content": "a"}, {"content": "b"}]}))), (0, 0));
    let session = |body| read(CHAT, body).session;
    assert!(session(json!({"prompt_cache_key": "k"})).is_some());
    assert_eq!(
        session(json!({"session_id": "s", "prompt_cache_key": "k"})),
        session(json!({"session_id": "s"}))
    );
}

#[portable_test]
fn parts_that_change_on_every_request_are_left_out() {
    let message = |nonce: &str, marker: Value| {
        let system = json!([{"text": format!("x-anthropic-billing-header: {nonce}")}, {"text": "Be brief."}]);
        let turns = json!([{"role": "user", "content": [{"text": "hi", "cache_control": marker}]}]);
        prompt("/v1/messages", json!({"system": system, "messages": turns}))
    };
    assert_eq!(message("1", json!({"type": "ephemeral"})), message("2", json!(null)));
}

#[portable_test]
fn paths_match_by_whole_trailing_segments() {
    let suffix =
        |path: &str| select(&[Openai, Passthrough], &Url::new(path.as_bytes())).map(|api| api.suffixes()[0]);
    assert_eq!(suffix("/team/a/v1/chat/completions/?api-version=1"), Some("/chat/completions"));
    assert_eq!(suffix(COMPLETIONS), Some("/completions"));
    for path in ["/v1/autocompletions", "/v1/messages", "/v1/models?x=/completions", "", "/"] {
        assert_eq!(suffix(path), None, "{path}");
    }
}

#[portable_test]
fn deep_nesting_and_countless_turns_take_bounded_stack_and_memory() {
    let deep = "[{\"content\":".repeat(50_000) + "1" + &"}]".repeat(50_000);
    for key in ["messages", "tools", "other"] {
        assert!(read(CHAT, &format!("{{\"{key}\":{deep}}}").as_bytes()).is_ok());
    }
    let many = chat(json!(vec![json!({"role": "user", "content": "x"}); 40_000]));
    assert!(many.hashes.len() < 1000 && many.bytes == 40_000 * 17);
}

#[portable_test]
fn damaged_bodies_give_a_consistent_prompt_or_none() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let body = random_chat(rng).to_string();
        if let Ok(prompt) = read(CHAT, &damage(rng, body.as_bytes()).as_slice()) {
            assert!(prompt.ends.is_sorted() && prompt.ends.len() == prompt.hashes.len(), "seed {seed}");
            assert!(prompt.ends.last().is_none_or(|&end| end <= prompt.bytes), "seed {seed}");
        }
    }
}

fn grpc(path: &str, body: &[u8], window: usize) -> Result<Request, Unreadable> {
    select(&[VllmGrpc], &Url::new(path.as_bytes())).unwrap().read(&Windowed(body, window))
}

fn frame(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

const ENGINE: &str = "/vllm.grpc.engine.VllmEngine/Generate";
const INFERENCE: &str = "/vllm.Inference/GenerateStream";

#[portable_test]
fn grpc_requests_hash_as_the_same_prompt_does_in_json() {
    let as_json = |model, text| prompt(COMPLETIONS, json!({"model": model, "prompt": text}));
    for (path, message, expected) in [
        (
            ENGINE,
            &b"\x0a\x02id\x12\x08\x0a\x01x\x12\x03\x01\xac\x02\x28\x01"[..],
            as_json("", json!([1, 300])),
        ),
        (ENGINE, b"\x28\x01\x12\x05\x10\x01\x10\xac\x02", as_json("", json!([1, 300]))),
        (ENGINE, b"\x1a\x02hi\x28\x01", as_json("", json!("hi"))),
        (INFERENCE, b"\x12\x01m\x2d\0\0\0\0\x22\x05\x0a\x03\x01\xac\x02", as_json("m", json!([1, 300]))),
        (INFERENCE, b"\x1a\x02hi\x12\x01m", as_json("m", json!("hi"))),
    ] {
        for window in [1, 100] {
            let request = grpc(path, &frame(message), window).unwrap();
            assert!(request.stream);
            assert_eq!(
                request.prompt(7, request.model.as_deref().unwrap_or_default(), PromptOrder::ToolsFirst),
                expected
            );
        }
    }
}

#[portable_test]
fn grpc_lengths_near_the_limits_and_damaged_frames_are_unreadable_at_worst() {
    for body in [
        &b"\0\xff\xff\xff\xff\x1a\x02hi"[..],
        b"\0\xff\xff\xff\xfa\x1a\xf0\xff\xff\xff\x0fhi",
        b"\0\0\0\0\x0b\x1a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
        b"\x01\0\0\0\x04\x1a\x02hi",
        b"\0\0",
    ] {
        assert!(grpc(ENGINE, body, 3).is_err() && grpc(INFERENCE, body, 3).is_err(), "{body:?}");
    }
    let sample = frame(b"\x12\x01m\x22\x05\x0a\x03\x01\xac\x02\x52\x03\x12\x01s\x72\x02ab\x7a\x01l");
    for seed in 0..2000 {
        let body = damage(&mut Rng::with_seed(seed), &sample);
        let [whole, cut] = [100, 1].map(|window| {
            grpc(INFERENCE, &body, window).map(|request| request.prompt(7, "", PromptOrder::ToolsFirst))
        });
        assert_eq!(whole, cut, "seed {seed}");
    }
}
