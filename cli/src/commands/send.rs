//! `podpick send`: has the controller send one request to every pod of a pool.

use std::time::Duration;

use anyhow::ensure;
use podpick_admin::routes::send::{Order, PodAnswer};
use podpick_common::document;
use podpick_common::text::one_line;

use crate::admin_client::AdminClient;
use crate::flags::duration;
use crate::output::emit;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: AdminClient,
    /// The pool's name, or NAMESPACE/NAME [default: the only pool]
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// The request's body, or @FILE for a file that has it, or @- for standard input. Its type is JSON unless --header says otherwise
    #[arg(long, short, value_name = "TEXT")]
    data: Option<String>,
    /// A header for the pods. Repeat it for several
    #[arg(long, short = 'H', value_name = "NAME: VALUE", value_parser = header)]
    header: Vec<(String, String)>,
    /// How long the pods may take
    #[arg(long, value_name = "T", default_value = "5m", value_parser = duration)]
    timeout: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Such as POST
    method: String,
    /// Such as /reset_prefix_cache. It may have a query
    path: String,
}

fn header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once(':').ok_or("expected NAME: VALUE")?;
    Ok((name.trim().to_ascii_lowercase(), value.trim().to_owned()))
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let data = args.data.unwrap_or_default();
    let body = match data.strip_prefix('@') {
        Some("-") => std::io::read_to_string(std::io::stdin())?,
        Some(file) => document::read(file.as_ref())?,
        None => data,
    };
    let mut headers = args.header;
    if !body.is_empty() && headers.iter().all(|(name, _)| name != "content-type") {
        headers.push(("content-type".to_owned(), "application/json".to_owned()));
    }
    let order = Order {
        pool: args.pool,
        method: args.method.to_ascii_uppercase(),
        path: args.path,
        headers,
        body,
        timeout_ms: args.timeout.as_millis().try_into().unwrap_or(u32::MAX),
    };
    let answers: Vec<PodAnswer> =
        args.client.post("/send", serde_json::to_vec(&order)?, args.timeout).await?;
    if args.json {
        emit(serde_json::to_string_pretty(&answers)? + "\n")?;
    } else {
        emit(answers.iter().map(line).collect::<String>())?;
    }
    let failed = answers.iter().filter(|answer| !matches!(answer.status, Some(200..300))).count();
    ensure!(failed == 0, "{failed} of {} pods failed", answers.len());
    Ok(())
}

fn line(PodAnswer { address, name, status, text, truncated }: &PodAnswer) -> String {
    let pod = if name == address { address.clone() } else { format!("{name} ({address})") };
    let status = status.map_or("no answer:".to_owned(), |status| status.to_string());
    let ending = if *truncated { " [the rest is cut off]\n" } else { "\n" };
    one_line(format!("{pod}: {status} {}", text.trim()).trim_end()) + ending
}
