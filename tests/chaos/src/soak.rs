//! Many requests, with pods coming and going and the filter being reloaded, to see whether memory stays flat.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::ensure;
use fastrand::Rng;
use indicatif::ProgressBar;
use podpick_harness::client::{CHAT, Connection, chat_body, post, with_header};
use podpick_harness::envoy::real_pid;
use podpick_harness::podpick::pool_of;
use podpick_harness::pods_with;
use podpick_harness::process::memory_mib;
use podpick_sim::Options;
use serde_json::json;
use tokio::task::JoinSet;

use crate::Args;
use crate::rig::{Needs, Rig};

const RELOADS: u64 = 100;
const CLIENTS: usize = 16;
/// The second half of a run may peak at this multiple of the first, and a little more.
const MOST_GROWTH: f64 = 1.05;
const NOISE_MIB: f64 = 4.0;

pub async fn run(args: &Args, requests: u64) -> anyhow::Result<()> {
    println!(
        "Resident MiB after each tenth of {requests} requests, with {RELOADS} reloads and as many simulated pods replaced.\n"
    );
    println!("| Build | Process | 1 | 2 | 3 | 4 | 5 | 6 | 7 | 8 | 9 | 10 |\n|{}", "---|".repeat(12));
    for module in &args.modules {
        let (mut rig, mut rng) = (Rig::start(args, module, Needs::Speed).await?, Rng::with_seed(args.seed));
        let (sent, progress) = (Arc::new(AtomicU64::new(0)), ProgressBar::new(RELOADS));
        let mut clients: JoinSet<_> =
            (0..CLIENTS).map(|_| client(rig.listen, sent.clone(), requests)).collect();
        let mut rows = [
            ("Envoy", real_pid(rig.envoy.process.pid()), Vec::new()),
            ("controller", rig.controller.process.pid(), Vec::new()),
        ];
        let mut _retired = None;
        for step in 1..=RELOADS {
            // The pod that leaves finishes its requests, and stops a step later.
            _retired = Some(rig.pods.remove(rng.usize(..rig.pods.len())));
            rig.pods.extend(pods_with(1, Options { hollow: true, ..Options::default() }));
            rig.controller.write("pools.yaml", pool_of(&rig.pods));
            let newest = rig.pods[rig.pods.len() - 1].address();
            rig.controller.until(|status| status.endpoint(newest).is_object() && status.is_current()).await;
            rig.reload_config(&json!({"pickTimeoutMs": 100 + step})).await;
            while sent.load(Relaxed) < requests * step / RELOADS {
                clients.try_join_next().transpose()?.transpose()?;
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            for (_, pid, row) in rows.iter_mut().filter(|_| step % (RELOADS / 10) == 0) {
                row.push(memory_mib(*pid, "VmRSS"));
            }
            progress.inc(1);
        }
        clients.join_all().await.into_iter().collect::<anyhow::Result<()>>()?;
        rig.controller.until(|status| status.total("inFlight") == 0).await;
        progress.finish_and_clear();
        for (name, _, row) in rows {
            println!(
                "| {module} | {name} |{}",
                row.iter().map(|mib| format!(" {mib:.0} |")).collect::<String>()
            );
            // The index and the sessions fill in the first half.
            let [filled, last] = [&row[..5], &row[5..]].map(|half| half.iter().copied().fold(0.0, f64::max));
            ensure!(
                last <= filled * MOST_GROWTH + NOISE_MIB,
                "{name} grew from {filled:.0} to {last:.0} MiB"
            );
        }
    }
    Ok(())
}

/// Every request has a prompt, a session and a tenant of its own.
async fn client(address: SocketAddr, sent: Arc<AtomicU64>, requests: u64) -> anyhow::Result<()> {
    let (mut connection, body) =
        (Connection::open(address, false).await?, chat_body("NUMBER", 3).to_string());
    while let number = sent.fetch_add(1, Relaxed)
        && number < requests
    {
        let name = number.to_string();
        let request = with_header(post(CHAT, body.replace("NUMBER", &name)), "x-session-id", &name);
        let reply = connection.send(with_header(request, "x-llm-d-inference-fairness-id", &name)).await?;
        ensure!(reply.status == 200, "request {number} failed: {reply:?}");
    }
    Ok(())
}
