//! Turns the entries of a pools file into what the controller publishes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;

use podpick_common::reach::Tls;
use podpick_controller::model::{PoolSpec, Specs, istio_service};
use podpick_render::address::Address;
use podpick_wire::config::PoolConfig;
use podpick_wire::names::H2C;
use podpick_wire::state::{ClientKeys, Endpoint, Pool, Rewrite, Target};
use serde_json::json;

use super::entry::{AppProtocol, PoolEntry};
use super::loaded::Loaded;

/// A host name's last known addresses, and why the latest lookup failed if it did.
#[derive(Default)]
pub(super) struct Resolved {
    pub addresses: Vec<SocketAddr>,
    pub error: Option<String>,
}

pub(super) fn specs(loaded: &Loaded, tls: Option<&Tls>, names: &HashMap<Address, Resolved>) -> Specs {
    Specs {
        pools: loaded.file.pools.iter().map(|pool| spec(pool, loaded, tls, names)).collect(),
        unlisted: Vec::new(),
        client_keys: loaded
            .file
            .keys
            .as_ref()
            .map(|keys| ClientKeys { keys: keys.iter().map(Into::into).collect() }),
    }
}

fn rewrites(entry: &PoolEntry) -> Vec<Rewrite> {
    let of_alias = |(alias, model): (&String, &String)| Rewrite {
        models: vec![alias.clone()],
        targets: vec![Target { model: model.clone(), weight: 0 }],
    };
    entry.rewrites.iter().map(Into::into).chain(entry.aliases.iter().map(of_alias)).collect()
}

/// The `host` header for an endpoint. One that is listed by its address goes by the name in its certificate, if that is set.
fn authority(written: &Address, tls: Option<&Tls>) -> String {
    let full = match (written, tls.and_then(|tls| tls.server_name.as_ref())) {
        (Address::Ip(address), Some(name)) => format!("{name}:{}", address.port()),
        _ => written.to_string(),
    };
    full.strip_suffix(if tls.is_some() { ":443" } else { ":80" }).unwrap_or(&full).to_owned()
}

fn spec(
    entry: &PoolEntry,
    loaded: &Loaded,
    tls: Option<&Tls>,
    names: &HashMap<Address, Resolved>,
) -> PoolSpec {
    let (mut endpoints, mut warnings, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let (mut metrics_ports, mut hosts, tls) = (BTreeMap::new(), BTreeMap::new(), entry.tls(tls));
    let mut server_keys = BTreeMap::new();
    for endpoint in &entry.endpoints {
        let key = entry.key_file_of(endpoint).and_then(|file| loaded.server_keys.get(file));
        let written = &endpoint.address.address;
        let addresses = match (written, names.get(written)) {
            (Address::Ip(address), _) => std::slice::from_ref(address),
            (_, resolved) => resolved.map_or(&[][..], |resolved| &resolved.addresses),
        };
        if let Some(error) = names.get(written).and_then(|resolved| resolved.error.as_ref()) {
            warnings.push(format!("cannot resolve {written}: {error}"));
        }
        for address in addresses {
            if let Some(key) = key.filter(|_| !seen.contains(address)) {
                server_keys.insert(address.to_string(), key.clone());
            }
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
    let as_fallback = entry.as_fallback(&loaded.file.pools);
    let pool = Pool {
        is_only_fallback: as_fallback.is_some(),
        name: entry.name.clone(),
        istio_service: istio_service(&entry.name),
        endpoints,
        models: entry.models.clone(),
        app_protocol,
        base_path: entry.base_path().to_owned(),
        rewrites: rewrites(entry),
        objectives: entry.objectives.iter().map(|(name, priority)| (name.clone(), priority.0)).collect(),
        ..Pool::default()
    };
    let mut spec = PoolSpec {
        pool,
        warnings,
        metrics: entry.metrics.clone(),
        metrics_ports,
        server_keys,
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
