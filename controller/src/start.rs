//! Starts the controller's tasks, and gives each the channels that it uses.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use tokio::sync::watch;
use tokio::task::JoinSet;
use xxhash_rust::xxh3::xxh3_64;

use crate::access::{self, Access};
use crate::admin::{self, explain, send, standby, versions};
use crate::diagnostics::Diagnostics;
use crate::leader::{Candidate, Leadership};
use crate::model::States;
use crate::net::bind;
use crate::owners::Owners;
use crate::publish::{Publisher, Stage};
use crate::status::{self, EnvoyStatus, MissingGateway, StatusCache};
use crate::sync::{SharedGateways, SyncService};
use crate::xds::{Acks, Eds};
use crate::{grpc, scrape, source};

pub struct Options {
    pub source: source::Options,
    pub scrape: scrape::Options,
    pub access: access::Options,
    /// Where gateways connect.
    pub grpc: SocketAddr,
    pub admin: SocketAddr,
    /// Seeds the hashes of prompts.
    pub hash_key: String,
    /// Whether a pool's owner may set its routing on the pool.
    pub allows_pool_routing: bool,
    /// With several replicas: the Lease that elects one, as `[NAMESPACE/]NAME`.
    pub lease: Option<String>,
    /// The admin port serves this, for gateways to fetch.
    pub wasm_module: &'static [u8],
    /// The Envoys that the caller supervises, for status and readiness.
    pub envoys: watch::Receiver<Vec<EnvoyStatus>>,
    /// The gateway pods that the caller finds wanting, for status.
    pub missing_gateways: watch::Receiver<Vec<MissingGateway>>,
    /// Further routes for the port that gateways connect to.
    pub more_routes: axum::Router,
}

/// A running controller. Dropping it stops its tasks.
pub struct Controller {
    /// The address that gateways connect to, with its real port.
    pub grpc: SocketAddr,
    /// What gateways must present.
    pub token: Option<String>,
    pub states: States,
    pub status: StatusCache,
    pub acks: Acks,
    pub diagnostics: Diagnostics,
    candidate: Option<Candidate>,
    tasks: JoinSet<anyhow::Result<()>>,
}

impl Controller {
    pub async fn start(options: Options) -> anyhow::Result<Self> {
        let listeners = [(options.grpc, "--grpc"), (options.admin, "--admin")];
        let access = Arc::new(Access::new(options.access, listeners)?);
        let admin_listener = bind(options.admin, "--admin").await?;
        let grpc_listener = bind(options.grpc, "--grpc").await?;
        let (admin_address, grpc_address) = (admin_listener.local_addr()?, grpc_listener.local_addr()?);

        let (spec_sender, specs) = watch::channel(Vec::new());
        let (published, states) = watch::channel(None);
        let states = States(states);
        let (diagnostics, gateways, acks) =
            (Diagnostics::default(), SharedGateways::default(), Acks::default());
        let leadership = Leadership::default();
        let mut tasks = JoinSet::new();

        tasks.spawn(source::open(options.source, spec_sender, diagnostics.clone()).await?);
        let (scraper, scraped) =
            scrape::Scraper::new(options.scrape, states.subscribe(), diagnostics.clone())?;
        tasks.spawn(scraper.run());
        let publisher = Publisher {
            hash_key: xxh3_64(options.hash_key.as_bytes()),
            allows_pool_routing: options.allows_pool_routing,
            specs,
            model_lists: scraped.model_lists,
            published,
            gateways: gateways.clone(),
            diagnostics: diagnostics.clone(),
            listeners: options.envoys.borrow().iter().map(|envoy| envoy.listen).collect(),
            owners: Owners::default(),
            stage: Stage::Empty,
        };
        tasks.spawn(publisher.run());

        let mut candidate = None;
        if let Some(lease) = &options.lease {
            let client = source::kube::client().await?;
            let new = Candidate::new(client, lease, admin_address, leadership.clone(), diagnostics.clone());
            tasks.spawn(new.clone().run(states.subscribe()));
            candidate = Some(new);
        }

        let status = StatusCache::new(status::Inputs {
            states: states.clone(),
            readings: scraped.readings.clone(),
            gateways: gateways.clone(),
            acks: acks.clone(),
            leadership: leadership.clone(),
            diagnostics: diagnostics.clone(),
            access: access.clone(),
            envoys: options.envoys,
            missing_gateways: options.missing_gateways,
        });
        let services = grpc::Services {
            sync: SyncService::new(
                states.clone(),
                scraped.loads,
                gateways.clone(),
                acks.clone(),
                leadership.clone(),
            ),
            eds: Eds { states: states.clone(), acks: acks.clone(), leadership: leadership.clone() },
            status: status.clone(),
            more_routes: options.more_routes,
        };
        tasks.spawn(grpc::serve(grpc_listener, services, access.clone(), leadership.clone()));
        let history = status::history::History::default();
        tasks.spawn(history.clone().record(states.clone(), gateways.clone()));
        let routes = admin::Routes {
            history,
            explain: explain::Explainer { states: states.clone(), gateways: gateways.clone() },
            send: send::Sender {
                states: states.clone(),
                readings: scraped.readings,
                has_token: access.token.is_some(),
            },
            versions: versions::Versions::new(states.clone(), gateways, acks.clone()),
            standby: standby::Standby {
                leadership,
                diagnostics: diagnostics.clone(),
                status: status.clone(),
            },
            status: status.clone(),
            wasm_module: options.wasm_module,
        };
        tracing::info!("admin on http://{admin_address}");
        tasks.spawn(admin::serve(admin_listener, routes, access.clone()));
        Ok(Self {
            grpc: grpc_address,
            token: access.token.clone(),
            states,
            status,
            acks,
            diagnostics,
            candidate,
            tasks,
        })
    }

    /// Returns when one of the tasks has ended, which none does while all is well.
    pub async fn until_failed(&mut self) -> anyhow::Result<()> {
        self.tasks.join_next().await.context("nothing is running")??
    }

    /// Also gives up the Lease, so that a standby takes over at once.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        if let Some(candidate) = self.candidate {
            candidate.resign().await;
        }
    }
}
