//! What the parts of the controller share. Sources write pools, the scraper writes loads, and the servers
//! read both. Whole values go over watch channels, so a slow reader gets the newest and never a backlog.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use podpick_core::directory::Directory;
use podpick_wire::names::{H2C, HTTP};
use podpick_wire::state::{Loads, Pool, State};
use prost::Message;
use tokio::sync::watch;
use xxhash_rust::xxh3::xxh3_64;

use crate::acks::Acks;
use crate::gateways::Gateways;
use crate::quota;
use crate::relay::Relay;
use crate::scrape::Readings;
use crate::scrape::models::{self, ModelLists};
use crate::scrape::settings::Metrics;
use crate::transport::{Tls, Transport};

/// Versions have at most 15 digits, so that they stay exact as a Prometheus gauge.
const VERSIONS: u64 = 900_000_000_000_000;
const FIRST_VERSION: u64 = 100_000_000_000_000;
/// Pools whose model lists would take a state past this go without them, so that pods cannot make it too large.
const MAX_CATALOG_BYTES: usize = 4 << 20;

/// A pool as a source describes it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolSpec {
    /// What gateways are told.
    pub pool: Pool,
    /// What the source found odd about it.
    pub warnings: Vec<String>,
    /// Of the Kubernetes object that it came from.
    pub resource_version: Option<String>,
    /// The ports that its pods' containers declare, to help when they do not answer.
    pub declared_ports: BTreeSet<u16>,
    /// Where its pods' metrics are, as far as that differs from the flags.
    pub metrics: Metrics,
    /// For endpoints that have a metrics port of their own, by address.
    pub metrics_ports: BTreeMap<String, u16>,
    /// `None` if its pods are reached without TLS.
    pub tls: Option<Tls>,
    /// The host of each endpoint as the user wrote it, by address, for certificates to be checked against.
    pub hosts: BTreeMap<String, String>,
    /// For a Service that is a pool only by its annotation, which any tenant can set: when it was created.
    pub annotated_since: Option<i64>,
    /// It may not have the token of `--metrics-token-file`.
    pub is_denied_token: bool,
}

impl PoolSpec {
    pub fn app_protocol(&self) -> &str {
        if self.pool.app_protocol.is_empty() { HTTP } else { &self.pool.app_protocol }
    }

    pub fn is_h2c(&self) -> bool {
        self.app_protocol() == H2C
    }

    pub fn transport(&self) -> Transport {
        Transport::new(self.is_h2c(), self.tls.clone(), self.hosts.values().cloned())
    }
}

/// What this replica knows of the Lease.
#[derive(Clone, PartialEq)]
pub enum Role {
    /// It holds the Lease, or there is none.
    Leader,
    /// It held the Lease, and has not been able to renew it.
    Unconfirmed,
    /// With the leader's admin address, if that is known.
    Standby(Option<String>),
}

pub struct Published {
    pub specs: Vec<PoolSpec>,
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

pub struct Hub {
    hash_key: u64,
    /// `None` until the source has its first complete picture.
    published: watch::Sender<Option<Arc<Published>>>,
    pub loads: watch::Sender<Arc<Loads>>,
    pub relay: Relay,
    /// Whether gateways are served.
    leading: watch::Sender<bool>,
    role: Mutex<Role>,
    pub acks: Acks,
    readings: Mutex<Readings>,
    /// Held while a state is made, so that the source and the scraper do not undo each other's changes.
    model_lists: Mutex<ModelLists>,
    gateways: Mutex<Gateways>,
    pub started: Instant,
    /// What is wrong right now, by the part that found it.
    problems: Mutex<BTreeMap<String, String>>,
    /// The same for what is only odd.
    warnings: Mutex<BTreeMap<String, String>>,
}

impl Hub {
    pub fn new(hash_key: &str) -> Arc<Self> {
        Arc::new(Self {
            hash_key: xxh3_64(hash_key.as_bytes()),
            published: watch::Sender::new(None),
            loads: watch::Sender::default(),
            relay: Relay::default(),
            leading: watch::Sender::new(true),
            readings: Mutex::default(),
            model_lists: Mutex::default(),
            gateways: Mutex::default(),
            role: Mutex::new(Role::Leader),
            acks: Acks::default(),
            started: Instant::now(),
            problems: Mutex::default(),
            warnings: Mutex::default(),
        })
    }

    pub fn published(&self) -> Option<Arc<Published>> {
        self.published.borrow().clone()
    }

    /// The current value counts as changed.
    pub fn subscribe(&self) -> watch::Receiver<Option<Arc<Published>>> {
        let mut receiver = self.published.subscribe();
        receiver.mark_changed();
        receiver
    }

