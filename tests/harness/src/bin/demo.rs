//! `make demo`: a conversation stays on its pod, the pod is killed, and a fallback takes over.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, ensure};
use podpick_harness::client::{CHAT, chat_body, post, try_send};
use podpick_harness::podpick::{Podpick, Setup};
use podpick_harness::pods_with;
use podpick_sim::{Options, Pod};
use serde_json::json;

const NAMES: [&str; 3] = ["pod-a", "pod-b", "pod-c"];

struct Demo {
    pods: Vec<Pod>,
    podpick: Podpick,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let binary = std::fs::canonicalize(std::env::args().nth(1).context("usage: demo PODPICK_BINARY")?)?;
    println!("Starting three simulated pods, the controller, and Envoy with the podpick filter...");
    let pods = pods_with(NAMES.len(), Options { time_scale: 1.0, ..Options::default() });
    let endpoints: Vec<_> =
        pods.iter().zip(NAMES).map(|(pod, name)| json!({"address": pod.address(), "name": name})).collect();
    let podpick =
        Setup::new(binary).pools(json!({"pools": [{"name": "demo", "endpoints": endpoints}]})).run(2).await;
    let mut demo = Demo { pods, podpick };

    println!("\n1. Each conversation stays on the pod that has its prefix cached.\n");
    let home = demo.turn("otters", 1).await;
    demo.turn("comets", 1).await;
    for turn in 2..=3 {
        ensure!(demo.turn("otters", turn).await == home, "the conversation left its pod");
        demo.turn("comets", turn).await;
    }

    println!("\n2. {} is killed. Envoy finds it dead, and moves down the list.\n", NAMES[home]);
    demo.pods[home].kill().await;
    let fallback = demo.turn("otters", 4).await;
    ensure!(demo.turn("otters", 5).await == fallback, "the conversation did not follow the fallback");

    println!("\n3. The failure is charged to {}, and the credit goes to {}.\n", NAMES[home], NAMES[fallback]);
    let served: Vec<_> = demo.pods.iter().map(Pod::served).collect();
    demo.podpick.until(|status| status.each("served") == served && status.total("inFlight") == 0).await;
    println!("$ podpick status\n{}", demo.podpick.ask(&["status"]).ok());
    println!(
        "Next, with your own servers: target/release/podpick run --endpoint HOST:PORT --endpoint HOST:PORT"
    );
    if !std::io::stdin().is_terminal() {
        println!("In a terminal, this demo stays up so that you can watch the page at the admin address.");
        return Ok(());
    }
    println!(
        "\nWatch it live at http://{}/ and press Enter to stop. It stops by itself in ten minutes.",
        demo.podpick.admin
    );
    demo.pods[home].restart()?;
    let enter = std::thread::spawn(|| std::io::stdin().read_line(&mut String::new()));
    for number in (0..6000).take_while(|_| !enter.is_finished()) {
        demo.converse(number);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

impl Demo {
    /// Starts a turn of one of 15 conversations at a time, each of which has 8 turns.
    fn converse(&self, number: usize) {
        let age = number / 15 + number % 15;
        let mut body = chat_body(format!("subject {} of {}", number % 15, age / 8), 1 + age % 8);
        body["max_tokens"] = json!(20 + number * 7919 % 400);
        (body["stream"], body["stream_options"]) = (json!(true), json!({"include_usage": true}));
        tokio::spawn(try_send(self.podpick.address, post(CHAT, body.to_string())));
    }

    /// Sends a turn, prints what became of it, and returns the index of the pod that served it.
    async fn turn(&self, topic: &str, turn: usize) -> usize {
        let mut body = chat_body(topic, turn);
        // Without the system prompt, the conversations share nothing.
        body["messages"].as_array_mut().unwrap().remove(0);
        let reply = self.podpick.send(post(CHAT, body.to_string())).await.ok();
        let index = |address: &str| {
            self.pods.iter().position(|pod| Ok(pod.address()) == address.parse::<SocketAddr>()).unwrap()
        };
        let served = index(reply.header("x-gateway-destination-endpoint-served").unwrap());
        let seen = self.pods[served].last_request().unwrap();
        let list = seen.headers["x-gateway-destination-endpoint"].to_str().unwrap().split(',');
        let list: Vec<_> = list.map(|address| NAMES[index(address)]).collect();
        let usage = &reply.json()["usage"];
        let (cached, prompt) = (&usage["prompt_tokens_details"]["cached_tokens"], &usage["prompt_tokens"]);
        println!(
            "   {topic}, turn {turn}:  list {}  served by {}  {cached} of {prompt} tokens cached",
            list.join(" "),
            NAMES[served]
        );
        served
    }
}
