//! The controller with many pods: how fast a change reaches every gateway, and what scraping costs.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use podpick_harness::client::{get, send};
use podpick_harness::kube::objects::{pod, pool, readiness};
use podpick_harness::kube::{CONTROLLER, Cluster};
use podpick_harness::podpick::{Podpick, Setup, pool_of};
use podpick_harness::process::{cpu_time, memory_mib};
use podpick_harness::traffic::Traffic;
use podpick_harness::{free_address, pods};
use podpick_measure::stats::quantile;
use podpick_sim::{Options, Pod};
use serde_json::Value;

const GATEWAYS: usize = 3;
const CPU_WINDOW: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(100);

#[derive(clap::Parser)]
pub struct Args {
    /// The sizes of pool to measure
    #[arg(long, value_delimiter = ',', default_value = "100,1000", value_parser = clap::value_parser!(u16).range(1..=5000))]
    pods: Vec<u16>,
    /// Pod changes to time for each size
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..))]
    changes: u16,
    /// Endpoints that refuse connections, to add to a pool of four under load
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u16).range(1..=30_000))]
    dead: u16,
}

pub async fn run(podpick: &Path, args: Args) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    for &pods in &args.pods {
        rows.push(measure(podpick, pods, args.changes).await?);
    }
    println!("\nThe controller, with a real API server, {GATEWAYS} Envoys and simulated pods.\n");
    println!(
        "| Pods | Change to last ack, p50 / p99 | Page | Scrape interval | Controller CPU | Peak memory |"
    );
    println!("|---|---|---|---|---|---|\n{}", rows.join("\n"));
    measure_dead(podpick, args.dead).await;
    Ok(())
}

/// Panics if a request fails.
async fn measure_dead(podpick: &Path, count: u16) {
    let live = pods(4);
    let mut pools = pool_of(&live);
    let podpick = Setup::new(podpick).pools(&pools).run(2).await;
    let traffic = Traffic::start(podpick.address);
    let dead = (0..count).map(|number| Value::from(format!("127.1.{}.{}:9", number / 250, 1 + number % 250)));
    pools["pools"][0]["endpoints"].as_array_mut().unwrap().extend(dead);
    let added = Instant::now();
    podpick.write("pools.yaml", pools);
    let status = podpick
        .until(|status| status.pool("llama")["ready"] == count + 4 && status.pool("llama")["usable"] == 4)
        .await;
    let (judged, pid) = (added.elapsed(), podpick.process.pid());
    let cores = cores_used(pid).await;
    println!(
        "\n{count} dead endpoints were all known as such after {judged:.1?}. Live ones were scraped every {} ms. \
         The controller took {cores:.2} cores and {:.0} MiB. All {} requests succeeded.",
        status.0["scrapeIntervalMs"],
        memory_mib(pid, "VmHWM"),
        traffic.stop().await,
    );
}

async fn cores_used(pid: u32) -> f64 {
    let (cpu_before, start) = (cpu_time(pid), Instant::now());
    tokio::time::sleep(CPU_WINDOW).await;
    (cpu_time(pid) - cpu_before).as_secs_f64() / start.elapsed().as_secs_f64()
}

async fn measure(podpick: &Path, count: u16, changes: u16) -> anyhow::Result<String> {
    let progress = podpick_replay::progress(usize::from(count) + usize::from(changes))
        .with_message(format!("{count} pods"));
    let cluster = Cluster::start_installed().await;
    let port = free_address().port();
    let ip = |number: u16| IpAddr::V4(Ipv4Addr::new(127, 1, (number / 250) as u8, (number % 250) as u8 + 1));
    let numbered = |number| pod(&format!("a/pod-{number}"), "llama", ip(number));
    cluster.apply(pool("a/llama", "llama", &[port])).await;
    let mut servers = Vec::new();
    for number in 0..count {
        let options = Options { listen: (ip(number), port).into(), ..Options::default() };
        servers.push(Pod::start(options).context("cannot start a pod: is `ulimit -n` high enough?")?);
        cluster.apply_with_status(numbered(number)).await;
        progress.inc(1);
    }
    let setup =
        Setup::new(podpick).args(["--kube"]).env("KUBECONFIG", cluster.kubeconfig(CONTROLLER).display());
    let controller = setup.controller().await;
    let mut gateways = Vec::new();
    for _ in 0..GATEWAYS {
        gateways.push(controller.gateway(2, &[]).await);
    }
    let all_fresh = |status: &podpick_harness::podpick::Status| {
        status.endpoints().filter(|endpoint| endpoint["load"].is_object()).count() == usize::from(count)
    };
    let interval = controller.until(all_fresh).await.0["scrapeIntervalMs"].clone();

    let pid = controller.process.pid();
    let cores = cores_used(pid).await;
    ensure!(all_fresh(&controller.status().await), "some pods were not being scraped");

    let (mut delays, mut version) = (Vec::new(), controller.status().await.0["version"].clone());
    for change in 0..changes {
        let sent = SystemTime::now();
        cluster.set_status(&numbered(change / 2 % count), readiness(change % 2 == 1)).await;
        // Asking any sooner would compete with what is being timed.
        tokio::time::sleep(PAUSE).await;
        let acknowledged = last_acknowledgement(&controller, &mut version).await?;
        delays.push(acknowledged.duration_since(sent)?.as_secs_f64() * 1e3);
        progress.inc(1);
    }
    progress.finish_and_clear();
    let [p50, p99] = [0.5, 0.99].map(|share| quantile(&delays, share));
    let page = send(servers[0].address(), get("/metrics")).await.body.len() / 1000;
    Ok(format!(
        "| {count} | {p50:.0} / {p99:.0} ms | {page} KB | {interval} ms | {cores:.2} cores | {:.0} MiB |",
        memory_mib(pid, "VmHWM")
    ))
}

/// When the last gateway acknowledged the version after `version`, by the controller's own record.
async fn last_acknowledgement(controller: &Podpick, version: &mut Value) -> anyhow::Result<SystemTime> {
    let status = controller.until(|status| status.0["version"] != *version && status.is_current()).await;
    ensure!(status.gateways().len() == GATEWAYS, "a gateway was lost");
    *version = status.0["version"].clone();
    let times =
        status.gateways().iter().filter_map(|gateway| gateway["history"].as_array()?.last()?["at"].as_str());
    Ok(humantime::parse_rfc3339(times.max().context("no history")?)?)
}
