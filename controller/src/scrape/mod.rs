//! Keeps one probe running for each endpoint.

mod client;
mod connection;
mod heartbeat;
mod models;
mod observations;
mod origin;
mod pacing;
mod pages;
mod probe;
mod target;
mod tls;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use podpick_engines::Engines;
use tokio::sync::Notify;

pub use self::client::HUNG_UP;
pub use self::observations::Observations;
use self::pacing::Pacer;
pub use self::pacing::shortest_pause;
pub(crate) use self::pacing::until_most_have_answered;
pub use self::probe::Probe;
use self::target::Target;
use crate::diagnostics::Diagnostics;
use crate::model::PoolSpec;
use podpick_common::net::raise_file_limit;
use podpick_common::reach::Metrics;

/// One connection for the page and one for the heartbeat.
const FILES_PER_ENDPOINT: u64 = 2;
/// The files that are kept for gateways and the admin port.
const OTHER_FILES: u64 = 300;

pub struct Options {
    /// `None` adapts it to each pod.
    pub interval: Option<Duration>,
    pub engines: Engines,
    /// For pools that do not say.
    pub metrics: Metrics,
    /// The folder of the certificates for pods that take only a mesh's mutual TLS.
    pub mesh_certificates: Option<PathBuf>,
}

/// What all probes share.
pub struct Scraper {
    pub options: Options,
    pub(crate) models_changed: Notify,
    /// Each kind of request has a pacer of its own, so that thousands of dead endpoints hold up no other.
    pages: Pacer,
    new_endpoints: Pacer,
    dead_endpoints: Pacer,
    file_limit: u64,
}

impl Scraper {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            models_changed: Notify::new(),
            pages: Pacer::new(pacing::PAGES_PER_SECOND),
            new_endpoints: Pacer::new(pacing::NEW_ENDPOINTS_PER_SECOND),
            dead_endpoints: Pacer::new(pacing::DEAD_ENDPOINTS_PER_SECOND),
            file_limit: raise_file_limit(),
        }
    }

    /// A probe for each endpoint: one that is `running` already, or a new one. A pod that is in several pools has one.
    pub(crate) fn probes_for<'a>(
        self: &Arc<Self>,
        specs: &[PoolSpec],
        running: impl Iterator<Item = &'a Arc<Probe>>,
        diagnostics: &Diagnostics,
    ) -> Vec<Vec<Arc<Probe>>> {
        let mut known: HashMap<_, _> = running.map(|probe| (probe.target.clone(), probe.clone())).collect();
        let mut probe_for = |target| {
            let start = |target: &Target| Arc::new(Probe::start(target.clone(), self.clone()));
            known.entry(target).or_insert_with_key(start).clone()
        };
        let mut probes = Vec::<Vec<_>>::new();
        for spec in specs {
            let targets =
                spec.pool.endpoints.iter().map(|endpoint| Target::of(spec, endpoint, &self.options));
            probes.push(targets.map(&mut probe_for).collect());
        }
        let (needed, limit) = (FILES_PER_ENDPOINT * probes.iter().flatten().count() as u64, self.file_limit);
        let is_short = needed + OTHER_FILES > limit && needed > OTHER_FILES;
        let warning =
            format!("the hard limit of {limit} open files is too low to scrape every pod: raise it");
        diagnostics.set_warning("open files", is_short.then_some(warning));
        probes
    }
}
