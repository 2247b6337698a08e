//! `podpick restart`: has a running `podpick run` start its own successor.

use std::time::Duration;

use podpick_admin::status::Status;
use tokio::time::{sleep, timeout};

use crate::admin_client::AdminClient;
use crate::output::emit;

/// Enough for Envoy to compile the filter on a very busy machine.
const START: Duration = Duration::from_secs(300);
/// The admin port is closed for an instant, between the old process and the new.
const ADMIN_PORT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: AdminClient,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let pid: u32 = args.client.post("/restart", Vec::new(), START).await?;
    let until_it_answers = async {
        while args.client.get::<Status>("/status").await.is_err() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    // The new process may have another token, and has taken over all the same.
    let _ = timeout(ADMIN_PORT, until_it_answers).await;
    emit(format!("process {pid} has taken over. The old one stops when its open requests have ended\n"))
}
