//! Which pool a model's name leads to, where the route leaves that to podpick.

use std::collections::BTreeMap;

use podpick_wire::state::Pool;

use crate::refusal::Refusal;

/// In place of a model's name: every name that no pool claims.
pub const UNCLAIMED: &str = "";

/// A pool's grounds for getting the requests for a name. Within a namespace, the first of these wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    /// The pool lists the name among its models, or has a rewrite for it.
    Listed,
    /// It is the pool's own name or id.
    Named,
    /// The pool's pods say that they serve it.
    Learned,
    /// They answer to it as another name of a model that the pool claims.
    Alias,
}

/// A pool that lists its models keeps its pods' own names for them private, but not their adapters.
pub fn claims_of(pool: &Pool) -> Vec<(String, Claim)> {
    if pool.is_only_fallback {
        return Vec::new();
    }
    let lists_models = !pool.models.is_empty();
    let mut claims = vec![(pool.name.clone(), Claim::Named), (pool.id(), Claim::Named)];
    let listed = pool.models.iter().chain(pool.rewrites.iter().flat_map(|rule| &rule.models));
    claims.extend(listed.map(|name| (name.clone(), Claim::Listed)));
    for catalog in &pool.catalogs {
        let models = if lists_models { &[] } else { catalog.models.as_slice() };
        claims.extend(models.iter().chain(&catalog.adapters).map(|name| (name.clone(), Claim::Learned)));
    }
    for (alias, model) in pool.catalogs.iter().flat_map(|catalog| &catalog.aliases) {
        if !lists_models || pool.models.contains(model) {
            claims.push((alias.clone(), Claim::Alias));
        }
    }
    claims.retain(|(name, _)| name != UNCLAIMED);
    claims.dedup();
    if !lists_models {
        claims.push((UNCLAIMED.to_owned(), Claim::Listed));
    }
    claims
}

#[derive(Clone)]
struct Entry {
    /// A place among the state's pools.
    pool: usize,
    claim: Claim,
    /// `GET /v1/models` has it.
    is_shown: bool,
    /// Pools of several namespaces claim it.
    is_contested: bool,
    /// The controller has said whose it is.
    is_owned: bool,
}

#[derive(Clone, Default)]
pub(crate) struct ModelTable {
    by_name: BTreeMap<String, Entry>,
    /// Nothing tells which namespace a request is meant for, so a contested name leads nowhere.
    pub refuses_contested: bool,
}

impl ModelTable {
    pub fn new(pools: &[Pool]) -> Self {
        let mut by_name = BTreeMap::new();
        let new = |pool, claim| Entry { pool, claim, is_shown: false, is_contested: false, is_owned: false };
        for (place, pool) in pools.iter().enumerate() {
            // A pool with no known model goes by its own name.
            let shows_name = pool.models.is_empty() && pool.catalogs.is_empty();
            for (name, claim) in claims_of(pool) {
                let is_shown = match claim {
                    Claim::Named => shows_name && name == pool.name,
                    Claim::Alias => false,
                    Claim::Listed | Claim::Learned => name != UNCLAIMED,
                };
                let entry = by_name.entry(name).or_insert(new(place, claim));
                entry.is_shown |= is_shown;
                entry.is_contested |=
                    pools.get(entry.pool).is_some_and(|best| best.namespace != pool.namespace);
                if claim < entry.claim {
                    entry.pool = place;
                    entry.claim = claim;
                }
            }
        }
        for (place, pool) in pools.iter().enumerate() {
            for name in &pool.owned_models {
                let remembered = Entry { is_shown: true, ..new(place, Claim::Learned) };
                let entry = by_name.entry(name.clone()).or_insert(remembered);
                entry.pool = place;
                entry.is_owned = true;
            }
        }
        Self { by_name, refuses_contested: false }
    }

    /// The place of the pool that gets the requests for `model`.
    pub fn find(&self, model: &str) -> Result<usize, Refusal> {
        match self.entry_of(model).or_else(|| self.by_name.get(UNCLAIMED)) {
            Some(entry) if entry.is_contested && self.refuses_contested => {
                Err(Refusal::AmbiguousModel(model.to_owned()))
            }
            Some(entry) if entry.is_owned || !entry.is_contested => Ok(entry.pool),
            _ => Err(Refusal::unknown_model(model)),
        }
    }

    pub fn is_claimed(&self, model: &str) -> bool {
        self.entry_of(model).is_some()
    }

    /// SGLang names an adapter as `base:adapter`.
    fn entry_of(&self, model: &str) -> Option<&Entry> {
        self.by_name.get(model).or_else(|| self.by_name.get(model.rsplit_once(':')?.0))
    }

    /// The names that a client can ask for, each with the place of its pool.
    pub fn shown(&self) -> impl Iterator<Item = (&str, usize)> {
        let shown = self.by_name.iter().filter(|(_, entry)| entry.is_shown);
        shown.map(|(name, entry)| (name.as_str(), entry.pool))
    }
}
