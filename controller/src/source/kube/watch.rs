//! Keeps one kind of object current in the index, through restarts of the API server and expired watches.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;
use super::index::{Index, Key, Store};
use crate::hub::lock;

const RETRY: Duration = Duration::from_millis(500);
/// For a kind that is not installed, or that we may not read and can do without.
const RETRY_ABSENT: Duration = Duration::from_secs(2);
/// A watch that resumes says nothing, so this long without an error has to mean that it works.
const QUIET: Duration = Duration::from_secs(3);
/// An API server that is starting can answer 404 or 403 for a while. That must not empty any pool.
const ABSENCE_TO_FORGET: Duration = Duration::from_secs(30);
/// Whole pods are large, and only one page of them is ever in memory.
const PAGE_SIZE: u32 = 100;

/// When it is an error that a kind cannot be read.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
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
    pub need: Need,
    /// `None` for an object that cannot matter.
    pub convert: fn(K) -> Option<T>,
    pub store: fn(&mut Index) -> &mut Store<T>,
    /// For endpoints: whether some pool has this one. Other kinds define pools.
    pub selects: Option<fn(&Index, &Key, &T) -> bool>,
}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static, T: PartialEq> Watch<K, T> {
    pub async fn run(self, cluster: Arc<Cluster>) {
        let config = watcher::Config::default().page_size(PAGE_SIZE);
        let mut events = watcher::watcher(self.api.clone(), config).boxed();
        // A new list takes effect only when it is complete, so nothing is ever emptied on the way.
        let mut listed = BTreeMap::new();
        let mut absent_since = None;
        loop {
            match timeout(QUIET, events.next()).await {
                Ok(None) => return,
                Ok(Some(Err(error))) => sleep(self.handle_error(&cluster, &error, &mut absent_since)).await,
                // This comes before the list is even asked for, so it proves nothing.
                Ok(Some(Ok(Event::Init))) => listed.clear(),
                Ok(Some(Ok(event))) => {
                    self.handle_event(&cluster, event, &mut listed);
                    absent_since = None;
                    cluster.hub.set_problem(&self.name, None);
                    cluster.hub.set_warning(&self.name, None);
                }
                Err(_) if (self.store)(&mut lock(&cluster.index)).synced => {
                    cluster.hub.set_problem(&self.name, None)
                }
                Err(_) => cluster
                    .hub
                    .set_problem(&self.name, Some(format!("the API server is slow to list {}", self.name))),
            }
        }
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
        error: &watcher::Error,
        absent_since: &mut Option<Instant>,
    ) -> Duration {
        let (code, cause) = describe(error);
        let name = &self.name;
        match (code, self.need) {
            // The watch has expired, and the watcher lists again by itself.
            (Some(410), _) => return Duration::from_millis(10),
            (Some(404), Need::IfInstalled | Need::IfAllowed) => cluster.hub.set_problem(name, None),
            (Some(403), Need::IfAllowed) => {
                cluster.hub.set_problem(name, None);
                cluster.hub.set_warning(name, Some(format!("going on without {name}: {cause}")));
            }
            _ => {
                cluster.hub.set_problem(name, Some(format!("cannot watch {name}: {cause}")));
                return if code == Some(403) { RETRY_ABSENT } else { RETRY };
            }
        }
        let never_listed = !(self.store)(&mut lock(&cluster.index)).synced;
        if never_listed || absent_since.get_or_insert_with(Instant::now).elapsed() >= ABSENCE_TO_FORGET {
            self.replace_all(cluster, BTreeMap::new());
            *absent_since = None;
        }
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
