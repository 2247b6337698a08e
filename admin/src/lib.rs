//! What operators see of a controller, and ask of it: status, metrics, readiness and the admin port. The controller
//! knows nothing of this.

pub mod client;
pub mod grpc_health;
mod metrics;
pub mod routes;
pub mod status;

use std::sync::Arc;

use podpick_controller::Controller;
use podpick_standalone::supervisor::EnvoyStatus;
use podpick_standalone::xds::Acks;
use tokio::sync::watch;
use tokio::time::Instant;

use self::status::history::History;
use self::status::{MissingGateway, Status, StatusCache};

pub struct Admin {
    pub controller: Arc<Controller>,
    pub acks: Acks,
    /// The Envoys of `podpick run`.
    pub envoys: watch::Sender<Vec<EnvoyStatus>>,
    /// The pods of Istio's Gateways that lack the module.
    pub missing_gateways: watch::Sender<Vec<MissingGateway>>,
    cache: StatusCache,
    history: History,
    started: Instant,
}

impl Admin {
    pub fn new(
        controller: Arc<Controller>,
        acks: Acks,
        envoys: watch::Sender<Vec<EnvoyStatus>>,
    ) -> Arc<Self> {
        let (missing_gateways, cache, history) = Default::default();
        Arc::new(Self { controller, acks, envoys, missing_gateways, cache, history, started: Instant::now() })
    }

    /// A status that is no older than this call.
    pub async fn status(&self) -> Arc<Status> {
        self.cache.get(|| status::collect(self)).await
    }
}
