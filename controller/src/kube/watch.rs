//! Keeps one kind of object current in the index, through restarts of the API server and expired watches.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::StreamExt;
use kube::api::ListParams;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;
use super::index::{Index, Key, Listing, MISSING_TO_BELIEVE, Store};

/// With the jitter, the pause after errors grows to 4 s. A longer one would leave pools stale after an outage.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(Duration::from_secs(2))
    .with_jitter()
    .without_max_times();
/// A watch that resumes says nothing, so after this long without an error we check that the API server answers.
const QUIET: Duration = Duration::from_secs(3);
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
    pub cluster: Arc<Cluster>,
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
    pub async fn run(self) {
        let config = watcher::Config::default().page_size(PAGE_SIZE).timeout(WATCH_SECONDS);
        let start = || watcher::watcher(self.api.clone(), config.clone()).boxed();
        let (mut events, diagnostics) = (start(), &self.cluster.controller.diagnostics);
        // A new list takes effect only when it is complete, so nothing is ever emptied on the way.
        let mut listed = BTreeMap::new();
        // `pauses` is there from an error until the watch is known to work again.
        let (mut pauses, mut missing_since) = (None, None);
        loop {
            match timeout(QUIET, events.next()).await {
                Ok(None) => return,
                Ok(Some(Err(error))) => {
                    let (code, cause) = describe(&error);
                    // The watcher lists again by itself.
                    if code == Some(EXPIRED) {
                        continue;
                    }
                    missing_since =
                        (code == Some(NOT_FOUND)).then(|| missing_since.unwrap_or_else(Instant::now));
                    self.handle_error(code, &cause, missing_since);
                    // A watch that resumed would not bring back what we have forgotten, nor say that it works.
                    if matches!(code, Some(FORBIDDEN | NOT_FOUND)) {
                        events = start();
                    }
                    sleep(pauses.get_or_insert_with(|| BACKOFF.build()).next().unwrap_or_default()).await;
                }
                // This comes before the list is even asked for, so it proves nothing.
                Ok(Some(Ok(Event::Init))) => listed.clear(),
                Ok(Some(Ok(event))) => {
                    self.handle_event(event, &mut listed);
                    (pauses, missing_since) = (None, None);
                    diagnostics.set_error(&self.name, None);
                    diagnostics.set_warning(&self.name, None);
                }
                Err(_) if (self.store)(&mut self.cluster.index.lock()).listing == Listing::Waiting => {
                    diagnostics
                        .set_error(&self.name, Some(format!("the API server is slow to list {}", self.name)));
                }
                Err(_) if pauses.is_some() && self.can_list().await => {
                    pauses = None;
                    diagnostics.set_error(&self.name, None);
                }
                Err(_) => {}
            }
        }
    }

    async fn can_list(&self) -> bool {
        matches!(timeout(QUIET, self.api.list(&ListParams::default().limit(1))).await, Ok(Ok(_)))
    }

    fn handle_event(&self, event: Event<K>, listed: &mut BTreeMap<Key, T>) {
        let key = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
        match event {
            Event::Init => {}
            Event::InitApply(object) => {
                let key = key(&object);
                listed.extend((self.convert)(object).map(|item| (key, item)));
            }
            Event::InitDone => {
                self.replace_all(Store { items: std::mem::take(listed), listing: Listing::Listed })
            }
            Event::Apply(object) => self.update(key(&object), (self.convert)(object)),
            Event::Delete(object) => self.update(key(&object), None),
        }
    }

    fn replace_all(&self, store: Store<T>) {
        *(self.store)(&mut self.cluster.index.lock()) = store;
        self.cluster.pools_changed.notify_one();
    }

    fn update(&self, key: Key, item: Option<T>) {
        let index = &mut *self.cluster.index.lock();
        let before = (self.store)(index).items.remove(&key);
        match self.selects {
            _ if before == item => {}
            None => self.cluster.pools_changed.notify_one(),
            Some(selects) if before.iter().chain(&item).any(|item| selects(index, &key, item)) => {
                self.cluster.endpoints_changed.notify_one();
            }
            Some(_) => {}
        }
        (self.store)(index).items.extend(item.map(|item| (key, item)));
    }

    fn handle_error(&self, code: Option<u16>, cause: &str, missing_since: Option<Instant>) {
        let (name, diagnostics) = (&self.name, &self.cluster.controller.diagnostics);
        let has_items = !(self.store)(&mut self.cluster.index.lock()).items.is_empty();
        let is_gone = !has_items || missing_since.is_some_and(|since| since.elapsed() >= MISSING_TO_BELIEVE);
        let warning = match (code, self.requirement) {
            (Some(NOT_FOUND), Requirement::IfInstalled | Requirement::IfAllowed) if is_gone => None,
            (Some(FORBIDDEN), Requirement::IfAllowed) if !has_items => {
                Some(format!("going on without {name}: {cause}"))
            }
            _ => {
                let kept = if has_items { " (those last seen stay in force)" } else { "" };
                return diagnostics.set_error(name, Some(format!("cannot watch {name}: {cause}{kept}")));
            }
        };
        diagnostics.set_warning(name, warning);
        diagnostics.set_error(name, None);
        self.replace_all(Store { items: BTreeMap::new(), listing: Listing::Missing });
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
