//! Two real vLLM servers behind `podpick run`, judged by the servers' own counters.

mod failover;
mod server;
mod sessions;

use std::time::Duration;

use podpick_harness::client::{Body, CHAT, post, send, with_header};
use podpick_harness::process::cpu_time;
use serde_json::{Value, json};
use tokio::time::sleep;

use self::server::Server;
use crate::*;

const KEY: &str = "on-both-servers";
const KEY_OF_ONE: &str = "on-the-second-only";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs vLLM: make test-vllm VLLM=path"]
async fn two_real_servers_are_counted_cached_and_judged_right() {
    let mut servers = [Server::start(0, &[KEY]), Server::start(1, &[KEY, KEY_OF_ONE])];
    for server in &mut servers {
        server.until_ready().await;
    }
    for module in ["wasm", "native"] {
        println!("--- {module}");
        let podpick = run_before(&servers, module).await;
        count_tokens(&podpick, &servers, module).await;
        compare_with_round_robin(&podpick, &servers, module).await;
        drop(podpick);
        use_a_wrong_key(&run_before(&servers, module).await, &servers).await;
    }
    measure_scraping(&servers[0]).await;
}

async fn run_before(servers: &[Server; 2], module: &str) -> Podpick {
    let endpoints = servers.iter().map(|server| format!("--endpoint={}", server.address));
    let setup = podpick().module(module).args(endpoints).file("key", KEY);
    setup.args(["--metrics-token-file=key"]).run(2).await
}

/// About `tokens` tokens of text that starts like no other.
fn text(name: &str, tokens: usize) -> String {
    format!("{name}. {}", "Count the otters on the bank. ".repeat(tokens / 8))
}

fn request(path: &str, key: &str, mut body: Value) -> http::Request<Body> {
    body["model"] = json!("smol");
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

async fn tokens(servers: &[Server; 2]) -> [u64; 3] {
    let (first, second) = (servers[0].tokens().await, servers[1].tokens().await);
    std::array::from_fn(|at| first[at] + second[at])
}

async fn tokens_since(servers: &[Server; 2], before: [u64; 3]) -> [u64; 3] {
    let now = tokens(servers).await;
    std::array::from_fn(|at| now[at] - before[at])
}

/// Each API gets one prompt twice, whole and then streamed, so that the second time is a cache hit.
async fn count_tokens(podpick: &Podpick, servers: &[Server; 2], run: &str) {
    let before = tokens(servers).await;
    for path in [CHAT, "/v1/completions", "/v1/messages", "/v1/responses"] {
        let text = text(&format!("{run} {path}"), 300);
        for stream in [false, true] {
            let mut body = chat_about(&text, stream);
            match path {
                "/v1/completions" => body["prompt"] = json!(text),
                "/v1/responses" => body = json!({"input": text, "max_output_tokens": 16, "stream": stream}),
                _ => {}
            }
            podpick.send(request(path, KEY, body)).await.ok();
        }
    }
    let theirs = tokens_since(servers, before).await;
    let fields = ["promptTokens", "outputTokens", "cachedTokens"];
    let status = podpick.until(|status| fields.map(|field| status.total(field)) == theirs).await;
    assert!(theirs[2] > 0 && status.total("served") == 8 && status.total("failed") == 0, "{status:?}");
    println!("prompt, output and cached tokens on four APIs, ours and theirs alike: {theirs:?}");
}

/// Five prefixes, each with three questions. Returns the share of prompt tokens that the servers had cached.
async fn hit_rate(servers: &[Server; 2], run: &str, mut address: impl FnMut() -> SocketAddr) -> f64 {
    let before = tokens(servers).await;
    for question in 0..3 {
        for prefix in 0..5 {
            let text = text(&format!("{prefix} {run}"), 400) + &format!("Question {question}?");
            send(address(), request(CHAT, KEY, chat_about(&text, true))).await.ok();
        }
    }
    let [prompt, _, cached] = tokens_since(servers, before).await;
    100.0 * cached as f64 / prompt as f64
}

async fn compare_with_round_robin(podpick: &Podpick, servers: &[Server; 2], run: &str) {
    let ours = hit_rate(servers, &format!("{run} picked"), || podpick.address).await;
    let mut turns = servers.iter().cycle();
    let round_robin = hit_rate(servers, &format!("{run} in turn"), || turns.next().unwrap().address).await;
    println!("cache hits: podpick {ours:.1}%, round robin {round_robin:.1}%");
    assert!(ours > round_robin);
    let status = podpick.status().await;
    let speeds: Vec<_> = status.endpoints().map(|pod| pod["prefillTokensPerSecond"].as_f64()).collect();
    println!("learned prefill tokens a second: {speeds:.0?}");
    assert!(speeds.iter().all(|speed| speed.is_some_and(|speed| speed < 10_000.0)));
}

async fn use_a_wrong_key(podpick: &Podpick, servers: &[Server; 2]) {
    for n in 0..30 {
        podpick.send(request(CHAT, KEY_OF_ONE, chat_about(&format!("Hello {n}"), true))).await.ok();
    }
    let status = podpick.until(|status| status.endpoint(servers[0].address)["state"] == "failing").await;
    assert_eq!(status.endpoint(servers[0].address)["reason"], "answered 401");
    println!("a wrong key: none of 30 requests was refused");
}

/// Prints what the API server's process spends with and without a controller. It is a measurement, and is not judged.
async fn measure_scraping(server: &Server) {
    const SPAN: Duration = Duration::from_secs(30);
    let percent = async |is_busy: bool| {
        let work = async {
            let mut body = chat_about("Tell a long story.", true);
            (body["max_tokens"], body["ignore_eos"]) = (json!(3000), json!(true));
            let mut connection =
                podpick_harness::client::Connection::open(server.address, false).await.unwrap();
            let response = connection.begin(request(CHAT, KEY, body)).await.unwrap();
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
    let _controller = setup.args(["--metrics-token-file=key"]).controller().await;
    let scraped = [percent(false).await, percent(true).await];
    println!("API server CPU in % of a core, idle and streaming: alone {alone:.2?}, scraped {scraped:.2?}");
}
