//! Which of a pool's endpoints serve a model, by what they say of themselves.

use podpick_wire::state::Pool;
use rustc_hash::FxHashSet;

/// Names one of a pool's [`Catalogs`].
pub type CatalogId = usize;

struct Catalog {
    models: FxHashSet<String>,
    adapters: FxHashSet<String>,
}

/// The different model lists of a pool's endpoints. Usually all endpoints have the same one.
#[derive(Default)]
pub struct Catalogs {
    catalogs: Vec<Catalog>,
    /// In the order of the pool's endpoints. `None` for one whose list is not known.
    by_endpoint: Vec<Option<CatalogId>>,
}

/// The catalogs that have one model. If none has it, the pods are left to judge: some take any name.
#[derive(Default)]
pub struct Servers(Option<Vec<bool>>);

impl Catalog {
    fn lists(&self, name: &str) -> bool {
        self.models.contains(name) || self.adapters.contains(name)
    }
}

impl Servers {
    /// An endpoint whose list is not known may serve anything.
    pub fn include(&self, catalog: Option<CatalogId>) -> bool {
        match (&self.0, catalog) {
            (Some(has_model), Some(id)) => has_model.get(id) == Some(&true),
            _ => true,
        }
    }
}

impl Catalogs {
    pub fn of(pool: &Pool) -> Self {
        let mut by_endpoint = vec![None; pool.endpoints.len()];
        let mut catalogs = Vec::new();
        for catalog in &pool.catalogs {
            for &place in &catalog.endpoints {
                if let Some(id) = by_endpoint.get_mut(place as usize) {
                    *id = Some(catalogs.len());
                }
            }
            catalogs.push(Catalog {
                models: catalog.models.iter().chain(catalog.aliases.keys()).cloned().collect(),
                adapters: catalog.adapters.iter().cloned().collect(),
            });
        }
        Self { catalogs, by_endpoint }
    }

    /// The catalog of the endpoint at this place in the pool.
    pub fn of_endpoint(&self, place: usize) -> Option<CatalogId> {
        *self.by_endpoint.get(place)?
    }

    /// Whether no one endpoint can speak for the pool.
    pub fn differ(&self) -> bool {
        self.catalogs.len() > 1
    }

    pub fn is_base_model(&self, catalog: CatalogId, model: &str) -> bool {
        self.catalogs.get(catalog).is_some_and(|catalog| catalog.models.contains(model))
    }

    pub fn adapter_count(&self, catalog: Option<CatalogId>) -> usize {
        catalog.and_then(|id| self.catalogs.get(id)).map_or(0, |catalog| catalog.adapters.len())
    }

    /// Whether some endpoint lists this model or adapter.
    pub fn lists(&self, model: &str) -> bool {
        self.catalogs.iter().any(|catalog| catalog.lists(model))
    }

    pub fn servers(&self, model: &str) -> Servers {
        if !self.differ() {
            return Servers(None);
        }
        // SGLang names an adapter as `base:adapter`.
        let (base, adapter) = model.rsplit_once(':').unzip();
        let listing = |name: &str| Vec::from_iter(self.catalogs.iter().map(|catalog| catalog.lists(name)));
        let names = [Some(model), adapter, base].into_iter().flatten();
        Servers(names.map(listing).find(|has_model| has_model.contains(&true)))
    }
}
