//! A state from the controller, once checked, and the ways to find a pool in it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use podpick_wire::config::{PluginConfig, PoolConfig};
use podpick_wire::names::{ANY_POOL_CLUSTER, POOL_CLUSTER_PREFIX};
use podpick_wire::state::{MAX_ENDPOINTS, MAX_POOLS, Pool, State};

use crate::catalog::Catalogs;
use crate::claims::{ModelTable, UNCLAIMED};
use crate::keys::Keys;
use crate::refusal::Refusal;

/// Where a route's cluster leads, if it leads to podpick at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route<'a> {
    /// To the only pool, or to the one that serves the request's model.
    AnyPool,
    /// To the pool of this id or name.
    Pool(&'a str),
    /// To the InferencePool for which Istio has made the Service `NAME.NAMESPACE`.
    Istio(&'a str),
}

impl<'a> Route<'a> {
    /// Needs no state, so that a gateway without any can still tell pool routes from the rest.
    pub fn of(config: &'a PluginConfig, cluster: &'a str) -> Option<Self> {
        if cluster == ANY_POOL_CLUSTER {
            return Some(Self::AnyPool);
        }
        let matches = |pattern: &String| {
            pattern.strip_suffix('*').map_or(pattern == cluster, |start| cluster.starts_with(start))
        };
        let configured = || config.pools.iter().find(|(_, pool)| pool.clusters.iter().any(matches));
        let named = cluster.strip_prefix(POOL_CLUSTER_PREFIX).or_else(|| Some(configured()?.0));
        named.map(Self::Pool).or_else(|| istio_service(cluster).map(Self::Istio))
    }
}

/// From `outbound|54321||POOL-ip-HASH.NAMESPACE.svc.DOMAIN`. Other Services can have that port too.
fn istio_service(cluster: &str) -> Option<&str> {
    let host = cluster.strip_prefix("outbound|54321||")?;
    let mut labels = host.split('.');
    let (name, namespace) = (labels.next()?, labels.next()?);
    let (_, hash) = name.rsplit_once("-ip-")?;
    let is_hash = hash.len() == 8 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_hash { host.get(..name.len() + 1 + namespace.len()) } else { None }
}

#[derive(Clone, Default)]
pub struct Directory {
    state: State,
    /// The id of each pool, in the state's order.
    ids: Vec<String>,
    by_id: BTreeMap<String, usize>,
    by_model: ModelTable,
    by_istio_service: BTreeMap<String, usize>,
    /// The catalogs of each pool, in the state's order.
    catalogs: Vec<Arc<Catalogs>>,
    /// What pools' owners have set, by the pool's id.
    owners_settings: BTreeMap<String, PoolConfig>,
    no_settings: PoolConfig,
    /// `None` if clients need no key.
    pub(crate) keys: Option<Keys>,
}

impl Directory {
    /// Checks all of `state` before any of it is used. The error says what is wrong with it.
    pub fn new(state: State) -> Result<Self, String> {
        let endpoints: usize = state.pools.iter().map(|pool| pool.endpoints.len()).sum();
        if state.pools.len() > MAX_POOLS || endpoints > MAX_ENDPOINTS {
            let pools = state.pools.len();
            return Err(format!(
                "{pools} pools with {endpoints} endpoints are over the limit of {MAX_POOLS} and {MAX_ENDPOINTS}"
            ));
        }
        let ids: Vec<String> = state.pools.iter().map(Pool::id).collect();
        let mut by_id = BTreeMap::new();
        for (index, (pool, id)) in state.pools.iter().zip(&ids).enumerate() {
            check(pool).map_err(|problem| format!("pool {id:?}: {problem}"))?;
            if by_id.insert(id.clone(), index).is_some() {
                return Err(format!("pool {id:?} is listed twice"));
            }
        }
        let by_istio_service = state.pools.iter().map(|pool| pool.istio_service.clone()).zip(0..).collect();
        let by_model = ModelTable::new(&state.pools);
        let catalogs = state.pools.iter().map(|pool| Arc::new(Catalogs::of(pool))).collect();
        // Settings that only a later release can read cost that pool its settings, and no more.
        let settings =
            |(id, pool): (&String, &Pool)| Some((id.clone(), serde_json::from_str(&pool.routing).ok()?));
        let owners_settings = ids.iter().zip(&state.pools).filter_map(settings).collect();
        let no_settings = PoolConfig::default();
        let keys = state.client_keys.as_ref().map(Keys::new).transpose()?;
        Ok(Self {
            state,
            ids,
            by_id,
            by_model,
            by_istio_service,
            catalogs,
            owners_settings,
            no_settings,
            keys,
        })
    }

    /// For a request of the operator's own, which has no client key.
    pub fn without_keys(self) -> Self {
        Self { keys: None, ..self }
    }

    /// For requests that may be meant for any namespace: a model that several of them claim leads nowhere.
    pub fn refusing_contested_models(mut self) -> Self {
        self.by_model.refuses_contested = true;
        self
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Each pool with its id, in the state's order.
    pub fn pools(&self) -> impl Iterator<Item = (&str, &Pool)> {
        self.ids.iter().map(String::as_str).zip(&self.state.pools)
    }

    /// The pools that a client's request may go to at first.
    fn open_pools(&self) -> impl Iterator<Item = (&str, &Pool)> {
        self.pools().filter(|(_, pool)| !pool.is_only_fallback)
    }

    /// The namespace that all pools are in, if there is one. It is empty for the pools of a file.
    pub fn namespace(&self) -> Option<&str> {
        let first = &self.state.pools.first()?.namespace;
        self.state.pools.iter().all(|pool| pool.namespace == *first).then_some(first)
    }

    /// The place of a pool in [`Self::pools`], by its id, or by its name if no other pool has that name.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.by_id.get(name).copied().or_else(|| {
            let mut named = self.state.pools.iter().enumerate().filter(|(_, pool)| pool.name == name);
            match (named.next(), named.next()) {
                (Some((index, _)), None) => Some(index),
                _ => None,
            }
        })
    }

    pub fn pool(&self, name: &str) -> Option<(&str, &Pool)> {
        self.at(self.position(name)?)
    }

    /// Whether a pool has this very id. A name could come to mean another namespace's pool.
    pub fn has_id(&self, id: &str) -> bool {
        self.by_id.contains_key(id)
    }

    pub fn catalogs(&self, name: &str) -> Option<&Arc<Catalogs>> {
        self.catalogs.get(self.position(name)?)
    }

    /// What the owner of the pool with this id has set.
    pub fn owners_settings(&self, id: &str) -> &PoolConfig {
        self.owners_settings.get(id).unwrap_or(&self.no_settings)
    }

    /// The id of the pool that `route` leads to, or `None` if that depends on the model.
    pub fn resolve(&self, route: Route) -> Result<Option<&str>, Refusal> {
        match route {
            Route::AnyPool => {
                let mut pools = self.open_pools();
                let (first, _) = pools.next().ok_or(Refusal::NoPools)?;
                Ok(pools.next().is_none().then_some(first))
            }
            Route::Istio(service) => {
                match self
                    .by_istio_service
                    .get(service)
                    .or_else(|| self.by_istio_service.get(service.split_once('.')?.0))
                    .and_then(|&index| self.at(index))
                {
                    Some((id, _)) => Ok(Some(id)),
                    None => Err(Refusal::UnknownPool(service.to_owned())),
                }
            }
            Route::Pool(name) => match self.pool(name) {
                Some((id, _)) => Ok(Some(id)),
                None => Err(Refusal::UnknownPool(name.to_owned())),
            },
        }
    }

    /// The id of the pool that has `model`, or else of the one that takes unclaimed names.
    /// A request that needs no model is not refused: at worst it goes to the first pool.
    pub fn serving(&self, model: Option<&str>) -> Result<&str, Refusal> {
        let pool = match model {
            Some(model) => self.at(self.by_model.find(model)?),
            None => self.by_model.find(UNCLAIMED).map_or(self.open_pools().next(), |index| self.at(index)),
        };
        pool.map(|(id, _)| id).ok_or(Refusal::NoPools)
    }

    /// Whether `pool` gets the requests for `model` only for want of a pool that has it, and is known to have others.
    pub fn is_stand_in(&self, pool: &Pool, model: &str) -> bool {
        let has_known_models = !pool.models.is_empty() || !pool.catalogs.is_empty();
        has_known_models && !self.by_model.is_claimed(model)
    }

    /// The id of the pool for a request that names no model: the only one that `can_take` it, or else the only one of
    /// those that lists no models. That is a guess, so it is not made between namespaces.
    pub fn only_choice(&self, can_take: impl Fn(&str) -> bool) -> Option<&str> {
        let mut candidates: Vec<_> = self.open_pools().filter(|(id, _)| can_take(id)).collect();
        if candidates.len() > 1 && self.namespace().is_some() {
            candidates.retain(|(_, pool)| pool.models.is_empty());
        }
        if let [(id, _)] = candidates.as_slice() { Some(id) } else { None }
    }

    /// Every name that a client can ask for, with the id of its pool.
    pub fn models(&self) -> BTreeMap<&str, &str> {
        self.by_model.shown().filter_map(|(model, index)| Some((model, self.at(index)?.0))).collect()
    }

    fn at(&self, index: usize) -> Option<(&str, &Pool)> {
        Some((self.ids.get(index)?, self.state.pools.get(index)?))
    }
}

