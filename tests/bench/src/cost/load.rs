//! One round of requests against one contender.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::ensure;
use fastrand::Rng;
use podpick_harness::client::{CHAT, Connection, post};
use podpick_harness::process::cpu_time;
use serde_json::json;
use tokio::time::Instant;

use crate::contenders::Contender;

const ROUND: Duration = Duration::from_secs(1);
const NONCE: &str = "################";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Pace {
    /// Every connection sends its next request at once. This shows what a gateway must be sized for.
    Busy,
    /// A fixed, low rate. Nothing queues, so this shows latency, and the cost of waking idle threads.
    Light,
}

pub struct Case {
    pub name: &'static str,
    bytes: usize,
    chunks: Option<usize>,
    light_per_second: u32,
    connections: u32,
}

impl Case {
    /// Two clients with bodies of just under `bytes`.
    pub fn upload(bytes: usize) -> Self {
        Self { name: "upload", bytes: bytes - bytes / 100, chunks: None, light_per_second: 1, connections: 2 }
    }
}

pub const CASES: [Case; 4] = [
    Case { name: "1 KB", bytes: 1 << 10, chunks: None, light_per_second: 500, connections: 16 },
    Case { name: "16 KB", bytes: 16 << 10, chunks: None, light_per_second: 500, connections: 16 },
    Case { name: "256 KB", bytes: 256 << 10, chunks: None, light_per_second: 125, connections: 16 },
    Case {
        name: "200-chunk stream",
        bytes: 1 << 10,
        chunks: Some(200),
        light_per_second: 16,
        connections: 32,
    },
];

/// In microseconds.
pub struct Round {
    /// Of all the contender's processes, for each request.
    pub cpu: f64,
    pub latencies: Vec<f64>,
}

pub async fn measure(contender: &Contender, case: &Case, pace: Pace) -> anyhow::Result<Round> {
    let body = body(case);
    let mut connections = Vec::new();
    for _ in 0..case.connections {
        connections.push(Connection::open(contender.addresses[0], false).await?);
    }
    let pids = contender.pids();
    let cpu = || pids.iter().map(|&pid| cpu_time(pid)).sum::<Duration>();
    let (cpu_before, start) = (cpu(), Instant::now());
    let clients = connections.iter_mut().zip(0..).map(|(connection, index)| {
        let times = (index..).step_by(case.connections as usize).map(move |request: u32| match pace {
            Pace::Busy => Instant::now(),
            Pace::Light => start + Duration::from_secs(1) * request / case.light_per_second,
        });
        send_all(connection, case, &body, times.take_while(move |time| *time < start + ROUND))
    });
    let latencies = futures::future::try_join_all(clients).await?.concat();
    Ok(Round { cpu: (cpu() - cpu_before).as_secs_f64() * 1e6 / latencies.len() as f64, latencies })
}

async fn send_all(
    connection: &mut Connection,
    case: &Case,
    body: &str,
    times: impl Iterator<Item = Instant>,
) -> anyhow::Result<Vec<f64>> {
    static SENT: AtomicU64 = AtomicU64::new(0);
    let mut latencies = Vec::new();
    for time in times {
        // No two prompts share a block: the index must add every one, and evict another for it.
        let request =
            post(CHAT, body.replacen(NONCE, &format!("{:016}", SENT.fetch_add(1, Ordering::Relaxed)), 1));
        if time > Instant::now() {
            tokio::time::sleep_until(time).await;
        }
        let sent = Instant::now();
        let reply = connection.send(request).await?;
        latencies.push(sent.elapsed().as_secs_f64() * 1e6);
        ensure!(
            reply.status == 200 && reply.body.len() > 100 * case.chunks.unwrap_or(1),
            "a request failed: {reply:?}"
        );
    }
    Ok(latencies)
}

/// A chat of turns up to 4 KB long, with an escaped newline or quote about every 60 bytes, as prose and code have.
pub fn body(case: &Case) -> String {
    let mut rng = Rng::with_seed(1);
    let turn_bytes = (case.bytes / 3).min(4096);
    let mut turn = |index: usize| {
        let mut text = if index == 0 { NONCE.to_owned() } else { String::new() };
        while text.len() < turn_bytes - turn_bytes / 50 - 40 {
            text.extend((0..rng.usize(2..9)).map(|_| rng.lowercase()));
            text.push([b'\n', b'\n', b'"'].get(rng.usize(..30)).map_or(' ', |&special| special.into()));
        }
        json!({"role": if index.is_multiple_of(2) { "user" } else { "assistant" }, "content": text})
    };
    let messages: Vec<_> = (0..case.bytes / turn_bytes).map(&mut turn).collect();
    json!({"messages": messages, "model": "sim", "stream": case.chunks.is_some(), "max_completion_tokens": case.chunks.unwrap_or(16)}).to_string()
}
