//! `podpick resync`: has the controller send its state again.

use std::time::Duration;

use podpick_common::text::one_line;

use crate::admin_client::AdminClient;
use crate::output::emit;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: AdminClient,
    /// An id from `podpick status` [default: every gateway that is behind]
    gateway: Option<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let query = serde_urlencoded::to_string([("gateway", args.gateway)])?;
    let told: Vec<String> = args.client.post(&format!("/resync?{query}"), Vec::new(), Duration::ZERO).await?;
    if told.is_empty() {
        return emit("no connected gateway is behind\n");
    }
    emit(told.iter().map(|id| format!("sent the state again to {}\n", one_line(id))).collect::<String>())
}
