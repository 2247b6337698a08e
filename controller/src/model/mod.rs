//! Pools, as sources describe them and as they are published.

mod metrics;
mod transport;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use podpick_core::directory::Directory;
use podpick_wire::names::{H2C, HTTP};
use podpick_wire::state::Pool;
use tokio::sync::watch;

pub use self::metrics::Metrics;
pub use self::transport::{Tls, Transport};

/// Where a source puts all of its pools, whenever one changes.
pub(crate) type SpecSender = watch::Sender<Vec<PoolSpec>>;

/// A pool as a source describes it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolSpec {
    /// What gateways are told.
    pub pool: Pool,
    /// What the source found odd about it.
    pub warnings: Vec<String>,
    /// Why the routing that its owner has set cannot be used.
    pub routing_error: Option<String>,
    /// The version of the Kubernetes object that the pool came from.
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
    /// It is a Service that is a pool only by its annotation, which any tenant can set.
    pub is_annotated: bool,
    /// When its Kubernetes object was created, in seconds. Otherwise 0.
    pub created: i64,
    /// The names of the endpoints that are left out because they are our own Envoys.
    pub own_endpoints: Vec<String>,
    /// The pool may not have the token of `--metrics-token-file`.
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

/// The pools that gateways are told of.
pub struct Published {
    pub specs: Vec<PoolSpec>,
    pub directory: Directory,
    /// Grows whenever gateways must be sent the state again.
    pub revision: u64,
    /// When its version first came.
    pub since: Instant,
    /// It is not yet known which tenant has each model, so the pods are scraped but gateways are not told.
    pub is_provisional: bool,
}

impl Published {
    pub fn version(&self) -> u64 {
        self.directory.state().version
    }
}

/// A reader of the published state. A slow one gets the newest, and never a backlog.
#[derive(Clone)]
pub struct States(pub(crate) watch::Receiver<Option<Arc<Published>>>);

impl States {
    /// `None` until the source has its first complete picture.
    pub fn current(&self) -> Option<Arc<Published>> {
        self.0.borrow().clone()
    }

    /// Waits for a state that this reader has not had. It never returns once the controller has stopped.
    pub async fn next(&mut self) -> Arc<Published> {
        while self.0.changed().await.is_ok() {
            if let Some(published) = self.0.borrow_and_update().clone() {
                return published;
            }
        }
        std::future::pending().await
    }

    /// A reader whose first [`Self::next`] gives the current state.
    pub fn subscribe(&self) -> Self {
        let mut receiver = self.0.clone();
        receiver.mark_changed();
        Self(receiver)
    }
}
