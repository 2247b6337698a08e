//! `podpick wait` and `podpick resync`.

use std::time::Duration;

use anyhow::bail;
use http::Method;
use tokio::time::{Instant, sleep, timeout_at};

use super::client::AdminClient;
use super::emit;
use crate::admin::versions::Behind;
use crate::hub::one_line;

const POLL: Duration = Duration::from_millis(25);

#[derive(clap::Args)]
pub struct WaitArgs {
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
}

fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration =
        seconds.map_or_else(|| humantime::parse_duration(text), Ok).map_err(|error| error.to_string())?;
    Ok(duration.min(Duration::from_secs(365 * 86_400)))
}

pub async fn wait(args: WaitArgs) -> anyhow::Result<()> {
    let deadline = Instant::now() + args.timeout;
    // Fixed at the first answer, so that a cluster that keeps changing does not keep us waiting.
    let mut version = args.version.map(|version| version.to_string());
    loop {
        let path = format!(
            "/behind{}",
            version.as_ref().map(|version| format!("?version={version}")).unwrap_or_default()
        );
        let limit = deadline.max(Instant::now() + Duration::from_secs(1));
        let obstacle = match timeout_at(limit, args.client.call::<Behind>(Method::GET, &path)).await {
            Err(_) => "the controller does not answer".to_owned(),
            Ok(Err(error)) => format!("{error:#}"),
            Ok(Ok(answer)) => {
                version.clone_from(&answer.version);
                match obstacle(&answer, args.gateways) {
                    Some(obstacle) => obstacle,
                    None => {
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
        sleep(POLL).await;
    }
}

fn obstacle(answer: &Behind, least: usize) -> Option<String> {
    let Some(version) = &answer.version else {
        return Some("the controller does not know its pools yet".to_owned());
    };
    if answer.behind.is_empty() {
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

#[derive(clap::Args)]
pub struct ResyncArgs {
    #[command(flatten)]
    client: AdminClient,
    /// An id from `podpick status` [default: every gateway that is behind]
    gateway: Option<String>,
}

pub async fn resync(args: ResyncArgs) -> anyhow::Result<()> {
    let query = serde_urlencoded::to_string([("gateway", args.gateway)])?;
    let told: Vec<String> = args.client.call(Method::POST, &format!("/resync?{query}")).await?;
    if told.is_empty() {
        return emit("no connected gateway is behind\n");
    }
    emit(told.iter().map(|id| format!("sent the state again to {}\n", one_line(id))).collect::<String>())
}
