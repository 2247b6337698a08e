//! Where pools come from. A source publishes all of its pools to the hub whenever one changes.

pub mod address;
pub mod file;
pub mod kube;
pub mod listed;
mod rewrite;

use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;
use sha2::{Digest, Sha256};

use self::address::Server;
use self::file::PoolEntry;
use crate::document::Watched;
use crate::hub::Hub;
use crate::transport::Tls;

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["endpoint", "pools", "kube"]))]
pub struct Args {
    /// A model server, as HOST:PORT or an http:// or https:// URL. Repeat it, or list several, for a pool
    #[arg(long, value_name = "HOST:PORT", num_args = 1.., value_delimiter = ',')]
    endpoint: Vec<Server>,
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
    /// With --kube: send --metrics-token-file to the pools of this namespace, and no others [default: InferencePools and --service]
    #[arg(long, value_name = "NS", value_delimiter = ',', conflicts_with_all = ["endpoint", "pools"])]
    metrics_token_namespace: Vec<String>,
    #[command(flatten)]
    tls: Tls,
}

/// Fails if the source is unusable from the start. Otherwise returns the task that follows it.
pub async fn open(
    args: Args,
    has_metrics_token: bool,
    hub: Arc<Hub>,
) -> anyhow::Result<BoxFuture<'static, anyhow::Result<()>>> {
    if let Some(path) = &args.tls.ca_file {
        crate::document::read(path)?;
    }
    let tls = args.tls.if_set();
    if args.kube {
        return kube::open(
            kube::client().await?,
            kube::Options {
                namespace: args.namespace,
                services: args.service,
                token_namespaces: has_metrics_token.then_some(args.metrics_token_namespace),
                tls,
            },
            hub,
        );
    }
    let (pools, file) = match &args.pools {
        Some(path) => {
            let (file, text) = Watched::open(path)?;
            (file::parse(&text).map_err(|error| error.context(path.display().to_string()))?, Some(file))
        }
        None => {
            let pool = PoolEntry::of_addresses(args.endpoint);
            pool.check_schemes()?;
            (vec![pool], None)
        }
    };
    Ok(Box::pin(listed::follow(pools, file, tls, hub)))
}

/// The name of the Service that Istio makes for a pool. It fits 63 characters.
fn istio_service(pool: &str) -> String {
    let hash = format!("{:x}", Sha256::digest(pool));
    format!("{pool:.51}-ip-{hash:.8}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn istios_service_has_the_start_of_the_name_and_of_its_hash() {
        assert_eq!(istio_service("pool-a"), "pool-a-ip-8934303d");
        assert_eq!(istio_service(&"a".repeat(80)).len(), 63);
    }
}
