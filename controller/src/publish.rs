//! Makes the state from the source's pools and from what their pods serve, and offers it to gateways with the pods' load.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use podpick_core::directory::Directory;
use podpick_engines::describe_pool;
use podpick_wire::state::{Loads, Pool, PoolLoads, State};
use podpick_wire::stream::KEEPALIVE_MS;
use prost::Message;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use xxhash_rust::xxh3::xxh3_64;

use crate::model::{PoolSpec, Specs};
use crate::owners::{self, Owners};
use crate::scrape::{self, Probe};
use crate::{Controller, quota};
use podpick_common::text::one_line;

/// Versions have exactly 15 digits, so that they stay exact as a Prometheus gauge.
const VERSIONS: u64 = 900_000_000_000_000;
const FIRST_VERSION: u64 = 100_000_000_000_000;
/// Pools whose model lists would take a state past this go without them, so that pods cannot make it too large.
const MAX_CATALOG_BYTES: usize = 4 << 20;
/// A new controller waits at most this long for pods to say what they serve, before it settles who has each model.
const FIRST_MODEL_LISTS: Duration = Duration::from_secs(2);
/// Each change to what pods serve sends the whole state again, so changes are gathered for this long.
const GATHER_MODELS: Duration = Duration::from_millis(200);
/// Gateways put a pod last until it has answered us. A state waits this long for that, so that new pods work at once.
const FIRST_ANSWER: Duration = Duration::from_millis(200);

/// One state, and what it was made from.
pub struct Published {
    pub specs: Vec<PoolSpec>,
    /// In the order of the pools and their endpoints. A probe stops when no state has it any more.
    pub probes: Vec<Vec<Arc<Probe>>>,
    pub directory: Directory,
    /// Grows whenever gateways must be sent the state again.
    pub revision: u64,
    /// When its version first came.
    pub since: Instant,
}

impl Published {
    pub fn version(&self) -> u64 {
        self.directory.state().version
    }
}

/// A state, and the load of its pods.
#[derive(Clone)]
pub(crate) struct Offer {
    pub published: Arc<Published>,
    pub loads: Arc<Loads>,
    made_at: Instant,
}

pub struct Publisher {
    pub controller: Arc<Controller>,
    /// Seeds the hashes of prompts.
    pub hash_key: String,
    /// Whether a pool's owner may set its routing on the pool.
    pub allows_pool_routing: bool,
    /// Waits, for a bounded time, until Envoys can reach the pods of the state with this revision.
    pub until_reachable: Box<dyn Fn(u64) -> BoxFuture<'static, ()> + Send + Sync>,
}

impl Publisher {
    pub async fn run(self) -> anyhow::Result<()> {
        let offer_loads = async {
            loop {
                scrape::until_most_have_answered().await;
                let offered = self.controller.offer.borrow().as_ref().map(|offer| offer.published.clone());
                match offered {
                    Some(published) => self.offer(published),
                    // Gateways would take silence for a dead controller.
                    None => self.controller.offer.send_modify(|_| {}),
                }
            }
        };
        tokio::select! {
            ended = self.follow() => ended,
            never = offer_loads => never,
        }
    }

    /// No gateway gets a state before its Envoy can reach the pods, whenever that gateway has connected. The next
    /// change waits meanwhile, so Envoy never skips a state that gateways get.
    async fn follow(&self) -> anyhow::Result<()> {
        let (controller, mut owners, mut next_models) = (&self.controller, Owners::default(), Instant::now());
        let mut source = controller.specs.subscribe();
        source.mark_changed();
        loop {
            let has_new_models = async {
                sleep_until(next_models).await;
                controller.scraper.models_changed.notified().await;
            };
            tokio::select! {
                Ok(()) = source.changed() => {}
                () = has_new_models => next_models = Instant::now() + GATHER_MODELS,
            }
            let Some(specs) = source.borrow_and_update().clone() else { continue };
            let outcome = self.publish(Specs::clone(&specs), &mut owners).await;
            *controller.handled_specs.lock() = Some(specs);
            let error = outcome.as_ref().err().map(|cause| format!("keeping the last good state: {cause}"));
            controller.diagnostics.set_error("state", error);
            let Ok(Some(published)) = outcome else { continue };
            let are_tried = async {
                while !published.probes.iter().flatten().all(|probe| probe.has_been_tried()) {
                    sleep(Duration::from_millis(2)).await;
                }
            };
            let _ =
                tokio::join!((self.until_reachable)(published.revision), timeout(FIRST_ANSWER, are_tried));
            self.offer(published);
        }
    }

