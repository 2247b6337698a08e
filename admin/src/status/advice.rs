//! Set-ups that are valid, and cannot do what was meant.

use std::collections::{BTreeMap, BTreeSet};

use podpick_common::document;
use podpick_controller::model::Specs;
use podpick_core::claims::{Claim, UNCLAIMED, claims_of};
use podpick_core::directory::{Directory, Route};
use podpick_core::eligibility::Role;
use podpick_wire::config::{ParserName, PluginConfig};
use podpick_wire::names::ANY_POOL_CLUSTER;
use podpick_wire::routing::{PolicyName, check_fallbacks};
use podpick_wire::state::{Catalog, Pool, State};

/// A pool's warnings name this many of the models that it has lost to others.
const MOST_CONFLICTS: usize = 3;
/// What Envoy reads in `x-envoy-retry-on`.
const RETRY_CONDITIONS: [&str; 11] = [
    "5xx",
    "gateway-error",
    "reset",
    "reset-before-request",
    "connect-failure",
    "envoy-ratelimited",
    "retriable-4xx",
    "refused-stream",
    "retriable-status-codes",
    "retriable-headers",
    "http3-post-connect-failure",
];

/// What can be told from a plugin_config alone.
pub fn on_config(config: &PluginConfig) -> Vec<String> {
    let is_weighted = |policy: Option<PolicyName>| policy.unwrap_or(config.policy) == PolicyName::Weighted;
    let is_used = is_weighted(None) || config.pools.values().any(|pool| is_weighted(pool.policy));
    let top = (config.scorers != PluginConfig::default().scorers && !is_used).then(|| "scorers".to_owned());
    let own = config.pools.iter().filter(|(_, pool)| pool.scorers.is_some() && !is_weighted(pool.policy));
    let keys = top.into_iter().chain(own.map(|(name, _)| format!("pools.{name}.scorers")));
    let mut advice: Vec<_> =
        keys.map(|key| format!("{key} has no effect without `policy: weighted`")).collect();
    for condition in config.retry_on.split(',').map(str::trim) {
        if !condition.is_empty() && !RETRY_CONDITIONS.contains(&condition) {
            let known = RETRY_CONDITIONS.join(", ");
            advice.push(format!("Envoy ignores `{condition}` in retryOn. It knows {known}"));
        }
    }
    advice
}

/// `configs` are those of the gateways.
pub fn on_gateways(directory: &Directory, configs: &[&PluginConfig]) -> BTreeSet<String> {
    let is_known = |name: &str| directory.pools().any(|(id, pool)| id == name || pool.name == name);
    let unknown = configs.iter().flat_map(|config| config.pools.keys()).filter(|name| !is_known(name));
    let unknown = unknown.map(|name| format!("pools.{name} names no pool"));
    let fallbacks = configs.iter().flat_map(|config| on_fallbacks(directory, config));
    let all = configs.iter().flat_map(|config| on_config(config)).chain(unknown).chain(fallbacks);
    all.map(|advice| format!("plugin_config: {advice}")).chain(on_keys(directory)).collect()
}

/// What status would warn of once these pools are served, as far as that shows without asking their servers.
pub fn before_start(specs: &Specs, config: &PluginConfig) -> Vec<String> {
    let pools = specs.pools.iter().map(|spec| spec.pool.clone()).collect();
    let directory =
        match Directory::new(State { pools, client_keys: specs.client_keys.clone(), ..State::default() }) {
            Ok(directory) => directory,
            Err(cause) => return vec![cause],
        };
    let mut advice = Vec::from_iter(on_gateways(&directory, &[config]));
    for spec in &specs.pools {
        let files = [&spec.metrics.token_file, &spec.metrics.ca_file]
            .into_iter()
            .chain(spec.tls.as_ref().map(|tls| &tls.ca_file));
        let unreadable =
            files.flatten().filter_map(|file| document::read(file).err()).map(|error| format!("{error:#}"));
        let own = spec.warnings.iter().cloned().chain(unreadable).chain(on_pool(
            &directory,
            &spec.pool,
            &[config],
            &BTreeSet::new(),
        ));
        advice.extend(own.map(|text| format!("pool {}: {text}", spec.pool.name)));
        advice.extend(mismatches(&spec.pool, &[config]));
    }
    advice
}

/// A key's model that leads to no pool is most likely misspelt.
fn on_keys(directory: &Directory) -> impl Iterator<Item = String> {
    let keys = directory.state().client_keys.iter().flat_map(|listed| &listed.keys);
    keys.flat_map(move |key| {
        let unknown = key.models.iter().filter(|model| directory.serving(Some(model)).is_err());
        unknown
            .map(|model| format!("a key of the team {} lists the model {model}, which no pool has", key.team))
    })
}

