//! Keeps the Envoys of `run` up to date as the pools and plugin_config change. Nothing that fails here ends `run`.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::ensure;
use podpick_wire::config::PluginConfig;
use tokio::time::{Instant, sleep, timeout};

use super::setup::Setup;
use super::xds::{Kind, Xds};
use crate::acks::{LINGER, LONGEST_WAIT};
use crate::admin::Children;
use crate::document::{self, Watched};
use crate::hub::{Hub, Published, lock};
use crate::render::envoy::{PoolCluster, config_defaults};
use crate::render::memory::buffer_limit;

/// How often to look for pools that have lingered long enough, and for what Envoy has rejected.
const REVIEW: Duration = Duration::from_millis(500);
const ACK_POLL: Duration = Duration::from_millis(5);

pub fn read_config(text: &str, retry_taken: bool) -> anyhow::Result<PluginConfig> {
    let mut defaults = config_defaults(retry_taken);
    defaults["exposeServed"] = true.into();
    document::plugin_config(text, &defaults)
}

pub fn pool_clusters(published: &Published) -> Vec<PoolCluster> {
    published
        .specs
        .iter()
        .map(|spec| PoolCluster { id: spec.pool.id(), transport: spec.transport() })
        .collect()
}

pub async fn follow_config(setup: &Mutex<Setup>, file: Option<Watched>, hub: &Hub) -> Infallible {
    let Some(mut file) = file else { return std::future::pending().await };
    let started_with = lock(setup).template().clone();
    loop {
        let apply = |text: &str| {
            let config = read_config(text, started_with.retry_taken)?;
            ensure!(
                buffer_limit(&config) <= buffer_limit(&started_with.config),
                "raising maxBodyBytes needs a restart"
            );
            ensure!(
                config.controller == started_with.config.controller,
                "changing `controller` needs a restart"
            );
            Ok(config)
        };
        let outcome = file.changed(apply).await.and_then(|config| {
            tracing::info!("reloading plugin_config");
            lock(setup).change(|template| template.config = config)
        });
        let problem = outcome.err().map(|error| format!("{error:#} (the last good config stays in force)"));
        hub.set_problem("plugin_config", problem);
    }
}

/// Gives each pool a cluster and routes. The filter hears of a new pool once every Envoy has those, and Envoy keeps
/// those of an old pool until the filter has surely stopped using it.
pub async fn follow_pools(setup: &Mutex<Setup>, xds: &Xds, children: &Children, hub: &Hub) -> Infallible {
    let (mut changes, registration) = (hub.subscribe(), hub.acks.register());
    registration.update(|subscriber| subscriber.node = "of podpick run".to_owned());
    let (mut current, mut lingering) = (Vec::<PoolCluster>::new(), Vec::new());
    loop {
        let _ = timeout(REVIEW, changes.changed()).await;
        let Some(published) = changes.borrow_and_update().clone() else { continue };
        let before = std::mem::replace(&mut current, pool_clusters(&published));
        if before != current {
            lingering.extend(before.into_iter().map(|pool| (pool, Instant::now() + LINGER)));
        }
        lingering
            .retain(|(old, until)| Instant::now() < *until && current.iter().all(|pool| pool.id != old.id));
        let pools: Vec<_> = current.iter().chain(lingering.iter().map(|(pool, _)| pool)).cloned().collect();

        let mut problem = None;
        if lock(setup).template().pools != pools {
            let outcome = lock(setup).change(|template| template.pools = pools);
            problem =
                outcome.err().map(|error| format!("cannot configure Envoy for the new pools: {error:#}"));
            let clusters = lock(setup).template().clusters();
            let reached = async {
                while !have_reached(&clusters, xds, children, hub) {
                    sleep(ACK_POLL).await;
                }
            };
            let _ = timeout(LONGEST_WAIT, reached).await;
        }
        hub.set_problem("Envoy's configuration", problem.or_else(|| xds.rejection()));
        registration.update(|subscriber| subscriber.revision = Some(published.revision));
    }
}

fn have_reached(clusters: &[PoolCluster], xds: &Xds, children: &Children, hub: &Hub) -> bool {
    lock(&children.0).iter().filter(|envoy| envoy.listening).all(|envoy| {
        let node = envoy.node.trim_end_matches('#');
        let ready = hub.acks.clusters_ready_on(node);
        xds.is_held_by(node, Kind::Routes)
            && xds.is_held_by(node, Kind::Clusters)
            && clusters.iter().all(|cluster| ready.contains(&cluster.cluster_name()))
    })
}