    pub fn role(&self) -> Role {
        lock(&self.role).clone()
    }

    pub fn set_role(&self, role: Role) {
        if role == Role::Leader && self.role() != role {
            tracing::info!("this replica leads");
        }
        if role != Role::Unconfirmed {
            self.set_leading(role == Role::Leader);
        }
        *lock(&self.role) = role;
    }

    pub fn set_leading(&self, leading: bool) {
        self.leading.send_replace(leading);
    }

    pub fn until_leading(&self, wanted: bool) -> impl Future<Output = ()> + use<> {
        let mut leading = self.leading.subscribe();
        async move { drop(leading.wait_for(|&leading| leading == wanted).await) }
    }

    /// Replaces all pools, apart from those that gateways would reject.
    pub fn publish(&self, specs: Vec<PoolSpec>) {
        let before = self.published();
        let is_known = |id: &str| before.as_ref().is_some_and(|before| before.directory.pool(id).is_some());
        let (specs, left_out) = quota::admit(specs, is_known);
        self.set_problem("surplus pools", left_out);
        let lists = lock(&self.model_lists);
        let problem = self.replace_state(specs, &lists).err();
        self.set_problem("state", problem.map(|cause| format!("keeping the last good state: {cause}")));
    }

    /// Replaces what pods have said that they serve.
    pub fn set_model_lists(&self, new: ModelLists) {
        let mut lists = lock(&self.model_lists);
        *lists = new;
        if let Some(published) = self.published() {
            // These pools have been accepted before.
            let _ = self.replace_state(published.specs.clone(), &lists);
        }
    }

    fn replace_state(&self, specs: Vec<PoolSpec>, lists: &ModelLists) -> Result<(), String> {
        let pools = specs.iter().map(|spec| spec.pool.clone()).collect();
        let mut state = State { version: 0, hash_key: self.hash_key, pools };
        state.version = FIRST_VERSION + xxh3_64(&state.encode_to_vec()) % VERSIONS;
        let mut room = MAX_CATALOG_BYTES;
        for pool in &mut state.pools {
            let catalogs = models::catalogs(&pool.endpoints, lists);
            if let Some(left) = room.checked_sub(catalogs.iter().map(Message::encoded_len).sum()) {
                pool.catalogs = catalogs;
                room = left;
            }
        }

        let before = self.published();
        let same_state = before.as_ref().filter(|before| *before.directory.state() == state);
        if same_state.is_some_and(|before| before.specs == specs) {
            return Ok(());
        }
        let same_version = before.as_ref().filter(|before| before.version() == state.version);
        let published = Published {
            specs,
            revision: before.as_ref().map_or(0, |before| before.revision) + u64::from(same_state.is_none()),
            since: same_version.map_or_else(Instant::now, |before| before.since),
            directory: Directory::new(state)?,
        };
        log_changes(before.as_deref(), &published);
        self.gateways().handle_state(published.directory.state());
        self.published.send_replace(Some(Arc::new(published)));
        Ok(())
    }

    /// Records, and logs once, what is wrong with a part. `None` says that nothing is.
    pub fn set_problem(&self, part: &str, problem: Option<String>) {
        let mut problems = lock(&self.problems);
        match problem {
            Some(problem) if problems.get(part) != Some(&problem) => {
                tracing::error!("{}", one_line(&problem));
                problems.insert(part.to_owned(), problem);
            }
            None if problems.remove(part).is_some() => tracing::info!("{part}: in order again"),
            _ => {}
        }
    }

    /// Like [`Self::set_problem`], for what needs no action as such.
    pub fn set_warning(&self, part: &str, warning: Option<String>) {
        let mut warnings = lock(&self.warnings);
        let before = warnings.remove(part);
        if let Some(warning) = warning {
            if before.as_ref() != Some(&warning) {
                tracing::warn!("{}", one_line(&warning));
            }
            warnings.insert(part.to_owned(), warning);
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        lock(&self.warnings).values().cloned().collect()
    }

    pub fn problems(&self) -> Vec<String> {
        let problems: Vec<_> = lock(&self.problems).values().cloned().collect();
        problems.into_iter().chain(self.acks.rejections()).collect()
    }

    pub fn gateways(&self) -> MutexGuard<'_, Gateways> {
        lock(&self.gateways)
    }

    pub fn readings(&self) -> MutexGuard<'_, Readings> {
        lock(&self.readings)
    }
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

/// Keeps text from files, pods and gateways from starting a log line or steering a terminal.
pub fn one_line(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// No update under these locks leaves its data half changed, so a panic elsewhere is no reason to stop.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
