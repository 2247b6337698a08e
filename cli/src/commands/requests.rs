//! `podpick requests`: prints the latest requests as a table.

use podpick_admin::routes::requests::Request;

use crate::admin_client::AdminClient;
use crate::output::{emit, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: AdminClient,
    /// Only those of this team
    #[arg(long, value_name = "NAME")]
    team: Option<String>,
    /// How many to list
    #[arg(long, short = 'n', value_name = "N", default_value_t = 20)]
    last: usize,
    /// Print them as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut requests: Vec<Request> = args.client.get("/requests").await?;
    requests.retain(|request| args.team.as_ref().is_none_or(|team| *team == request.team));
    requests.truncate(args.last);
    requests.reverse();
    if args.json {
        return emit(serde_json::to_string_pretty(&requests)? + "\n");
    }
    if requests.is_empty() {
        return match &args.team {
            Some(team) => emit(format!("none of the latest requests is of the team {team:?}\n")),
            None => emit("no request has ended yet\n"),
        };
    }
    let heading = ["ENDED", "TEAM", "MODEL", "SERVER", "TOKENS IN/OUT", "CACHED", "FIRST TOKEN", "WHY"];
    emit(table("", heading, requests.into_iter().map(row)).join("\n") + "\n")
}

fn row(request: Request) -> [String; 8] {
    let or_dash = |text: String| if text.is_empty() { "-".to_owned() } else { text };
    let [prompt, output, cached] = [request.prompt_tokens, request.output_tokens, request.cached_tokens]
        .map(|count| count.map_or("-".to_owned(), |count| count.to_string()));
    let mut why = request.why;
    if !request.failed.is_empty() {
        why += &format!(" (failed on {})", request.failed.join(", "));
    }
    if !request.problem.is_empty() {
        why += &format!("; {}", request.problem);
    }
    [
        request.ended_at,
        or_dash(request.team),
        or_dash(request.model),
        or_dash(request.server),
        format!("{}{prompt}/{output}", if request.estimated { "~" } else { "" }),
        cached,
        request.first_token_ms.map_or("-".to_owned(), |ms| format!("{ms} ms")),
        why,
    ]
}
