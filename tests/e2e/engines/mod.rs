//! One suite for every real engine: two servers behind `podpick run`, judged by what the servers themselves say.

mod apis;
mod caches;
mod faults;
mod load;
mod profile;
mod recording;
mod replay;
mod server;
mod vllm_figures;

use podpick_harness::client::{Body, post, with_header};
use serde_json::{Value, json};

use self::profile::Engine;
use self::server::{Server, Sizes};
use crate::*;

const KEY: &str = "on-both-servers";
const KEY_OF_ONE: &str = "on-the-second-only";
const MODEL: &str = "smol";
/// The second server has the larger context.
const SIZES: [Sizes; 2] =
    [Sizes { context_tokens: 1024, slots: 2 }, Sizes { context_tokens: 2048, slots: 2 }];

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real engine: make test-engine ENGINE=name SERVER=path"]
async fn suite() {
    let engine = Engine::under_test();
    let mut servers =
        [Server::start(engine, SIZES[0], 0, &[KEY]), Server::start(engine, SIZES[1], 1, &[KEY, KEY_OF_ONE])];
    for server in &mut servers {
        server.until_ready().await;
    }
    println!("{} {}", engine.name, servers[0].version().await);
    let podpick = run_before(engine, &servers).await;
    let exchanges = apis::check_each(engine, &podpick, &servers).await;
    recording::save_if_asked(engine, &servers[0], exchanges).await;
    caches::check_conversations(engine, &podpick, &servers).await;
    load::check_sizes(engine, &podpick, &servers).await;
    load::check_streams_in_a_row(&podpick).await;
    load::check_gauges(engine, &podpick, &servers[0]).await;
    faults::freeze(engine, &podpick, &servers[0]).await;
    faults::kill_and_restart(&podpick, &mut servers[0]).await;
    faults::use_a_wrong_key(engine, &run_before(engine, &servers).await, &servers[0]).await;
    faults::drain(engine, &podpick, &mut servers[1]).await;
}

async fn run_before(engine: &Engine, servers: &[Server]) -> Podpick {
    let endpoints = servers.iter().map(|server| format!("--endpoint={}", server.address));
    let setup =
        podpick().args(endpoints).config(json!({"parsers": ["openai", "anthropic", "ollama", "sglang"]}));
    let podpick = setup.file("key", KEY).args(["--metrics-token-file=key"]).run(2).await;
    podpick
        .until(|status| status.endpoints().all(|pod| pod["engine"] == engine.name && pod["state"] == "ok"))
        .await;
    podpick
}

/// Says what the suite could not check, and why.
fn report_lack(engine: &Engine, what: &str) {
    println!("skipped: {} lacks {what}", engine.name);
}

/// About `tokens` tokens of text that starts like no other.
fn text(name: &str, tokens: usize) -> String {
    format!("{name}. {}", "Count the otters on the bank. ".repeat(tokens / 8))
}

fn request(path: &str, key: &str, mut body: Value) -> http::Request<Body> {
    body["model"] = json!(MODEL);
    with_header(post(path, body.to_string()), "authorization", format!("Bearer {key}"))
}

fn chat_about(text: &str, stream: bool) -> Value {
    let mut body =
        json!({"messages": [{"role": "user", "content": text}], "max_tokens": 3, "stream": stream});
    if stream {
        body["stream_options"] = json!({"include_usage": true});
    }
    body
}

/// A stream of this many tokens. Ollama alone may end it early.
fn long_stream(tokens: usize) -> http::Request<Body> {
    let mut body = chat_about("Tell a long story.", true);
    body["max_tokens"] = json!(tokens);
    body["ignore_eos"] = json!(true);
    request(podpick_harness::client::CHAT, KEY, body)
}
