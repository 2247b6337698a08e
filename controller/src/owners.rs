//! Keeps each model with the namespace that had it first, so that no tenant can take another's prompts by claiming it.

use std::collections::BTreeMap;

use podpick_core::claims::{Claim, UNCLAIMED, claims_of};
use podpick_wire::state::Pool;

use crate::model::PoolSpec;

/// The oldest pools' names go into the state first. A contested name that does not fit leads to no pool.
const MAX_OWNED_BYTES: usize = 1 << 20;

/// A claim, and the place of its pool. Within a namespace, the least wins.
type Claimant = (Claim, usize);

/// The pool that has each name, by its namespace and name.
#[derive(Default)]
pub struct Owners(BTreeMap<String, Owner>);

struct Owner {
    namespace: String,
    pool: String,
    claim: Claim,
}

impl Owners {
    /// Settles who has each name. Where gateways could not tell that from the claims, it goes into `owned_models`.
    /// `pools` are those of `specs`, with their catalogs.
    pub fn settle(&mut self, pools: &mut [Pool], specs: &[PoolSpec]) {
        let mut claims = BTreeMap::<String, Vec<Claimant>>::new();
        for (place, pool) in pools.iter().enumerate() {
            for (name, claim) in claims_of(pool) {
                claims.entry(name).or_default().push((claim, place));
            }
        }
        let places: BTreeMap<_, _> =
            pools.iter().map(|pool| (&pool.namespace, &pool.name)).zip(0..).collect();
        let before = std::mem::take(&mut self.0);
        for name in before.keys() {
            claims.entry(name.clone()).or_default();
        }
        let mut owned = Vec::new();
        for (name, claimants) in claims {
            let owner = before.get(&name);
            let kept = owner.and_then(|owner| best_in(&owner.namespace, &claimants, pools));
            // A pool whose pods are all away has not stopped serving what they listed.
            let remembered = owner
                .filter(|owner| matches!(owner.claim, Claim::Learned | Claim::Alias))
                .and_then(|owner| places.get(&(&owner.namespace, &owner.pool)))
                .filter(|&&place| pools[place].catalogs.is_empty())
                .map(|&place| (Claim::Learned, place));
            let first = || first_owner(&name, &claimants, pools, specs);
            let Some((claim, place)) = kept.or(remembered).or_else(first) else { continue };
            let Pool { namespace, name: pool, .. } = &pools[place];
            if claimants.is_empty()
                || claimants.iter().any(|&(_, other)| pools[other].namespace != *namespace)
            {
                owned.push((specs[place].created, place, name.clone()));
            }
            self.0.insert(name, Owner { namespace: namespace.clone(), pool: pool.clone(), claim });
        }
        owned.sort();
        let mut room = MAX_OWNED_BYTES;
        for (_, place, name) in owned {
            let Some(left) = room.checked_sub(name.len()) else { continue };
            room = left;
            pools[place].owned_models.push(name);
        }
    }
}

/// Whether some pool has yet to say what it serves, while another namespace could claim that.
pub fn are_in_doubt(pools: &[Pool]) -> bool {
    pools.windows(2).any(|pair| pair[0].namespace != pair[1].namespace)
        && pools.iter().any(|pool| !pool.endpoints.is_empty() && pool.catalogs.is_empty())
}

fn best_in(namespace: &str, claimants: &[Claimant], pools: &[Pool]) -> Option<Claimant> {
    claimants.iter().copied().filter(|&(_, place)| pools[place].namespace == namespace).min()
}

/// For a name that nobody had: the oldest pool that claims it, unless that pool's own pods belie the claim.
fn first_owner(name: &str, claimants: &[Claimant], pools: &[Pool], specs: &[PoolSpec]) -> Option<Claimant> {
    let &(_, first) = claimants.first()?;
    if claimants.iter().all(|&(_, place)| pools[place].namespace == pools[first].namespace) {
        return claimants.iter().copied().min();
    }
    // An unclaimed name may be that of any tenant's pool whose pods are away.
    if name == UNCLAIMED {
        return None;
    }
    let rank = |&&(claim, place): &&Claimant| {
        let Pool { catalogs, rewrites, .. } = &pools[place];
        let is_served = catalogs.iter().flat_map(|catalog| &catalog.models).any(|served| served == name);
        let is_rewritten = rewrites.iter().flat_map(|rule| &rule.models).any(|alias| alias == name);
        let is_belied = claim == Claim::Listed && !catalogs.is_empty() && !is_served && !is_rewritten;
        // Creation times are in whole seconds, so pools that were applied together are equally old.
        (is_belied, specs[place].created, !is_served)
    };
    let &(_, best) = claimants.iter().min_by_key(rank)?;
    best_in(&pools[best].namespace, claimants, pools)
}

