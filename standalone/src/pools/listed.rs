//! Pools that are listed in a file or in flags. Follows the file, and the addresses of host names.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use futures::future::join_all;
use podpick_common::reach::Tls;
use podpick_common::watched::{Progress, Sources, Watched};
use podpick_controller::Controller;
use podpick_controller::model::{Sink, Specs};
use podpick_controller::quota;
use podpick_render::address::{Address, Server};

use super::entry::PoolEntry;
use super::file::{self, PoolsFile};
use super::loaded::Loaded;
use super::spec::{Resolved, specs};

/// Host names are looked up again this often, as Envoy's own DNS clusters do.
const RESOLVE_EVERY: Duration = Duration::from_secs(5);
/// A slow resolver must not hold up a change to the file for long.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

/// Has the last word on a new version of the file, and takes the parts of it that are not pools.
pub type Acceptor = Box<dyn Fn(&Loaded) -> anyhow::Result<()> + Send + Sync>;

pub struct Listed {
    pub loaded: Loaded,
    pub accept: Acceptor,
    file: Option<(PathBuf, Watched)>,
    /// How to reach pods whose pool does not say. `None` for plain text.
    tls: Option<Tls>,
}

impl Listed {
    pub fn of_file(path: &Path, tls: Option<Tls>) -> anyhow::Result<Self> {
        let (file, loaded) = Watched::open(path, |text, sources| Loaded::new(path, text, sources))?;
        Ok(Self { loaded, accept: Box::new(|_| Ok(())), file: Some((path.to_owned(), file)), tls })
    }

    /// One pool of these servers.
    pub fn of_servers(servers: Vec<Server>, tls: Option<Tls>) -> anyhow::Result<Self> {
        let endpoints = servers.into_iter().map(Into::into).collect();
        let pool = PoolEntry { name: "default".into(), endpoints, ..PoolEntry::default() };
        pool.check_urls()?;
        let loaded =
            Loaded { file: PoolsFile { pools: vec![pool], ..PoolsFile::default() }, ..Loaded::default() };
        Ok(Self { loaded, accept: Box::new(|_| Ok(())), file: None, tls })
    }

    pub fn progress(&self) -> Option<Progress> {
        self.file.as_ref().map(|(_, file)| file.progress())
    }

    pub async fn follow(self, controller: Arc<Controller>, sink: Sink) -> anyhow::Result<()> {
        let Self { mut loaded, accept, mut file, tls } = self;
        let mut names = HashMap::new();
        loop {
            names = resolve_all(&loaded.file.pools, names).await;
            sink(specs(&loaded, tls.as_ref(), &names));
            let Some((path, file)) = &mut file else {
                tokio::time::sleep(RESOLVE_EVERY).await;
                continue;
            };
            let reload = |text: &str, sources: &mut Sources| {
                let new = Loaded::new(path, text, sources)?;
                file::check_reload(text, &new.file, &loaded.file)?;
                // A file has one author, so one that is past a limit is refused whole, like any other bad file.
                if let Some(complaint) = surplus(&new) {
                    bail!("refused, since otherwise {complaint}");
                }
                accept(&new).map(|()| new)
            };
            if let Ok(changed) = tokio::time::timeout(RESOLVE_EVERY, file.changed(reload)).await {
                let error = changed
                    .as_ref()
                    .err()
                    .map(|error| format!("{error:#} (the last good pools stay in force)"));
                controller.diagnostics.set_error("pools file", error);
                loaded = changed.unwrap_or(loaded);
            }
        }
    }
}

async fn resolve_all(
    pools: &[PoolEntry],
    mut before: HashMap<Address, Resolved>,
) -> HashMap<Address, Resolved> {
    let addresses = pools.iter().flat_map(|pool| &pool.endpoints).map(|endpoint| &endpoint.address.address);
    let names: HashSet<_> = addresses.filter(|address| matches!(address, Address::Name(..))).collect();
    let lookups =
        join_all(names.into_iter().map(|name| async move { (name.clone(), resolve(name).await) })).await;
    let keep = |(name, lookup)| match lookup {
        Ok(addresses) => (name, Resolved { addresses, error: None }),
        Err(error) => {
            let addresses = before.remove(&name).unwrap_or_default().addresses;
            (name, Resolved { addresses, error: Some(error) })
        }
    };
    lookups.into_iter().map(keep).collect()
}

async fn resolve(name: &Address) -> Result<Vec<SocketAddr>, String> {
    let lookup = tokio::time::timeout(RESOLVE_TIMEOUT, tokio::net::lookup_host(name.to_string())).await;
    let found = lookup.map_err(|_| "the lookup timed out".to_owned())?.map_err(|error| error.to_string())?;
    let mut addresses: Vec<_> = found.collect();
    // A dual-stack name is one server, not two.
    if addresses.iter().any(SocketAddr::is_ipv4) {
        addresses.retain(SocketAddr::is_ipv4);
    }
    addresses.sort();
    Ok(addresses)
}

/// What the file comes to, as far as that shows without looking up names.
pub fn unresolved_specs(loaded: &Loaded) -> Specs {
    specs(loaded, None, &HashMap::new())
}

/// Why a controller would leave some of its pools out.
pub fn surplus(loaded: &Loaded) -> Option<String> {
    quota::admit(unresolved_specs(loaded).pools, |_| false).1
}
