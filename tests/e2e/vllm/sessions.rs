//! Session admission in front of a real vLLM whose cache is too small for its agents.

use podpick_harness::client::CHAT;
use serde_json::{Value, json};

use super::server::Server;
use super::{KEY, request, text};
use crate::*;

/// Their contexts are about twice the server's cache of 11,648 tokens.
const AGENTS: usize = 10;
const CONTEXT_TOKENS: usize = 2200;
const TURNS: usize = 4;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs vLLM: make test-vllm VLLM=path"]
async fn agents_keep_their_cache_on_a_real_server_only_with_admission() {
    let mut server = Server::start(0, &[KEY]);
    server.until_ready().await;
    let without = hit_rate(&server, "off", json!({})).await;
    let sessions = json!({"maxWaitMs": 600_000, "idleMs": 2000});
    let with =
        hit_rate(&server, "on", json!({"flowControl": {"timeoutMs": 600_000, "sessions": sessions}})).await;
    assert!(with > 0.6 && without < with / 2.0, "hits: {with:.2} with admission and {without:.2} without");
}

/// Runs all agents to their end, and returns the share of prompt tokens that the server had cached.
async fn hit_rate(server: &Server, name: &str, config: Value) -> f64 {
    let setup = podpick().args([format!("--endpoint={}", server.address)]).config(config).file("key", KEY);
    let podpick = setup.args(["--metrics-token-file=key"]).run(2).await;
    podpick.until(|status| status.pool("default")["sessions"]["capacityTokens"] == 11_648).await;
    let (before, start) = (server.tokens().await, std::time::Instant::now());
    let agent = async |number: usize| {
        let context = text(&format!("Agent {number}, {name}"), CONTEXT_TOKENS);
        let mut messages = vec![json!({"role": "user", "content": context})];
        for turn in 0..TURNS {
            let body = json!({"messages": messages, "max_tokens": 3});
            let mut connection =
                podpick_harness::client::Connection::open(podpick.address, false).await.unwrap();
            let response = connection.begin(request(CHAT, KEY, body)).await.unwrap();
            assert_eq!(response.status(), 200);
            http_body_util::BodyExt::collect(response.into_body()).await.unwrap();
            messages.push(json!({"role": "assistant", "content": "Counted."}));
            messages.push(json!({"role": "user", "content": text(&format!("Turn {turn}"), 24)}));
        }
    };
    futures::future::join_all((0..AGENTS).map(agent)).await;
    let after = server.tokens().await;
    let hits = (after[2] - before[2]) as f64 / (after[0] - before[0]) as f64;
    println!("admission {name}: {:.0}% hits, all turns in {:.0?}", hits * 100.0, start.elapsed());
    hits
}