/// Ids, paths and addresses go into headers as they are, so they must be fit for that.
pub fn check(pool: &Pool) -> Result<(), String> {
    if pool.name.is_empty() || !pool.id().bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err("its name must be printable ASCII without spaces".to_owned());
    }
    if !pool.base_path.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err("its base path must be printable ASCII without spaces".to_owned());
    }
    let mut seen = BTreeSet::new();
    for address in pool.endpoints.iter().map(|endpoint| &endpoint.address) {
        let parsed: SocketAddr = address.parse().map_err(|_| format!("{address:?} is not ip:port"))?;
        if !seen.insert(parsed) {
            return Err(format!("{address} is listed twice"));
        }
    }
    Ok(())
}

/// A state whose pools have these names and addresses.
#[cfg(test)]
pub(crate) fn test_state(pools: &[(&str, &[&str])]) -> State {
    let endpoint =
        |address: &&str| podpick_wire::state::Endpoint { address: (*address).into(), ..Default::default() };
    let pool = |(name, addresses): &(&str, &[&str])| Pool {
        name: (*name).into(),
        endpoints: addresses.iter().map(endpoint).collect(),
        ..Default::default()
    };
    State { version: 1, hash_key: 7, pools: pools.iter().map(pool).collect(), ..State::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;

    #[portable_test]
    fn a_state_that_could_corrupt_a_header_is_rejected_with_its_cause() {
        let error = |pools| Directory::new(test_state(pools)).err().unwrap();
        assert!(error(&[("a", &["10.0.0.1:80,evil:80"])]).contains("is not ip:port"));
        assert!(error(&[("a", &["[::1]:80", "[0::1]:80"])]).contains("listed twice"));
        assert!(error(&[("a\r\nb", &[])]).contains("printable"));
        assert!(error(&[("a", &[]), ("a", &[])]).contains("listed twice"));
    }

    #[portable_test]
    fn only_podpicks_and_configured_clusters_are_pool_routes() {
        let config =
            PluginConfig::parse(br#"{"pools": {"a": {"clusters": ["mine", "route/a/*"]}}}"#).unwrap();
        assert_eq!(Route::of(&config, "route/a/0"), Some(Route::Pool("a")));
        assert_eq!(
            Route::of(&config, "outbound|54321||pool-a-ip-8934303d.svc.svc.cluster.local"),
            Some(Route::Istio("pool-a-ip-8934303d.svc"))
        );
        assert_eq!(Route::of(&config, "outbound|54321||my-ip-service.ns.svc.cluster.local"), None);
        assert_eq!(Route::of(&config, "podpick"), Some(Route::AnyPool));
        assert_eq!(Route::of(&config, "podpick/ns/b"), Some(Route::Pool("ns/b")));
        assert_eq!(Route::of(&config, "mine"), Some(Route::Pool("a")));
        assert_eq!(Route::of(&config, "podpick_controller"), None);
    }

    #[portable_test]
    fn a_model_goes_to_its_pool_and_then_to_one_that_lists_none() {
        let mut state = test_state(&[("a", &[]), ("b", &[]), ("rest", &[])]);
        state.pools[0].models = vec!["llama".into()];
        state.pools[1].models = vec!["qwen".into()];
        let directory = Directory::new(state.clone()).unwrap();
        assert_eq!(
            [Some("qwen"), Some("x"), None].map(|model| directory.serving(model).unwrap()),
            ["b", "rest", "rest"]
        );
        state.pools.pop();
        let directory = Directory::new(state).unwrap();
        assert_eq!(directory.serving(Some("x")), Err(Refusal::unknown_model("x")));
        assert_eq!(directory.serving(None), Ok("a"));
    }
}
