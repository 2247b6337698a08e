//! Pools that are listed in a file or in flags. Follows the file, and the addresses of host names.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use podpick_wire::config::PoolConfig;
use podpick_wire::names::H2C;
use podpick_wire::state::{Endpoint, Pool};
use serde_json::json;

use super::file::{self, AppProtocol, PoolEntry};
use podpick_common::reach::Tls;
use podpick_common::watched::Watched;
use podpick_controller::Controller;
use podpick_controller::model::{PoolSpec, Sink, Specs, istio_service};
use podpick_controller::quota;
use podpick_render::address::{Address, Server};

/// Host names are looked up again this often, as Envoy's own DNS clusters do.
const RESOLVE_EVERY: Duration = Duration::from_secs(5);
/// A slow resolver must not hold up a change to the file for long.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

/// A host name's last known addresses, and why the latest lookup failed if it did.
#[derive(Default)]
struct Resolved {
    addresses: Vec<SocketAddr>,
    error: Option<String>,
}

pub struct Listed {
    pools: Vec<PoolEntry>,
    file: Option<Watched>,
    /// How to reach pods whose pool does not say. `None` for plain text.
    tls: Option<Tls>,
}

impl Listed {
    pub fn of_file(path: &Path, tls: Option<Tls>) -> anyhow::Result<Self> {
        let (file, pools) = Watched::open(path, file::parse)?;
        Ok(Self { pools, file: Some(file), tls })
    }

    /// One pool of these servers.
    pub fn of_servers(servers: Vec<Server>, tls: Option<Tls>) -> anyhow::Result<Self> {
        let endpoints = servers.into_iter().map(Into::into).collect();
        let pool = PoolEntry { name: "default".into(), endpoints, ..PoolEntry::default() };
        pool.check_urls()?;
        Ok(Self { pools: vec![pool], file: None, tls })
    }

    pub async fn follow(self, controller: Arc<Controller>, sink: Sink) -> anyhow::Result<()> {
        let Self { mut pools, mut file, tls } = self;
        let mut names = HashMap::new();
        loop {
            names = resolve_all(&pools, names).await;
            sink(Specs {
                pools: pools.iter().map(|pool| spec(pool, &pools, tls.as_ref(), &names)).collect(),
                unlisted: Vec::new(),
            });
            let Some(file) = &mut file else {
                tokio::time::sleep(RESOLVE_EVERY).await;
                continue;
            };
            if let Ok(changed) =
                tokio::time::timeout(RESOLVE_EVERY, file.changed(|text| reload(text, &pools))).await
            {
                let error = changed
                    .as_ref()
                    .err()
                    .map(|error| format!("{error:#} (the last good pools stay in force)"));
                controller.diagnostics.set_error("pools file", error);
                pools = changed.unwrap_or(pools);
            }
        }
    }
}

/// A file has one author, so one that is past a limit is refused whole, like any other bad file.
fn reload(text: &str, before: &[PoolEntry]) -> anyhow::Result<Vec<PoolEntry>> {
    let pools = file::parse_reloaded(text, before)?;
    match surplus(&pools) {
        Some(complaint) => anyhow::bail!("refused, since otherwise {complaint}"),
        None => Ok(pools),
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

/// Why a controller would leave some of these pools out, as far as that shows without looking up names.
pub fn surplus(pools: &[PoolEntry]) -> Option<String> {
    quota::admit(pools.iter().map(|pool| spec(pool, pools, None, &HashMap::new())).collect(), |_| false).1
}

/// The first pool whose routing cannot be used, and why.
pub fn bad_routing(pools: &[PoolEntry]) -> Option<String> {
    pools.iter().find_map(|pool| {
        Some(format!("pool {}: {}", pool.name, spec(pool, pools, None, &HashMap::new()).routing_error?))
    })
}

/// The `host` header for an endpoint. One that is listed by its address goes by the name in its certificate, if that is set.
fn authority(written: &Address, tls: Option<&Tls>) -> String {
    let full = match (written, tls.and_then(|tls| tls.server_name.as_ref())) {
        (Address::Ip(address), Some(name)) => format!("{name}:{}", address.port()),
        _ => written.to_string(),
    };
    full.strip_suffix(if tls.is_some() { ":443" } else { ":80" }).unwrap_or(&full).to_owned()
}

/// `pools` are all those of the file.
fn spec(
    entry: &PoolEntry,
    pools: &[PoolEntry],
    tls: Option<&Tls>,
    names: &HashMap<Address, Resolved>,
) -> PoolSpec {
    let (mut endpoints, mut warnings, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let (mut metrics_ports, mut hosts, tls) = (BTreeMap::new(), BTreeMap::new(), entry.tls(tls));
    for endpoint in &entry.endpoints {
        let written = &endpoint.address.address;
        let addresses = match (written, names.get(written)) {
            (Address::Ip(address), _) => std::slice::from_ref(address),
            (_, resolved) => resolved.map_or(&[][..], |resolved| &resolved.addresses),
        };
        if let Some(error) = names.get(written).and_then(|resolved| resolved.error.as_ref()) {
            warnings.push(format!("cannot resolve {written}: {error}"));
        }
        for address in addresses {
            let host = hosts.entry(address.to_string()).or_insert_with(|| written.host());
            if *host != written.host() {
                warnings.push(format!("{written} and {host} are both at {address}, so only {host} is used"));
            }
        }
        metrics_ports.extend(
            addresses.iter().filter_map(|address| Some((address.to_string(), endpoint.metrics_port?))),
        );
        endpoints.extend(addresses.iter().filter(|&&address| seen.insert(address)).map(|address| Endpoint {
            address: address.to_string(),
            name: endpoint.name.clone().unwrap_or_else(|| written.to_string()),
            labels: endpoint.labels.clone(),
            instance: 0,
            cordoned: endpoint.cordoned,
            authority: authority(written, tls.as_ref()),
        }));
    }
    let app_protocol = if entry.app_protocol == AppProtocol::H2c { H2C.to_owned() } else { String::new() };
    let as_fallback = entry.as_fallback(pools);
    let pool = Pool {
        is_only_fallback: as_fallback.is_some(),
        name: entry.name.clone(),
        istio_service: istio_service(&entry.name),
        endpoints,
        models: entry.models.clone(),
        app_protocol,
        base_path: entry.base_path().to_owned(),
        rewrites: entry.rewrites.iter().map(Into::into).collect(),
        objectives: entry.objectives.iter().map(|(name, priority)| (name.clone(), priority.0)).collect(),
        ..Pool::default()
    };
    let mut spec = PoolSpec {
        pool,
        warnings,
        metrics: entry.metrics.clone(),
        metrics_ports,
        tls,
        hosts,
        as_fallback,
        ..PoolSpec::default()
    };
    if let Some(settings) = &entry.routing {
        spec.set_routing(&settings.to_string());
    }
    if let Some(fallback) = &entry.fallback {
        // Only the operator can name a fallback, so it is added once the settings of the pool's owner have been checked.
        let settings = serde_json::from_str(&spec.pool.routing).unwrap_or_default();
        spec.pool.routing = json!(PoolConfig { fallback: Some(fallback.clone()), ..settings }).to_string();
    }
    spec
}
