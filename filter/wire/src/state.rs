//! Pool state, and its limits. `proto/podpick/v1/state.proto` describes the messages.

pub use crate::proto::{
    Absence, Catalog, ClientKey, ClientKeys, Endpoint, Kind, Load, LoadedModels, Loads, Lora, ModelCard,
    Pool, PoolLoads, RankLoad, Rewrite, Scrape, State, Target,
};

/// A gateway rejects a state with more pools than this.
pub const MAX_POOLS: usize = 1024;
/// A gateway rejects a state with more endpoints than this, over all its pools.
pub const MAX_ENDPOINTS: usize = 1 << 15;
/// An endpoint with more data-parallel ranks than this is taken for one engine.
pub const MAX_RANKS: usize = 256;

impl State {
    /// Whether any of it comes from objects of this kind.
    pub fn has(&self, kind: Kind) -> bool {
        self.pools.iter().any(|pool| match kind {
            Kind::InferencePools => !pool.namespace.is_empty() && !pool.istio_service.is_empty(),
            Kind::Services => !pool.namespace.is_empty() && pool.istio_service.is_empty(),
            Kind::Objectives => !pool.objectives.is_empty(),
            Kind::Rewrites => !pool.rewrites.is_empty(),
        })
    }
}

impl Pool {
    pub fn app_protocol(&self) -> &str {
        if self.app_protocol.is_empty() { crate::names::HTTP } else { &self.app_protocol }
    }

    /// Whether its requests are to have `connection: close`. That header is an error in HTTP/2, to which a mesh may
    /// change the connections of a pool from Kubernetes.
    pub fn closes_connections(&self) -> bool {
        self.has_closing_servers && self.namespace.is_empty() && self.app_protocol() == crate::names::HTTP
    }

    /// Unique among pools: `name`, or `namespace/name` in Kubernetes.
    pub fn id(&self) -> String {
        if self.namespace.is_empty() {
            self.name.clone()
        } else {
            format!("{}/{}", self.namespace, self.name)
        }
    }
}
