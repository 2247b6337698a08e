//! Where pools come from. A source publishes all of its pools to the hub whenever one changes.

pub mod address;
pub mod file;
mod kube;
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
#[command(group = clap::ArgGroup::new("source").required(true).args(["endpoint", "pools", "kube"]))]
pub struct Args {
    /// A model server, as HOST:PORT or an http:// URL. Repeat it, or list several, for a pool
    #[arg(long, value_name = "HOST:PORT", num_args = 1.., value_delimiter = ',')]
    endpoint: Vec<Address>,
    /// A YAML or JSON file of pools, reloaded when it changes
    #[arg(long, value_name = "FILE")]
    pools: Option<PathBuf>,
    /// Follow InferencePools, and Services annotated podpick/pool: "true"
    #[arg(long)]
    kube: bool,
    /// With --kube: only this namespace [default: all]
    #[arg(long, short, value_name = "NS", conflicts_with_all = ["endpoint", "pools"])]
    namespace: Option<String>,
    /// With --kube: make this Service a pool, annotated or not
    #[arg(long, value_name = "[NS/]NAME[:PORT]", conflicts_with_all = ["endpoint", "pools"])]
    service: Vec<kube::ServiceFlag>,
}

/// Fails if the source is unusable from the start. Otherwise returns the task that follows it.
pub async fn open(args: Args, hub: Arc<Hub>) -> anyhow::Result<BoxFuture<'static, anyhow::Result<()>>> {
    if args.kube {
        return kube::open(
            kube::client().await?,
            kube::Options { namespace: args.namespace, services: args.service },
            hub,
        );
    }
    let (pools, file) = match &args.pools {
        Some(path) => {
            let (file, text) = Watched::open(path)?;
            (file::parse(&text).map_err(|error| error.context(path.display().to_string()))?, Some(file))
        }
        None => (vec![PoolEntry::of_addresses(args.endpoint)], None),
    };
    Ok(Box::pin(listed::follow(pools, file, hub)))
}
