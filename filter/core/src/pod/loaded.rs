//! The models that one pod has in memory, where it loads them on demand.

use podpick_wire::state::LoadedModels;

/// About the time that it takes to read a mid-sized model from disk.
pub const LOAD_MODEL_SECONDS: f64 = 10.0;

/// Models are named by the hash of their name.
#[derive(Default)]
pub struct Loaded {
    /// `None` for a pod that always has its models in memory.
    scraped: Option<LoadedModels>,
    /// The model that we last made it load, until its list shows that.
    coming: Option<u64>,
}

impl Loaded {
    pub fn is_on_demand(&self) -> bool {
        self.scraped.is_some()
    }

    pub fn lacks(&self, model: u64) -> bool {
        self.scraped.as_ref().is_some_and(|loaded| !loaded.names.contains(&model))
            && self.coming != Some(model)
    }

    /// The pod has been sent a request for `model`. Returns whether it must load that first.
    pub fn handle_request(&mut self, model: u64) -> bool {
        let must_load = self.lacks(model);
        if must_load {
            self.coming = Some(model);
        }
        must_load
    }

    /// The request that was to load a model has ended without a token.
    pub fn handle_failure(&mut self) {
        self.coming = None;
    }

    pub fn set(&mut self, scraped: Option<&LoadedModels>) {
        if self.scraped.as_ref() != scraped {
            self.scraped = scraped.cloned();
            self.coming.take_if(|model| scraped.is_none_or(|loaded| loaded.names.contains(model)));
        }
    }
}
