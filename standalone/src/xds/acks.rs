//! What Envoys have acknowledged over xDS. The filter is told of a pool only once Envoy can reach it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// Gateways wait this long for an Envoy, which may be frozen, and then get the state all the same.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// Envoy keeps a pool that has gone while any gateway is behind, and for up to this long after that.
pub const LINGER: Duration = Duration::from_secs(5);

/// One stream of resources to one Envoy.
#[derive(Clone, Default)]
pub struct Subscriber {
    pub node: String,
    pub clusters: Vec<String>,
    /// The revision of the last state that Envoy has taken in full.
    pub revision: Option<u64>,
    /// When it was sent what it has not acknowledged.
    pub owes_since: Option<Instant>,
    /// What it has refused of the last thing that it was sent, and why.
    pub rejection: Option<String>,
    /// It bounds its own delay, so [`LONGEST_WAIT`] does not apply to it.
    pub is_always_awaited: bool,
}

#[derive(Clone, Default)]
pub struct Acks {
    subscribers: watch::Sender<BTreeMap<u64, Subscriber>>,
    last_id: Arc<AtomicU64>,
}

/// A subscriber's place, which goes when this is dropped.
pub struct Registration {
    subscribers: watch::Sender<BTreeMap<u64, Subscriber>>,
    id: u64,
}

impl Acks {
    pub fn register(&self) -> Registration {
        Registration {
            subscribers: self.subscribers.clone(),
            id: self.last_id.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// Waits until [`Self::have_reached`], or for [`LONGEST_WAIT`].
    pub async fn until_reached(self, revision: u64) {
        let (mut changes, deadline) = (self.subscribers.subscribe(), Instant::now() + LONGEST_WAIT);
        let holds_it_up = |one: &Subscriber| one.is_always_awaited && one.revision < Some(revision);
        while self.subscribers.borrow().values().any(holds_it_up) && changes.changed().await.is_ok() {}
        while !self.have_reached(revision) && timeout_at(deadline, changes.changed()).await.is_ok() {}
    }

    /// Whether every Envoy that is worth waiting for has this revision.
    fn have_reached(&self, revision: u64) -> bool {
        self.subscribers.borrow().values().all(|subscriber| {
            subscriber.revision >= Some(revision)
                || subscriber.rejection.is_some()
                || subscriber.owes_since.is_some_and(|since| since.elapsed() >= LONGEST_WAIT)
        })
    }

    /// The Envoys that lack this revision, in words.
    pub fn behind(&self, revision: u64) -> BTreeSet<String> {
        let subscribers = self.subscribers.borrow();
        let behind = subscribers.values().filter(|subscriber| subscriber.revision < Some(revision));
        behind.map(Subscriber::describe).collect()
    }

    pub fn rejections(&self) -> BTreeSet<String> {
        let subscribers = self.subscribers.borrow();
        subscribers
            .values()
            .filter(|subscriber| subscriber.rejection.is_some())
            .map(Subscriber::describe)
            .collect()
    }

    /// The clusters whose endpoints some Envoy gets from us.
    pub fn clusters(&self) -> BTreeSet<String> {
        self.subscribers.borrow().values().flat_map(|subscriber| subscriber.clusters.clone()).collect()
    }

    /// Whether this Envoy has taken its clusters, its routes, and endpoints for each of `clusters`. One that has rejected
    /// something never will.
    pub fn has_settled(&self, node: &str, clusters: &[String]) -> bool {
        let subscribers = self.subscribers.borrow();
        let own = || subscribers.values().filter(|one| one.node == node);
        let asked: BTreeSet<_> = own().flat_map(|one| &one.clusters).collect();
        let has_all =
            own().all(|one| one.revision.is_some()) && clusters.iter().all(|name| asked.contains(name));
        has_all || own().any(|one| one.rejection.is_some())
    }
}

impl Subscriber {
    fn describe(&self) -> String {
        let Self { node, rejection, .. } = self;
        match rejection {
            Some(cause) => format!("the Envoy {node} rejected {cause}"),
            None => format!("the Envoy {node} has not acknowledged an xDS update"),
        }
    }
}

impl Registration {
    pub fn update(&self, change: impl FnOnce(&mut Subscriber)) {
        self.subscribers.send_modify(|subscribers| change(subscribers.entry(self.id).or_default()));
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.subscribers.send_modify(|subscribers| drop(subscribers.remove(&self.id)));
    }
}
