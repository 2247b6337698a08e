//! `podpick status`: prints the controller's status as tables.

use std::io::IsTerminal;
use std::time::Duration;

use podpick_admin::status::{
    EndpointState, EndpointStatus, GatewayStatus, PoolStatus, SessionsStatus, Status, TeamStatus, Totals,
};
use podpick_common::text::one_line;

use crate::admin_client::AdminClient;
use crate::output::{emit, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: AdminClient,
    /// Print the /status document
    #[arg(long)]
    json: bool,
    /// Show it again every second
    #[arg(long)]
    watch: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    if !args.watch {
        return emit(fetch(&args).await?);
    }
    let clear = if std::io::stdout().is_terminal() && !args.json { "\x1b[H\x1b[2J" } else { "" };
    loop {
        let output = fetch(&args)
            .await
            .or_else(|error| if args.json { Err(error) } else { Ok(format!("{error:#}\n")) })?;
        // Unlike `emit`, this must stop when its reader goes.
        if std::io::Write::write_all(&mut std::io::stdout(), format!("{clear}{output}").as_bytes()).is_err() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn fetch(args: &Args) -> anyhow::Result<String> {
    let document: serde_json::Value = args.client.get("/status").await?;
    anyhow::ensure!(document["pools"].is_array(), "--admin is not a podpick admin port");
    Ok(match (args.json, args.watch) {
        (true, true) => format!("{document}\n"),
        (true, false) => format!("{document:#}\n"),
        (false, _) => to_text(&serde_json::from_value(document)?),
    })
}

fn to_text(status: &Status) -> String {
    let mut lines =
        vec![format!("version {}", status.version.as_deref().unwrap_or("none: the pools are not known yet"))];
    if status.draining {
        lines.push(
            "draining: it takes no new connection, and stops when its open requests have ended".to_owned(),
        );
    }
    lines.extend(status.errors.iter().map(|error| format!("error: {}", one_line(error))));
    lines.extend(status.warnings.iter().map(|warning| format!("warning: {}", one_line(warning))));
    for (reason, count) in status.refused.iter().filter(|(_, count)| **count > 0) {
        lines.push(one_line(&format!("{count} refused as {reason}")));
    }
    for pool in &status.pools {
        lines.push(String::new());
        lines.extend(pool_lines(pool));
    }
    lines.push(String::new());
    if let Some(teams) = &status.teams {
        let heading = ["TEAM", "KEYS", "SERVED", "AT A LIMIT", "TOKENS IN/OUT", "CACHED"];
        if teams.is_empty() {
            lines.push("the list of client keys is empty, so no client can get in".to_owned());
        } else {
            lines.extend(table("", heading, teams.iter().map(team_row)));
        }
        lines.push(String::new());
    }
    if status.gateways.is_empty() {
        lines.push("no gateway is connected".to_owned());
    } else {
        lines.extend(table(
            "",
            ["GATEWAY", "VERSION", "STATE", "SINCE", "BEFORE"],
            status.gateways.iter().map(gateway_row),
        ));
    }
    lines.join("\n") + "\n"
}

fn pool_lines(pool: &PoolStatus) -> Vec<String> {
    let origin = pool
        .resource_version
        .as_ref()
        .map(|version| format!(", resourceVersion {version}"))
        .unwrap_or_default();
    let ready = if pool.usable < pool.ready {
        format!("{} of {}", pool.usable, pool.ready)
    } else {
        pool.ready.to_string()
    };
    let policies: String = pool.policies.iter().map(|policy| format!(", policy {policy}")).collect();
    let (id, protocol) = (pool.id(), &pool.app_protocol);
    let mut lines = vec![one_line(&format!("pool {id}: {ready} ready, {protocol}{policies}{origin}"))];
    if pool.on_epp {
        lines.push("  it is on the EPP, as far as podpick can tell".to_owned());
    }
    if !pool.model_names.is_empty() {
        lines.push(one_line(&format!("  models: {}", pool.model_names.join(", "))));
    }
    if pool.saturated || pool.queued > 0 || pool.refused.values().any(|&count| count > 0) {
        let refused = pool
            .refused
            .iter()
            .filter(|(_, count)| **count > 0)
            .map(|(reason, count)| format!(", {count} refused as {reason}"));
        let state = if pool.saturated { "saturated" } else { "not saturated" };
        lines.push(one_line(&format!("  {state}, {} queued{}", pool.queued, refused.collect::<String>())));
    }
    let SessionsStatus { live, waiting, displaced, needed_tokens, capacity_tokens } = pool.sessions;
    if live > 0 || waiting > 0 {
        lines.push(format!(
            "  sessions: {live} live, {waiting} waiting, {displaced} displaced. They need {needed_tokens} of \
             {capacity_tokens} tokens of cache"
        ));
    }
    lines.extend(pool.errors.iter().map(|error| format!("  error: {}", one_line(error))));
    lines.extend(pool.warnings.iter().map(|warning| format!("  warning: {}", one_line(warning))));
    if !pool.endpoints.is_empty() {
        let heading = [
            "ADDRESS",
            "NAME",
            "IN FLIGHT",
            "SERVED",
            "FAILED",
            "TOKENS IN/OUT",
            "CACHED",
            "WAITING",
            "RUNNING",
            "KV",
            "TOKENS/S IN/OUT",
            "STATE",
        ];
        lines.extend(table("  ", heading, pool.endpoints.iter().map(endpoint_row)));
    }
    lines
}

fn endpoint_row(pod: &EndpointStatus) -> [String; 12] {
    let state = match (&pod.reason, &pod.scrape_error) {
        (Some(reason), _) => format!("{}: {reason}", pod.state),
        _ if pod.state != EndpointState::Ok => pod.state.to_string(),
        _ if pod.cordoned => "cordoned".to_owned(),
        (None, Some(error)) => format!("no metrics: {error}"),
        (None, None) if pod.totals.prefills > 0 => format!("ok, {} prefills", pod.totals.prefills),
        (None, None) => "ok".to_owned(),
    };
    let [prefill, output] = [pod.prefill_tokens_per_second, pod.output_tokens_per_second]
        .map(|speed| speed.map_or("-".to_owned(), |speed| format!("{speed:.0}")));
    let [waiting, running, kv] = match &pod.load {
        Some(load) => {
            [load.waiting.to_string(), load.running.to_string(), format!("{:.0}%", load.kv_usage * 100.0)]
        }
        None => ["-"; 3].map(String::from),
    };
    let totals = &pod.totals;
    let [in_flight, served, failed] =
        [pod.in_flight, totals.served, totals.failed].map(|count| count.to_string());
    [
        pod.address.clone(),
        pod.name.clone(),
        in_flight,
        served,
        failed,
        tokens(totals),
        cached(totals),
        waiting,
        running,
        kv,
        format!("{prefill}/{output}"),
        state,
    ]
}

fn team_row((name, team): (&String, &TeamStatus)) -> [String; 6] {
    let [served, refused] = [team.totals.served, team.refused.values().sum()].map(|count| count.to_string());
    [name.clone(), team.keys.to_string(), served, refused, tokens(&team.totals), cached(&team.totals)]
}

/// A tilde marks a sum that has estimates in it.
fn tokens(totals: &Totals) -> String {
    let sum = |counted: u64, estimated: u64| {
        format!("{}{}", if estimated > 0 { "~" } else { "" }, counted.saturating_add(estimated))
    };
    format!(
        "{}/{}",
        sum(totals.prompt_tokens, totals.estimated_prompt_tokens),
        sum(totals.output_tokens, totals.estimated_output_tokens)
    )
}

fn cached(totals: &Totals) -> String {
    match totals.cached_share {
        Some(share) => format!("{:.0}%", share * 100.0),
        None if totals.prompt_tokens > 0 => "not reported".to_owned(),
        None => "-".to_owned(),
    }
}

fn gateway_row(gateway: &GatewayStatus) -> [String; 5] {
    let state = match &gateway.rejected {
        _ if !gateway.connected => "disconnected".to_owned(),
        Some(rejected) => format!("rejected {}: {}", rejected.version, rejected.reason),
        None => if gateway.current { "current" } else { "behind" }.to_owned(),
    };
    let since = gateway.history.last().map_or("-", |held| &held.at);
    let before: Vec<_> =
        gateway.history.iter().rev().skip(1).take(2).map(|held| held.version.as_str()).collect();
    [
        gateway.id.clone(),
        gateway.version.clone().unwrap_or("none".into()),
        state,
        since.to_owned(),
        before.join(" "),
    ]
}
