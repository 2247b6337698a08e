//! Replays a trace, sped up, through real proxies in front of simulated pods.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, ensure};
use fastrand::Rng;
use http_body_util::BodyExt;
use podpick_harness::client::{Connection, post};
use podpick_harness::pods_with;
use podpick_replay::setup::{PODS, SHAPE};
use podpick_replay::summary::{HEADING, Outcome, Summary, measured};
use podpick_replay::trace::{BLOCK_TOKENS, BYTES_PER_TOKEN, PATH, Trace};
use podpick_sim::Options;
use tokio::time::{Instant, sleep_until, timeout};

use crate::contenders::{Contender, Kind, Programs};
use crate::plot::{self, Bar};

const LONGEST_REQUEST: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Live: the requests to replay
    #[arg(long, default_value_t = 1500)]
    requests: usize,
    /// Live: real seconds to a simulated one
    #[arg(long, default_value_t = 0.25)]
    time_scale: f64,
    /// Live: the replicas of each contender
    #[arg(long, default_value_t = 1)]
    replicas: usize,
    /// Live: what to compare
    #[arg(long, value_delimiter = ',', default_value = "bare,epp,epp-guide,smg,vllm-router,wasm")]
    contenders: Vec<Kind>,
}

pub async fn run(programs: &Programs, trace: &Trace, args: &Args) -> anyhow::Result<()> {
    let (kinds, count) = (programs.available(&args.contenders), args.requests.min(trace.requests.len()));
    println!(
        "\nLive, with simulated pods: the first {count} requests of {} at {} requests/s/pod, in simulated ms.\n",
        trace.name, trace.rate
    );
    println!("| Contender | {HEADING} | failed |\n|---|---|---|---|---|");
    let mut bars = Vec::new();
    for kind in kinds {
        let pods = pods_with(
            PODS,
            Options { shape: SHAPE, time_scale: args.time_scale, tokens_per_event: 16, ..Options::default() },
        );
        let contender = Contender::start(kind, programs, &pods, args.replicas, 2).await?;
        let (rng, start) = (&mut Rng::with_seed(1), Instant::now());
        let progress = podpick_replay::progress(count).with_message(kind.name());
        let mut clients = tokio::task::JoinSet::new();
        for (index, (at, request)) in trace
            .arrivals(trace.rate * PODS as f64, rng)
            .into_iter()
            .zip(&trace.requests)
            .take(count)
            .enumerate()
        {
            let (address, request, scale, progress) = (
                contender.addresses[rng.usize(..args.replicas)],
                request.clone(),
                args.time_scale,
                progress.clone(),
            );
            let call = trace.calls[index].clone();
            clients.spawn(async move {
                sleep_until(start + Duration::from_secs_f64(at * scale)).await;
                let clock = || start.elapsed().as_secs_f64() / scale;
                let (body, mut outcome) =
                    (request.body(BLOCK_TOKENS, BYTES_PER_TOKEN), Outcome::new(clock(), &call));
                if !matches!(
                    timeout(LONGEST_REQUEST, send(address, body, &mut outcome, clock)).await,
                    Ok(Ok(()))
                ) {
                    outcome.first_token = None;
                }
                progress.inc(1);
                (index, outcome)
            });
        }
        let mut outcomes = clients.join_all().await;
        outcomes.sort_by_key(|(index, _)| *index);
        progress.finish_and_clear();
        contender.check_active().await?;
        let failed = outcomes.iter().filter(|(_, outcome)| outcome.first_token.is_none()).count();
        let summary = Summary::of(measured(&outcomes).iter().map(|(_, outcome)| outcome));
        println!("| {} | {} | {failed} |", kind.name(), summary.cells());
        bars.push(Bar {
            name: kind.name().to_owned(),
            value: summary.mean,
            margin: 0.0,
            is_ours: kind.is_ours(),
        });
    }
    plot::bars(
        "routing-live",
        "Mean time to first token, in simulated ms, through real proxies",
        &[(trace.name.clone(), bars)],
    )
}

async fn send(
    address: SocketAddr,
    body: String,
    outcome: &mut Outcome,
    clock: impl Fn() -> f64,
) -> anyhow::Result<()> {
    let mut connection = Connection::open(address, false).await?;
    let mut response = connection.begin(post(PATH, body)).await?;
    ensure!(response.status() == 200, "it was refused");
    let mut events = Vec::new();
    while let Some(frame) = response.frame().await {
        events.extend_from_slice(&frame?.into_data().unwrap_or_default());
        outcome.end = clock();
        outcome.first_token = outcome.first_token.or((!events.is_empty()).then_some(outcome.end));
    }
    let after = str::from_utf8(&events)?.rsplit_once("\"cached_tokens\":").context("there is no usage")?.1;
    outcome.cached_tokens = after.split('}').next().unwrap_or_default().parse()?;
    Ok(())
}