    /// Replaces all pools, apart from those that gateways would reject. Returns `None` if nothing has changed.
    async fn publish(&self, specs: Specs, owners: &mut Owners) -> Result<Option<Arc<Published>>, String> {
        let (controller, before) = (&self.controller, self.controller.state());
        let Specs { mut pools, unlisted, client_keys } = specs;
        for spec in &mut pools {
            self.settle_routing(spec, before.as_deref());
        }
        let is_known = |id: &str| before.as_ref().is_some_and(|before| before.directory.pool(id).is_some());
        let (specs, left_out) = quota::admit(pools, is_known);
        controller.diagnostics.set_error("surplus pools", left_out);

        let running = before.iter().flat_map(|before| before.probes.iter().flatten());
        let probes = controller.scraper.probes_for(&specs, running, &controller.diagnostics);
        let hash_key = xxh3_64(self.hash_key.as_bytes());
        let without_pools = State { hash_key, client_keys, ..State::default() };
        let mut state = state_of(&without_pools, &specs, &probes);
        let deadline = Instant::now() + FIRST_MODEL_LISTS;
        while before.is_none()
            && owners::are_in_doubt(&state.pools)
            && timeout_at(deadline, controller.scraper.models_changed.notified()).await.is_ok()
        {
            state = state_of(&without_pools, &specs, &probes);
        }
        state.unlisted = unlisted.into_iter().map(Into::into).collect();
        owners.settle(&mut state.pools, &specs);

        let same_state = before.as_ref().filter(|before| *before.directory.state() == state);
        if same_state.is_some_and(|before| before.specs == specs) {
            return Ok(None);
        }
        // Envoy must acknowledge a server's new key, although gateways' filters never see that.
        let has_same_keys = |before: &&Arc<Published>| {
            before.specs.iter().map(|spec| &spec.server_keys).eq(specs.iter().map(|spec| &spec.server_keys))
        };
        let is_news = same_state.filter(has_same_keys).is_none();
        let same_version = before.as_ref().filter(|before| before.version() == state.version);
        let published = Arc::new(Published {
            specs,
            probes,
            revision: before.as_ref().map_or(0, |before| before.revision) + u64::from(is_news),
            since: same_version.map_or_else(Instant::now, |before| before.since),
            directory: Directory::new(state)?,
        });
        log_changes(before.as_deref(), &published);
        // They hear of it before any stream can send it, so that no acknowledgement comes too early.
        controller.gateways.lock().handle_state(published.directory.state());
        controller.published.send_replace(Some(published.clone()));
        Ok(Some(published))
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

    /// Gateways hear of it if it is news, and otherwise as their streams' keepalive.
    fn offer(&self, published: Arc<Published>) {
        let now = Instant::now();
        let of_pool = |probes: &Vec<Arc<Probe>>| PoolLoads {
            endpoints: probes.iter().map(|probe| probe.publish(now)).collect(),
        };
        let loads =
            Loads { version: published.version(), pools: published.probes.iter().map(of_pool).collect() };
        let is_known = self.controller.offer.borrow().as_ref().is_some_and(|last| {
            Arc::ptr_eq(&last.published, &published)
                && *last.loads == loads
                && now < last.made_at + Duration::from_millis(KEEPALIVE_MS)
        });
        if !is_known {
            self.controller.offer.send_replace(Some(Offer {
                published,
                loads: Arc::new(loads),
                made_at: now,
            }));
        }
    }
}

fn state_of(without_pools: &State, specs: &[PoolSpec], probes: &[Vec<Arc<Probe>>]) -> State {
    let pools = specs.iter().map(|spec| spec.pool.clone()).collect();
    let mut state = State { pools, ..without_pools.clone() };
    state.version = FIRST_VERSION + xxh3_64(&state.encode_to_vec()) % VERSIONS;
    for (pool, probes) in state.pools.iter_mut().zip(probes) {
        let lists: Vec<_> = probes.iter().map(|probe| probe.seen().models.clone()).collect();
        describe_pool(pool, &Vec::from_iter(lists.iter().map(Option::as_deref)));
    }
    limit_model_lists(&mut state.pools);
    state
}

/// Routing needs the catalogs, so the cards get only the room that those leave.
fn limit_model_lists(pools: &mut [Pool]) {
    let mut room = MAX_CATALOG_BYTES;
    for pool in pools.iter_mut() {
        match room.checked_sub(pool.catalogs.iter().map(Message::encoded_len).sum()) {
            Some(left) => room = left,
            None => pool.catalogs.clear(),
        }
    }
    for pool in pools {
        match room.checked_sub(pool.cards.iter().map(|(name, card)| name.len() + card.encoded_len()).sum()) {
            Some(left) => room = left,
            None => pool.cards.clear(),
        }
    }
}

fn log_changes(before: Option<&Published>, after: &Published) {
    let keys = &after.directory.state().client_keys;
    if before.and_then(|before| before.directory.state().client_keys.as_ref()) != keys.as_ref() {
        match keys {
            Some(listed) => tracing::info!("{} client keys are in force", listed.keys.len()),
            None => tracing::info!("clients need no key"),
        }
    }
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
