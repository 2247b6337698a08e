//! Keeps one kind of object current in the index, through restarts of the API server and expired watches.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::api::ListParams;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;
use super::index::{Index, Key, Store};
use crate::lock::lock;

/// The pause after an error. It does not grow, so that pools are current soon after the API server is back.
const RETRY: Duration = Duration::from_millis(500);
/// The pause for a kind that is not installed, or that we may not read and can do without.
const RETRY_ABSENT: Duration = Duration::from_secs(2);
/// A watch that resumes says nothing, so after this long without an error we check that the API server answers.
const QUIET: Duration = Duration::from_secs(3);
/// An API server that is starting can answer 404 for a while. That must not empty any pool.
const MISSING_TO_FORGET: Duration = Duration::from_secs(30);
/// The API server ends each watch after this long, and we resume it.
const WATCH_SECONDS: u32 = 15;
/// So a connection that is silent for longer is dead, although no reset has said so.
pub const READ_TIMEOUT: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 3);
/// Whole pods are large, and only one page of them is ever in memory.
const PAGE_SIZE: u32 = 100;

const FORBIDDEN: u16 = 403;
const NOT_FOUND: u16 = 404;
const EXPIRED: u16 = 410;

/// When it is an error that a kind cannot be read.
#[derive(Clone, Copy, PartialEq)]
pub enum Requirement {
    Always,
    /// Its CRD may come later, or never.
    IfInstalled,
    /// The same, and RBAC may keep it from us too.
    IfAllowed,
}

pub struct Watch<K, T> {
    pub api: Api<K>,
    /// The kind as RBAC names it.
    pub name: String,
    pub requirement: Requirement,
    /// `None` for an object that cannot matter.
    pub convert: fn(K) -> Option<T>,
    pub store: fn(&mut Index) -> &mut Store<T>,
    /// For endpoints: whether some pool has this one. Other kinds define pools.
    pub selects: Option<fn(&Index, &Key, &T) -> bool>,
}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static, T: PartialEq> Watch<K, T> {
    pub async fn run(self, cluster: Arc<Cluster>) {
        let start = || {
            let config = watcher::Config::default().page_size(PAGE_SIZE).timeout(WATCH_SECONDS);
            watcher::watcher(self.api.clone(), config).boxed()
        };
        let mut events = start();
        // A new list takes effect only when it is complete, so nothing is ever emptied on the way.
        let mut listed = BTreeMap::new();
        let (mut missing_since, mut is_in_doubt) = (None, false);
        loop {
            match timeout(QUIET, events.next()).await {
                Ok(None) => return,
                Ok(Some(Err(error))) => {
                    let (code, cause) = describe(&error);
                    let pause = self.handle_error(&cluster, code, &cause, &mut missing_since);
                    // A watch that resumed would not bring back what we have forgotten, nor say that it works.
                    if matches!(code, Some(FORBIDDEN | NOT_FOUND)) {
                        events = start();
                    }
                    is_in_doubt = true;
                    sleep(pause).await;
                }
                // This comes before the list is even asked for, so it proves nothing.
                Ok(Some(Ok(Event::Init))) => listed.clear(),
                Ok(Some(Ok(event))) => {
                    self.handle_event(&cluster, event, &mut listed);
                    (missing_since, is_in_doubt) = (None, false);
                    cluster.diagnostics.set_error(&self.name, None);
                    cluster.diagnostics.set_warning(&self.name, None);
                }
                Err(_) if !(self.store)(&mut lock(&cluster.index)).synced => {
                    let problem = format!("the API server is slow to list {}", self.name);
                    cluster.diagnostics.set_error(&self.name, Some(problem));
                }
                Err(_) if is_in_doubt && self.can_list().await => {
                    is_in_doubt = false;
                    cluster.diagnostics.set_error(&self.name, None);
                }
                Err(_) => {}
            }
        }
    }

    async fn can_list(&self) -> bool {
        matches!(timeout(QUIET, self.api.list(&ListParams::default().limit(1))).await, Ok(Ok(_)))
    }

    fn handle_event(&self, cluster: &Cluster, event: Event<K>, listed: &mut BTreeMap<Key, T>) {
        let key = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
        match event {
            Event::Init => {}
            Event::InitApply(object) => {
                let key = key(&object);
                listed.extend((self.convert)(object).map(|item| (key, item)));
            }
            Event::InitDone => self.replace_all(cluster, std::mem::take(listed)),
            Event::Apply(object) => self.update(cluster, key(&object), (self.convert)(object)),
            Event::Delete(object) => self.update(cluster, key(&object), None),
        }
    }

    fn replace_all(&self, cluster: &Cluster, items: BTreeMap<Key, T>) {
        *(self.store)(&mut lock(&cluster.index)) = Store { items, synced: true };
        cluster.pools_changed.notify_one();
    }

    fn update(&self, cluster: &Cluster, key: Key, item: Option<T>) {
        let index = &mut *lock(&cluster.index);
        let before = (self.store)(index).items.remove(&key);
        match self.selects {
            _ if before == item => {}
            None => cluster.pools_changed.notify_one(),
            Some(selects) if before.iter().chain(&item).any(|item| selects(index, &key, item)) => {
                cluster.endpoints_changed.notify_one();
            }
            Some(_) => {}
        }
        (self.store)(index).items.extend(item.map(|item| (key, item)));
    }

    /// Returns how long to wait before trying again.
    fn handle_error(
        &self,
        cluster: &Cluster,
        code: Option<u16>,
        cause: &str,
        missing_since: &mut Option<Instant>,
    ) -> Duration {
        let name = &self.name;
        let has_items = !(self.store)(&mut lock(&cluster.index)).items.is_empty();
        if code != Some(NOT_FOUND) {
            *missing_since = None;
        }
        let is_missing_for_long = code == Some(NOT_FOUND)
            && missing_since.get_or_insert_with(Instant::now).elapsed() >= MISSING_TO_FORGET;
        match (code, self.requirement) {
            // The watcher lists again by itself.
            (Some(EXPIRED), _) => return Duration::ZERO,
            (Some(NOT_FOUND), Requirement::IfInstalled | Requirement::IfAllowed)
                if !has_items || is_missing_for_long =>
            {
                cluster.diagnostics.set_warning(name, None);
            }
            (Some(FORBIDDEN), Requirement::IfAllowed) if !has_items => {
                cluster.diagnostics.set_warning(name, Some(format!("going on without {name}: {cause}")));
            }
            _ => {
                let kept = if has_items { " (those last seen stay in force)" } else { "" };
                cluster.diagnostics.set_error(name, Some(format!("cannot watch {name}: {cause}{kept}")));
                return if matches!(code, Some(FORBIDDEN | NOT_FOUND)) { RETRY_ABSENT } else { RETRY };
            }
        }
        cluster.diagnostics.set_error(name, None);
        self.replace_all(cluster, BTreeMap::new());
        RETRY_ABSENT
    }
}

/// The API server's status code if it gave one, and the innermost cause.
fn describe(error: &watcher::Error) -> (Option<u16>, String) {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        WatchError(status)
        | InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status)) => (Some(status.code), status.message.clone()),
        _ => {
            let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
            (None, causes.last().map(ToString::to_string).unwrap_or_default())
        }
    }
}
