//! Two measurements on a real vLLM: session admission where the cache is too small, and the cost of scraping.

use std::time::Duration;

use podpick_harness::client::{CHAT, Connection};
use podpick_harness::process::cpu_time;
use tokio::time::sleep;

use super::*;

/// Their contexts are about twice the server's cache of 11,648 tokens.
const AGENTS: usize = 10;
const CONTEXT_TOKENS: usize = 2200;
const TURNS: usize = 4;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs vLLM: make test-engine ENGINE=vllm SERVER=path TESTS=vllm_figures"]
async fn agents_keep_their_cache_on_a_real_server_only_with_admission() {
    let server = start().await;
    let without = hit_rate(&server, &in_front_of(&server, json!({})).await, "off").await;
    let sessions = json!({"maxWaitMs": 600_000, "idleMs": 2000});
    let podpick =
        in_front_of(&server, json!({"flowControl": {"timeoutMs": 600_000, "sessions": sessions}})).await;
    // No session waits until some have come back, so the first wave's first turns evict each other.
    let first = hit_rate(&server, &podpick, "on, first wave").await;
    let next = hit_rate(&server, &podpick, "on, next wave").await;
    assert!(next > 0.6 && without < first / 2.0, "hits: {first:.2} and {next:.2}, and {without:.2} without");
}

async fn in_front_of(server: &Server, config: Value) -> Podpick {
    let setup = podpick().args([format!("--endpoint={}", server.address)]).config(config).file("key", KEY);
    let podpick = setup.args(["--metrics-token-file=key"]).run(2).await;
    podpick.until(|status| status.pool("default")["sessions"]["capacityTokens"] == 11_648).await;
    podpick
}

/// Runs all agents to their end, and returns the share of prompt tokens that the server had cached.
async fn hit_rate(server: &Server, podpick: &Podpick, name: &str) -> f64 {
    let (before, start) = (tokens(server).await, std::time::Instant::now());
    let agent = async |number: usize| {
        let context = text(&format!("Agent {number}, {name}"), CONTEXT_TOKENS);
        let mut messages = vec![json!({"role": "user", "content": context})];
        for turn in 0..TURNS {
            let body = json!({"messages": messages, "max_tokens": 3});
            let mut connection = Connection::open(podpick.address, false).await.unwrap();
            let response = connection.begin(request(CHAT, KEY, body)).await.unwrap();
            assert_eq!(response.status(), 200);
            http_body_util::BodyExt::collect(response.into_body()).await.unwrap();
            messages.push(json!({"role": "assistant", "content": "Counted."}));
            messages.push(json!({"role": "user", "content": text(&format!("Turn {turn}"), 24)}));
        }
    };
    futures::future::join_all((0..AGENTS).map(agent)).await;
    let after = tokens(server).await;
    let hits = (after[1] - before[1]) as f64 / (after[0] - before[0]) as f64;
    println!("admission {name}: {:.0}% hits, all turns in {:.0?}", hits * 100.0, start.elapsed());
    hits
}

/// Prints what the API server's process spends with and without a controller. That figure is not judged.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs vLLM: make test-engine ENGINE=vllm SERVER=path TESTS=vllm_figures"]
async fn a_server_that_is_scraped_goes_on_streaming() {
    const SPAN: Duration = Duration::from_secs(30);
    let server = start().await;
    let percent = async |is_busy: bool| {
        let work = async {
            let mut connection = Connection::open(server.address, false).await.unwrap();
            let response = connection.begin(long_stream(3000)).await.unwrap();
            http_body_util::BodyExt::collect(response.into_body()).await.unwrap();
        };
        let measure = async {
            sleep(Duration::from_secs(8)).await;
            let before = cpu_time(server.process.pid());
            sleep(SPAN).await;
            100.0 * (cpu_time(server.process.pid()) - before).as_secs_f64() / SPAN.as_secs_f64()
        };
        tokio::select! {
            percent = measure => percent,
            () = work, if is_busy => panic!("the stream ended too soon"),
        }
    };
    let alone = [percent(false).await, percent(true).await];
    let setup = podpick().args([format!("--endpoint={}", server.address)]).file("key", KEY);
    let controller = setup.args(["--metrics-token-file=key"]).controller().await;
    let scraped = [percent(false).await, percent(true).await];
    assert_eq!(controller.status().await.endpoint(server.address)["state"], "ok");
    println!("API server CPU in % of a core, idle and streaming: alone {alone:.2?}, scraped {scraped:.2?}");
}

async fn start() -> Server {
    let mut server = Server::start(Engine::under_test(), Sizes { context_tokens: 4096, slots: 8 }, 0, &[KEY]);
    server.until_ready().await;
    server
}

/// The server's own totals of prompt tokens, and of those that it had cached.
async fn tokens(server: &Server) -> [u64; 2] {
    [server.counter("vllm:prompt_tokens_total").await, server.counter("vllm:prefix_cache_hits_total").await]
}