/// A cycle can run through both the pools file and plugin_config, where `check` cannot see it.
fn on_fallbacks(directory: &Directory, config: &PluginConfig) -> Vec<String> {
    let unplaced =
        config.pools.iter().filter(|(name, pool)| pool.fallback.is_some() && !directory.has_id(name));
    let mut advice: Vec<_> = unplaced
        .map(|(name, _)| format!("pools.{name}.fallback needs the pool's whole id in place of {name}"))
        .collect();
    let mut fallbacks = BTreeMap::new();
    for (id, _) in directory.pools() {
        let Some(fallback) = config.fallback_of(id, directory.owners_settings(id)) else { continue };
        if directory.has_id(&fallback.pool) {
            fallbacks.insert(id, fallback.pool.as_str());
        } else {
            advice.push(format!("the fallback of {id} is {}, and no pool has that id", fallback.pool));
        }
    }
    advice.extend(check_fallbacks(&fallbacks).err());
    advice
}

/// `clusters` are those whose endpoints Envoys get from us.
pub fn on_pool(
    directory: &Directory,
    pool: &Pool,
    configs: &[&PluginConfig],
    clusters: &BTreeSet<String>,
) -> Vec<String> {
    let (id, mut advice) = (pool.id(), Vec::new());
    let has_no_decoder = |config: &&PluginConfig| {
        let selector = config.settings_of(&id, directory.owners_settings(&id)).selector;
        !pool.endpoints.is_empty()
            && pool.endpoints.iter().all(|pod| !Role::of(&pod.labels, &selector).decode)
    };
    if configs.iter().any(has_no_decoder) {
        advice.push(
            "plugin_config's selector and the pods' roles leave no decode pod, so requests get 503"
                .to_owned(),
        );
    }
    if clusters.contains(ANY_POOL_CLUSTER) && !has_cluster(directory, &id, clusters) {
        advice.push(format!("no Envoy has the cluster podpick/{id}, so requests get 503 \"no healthy upstream\". Run `podpick render envoy --pools FILE` again"));
    }
    // Only the state's copy of the pool has what its pods list.
    if let Some((_, with_models)) = directory.pool(&id) {
        advice.extend(unknown_targets(with_models).take(MOST_CONFLICTS));
    }
    advice.extend(lost_models(directory, pool, clusters.contains(ANY_POOL_CLUSTER)).take(MOST_CONFLICTS));
    advice
}

pub(super) fn has_cluster(directory: &Directory, pool_id: &str, clusters: &BTreeSet<String>) -> bool {
    let defaults = PluginConfig::default();
    let mut routes = clusters.iter().filter_map(|cluster| Route::of(&defaults, cluster));
    routes.any(|route| directory.resolve(route) == Ok(Some(pool_id)))
}

/// An alias or a rewrite that leads to a name which no pod lists is most likely misspelt.
fn unknown_targets(pool: &Pool) -> impl Iterator<Item = String> {
    let is_listed = |name: &String| {
        let has = |catalog: &Catalog| {
            catalog.models.contains(name)
                || catalog.adapters.contains(name)
                || catalog.aliases.contains_key(name)
        };
        pool.catalogs.is_empty() || pool.catalogs.iter().any(has)
    };
    let targets: BTreeSet<_> =
        pool.rewrites.iter().flat_map(|rule| &rule.targets).map(|to| &to.model).collect();
    let unknown = targets.into_iter().filter(move |name| !is_listed(name));
    unknown.map(|name| {
        format!("an alias or rewrite leads to the model {name}, which none of its endpoints lists")
    })
}

/// Where routes name their pools, as under Istio, it is usual for several tenants to serve one model. So a name that
/// the pool does not list counts only if some Envoy `routes_by_model`.
fn lost_models(directory: &Directory, pool: &Pool, routes_by_model: bool) -> impl Iterator<Item = String> {
    let mut claims = claims_of(pool);
    claims.retain(|(name, claim)| name != UNCLAIMED && (*claim == Claim::Listed || routes_by_model));
    claims.sort();
    claims.dedup_by(|later, first| later.0 == first.0);
    claims.into_iter().filter_map(move |(model, claim)| {
        let (id, owner) = directory.pool(directory.serving(Some(&model)).ok()?)?;
        let is_conflict =
            owner.namespace != pool.namespace || (claim == Claim::Listed && owner.name != pool.name);
        is_conflict.then(|| {
            format!(
                "requests that are routed by the model {model} go to the pool {id}, which claimed it first"
            )
        })
    })
}

/// The parsers that some gateway has for the pool, and that cannot work with its protocol.
pub(super) fn mismatches(pool: &Pool, configs: &[&PluginConfig]) -> Vec<String> {
    let describe = |parser: ParserName| {
        let (id, protocol, supported) =
            (pool.id(), pool.app_protocol(), parser.protocols().unwrap_or_default());
        format!(
            "pool {id}: the parser {parser} does not support appProtocol {protocol}, only {}",
            supported.join(" and ")
        )
    };
    let unfit = configs.iter().flat_map(|config| config.unfit_parsers(pool));
    Vec::from_iter(unfit.map(describe).collect::<BTreeSet<_>>())
}
