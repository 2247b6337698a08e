//! The real controller between stand-ins for gateways, which send recorded events at a rising rate.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use futures::{StreamExt, stream};
use podpick_harness::podpick::{Setup, pool_of};
use podpick_harness::process::cpu_time;
use podpick_wire::names::{GRPC_METHOD, GRPC_SERVICE};
use podpick_wire::stream::{Hello, ToController, ToGateway};
use tokio::time::{Instant, sleep_until, timeout_at};
use tonic::transport::Endpoint;

use super::router::Driver;

const BATCH_EVERY: Duration = Duration::from_millis(10);
const BATCHES: u32 = 300;
/// Before the first batch, for all to connect, and after the last, for it to arrive.
const MARGIN: Duration = Duration::from_millis(300);
const RATES: [u64; 6] = [16_000, 32_000, 64_000, 128_000, 256_000, 512_000];

pub async fn run(podpick: &Path) -> anyhow::Result<()> {
    println!("\nThe controller's relay. The gateways are stand-ins, which share the machine with it.\n");
    println!(
        "| Gateways | Requests a second, in all | Events delivered | Controller CPU |\n|---|---|---|---|"
    );
    let mut driver = Driver::new(10);
    for gateways in [4, 16] {
        for rate in RATES {
            let controller = Setup::new(podpick).pools(pool_of([])).controller().await;
            let requests = rate / gateways / (1000 / BATCH_EVERY.as_millis() as u64);
            let record = |id| (driver.step(id), driver.router.poll_events()).1;
            let batch: Vec<u8> = (0..requests).flat_map(record).collect();
            let (before, start) = (cpu_time(controller.process.pid()), Instant::now() + MARGIN);
            let all = (0..gateways).map(|number| gateway(controller.address, number, batch.clone(), start));
            let received: u64 = futures::future::try_join_all(all).await?.into_iter().sum();
            let cores = (cpu_time(controller.process.pid()) - before).div_duration_f64(BATCH_EVERY * BATCHES);
            let share = received as f64 / (gateways * (gateways - 1) * u64::from(BATCHES)) as f64;
            println!("| {gateways} | {},000 | {:.0}% | {cores:.2} cores |", rate / 1000, 100.0 * share);
            if share < 0.99 {
                break;
            }
        }
    }
    Ok(())
}

/// Returns how many batches it got from the others.
async fn gateway(
    controller: SocketAddr,
    number: u64,
    events: Vec<u8>,
    start: Instant,
) -> anyhow::Result<u64> {
    let hello = Some(Hello {
        gateway: format!("stand-in-{number}"),
        epoch: 1,
        config: "{}".into(),
        ..Hello::default()
    });
    let batches = stream::iter(0..BATCHES).then(move |batch| sleep_until(start + BATCH_EVERY * batch));
    let outbound = stream::iter([ToController { hello, ..ToController::default() }])
        .chain(batches.map(move |()| ToController { events: events.clone(), ..ToController::default() }))
        .chain(stream::pending());
    let mut client =
        tonic::client::Grpc::new(Endpoint::from_shared(format!("http://{controller}"))?.connect().await?);
    client.ready().await?;
    let (path, codec) =
        (format!("/{GRPC_SERVICE}/{GRPC_METHOD}"), tonic_prost::ProstCodec::<_, ToGateway>::default());
    let mut inbound =
        client.streaming(tonic::Request::new(outbound), path.try_into()?, codec).await?.into_inner();
    let mut received = 0;
    while let Ok(message) = timeout_at(start + BATCH_EVERY * BATCHES + MARGIN, inbound.message()).await {
        received += message?.ok_or_else(|| anyhow::anyhow!("the controller hung up"))?.relayed.len() as u64;
    }
    Ok(received)
}
