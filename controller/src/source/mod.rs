//! Where pools come from. A source sends all of its pools whenever one changes.

pub mod address;
pub mod file;
pub mod kube;
pub mod listed;
mod rewrite;
mod routing;

use std::path::PathBuf;

use futures::future::BoxFuture;
use sha2::{Digest, Sha256};

use self::address::Server;
use self::file::PoolEntry;
use crate::diagnostics::Diagnostics;
use crate::document::{self, Watched};
use crate::model::{SpecSender, Tls};

pub struct Options {
    pub kind: Kind,
    /// How to reach pods whose pool does not say. `None` for plain text.
    pub tls: Option<Tls>,
}

pub enum Kind {
    /// One pool of these servers.
    Endpoints(Vec<Server>),
    File(PathBuf),
    Kube(kube::Options),
}

/// Fails if the source is unusable from the start. Otherwise returns the task that follows it.
pub(crate) async fn open(
    options: Options,
    specs: SpecSender,
    diagnostics: Diagnostics,
) -> anyhow::Result<BoxFuture<'static, anyhow::Result<()>>> {
    let Options { kind, tls } = options;
    if let Some(path) = tls.as_ref().and_then(|tls| tls.ca_file.as_ref()) {
        document::read(path)?;
    }
    let (pools, file) = match kind {
        Kind::Kube(options) => return kube::open(kube::client().await?, options, tls, specs, diagnostics),
        Kind::File(path) => {
            let (file, text) = Watched::open(&path)?;
            (file::parse(&text).map_err(|error| error.context(path.display().to_string()))?, Some(file))
        }
        Kind::Endpoints(servers) => {
            let pool = PoolEntry::of_addresses(servers);
            pool.check_schemes()?;
            (vec![pool], None)
        }
    };
    Ok(Box::pin(listed::follow(pools, file, tls, specs, diagnostics)))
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
