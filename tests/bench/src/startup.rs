//! The time from the start of `podpick run` to the first answer of a pod through it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::ensure;
use podpick_harness::client::{post, try_send};
use podpick_harness::podpick::{Setup, pool_of};
use podpick_harness::{PATIENCE, pods_with};
use podpick_measure::stats::quantile;
use podpick_sim::{Options, Pod};

/// The first is the one that the others are compared with.
const MODULES: [&str; 2] = ["native", "wasm"];
const ROUNDS: usize = 7;
const WORKERS: usize = 2;
const PAUSE: Duration = Duration::from_millis(5);

pub async fn run(podpick: &Path) -> anyhow::Result<()> {
    let pods = pods_with(2, Options { hollow: true, ..Options::default() });
    let mut times = MODULES.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (module, times) in MODULES.iter().zip(&mut times) {
            times.push(measure(podpick, module, &pods).await?.as_secs_f64() * 1e3);
        }
    }
    println!("\nFrom the start of `podpick run` to its first answer, as the median of {ROUNDS} rounds.\n");
    println!("| Module | Time | Times native's |\n|---|---|---|");
    let medians = times.map(|times| quantile(&times, 0.5));
    for (module, median) in MODULES.iter().zip(medians) {
        println!("| {module} | {median:.0} ms | {:.1} |", median / medians[0]);
    }
    Ok(())
}

async fn measure(podpick: &Path, module: &str, pods: &[Pod]) -> anyhow::Result<Duration> {
    let setup = Setup::new(podpick).module(module).pools(pool_of(pods));
    let start = Instant::now();
    let podpick = setup.spawn_run(WORKERS);
    loop {
        let request = post("/v1/completions", r#"{"model": "sim", "prompt": "Hello", "max_tokens": 1}"#);
        if try_send(podpick.address, request).await.is_ok_and(|reply| reply.status == 200) {
            return Ok(start.elapsed());
        }
        ensure!(start.elapsed() < PATIENCE, "no answer came: {}", podpick.process.log());
        tokio::time::sleep(PAUSE).await;
    }
}
