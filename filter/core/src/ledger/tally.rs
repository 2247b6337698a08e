//! The counters of a pool, its models, its teams and its classes of requests.

use podpick_wire::counters::Counters;
use podpick_wire::report::Class;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::flows::{Flows, OTHERS, model_label};
use super::named::Named;
use super::series::Series;
use crate::catalog::Catalogs;
use crate::client::Client;
use crate::event::Pick;
use crate::request::prompt::mix;

/// These bound the number of metrics. Some servers accept any model's name, and clients make up tenants.
const MAX_MODELS: usize = 100;
const MAX_CLASSES: usize = 32;

#[derive(Default)]
pub struct Tally {
    pub of_pool: Series,
    pub models: Named<String, MAX_MODELS>,
    pub classes: Named<Class, MAX_CLASSES>,
    /// Only the operator names teams, so these need no limit.
    pub teams: FxHashMap<String, Series>,
    /// The generations that are still open on pods which have left the pool.
    pub departed: Flows,
    seed: u64,
}

impl Tally {
    pub fn new(seed: u64) -> Self {
        Self {
            of_pool: Series::new(seed),
            models: Named::new(seed),
            classes: Named::new(seed),
            seed,
            ..Self::default()
        }
    }

    /// Those of the pool as a whole.
    pub fn counters(&mut self) -> &mut Counters {
        self.of_pool.counters()
    }

    pub fn of_team(&mut self, pick: &Pick) -> Option<&mut Series> {
        pick.has_team.then(|| self.team(&pick.tenant_name))
    }

    pub fn team(&mut self, name: &str) -> &mut Series {
        let id = mix(self.seed, xxh3_64(name.as_bytes()));
        self.teams.entry(name.to_owned()).or_insert_with(|| Series::new(id))
    }

    /// Gives a model counters of its own. Call it only once a pod has accepted `client`'s request for that model.
    pub fn register(&mut self, name: &str, client: Client, catalogs: &Catalogs) -> Option<&mut Series> {
        if name.is_empty() || self.models.has(name) {
            return self.models.get(name);
        }
        Some(
            self.models.add(name.to_owned(), (!catalogs.lists(name)).then_some(client), || OTHERS.to_owned()),
        )
    }

    pub fn of_class(&mut self, pick: &Pick, catalogs: &Catalogs) -> Option<&mut Counters> {
        let class = Class {
            model: model_label(&pick.model).to_owned(),
            tenant: pick.tenant_name.clone(),
            priority: pick.priority,
        };
        if self.classes.has(&class) {
            return self.classes.get(&class).map(Series::counters);
        }
        let is_listed = catalogs.lists(&pick.model);
        let is_made_up = !is_listed || !(pick.tenant_name.is_empty() || pick.has_team);
        let shared = || Class {
            model: if is_listed { pick.model.clone() } else { OTHERS.to_owned() },
            tenant: OTHERS.to_owned(),
            priority: pick.priority,
        };
        Some(self.classes.add(class, is_made_up.then_some(pick.client), shared).counters())
    }

    /// What metrics call a model.
    pub fn label<'a>(&self, name: &'a str, catalogs: &Catalogs) -> &'a str {
        if self.models.has(name) || catalogs.lists(name) { name } else { OTHERS }
    }
}
