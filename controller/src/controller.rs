//! Starts the controller's parts, and runs them until a signal comes or one of them fails.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;

use crate::access::{self, Access};
use crate::admin::{self, Admin, Children};
use crate::hub::{Hub, Role};
use crate::lease::Candidate;
use crate::net::{DEFAULT_ADMIN, DEFAULT_GRPC, bind, listen_address};
use crate::{grpc, scrape, source};

#[derive(clap::Args)]
pub struct Args {
    /// Where Envoys connect for pool state and xDS
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_GRPC, value_parser = listen_address)]
    pub grpc: SocketAddr,
    /// With several replicas: the Kubernetes Lease that says which one gateways talk to
    #[arg(long, value_name = "[NS/]NAME")]
    lease: Option<String>,
    #[command(flatten)]
    common: CommonArgs,
}

/// What `run` and `controller` share.
#[derive(clap::Args)]
pub struct CommonArgs {
    #[command(flatten)]
    source: source::Args,
    /// Where to serve /status, /readyz, /metrics and the other admin routes
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADMIN, value_parser = listen_address)]
    admin: SocketAddr,
    /// Seeds the hashes of prompts, which does not make them secret. Give all controllers of a pool the same one
    #[arg(
        long,
        value_name = "TEXT",
        env = "PODPICK_HASH_KEY",
        default_value = "podpick",
        hide_env_values = true
    )]
    hash_key: String,
    #[command(flatten)]
    scrape: scrape::Args,
    #[command(flatten)]
    access: access::Args,
}

pub struct Controller {
    pub hub: Arc<Hub>,
    pub access: Arc<Access>,
    pub grpc: SocketAddr,
    tasks: JoinSet<anyhow::Result<()>>,
    interrupt: Signal,
    terminate: Signal,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let candidate = match &args.lease {
        Some(lease) => Some(Candidate::new(source::kube::client().await?, lease)),
        None => None,
    };
    let mut controller = Controller::start(
        args.common,
        args.grpc,
        Children::default(),
        axum::Router::new(),
        candidate.clone(),
    )
    .await?;
    tracing::info!("state and xDS for Envoys on {}", controller.grpc);
    let outcome = controller.wait().await;
    controller.tasks.shutdown().await;
    if let Some(candidate) = candidate {
        candidate.resign().await;
    }
    outcome
}

impl Controller {
    /// `more_routes` are served on the port that Envoys connect to.
    pub async fn start(
        args: CommonArgs,
        grpc: SocketAddr,
        children: Children,
        more_routes: axum::Router,
        candidate: Option<Candidate>,
    ) -> anyhow::Result<Self> {
        let access = Arc::new(Access::new(args.access, [(grpc, "--grpc"), (args.admin, "--admin")])?);
        let hub = Hub::new(&args.hash_key);
        let mut tasks = JoinSet::new();
        let (interrupt, terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let admin = bind(args.admin, "--admin").await?;
        let grpc = bind(grpc, "--grpc").await?;
        let grpc_address = grpc.local_addr()?;
        tasks.spawn(source::open(args.source, args.scrape.has_token(), hub.clone()).await?);
        tasks.spawn(scrape::open(args.scrape, hub.clone())?);
        if let Some(candidate) = candidate {
            hub.set_role(Role::Standby(None));
            tasks.spawn(candidate.run(hub.clone(), admin.local_addr()?));
        }
        let state = Admin { hub: hub.clone(), access: access.clone(), children };
        tasks.spawn(grpc::serve(grpc, state.clone(), more_routes));
        tracing::info!("admin on http://{}", admin.local_addr()?);
        tasks.spawn(admin::serve(admin, state));
        Ok(Self { hub, access, grpc: grpc_address, tasks, interrupt, terminate })
    }

    /// Returns `Ok` on each signal to stop. The controller goes on working until it is dropped.
    pub async fn wait(&mut self) -> anyhow::Result<()> {
        tokio::select! {
            ended = self.tasks.join_next() => ended.context("nothing is running")??,
            _ = self.interrupt.recv() => Ok(()),
            _ = self.terminate.recv() => Ok(()),
        }
    }
}
