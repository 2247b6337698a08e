//! The Envoys of `podpick run`: one child for each address, kept running and up to date.

mod child;
pub mod drain;
mod launcher;
mod pickers;
mod setup;
mod updates;

use std::sync::Arc;

use parking_lot::Mutex;
use podpick_controller::Controller;
use podpick_render::envoy::Bootstrap;
use podpick_render::module::Module;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::child::Child;
pub use self::child::{EnvoyStatus, wait_until_listening};
pub use self::launcher::{Launcher, exec_tethered, own_program, tethered};
pub use self::setup::READY_PATH;
use self::setup::Setup;
pub use self::updates::pool_clusters;
use self::updates::{PoolFollower, follow_certificate, follow_config, follow_settings};
use crate::settings::Live;
use crate::xds::Acks;
use crate::xds::rest::Rest;
use podpick_common::watched::Watched;

pub struct Supervisor {
    pub controller: Arc<Controller>,
    pub acks: Acks,
    pub rest: Arc<Rest>,
    pub launcher: Launcher,
    pub envoys: watch::Sender<Vec<EnvoyStatus>>,
    /// Each Envoy gets its own node, address and picker.
    pub template: Bootstrap,
    pub settings: Arc<Live>,
    pub config_file: Option<Watched>,
    pub certificate_file: Option<Watched>,
}

impl Supervisor {
    /// Runs the Envoys until one cannot start or `until` is over, and then stops them.
    pub async fn run(self, until: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        let Self {
            controller,
            acks,
            rest,
            launcher,
            envoys,
            template,
            settings,
            config_file,
            certificate_file,
        } = self;
        let (tls_flags, diagnostics) = (template.listener_tls.clone(), &controller.diagnostics);
        let (mut pickers, statuses) = (Vec::new(), envoys.borrow().clone());
        for envoy in statuses.iter().filter(|_| template.module == Module::ExtProc) {
            let link = podpick_extproc::Controller {
                address: template.controller.to_string(),
                token: controller.access.token.clone(),
            };
            pickers.push(pickers::start(envoy.node_id(), &template.config, link).await?);
        }
        let setup = Arc::new(Mutex::new(Setup::new(template, rest, pickers)));
        let (stop, stopping) = watch::channel(false);
        let mut children = JoinSet::new();
        for index in 0..statuses.len() {
            let child =
                Child { launcher: launcher.clone(), setup: setup.clone(), envoys: envoys.clone(), index };
            children.spawn(child.supervise(stopping.clone()));
        }
        let pools = PoolFollower { setup: &setup, envoys: &envoys, controller: &controller, acks: &acks };
        let outcome = tokio::select! {
            ended = until => ended,
            Some(failed) = children.join_next() => failed?,
            never = follow_settings(&setup, &settings, diagnostics) => match never {},
            never = follow_config(config_file, &settings, diagnostics) => match never {},
            never = follow_certificate(certificate_file, &tls_flags, &settings, diagnostics) => match never {},
            never = pools.run() => match never {},
        };
        stop.send_replace(true);
        children.join_all().await;
        outcome
    }
}
