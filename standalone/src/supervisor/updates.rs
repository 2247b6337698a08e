//! Keeps the Envoys of `run` up to date as the pools and the settings change. Nothing that fails here ends `run`.

use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use podpick_common::watched::{Sources, Watched};
use podpick_controller::Controller;
use podpick_controller::diagnostics::Diagnostics;
use podpick_controller::model::PoolSpec;
use podpick_controller::publish::Published;
use podpick_render::transport::Transport;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::child::EnvoyStatus;
use super::setup::Setup;
use crate::settings::{Live, Settings};
use crate::xds::{Acks, LINGER};
use podpick_render::envoy::PoolCluster;
use podpick_render::envoy::tls::{Certificate, ListenerTls};

/// How often to look for pools that have lingered long enough.
const REVIEW: Duration = Duration::from_millis(500);
/// A filter that hears of a pool before its Envoy does fails that pool's requests. Envoy takes no update while it compiles
/// a module, so only one that is frozen is given up on.
const FROZEN_AFTER: Duration = Duration::from_secs(60);
/// Short, since the filter hears of a new pool only after Envoy has acknowledged it.
const ACK_POLL: Duration = Duration::from_millis(5);

pub fn pool_clusters(published: &Published) -> Vec<PoolCluster> {
    let cluster = |spec: &PoolSpec| PoolCluster {
        id: spec.pool.id(),
        transport: Transport::new(spec.is_h2c(), spec.tls.clone(), spec.hosts.values().cloned()),
        as_fallback: spec.as_fallback.clone(),
        has_server_keys: !spec.server_keys.is_empty(),
    };
    published.specs.iter().map(cluster).collect()
}

pub async fn follow_settings(setup: &Mutex<Setup>, live: &Live, diagnostics: &Diagnostics) -> Infallible {
    let mut changes = live.subscribe();
    loop {
        let Settings { config, certificate, .. } = changes.borrow_and_update().clone();
        let outcome = setup.lock().change(|template| {
            if template.config != config {
                tracing::info!("reloading plugin_config");
            }
            if template.certificate != certificate {
                tracing::info!("taking the new certificate");
            }
            template.config = config;
            template.certificate = certificate;
        });
        let problem = outcome.err().map(|error| format!("cannot give Envoy its new settings: {error:#}"));
        diagnostics.set_error("Envoy's settings", problem);
        let _ = changes.changed().await;
    }
}

/// Follows the file of `--config`.
pub async fn follow_config(file: Option<Watched>, live: &Live, diagnostics: &Diagnostics) -> Infallible {
    let apply = |text: &str, _: &mut Sources, settings: &mut Settings| {
        settings.config = live.flags.read_config(text)?;
        Ok(())
    };
    follow_file("config", file, live, diagnostics, apply).await
}

/// Follows the files of `--tls-cert` and `--tls-key`.
pub async fn follow_certificate(
    file: Option<Watched>,
    flags: &ListenerTls,
    live: &Live,
    diagnostics: &Diagnostics,
) -> Infallible {
    let apply = |_: &str, sources: &mut Sources, settings: &mut Settings| {
        settings.certificate =
            flags.files().map(|(chain, key)| Certificate::read(chain, key, sources)).transpose()?;
        Ok(())
    };
    follow_file("certificate", file, live, diagnostics, apply).await
}

async fn follow_file(
    name: &str,
    file: Option<Watched>,
    live: &Live,
    diagnostics: &Diagnostics,
    apply: impl Fn(&str, &mut Sources, &mut Settings) -> anyhow::Result<()>,
) -> Infallible {
    let Some(mut file) = file else { return std::future::pending().await };
    loop {
        let outcome =
            file.changed(|text, sources| live.change(|settings| apply(text, sources, settings))).await;
        let problem = outcome.err().map(|error| format!("{error:#} (the last good {name} stays in force)"));
        diagnostics.set_error(name, problem);
    }
}

/// Gives each pool a cluster and routes. The filter hears of a new pool once every Envoy has those, and Envoy keeps
/// those of an old pool until the filter has surely stopped using it.
pub struct PoolFollower<'a> {
    pub setup: &'a Mutex<Setup>,
    pub envoys: &'a watch::Sender<Vec<EnvoyStatus>>,
    pub controller: &'a Controller,
    pub acks: &'a Acks,
}

/// A pool that has gone, and is still in Envoy.
struct Lingering {
    pool: PoolCluster,
    until: Instant,
}

impl PoolFollower<'_> {
    pub async fn run(self) -> Infallible {
        let mut states = self.controller.states();
        states.mark_changed();
        let registration = self.acks.register();
        registration.update(|subscriber| {
            subscriber.node = "of podpick run".to_owned();
            subscriber.is_always_awaited = true;
        });
        let mut current = Vec::<PoolCluster>::new();
        let mut lingering = Vec::<Lingering>::new();
        loop {
            let _ = timeout(REVIEW, states.changed()).await;
            let Some(published) = self.controller.state() else { continue };
            let before = std::mem::replace(&mut current, pool_clusters(&published));
            if before != current {
                let until = Instant::now() + LINGER;
                lingering.extend(before.into_iter().map(|pool| Lingering { pool, until }));
            }
            let is_in_use = self.controller.gateways.lock().is_any_behind();
            lingering.retain(|old| {
                (is_in_use || Instant::now() < old.until) && current.iter().all(|pool| pool.id != old.pool.id)
            });
            let pools = current.iter().chain(lingering.iter().map(|old| &old.pool)).cloned().collect();

            let failure = self.configure(pools).await.err();
            let problem = failure.map(|error| format!("cannot configure Envoy for the new pools: {error:#}"));
            self.controller.diagnostics.set_error("Envoy's configuration", problem);
            registration.update(|subscriber| subscriber.revision = Some(published.revision));
        }
    }

    /// Sends the pools to the Envoys. If one is new, it waits until all can reach that.
    async fn configure(&self, pools: Vec<PoolCluster>) -> anyhow::Result<()> {
        let before = self.setup.lock().template().pools.clone();
        if before == pools {
            return Ok(());
        }
        let has_new_pool = pools.iter().any(|pool| !before.contains(pool));
        self.setup.lock().change(|template| template.pools = pools)?;
        let clusters = self.setup.lock().template().pool_clusters();
        let clusters: Vec<_> = clusters.iter().map(PoolCluster::cluster_name).collect();
        let deadline = Instant::now() + FROZEN_AFTER;
        while has_new_pool && !self.all_envoys_have(&clusters) && Instant::now() < deadline {
            sleep(ACK_POLL).await;
        }
        Ok(())
    }

    fn all_envoys_have(&self, clusters: &[String]) -> bool {
        let envoys = self.envoys.borrow();
        let mut listening = envoys.iter().filter(|envoy| envoy.listening);
        listening.all(|envoy| self.acks.has_settled(envoy.node_id(), clusters))
    }
}
