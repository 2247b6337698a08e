//! Starts a controller with its source, its xDS server and its two ports.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use futures::FutureExt;
use podpick_admin::{Admin, routes};
use podpick_common::grpc_health;
use podpick_common::net::bind;
use podpick_controller::kube::{self, Cluster};
use podpick_controller::leader::Candidate;
use podpick_controller::model::Sink;
use podpick_controller::publish::Publisher;
use podpick_controller::{Controller, stream};
use podpick_standalone::own_address;
use podpick_standalone::supervisor::EnvoyStatus;
use podpick_standalone::xds::{Acks, Endpoints};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tonic::service::Routes;

use crate::flags::{ControllerFlags, Source};

/// What `run` and `controller` do not have in common.
#[derive(Default)]
pub struct Extras {
    pub acks: Acks,
    /// With several replicas: the Lease that elects one, as `[NAMESPACE/]NAME`.
    pub lease: Option<String>,
    /// The Envoys that the caller supervises.
    pub envoys: watch::Sender<Vec<EnvoyStatus>>,
    /// Further routes for the port that gateways connect to.
    pub routes: axum::Router,
}

/// Dropping it stops its tasks.
pub struct Running {
    pub admin: Arc<Admin>,
    /// The address that gateways connect to, with its real port.
    pub grpc: SocketAddr,
    candidate: Option<Candidate>,
    tasks: JoinSet<anyhow::Result<()>>,
}

pub async fn start(flags: ControllerFlags, grpc: SocketAddr, extras: Extras) -> anyhow::Result<Running> {
    let controller = Controller::new(flags.access(grpc)?, flags.scraper()?);
    let (admin_listener, grpc_listener) = (bind(flags.admin, "--admin").await?, bind(grpc, "--grpc").await?);
    let (admin_address, grpc) = (admin_listener.local_addr()?, grpc_listener.local_addr()?);
    let admin = Admin::new(controller.clone(), extras.acks, extras.envoys);
    let mut tasks = JoinSet::new();

    let (sender, specs) = watch::channel(Default::default());
    let listeners: Vec<_> = admin.envoys.borrow().iter().map(|envoy| envoy.listen).collect();
    let sink: Sink = Box::new(move |mut specs| {
        for spec in &mut specs.pools {
            own_address::leave_out(spec, &listeners);
        }
        sender.send_replace(specs);
    });
    match flags.source()? {
        Source::Kube(options) => tasks.spawn(Cluster::new(controller.clone(), options).await?.follow(sink)),
        Source::Listed(listed) => tasks.spawn(listed.follow(controller.clone(), sink)),
    };
    let acks = admin.acks.clone();
    let publisher = Publisher {
        controller: controller.clone(),
        hash_key: flags.hash_key,
        allows_pool_routing: !flags.no_pool_routing,
        until_reachable: Box::new(move |revision| acks.clone().until_reached(revision).boxed()),
    };
    tasks.spawn(publisher.run(specs));

    let mut candidate = None;
    if let Some(lease) = &extras.lease {
        let new = Candidate::new(controller.clone(), kube::client().await?, lease, admin_address);
        tasks.spawn(candidate.insert(new).clone().run());
    }
    let more_routes = Routes::from(extras.routes)
        .add_service(Endpoints::server(controller.clone(), admin.acks.clone()))
        .add_service(grpc_health::server(admin.clone()));
    tasks.spawn(stream::serve(controller, grpc_listener, more_routes));
    tracing::info!("admin on http://{admin_address}");
    tasks.spawn(routes::serve(admin.clone(), admin_listener));
    Ok(Running { admin, grpc, candidate, tasks })
}

impl Running {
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
