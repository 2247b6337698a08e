//! Where pools come from. A source publishes all of its pools to the hub whenever one changes.

pub mod address;
pub mod file;
mod listed;

use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;

use self::address::Address;
use self::file::PoolEntry;
use crate::document::Watched;
use crate::hub::Hub;

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["endpoint", "pools"]))]
pub struct Args {
    /// A model server, as HOST:PORT or an http:// URL. Repeat it, or list several, for a pool
    #[arg(long, value_name = "HOST:PORT", num_args = 1.., value_delimiter = ',')]
    endpoint: Vec<Address>,
    /// A YAML or JSON file of pools, reloaded when it changes
    #[arg(long, value_name = "FILE")]
    pools: Option<PathBuf>,
}

/// Fails if the source is unusable from the start. Otherwise returns the task that follows it.
pub async fn open(args: Args, hub: Arc<Hub>) -> anyhow::Result<BoxFuture<'static, anyhow::Result<()>>> {
    let (pools, file) = match &args.pools {
        Some(path) => {
            let (file, text) = Watched::open(path)?;
            (file::parse(&text).map_err(|error| error.context(path.display().to_string()))?, Some(file))
        }
        None => (vec![PoolEntry::of_addresses(args.endpoint)], None),
    };
    Ok(Box::pin(listed::follow(pools, file, hub)))
}
