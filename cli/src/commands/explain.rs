//! `podpick explain`: prints in which order a gateway would list the pods for a body.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use podpick_admin::routes::explain::{Answer, Row};
use podpick_common::text::one_line;

use crate::admin_client::AdminClient;
use crate::output::{emit, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: AdminClient,
    /// [default: the only pool, or the one that serves the body's model]
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// The path that the body would be sent to [default: /v1/chat/completions]
    #[arg(long)]
    path: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The request's body, or - for standard input
    body_file: PathBuf,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut body = Vec::new();
    if args.body_file.as_os_str() == "-" {
        std::io::stdin().read_to_end(&mut body)?;
    } else {
        body = std::fs::read(&args.body_file).with_context(|| args.body_file.display().to_string())?;
    }
    let query = serde_urlencoded::to_string([("pool", args.pool), ("path", args.path)])?;
    let answer: Answer = args.client.post(&format!("/explain?{query}"), body, Duration::ZERO).await?;
    if args.json {
        return emit(serde_json::to_string_pretty(&answer)? + "\n");
    }
    let Answer { gateway, pool, model, prompt_tokens, .. } = &answer;
    let mut lines = vec![one_line(&format!(
        "pool {pool}, model {model:?}, about {prompt_tokens} tokens, as {gateway} sees it"
    ))];
    if !answer.read {
        lines.push("No prompt was read from this body at this --path, so it goes by load.".to_owned());
    }
    if answer.saturated {
        lines.push("The pool is saturated.".to_owned());
    }
    let rows = answer.pods.iter().zip(1..).map(|(Row { name, pod }, place)| {
        let place = match pod.cost {
            None => "out".to_owned(),
            Some(_) if place > answer.listed => "-".to_owned(),
            Some(_) => place.to_string(),
        };
        let (cached, backlog) = (pod.cached_tokens.to_string(), format!("{:.3}s", pod.backlog_seconds));
        let cost = pod.cost.map_or("-".to_owned(), |cost| format!("{cost:.4}"));
        let terms: Vec<_> = pod.terms.iter().map(|term| format!("{} {:.4}", term.name, term.value)).collect();
        [
            place,
            pod.address.clone(),
            name.clone(),
            cached,
            pod.requests.to_string(),
            backlog,
            cost,
            pod.note.clone(),
            terms.join(", "),
        ]
    });
    lines.extend(table(
        "",
        ["LIST", "ADDRESS", "NAME", "CACHED", "REQUESTS", "BACKLOG", "COST", "NOTE", "COST TERMS"],
        rows,
    ));
    emit(lines.join("\n") + "\n")
}
