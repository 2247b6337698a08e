//! What operators see of a controller, and ask of it: status, metrics, readiness and the admin port. The controller
//! knows nothing of this.

pub mod client;
mod metrics;
pub mod routes;
pub mod status;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use podpick_common::grpc_health::Judge;
use podpick_common::watched::Progress;
use podpick_controller::Controller;
use podpick_standalone::handover::RestartRequest;
use podpick_standalone::supervisor::EnvoyStatus;
use podpick_standalone::xds::Acks;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use self::status::history::{self, History};
use self::status::{MissingGateway, Status, StatusCache, readiness, warnings};

/// What the controller itself does not know of. `podpick run` has all of it.
#[derive(Default)]
pub struct Surroundings {
    pub acks: Acks,
    pub envoys: watch::Sender<Vec<EnvoyStatus>>,
    /// One for each file that is followed.
    pub files: Vec<Progress>,
    pub restarts: Option<mpsc::Sender<RestartRequest>>,
    /// The Services that should have a picker behind them, each as `NAME.NAMESPACE:PORT`.
    pub picker_services: Vec<String>,
}

pub struct Admin {
    pub controller: Arc<Controller>,
    pub acks: Acks,
    /// The Envoys of `podpick run`.
    pub envoys: watch::Sender<Vec<EnvoyStatus>>,
    /// The pods of Istio's Gateways that lack the module.
    pub missing_gateways: watch::Sender<Vec<MissingGateway>>,
    /// The ids of the pools that Istio's Gateways are meant to route to with the module.
    pub gateway_pools: watch::Sender<BTreeSet<String>>,
    picker_services: Vec<String>,
    files: Vec<Progress>,
    restarts: Option<mpsc::Sender<RestartRequest>>,
    cache: StatusCache,
    history: History,
    started: Instant,
    started_at: SystemTime,
}

impl Admin {
    pub fn new(
        controller: Arc<Controller>,
        Surroundings { acks, envoys, files, restarts, picker_services }: Surroundings,
    ) -> Arc<Self> {
        let (missing_gateways, gateway_pools, cache, history) = Default::default();
        let (started, started_at) = (Instant::now(), SystemTime::now());
        Arc::new(Self {
            controller,
            acks,
            envoys,
            missing_gateways,
            gateway_pools,
            picker_services,
            files,
            restarts,
            cache,
            history,
            started,
            started_at,
        })
    }

    /// Whether each Envoy of `podpick run` listens, and has the pools.
    pub async fn envoys_can_route(&self) -> bool {
        readiness::of_envoys(&*self.status().await).is_empty()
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
                self.history.add_samples(&self.controller, &published, self.started.elapsed());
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
            "usable" => Some(readiness::of_servers(&*self.status().await)),
            "controller" => Some(readiness::of_controller(&*self.status().await)),
            _ => readiness::of_pool(&*self.status().await, service.strip_prefix("pools/").unwrap_or(service)),
        }
    }
}
