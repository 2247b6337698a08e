//! Starts a controller with its source, its xDS server and its ports.

use std::sync::Arc;

use anyhow::Context;
use futures::FutureExt;
use podpick_admin::{Admin, Surroundings, routes};
use podpick_common::grpc_health;
use podpick_common::port::Port;
use podpick_controller::kube::{self, Namespaces};
use podpick_controller::leader::Candidate;
use podpick_controller::model::Sink;
use podpick_controller::publish::Publisher;
use podpick_controller::{Controller, stream};
use podpick_standalone::own_address;
use podpick_standalone::xds::Endpoints;
use podpick_standalone::xds::rest::Rest;
use tokio::task::JoinSet;
use tonic::service::Routes;

use crate::flags::{ControllerFlags, Source};

/// What `run` and `controller` each prepare in their own way.
pub struct Parts {
    pub controller: Arc<Controller>,
    pub source: Source,
    pub admin_port: Port,
    /// The ports that gateways connect to.
    pub grpc_ports: Vec<Port>,
    pub surroundings: Surroundings,
    /// With several replicas: the Lease that elects one, as `[NAMESPACE/]NAME`.
    pub lease: Option<String>,
    /// The xDS server for the Envoys of `run`.
    pub rest: Option<Arc<Rest>>,
}

/// Dropping it stops its tasks.
pub struct Running {
    pub admin: Arc<Admin>,
    candidate: Option<Candidate>,
    tasks: JoinSet<anyhow::Result<()>>,
}

pub async fn start(flags: &ControllerFlags, parts: Parts) -> anyhow::Result<Running> {
    let Parts { controller, source, admin_port, grpc_ports, mut surroundings, lease, rest } = parts;
    let mut tasks = JoinSet::new();
    let listeners: Vec<_> = surroundings.envoys.borrow().iter().map(|envoy| envoy.listen).collect();
    let receiver = controller.clone();
    let sink: Sink = Box::new(move |mut specs| {
        for spec in &mut specs.pools {
            own_address::leave_out(spec, &listeners);
        }
        receiver.set_specs(specs);
    });
    match source {
        Source::Kube(options) => {
            tasks.spawn(Namespaces::new(controller.clone(), options).await?.follow(sink))
        }
        Source::Listed(listed) => {
            surroundings.files.extend(listed.progress());
            tasks.spawn(listed.follow(controller.clone(), sink))
        }
    };
    let admin = Admin::new(controller.clone(), surroundings);
    let acks = admin.acks.clone();
    let publisher = Publisher {
        controller: controller.clone(),
        hash_key: flags.hash_key.clone(),
        allows_pool_routing: !flags.no_pool_routing,
        until_reachable: Box::new(move |revision| acks.clone().until_reached(revision).boxed()),
    };
    tasks.spawn(publisher.run());

    let mut candidate = None;
    if let Some(lease) = &lease {
        let new = Candidate::new(controller.clone(), kube::client().await?, lease, admin_port.address());
        tasks.spawn(candidate.insert(new).clone().run());
    }
    let for_own_envoys =
        rest.map(|rest| rest.routes(&controller).merge(routes::for_load_balancers(admin.clone())));
    let more_routes = Routes::from(for_own_envoys.unwrap_or_default())
        .add_service(Endpoints::server(controller.clone(), admin.acks.clone()))
        .add_service(grpc_health::server(admin.clone()));
    tasks.spawn(stream::serve(controller, grpc_ports, more_routes));
    tasks.spawn(routes::serve(admin.clone(), admin_port));
    Ok(Running { admin, candidate, tasks })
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
