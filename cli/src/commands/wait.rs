//! `podpick wait`: blocks until gateways hold a version of the state, or until a pod is idle.

use std::time::Duration;

use anyhow::{bail, ensure};
use http::StatusCode;
use podpick_admin::routes::versions::Behind;
use podpick_admin::status::Status;
use podpick_common::text::one_line;
use podpick_render::address::Server;
use tokio::time::{Instant, sleep, timeout_at};

use crate::admin_client::AdminClient;
use crate::flags::duration;
use crate::output::emit;
use podpick_common::http::Refused;

/// Short, since a rollout waits for this command.
const POLL: Duration = Duration::from_millis(25);
/// How long a gateway may take to report a request that it has sent.
const REPORT_LAG: Duration = Duration::from_millis(300);
/// Even with `--timeout 0`, the controller gets this long to answer once.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);
/// A wait that lasts this long says once what it is waiting for.
const EXPLAIN_AFTER: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: AdminClient,
    /// A version from `podpick status`. A later one counts too [default: the current one]
    #[arg(long, value_name = "V")]
    version: Option<u64>,
    /// How long to wait, as in 500ms, 2m or a number of seconds
    #[arg(long, value_name = "T", default_value = "30s", value_parser = duration)]
    timeout: Duration,
    /// The least number of gateways that must be connected
    #[arg(long, value_name = "N", default_value_t = 1)]
    gateways: usize,
    /// Then wait until this endpoint, by its address or name, is cordoned and has no request
    #[arg(long, value_name = "ENDPOINT")]
    idle: Option<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let deadline = Instant::now() + args.timeout;
    let mut explain_at = Some(Instant::now() + EXPLAIN_AFTER);
    // Fixed at the first answer, so that a cluster that keeps changing does not keep us waiting.
    let mut version = args.version.map(|version| version.to_string());
    loop {
        let path = format!(
            "/behind{}",
            version.as_ref().map(|version| format!("?version={version}")).unwrap_or_default()
        );
        let limit = deadline.max(Instant::now() + SHORTEST_WAIT);
        let obstacle = match timeout_at(limit, args.client.get::<Behind>(&path)).await {
            Err(_) => "the controller does not answer".to_owned(),
            Ok(Err(error)) if lacks_token(&error) => return Err(error),
            Ok(Err(error)) => format!("{error:#}"),
            Ok(Ok(answer)) if answer.is_reading => "the controller has yet to take in a change".to_owned(),
            Ok(Ok(answer)) if !answer.rejected.is_empty() => {
                bail!(
                    "a change was rejected, so gateways do not have it: {}",
                    one_line(&answer.rejected.join("; "))
                )
            }
            Ok(Ok(answer)) => {
                version.clone_from(&answer.version);
                match (obstacle(&answer, args.gateways), &args.idle) {
                    (Some(obstacle), _) => obstacle,
                    (None, Some(endpoint)) => match check_idle(&args.client, endpoint).await {
                        Ok(()) => return emit(format!("{} is idle\n", one_line(endpoint))),
                        Err(obstacle) => format!("{obstacle:#}"),
                    },
                    (None, None) => {
                        return emit(format!(
                            "{0} of {0} gateways hold version {1}\n",
                            answer.gateways,
                            version.unwrap_or_default()
                        ));
                    }
                }
            }
        };
        if Instant::now() >= deadline {
            bail!("gave up after {}: {obstacle}", humantime::format_duration(args.timeout));
        }
        if explain_at.take_if(|at| Instant::now() >= *at).is_some() {
            tracing::info!("still waiting: {obstacle}");
        }
        sleep(POLL).await;
    }
}

/// No wait would mend that.
fn lacks_token(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Refused>().is_some_and(|refused| refused.status == StatusCode::UNAUTHORIZED)
}

/// Looks twice, since gateways report their requests a moment after they send them.
async fn check_idle(client: &AdminClient, wanted: &str) -> anyhow::Result<()> {
    let address = wanted.parse::<Server>().map_or(wanted.to_owned(), |server| server.address.to_string());
    for pause in [Duration::ZERO, REPORT_LAG] {
        sleep(pause).await;
        let status: Status = client.get("/status").await?;
        let endpoints = status.pools.iter().flat_map(|pool| &pool.endpoints);
        let named: Vec<_> = endpoints
            .filter(|pod| pod.address == address || pod.name == address || pod.name == wanted)
            .collect();
        ensure!(!named.is_empty(), "no pool has the endpoint {wanted:?}");
        for pod in named {
            ensure!(
                pod.cordoned,
                "{} is not cordoned, so it may get a new conversation at any time",
                pod.address
            );
            let by_its_own_count =
                pod.load.as_ref().map_or(0, |load| u64::from(load.running) + u64::from(load.waiting));
            let requests = pod.in_flight.max(by_its_own_count);
            ensure!(requests == 0, "{} still has {requests} requests", pod.address);
        }
    }
    Ok(())
}

fn obstacle(answer: &Behind, least: usize) -> Option<String> {
    let Some(version) = &answer.version else {
        return Some("the controller does not know its pools yet".to_owned());
    };
    if answer.behind.is_empty() {
        if !answer.unacknowledged.is_empty() {
            return Some(
                answer.unacknowledged.iter().map(|line| one_line(line)).collect::<Vec<_>>().join("\n"),
            );
        }
        return (answer.gateways < least)
            .then(|| format!("{} of {least} gateways are connected (--gateways)", answer.gateways));
    }
    let mut lines =
        vec![format!("{} of {} gateways are behind version {version}", answer.behind.len(), answer.gateways)];
    for gateway in &answer.behind {
        let why = match &gateway.rejected {
            _ if !gateway.connected => ", and is disconnected".to_owned(),
            Some(rejected) => format!(", and rejected {}: {}", rejected.version, rejected.reason),
            None => String::new(),
        };
        lines.push(one_line(&format!(
            "  {} holds {}{why}",
            gateway.id,
            gateway.version.as_deref().unwrap_or("nothing")
        )));
    }
    Some(lines.join("\n"))
}
