//! Makes the state that gateways get, from the source's pools and from what their pods say they serve.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use podpick_core::directory::Directory;
use podpick_wire::state::State;
use prost::Message;
use tokio::sync::watch;
use xxhash_rust::xxh3::xxh3_64;

use crate::diagnostics::Diagnostics;
use crate::model::{PoolSpec, Published};
use crate::net::leads_to;
use crate::owners::{self, Owners};
use crate::quota;
use crate::scrape::models::{self, ModelLists};
use crate::sync::SharedGateways;
use crate::text::one_line;

/// Versions have exactly 15 digits, so that they stay exact as a Prometheus gauge.
const VERSIONS: u64 = 900_000_000_000_000;
const FIRST_VERSION: u64 = 100_000_000_000_000;
/// Pools whose model lists would take a state past this go without them, so that pods cannot make it too large.
const MAX_CATALOG_BYTES: usize = 4 << 20;
/// A new controller waits at most this long for pods to say what they serve, before it settles who has each model.
const FIRST_MODEL_LISTS: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum Stage {
    Empty,
    Provisional { until: Instant },
    Settled,
}

pub struct Publisher {
    pub hash_key: u64,
    pub allows_pool_routing: bool,
    pub specs: watch::Receiver<Vec<PoolSpec>>,
    pub model_lists: watch::Receiver<ModelLists>,
    pub published: watch::Sender<Option<Arc<Published>>>,
    /// They hear of a state before any stream can send it, so that no acknowledgement comes too early.
    pub gateways: SharedGateways,
    pub diagnostics: Diagnostics,
    /// Where the Envoys that we supervise take requests.
    pub listeners: Vec<SocketAddr>,
    pub owners: Owners,
    pub stage: Stage,
}

impl Publisher {
    pub async fn run(mut self) -> anyhow::Result<()> {
        loop {
            let until = if let Stage::Provisional { until } = self.stage { Some(until) } else { None };
            let is_overdue = async {
                tokio::time::sleep_until(until?.into()).await;
                Some(())
            };
            tokio::select! {
                Some(()) = is_overdue => {
                    self.stage = Stage::Settled;
                    self.republish();
                }
                Ok(()) = self.specs.changed() => self.handle_specs(),
                Ok(()) = self.model_lists.changed() => self.republish(),
                // A sender goes only when its task has failed, and that task has the cause.
                else => std::future::pending().await,
            }
        }
    }

    /// Replaces all pools, apart from those that gateways would reject.
    fn handle_specs(&mut self) {
        let mut specs = self.specs.borrow_and_update().clone();
        let before = self.published.borrow().clone();
        for spec in &mut specs {
            self.settle_routing(spec, before.as_deref());
            self.leave_out_own_endpoints(spec);
        }
        let is_known = |id: &str| before.as_ref().is_some_and(|before| before.directory.pool(id).is_some());
        let (specs, left_out) = quota::admit(specs, is_known);
        self.diagnostics.set_error("surplus pools", left_out);
        let error = self.replace_state(specs).err();
        self.diagnostics
            .set_error("state", error.map(|cause| format!("keeping the last good state: {cause}")));
    }

    /// Drops an owner's routing if the operator forbids it, and keeps the last good one in place of a bad one.
    fn settle_routing(&self, spec: &mut PoolSpec, before: Option<&Published>) {
        if !self.allows_pool_routing {
            if !std::mem::take(&mut spec.pool.routing).is_empty() || spec.routing_error.is_some() {
                spec.warnings.push(
                    "its own routing is ignored, since the controller has --no-pool-routing".to_owned(),
                );
            }
        } else if let Some(error) = &spec.routing_error {
            spec.warnings.push(format!("{error} (the last good one stays in force)"));
            if let Some((_, pool)) = before.and_then(|before| before.directory.pool(&spec.pool.id())) {
                spec.pool.routing.clone_from(&pool.routing);
            }
        }
    }

    /// An Envoy that is its own endpoint would pass each request to itself, again and again.
    fn leave_out_own_endpoints(&self, spec: &mut PoolSpec) {
        let is_own = |address| self.listeners.iter().any(|&listener| leads_to(address, listener));
        let own = spec.pool.endpoints.extract_if(.., |endpoint| endpoint.address.parse().is_ok_and(is_own));
        spec.own_endpoints = own.map(|endpoint| endpoint.name).collect();
        for name in &spec.own_endpoints {
            spec.warnings.push(format!("the endpoint {name} is left out, since it is podpick's own address"));
        }
    }

    fn republish(&mut self) {
        let current = self.published.borrow().clone();
        if let Some(current) = current {
            // These pools have been accepted before.
            let _ = self.replace_state(current.specs.clone());
        }
    }

    fn replace_state(&mut self, specs: Vec<PoolSpec>) -> Result<(), String> {
        let mut state = state_of(&specs, self.hash_key, &self.model_lists.borrow());
        self.stage = match self.stage {
            _ if !owners::are_in_doubt(&state.pools) => Stage::Settled,
            Stage::Empty => Stage::Provisional { until: Instant::now() + FIRST_MODEL_LISTS },
            stage => stage,
        };
        let is_provisional = matches!(self.stage, Stage::Provisional { .. });
        if !is_provisional {
            self.owners.settle(&mut state.pools, &specs);
        }
        let before = self.published.borrow().clone();
        let same_state = before.as_ref().filter(|before| *before.directory.state() == state);
        if same_state.is_some_and(|before| before.specs == specs && before.is_provisional == is_provisional) {
            return Ok(());
        }
        let same_version = before.as_ref().filter(|before| before.version() == state.version);
        let published = Published {
            specs,
            revision: before.as_ref().map_or(0, |before| before.revision) + u64::from(same_state.is_none()),
            since: same_version.map_or_else(Instant::now, |before| before.since),
            is_provisional,
            directory: Directory::new(state)?,
        };
        log_changes(before.as_deref(), &published);
        self.gateways.with(|gateways| gateways.handle_state(published.directory.state()));
        self.published.send_replace(Some(Arc::new(published)));
        Ok(())
    }
}

fn state_of(specs: &[PoolSpec], hash_key: u64, lists: &ModelLists) -> State {
    let pools = specs.iter().map(|spec| spec.pool.clone()).collect();
    let mut state = State { version: 0, hash_key, pools };
    state.version = FIRST_VERSION + xxh3_64(&state.encode_to_vec()) % VERSIONS;
    let mut room = MAX_CATALOG_BYTES;
    for pool in &mut state.pools {
        let catalogs = models::catalogs(&pool.endpoints, lists);
        if let Some(left) = room.checked_sub(catalogs.iter().map(Message::encoded_len).sum()) {
            pool.catalogs = catalogs;
            room = left;
        }
    }
    state
}

fn log_changes(before: Option<&Published>, after: &Published) {
    for spec in &after.specs {
        let id = spec.pool.id();
        let old = before.and_then(|before| before.specs.get(before.directory.position(&id)?));
        if old.is_none_or(|old| old.pool != spec.pool) {
            tracing::info!("pool {id}: {} endpoints, version {}", spec.pool.endpoints.len(), after.version());
        }
        for warning in
            spec.warnings.iter().filter(|warning| old.is_none_or(|old| !old.warnings.contains(warning)))
        {
            tracing::warn!("pool {id}: {}", one_line(warning));
        }
    }
}