#[cfg(test)]
mod tests {
    use podpick_core::directory::Directory;
    use podpick_wire::state::{Catalog, Rewrite, State};

    use super::*;

    /// A pool that was made at `created`, and whose pods list `served`, unless that is empty.
    fn pool(id: &str, created: i64, listed: &[&str], served: &[&str]) -> PoolSpec {
        let (namespace, name) = id.split_once('/').unwrap();
        let texts = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        let catalog = Catalog { models: texts(served), ..Catalog::default() };
        let pool = Pool {
            name: name.into(),
            namespace: namespace.into(),
            models: texts(listed),
            catalogs: if served.is_empty() { Vec::new() } else { vec![catalog] },
            ..Pool::default()
        };
        PoolSpec { pool, created, ..PoolSpec::default() }
    }

    /// The pool that a gateway would send `model` to.
    fn route(owners: &mut Owners, specs: &[&PoolSpec], model: &str) -> Option<String> {
        let specs: Vec<_> = specs.iter().map(|&spec| spec.clone()).collect();
        let mut pools: Vec<_> = specs.iter().map(|spec| spec.pool.clone()).collect();
        owners.settle(&mut pools, &specs);
        let directory = Directory::new(State { pools, ..State::default() }).unwrap();
        directory.serving(Some(model)).ok().map(Into::into)
    }

    /// Each way in which a pool made at `created` can claim `llama`. In the last, its pods say that they serve it.
    fn rivals(created: i64) -> [PoolSpec; 5] {
        let mut by_rewrite = pool("a/rival", created, &[], &["tiny"]);
        by_rewrite.pool.rewrites.push(Rewrite { models: vec!["llama".into()], targets: Vec::new() });
        [
            pool("a/rival", created, &["llama"], &["tiny"]),
            pool("z/rival", created, &["llama"], &[]),
            pool("z/llama", created, &[], &[]),
            by_rewrite,
            pool("a/rival", created, &["llama"], &["llama"]),
        ]
    }

    #[test]
    fn a_model_stays_with_its_pool_whoever_claims_it_later_and_even_while_its_pods_are_away() {
        let (serving, away) = (pool("m/big", 5, &[], &["llama"]), pool("m/big", 5, &[], &[]));
        for rival in rivals(1) {
            let owners = &mut Owners::default();
            for specs in [&[&serving][..], &[&rival, &serving], &[&rival, &away], &[&serving, &rival]] {
                assert_eq!(route(owners, specs, "llama").unwrap(), "m/big", "{rival:?}");
            }
            let moved_on = pool("m/big", 5, &[], &["qwen"]);
            assert_eq!(route(owners, &[&rival, &moved_on], "llama"), Some(rival.pool.id()));
        }
    }

    #[test]
    fn a_new_controller_gives_a_model_to_the_oldest_pool_that_serves_it() {
        let serving = pool("m/big", 5, &[], &["llama"]);
        for rival in rivals(9).iter().chain(&rivals(5)[..4]).chain(&rivals(1)[..1]) {
            assert_eq!(route(&mut Owners::default(), &[rival, &serving], "llama").unwrap(), "m/big");
        }
    }

    #[test]
    fn a_new_controller_lets_no_later_pool_take_a_model_from_one_whose_pods_cannot_list_it() {
        let later = pool("m/later", 5, &[], &["llama"]);
        for first in &rivals(1)[1..4] {
            assert_eq!(route(&mut Owners::default(), &[&later, first], "llama"), Some(first.pool.id()));
        }
    }

    #[test]
    fn within_a_namespace_a_pool_that_lists_a_model_still_wins() {
        let (old, new) = (pool("m/old", 1, &[], &["llama"]), pool("m/new", 2, &["llama"], &[]));
        let owners = &mut Owners::default();
        assert_eq!(route(owners, &[&old], "llama").unwrap(), "m/old");
        assert_eq!(route(owners, &[&old, &new], "llama").unwrap(), "m/new");
    }

    #[test]
    fn unclaimed_names_stay_with_the_pool_that_had_them_and_go_to_no_tenant_on_a_guess() {
        let (first, rival) = (pool("m/big", 5, &[], &[]), pool("a/rival", 1, &[], &[]));
        assert_eq!(route(&mut Owners::default(), &[&rival, &first], "llama"), None);
        let owners = &mut Owners::default();
        for specs in [&[&first][..], &[&rival, &first]] {
            assert_eq!(route(owners, specs, "llama").unwrap(), "m/big");
        }
    }
}
