//! What operators see of a controller, and ask of it: status, metrics, readiness and the admin port. The controller
//! knows nothing of this.

pub mod client;
mod metrics;
pub mod routes;
pub mod status;

use std::collections::BTreeSet;
use std::sync::Arc;

use podpick_common::grpc_health::Judge;
use podpick_controller::Controller;
use podpick_standalone::supervisor::EnvoyStatus;
use podpick_standalone::xds::Acks;
use tokio::sync::watch;
use tokio::time::Instant;

use self::status::history::{self, History};
use self::status::{MissingGateway, Status, StatusCache, readiness, warnings};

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

    /// Keeps what must be there even if nobody asks for the status: the history, and warnings in the log.
    async fn keep_records(&self) -> anyhow::Result<()> {
        let mut warned = BTreeSet::new();
        loop {
            if let Some(published) = self.controller.state() {
                self.history.add_samples(&self.controller, &published);
                warnings::log_new(&published, &mut warned);
            }
            tokio::time::sleep(history::PERIOD).await;
        }
    }
}

impl Judge for Admin {
    async fn reasons(&self, service: &str) -> Option<Vec<String>> {
        match service {
            "liveness" => Some(Vec::new()),
            "" | "readiness" => Some(readiness::of_everything(&*self.status().await)),
            "controller" => Some(readiness::of_controller(&*self.status().await)),
            _ => readiness::of_pool(&*self.status().await, service.strip_prefix("pools/").unwrap_or(service)),
        }
    }
}
