//! `podpick doctor`: prints what a check of a cluster's Gateways finds.

use anyhow::ensure;
pub use podpick_istio::doctor::Args;
use podpick_istio::doctor::examine;

use crate::output::emit;

pub async fn run(args: Args) -> anyhow::Result<()> {
    let report = examine(args).await?;
    emit(report.lines.join("\n") + "\n")?;
    ensure!(report.problems == 0, "problems: {}", report.problems);
    Ok(())
}
