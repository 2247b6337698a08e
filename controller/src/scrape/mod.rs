//! Keeps one probe running for each endpoint, and publishes what they have read.

mod client;
pub mod engines;
mod grid;
mod heartbeat;
mod lora;
pub(crate) mod models;
mod observations;
mod pacing;
pub mod page;
mod pages;
mod probe;
mod readings;
mod series;
mod target;
mod tls;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use podpick_wire::state::{Loads, PoolLoads};
use podpick_wire::stream::KEEPALIVE_MS;
use tokio::sync::watch;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use self::engines::Engines;
use self::heartbeat::News;
use self::models::ModelLists;
pub(crate) use self::observations::Reading;
use self::pacing::Schedule;
use self::probe::Probe;
pub(crate) use self::readings::Readings;
use self::target::Target;
use crate::diagnostics::Diagnostics;
use crate::document;
use crate::model::{Metrics, Published, States};
use crate::net::raise_file_limit;
use crate::text::one_line;

/// One connection for the page and one for the heartbeat.
const FILES_PER_ENDPOINT: u64 = 2;
/// The files that are kept for gateways and the admin port.
const OTHER_FILES: u64 = 300;
/// Each change to what pods serve sends the whole state again, so changes are gathered for this long.
const GATHER_MODELS: Duration = Duration::from_millis(200);
/// This many new pods are asked at once. The first requests to any more are spread over an interval.
const MOST_ASKED_AT_ONCE: usize = 32;
/// How often schedules and warnings are brought up to date. That looks at every probe.
const REVIEW_EVERY: Duration = Duration::from_millis(500);

pub struct Options {
    /// `None` adapts it to each pod.
    pub interval: Option<Duration>,
    /// A file with the metric names of further kinds of model server.
    pub engines: Option<PathBuf>,
    /// For pools that do not say.
    pub metrics: Metrics,
    /// The folder of the certificates for pods that take only a mesh's mutual TLS.
    pub mesh_certificates: Option<PathBuf>,
}

/// What the scraper publishes.
pub(crate) struct Outputs {
    pub loads: watch::Receiver<Arc<Loads>>,
    pub model_lists: watch::Receiver<ModelLists>,
    pub readings: watch::Receiver<Readings>,
}

pub(crate) struct Scraper {
    options: Options,
    engines: Arc<Engines>,
    file_limit: u64,
    states: States,
    diagnostics: Diagnostics,
    loads: watch::Sender<Arc<Loads>>,
    model_lists: watch::Sender<ModelLists>,
    readings: watch::Sender<Readings>,
    /// The version of the state that `probes` is for.
    version: u64,
    /// In the order of that state's pools and endpoints.
    probes: Vec<Vec<Arc<Probe>>>,
    news: Arc<News>,
    /// The pools whose warning has been logged.
    warned: HashSet<String>,
    loads_sent_at: Instant,
    /// The number of probes that the latest state has started.
    started: usize,
}

impl Scraper {
    /// Fails if the options name a file that is unusable.
    pub fn new(
        options: Options,
        states: States,
        diagnostics: Diagnostics,
    ) -> anyhow::Result<(Self, Outputs)> {
        let own_engines = match &options.engines {
            Some(path) => {
                engines::parse(&document::read(path)?).with_context(|| path.display().to_string())?
            }
            None => Vec::new(),
        };
        for file in options.metrics.ca_file.iter().chain(&options.metrics.token_file) {
            document::read(file)?;
        }
        let scraper = Self {
            options,
            engines: Arc::new(Engines::new(own_engines)),
            file_limit: raise_file_limit(),
            states,
            diagnostics,
            loads: watch::Sender::default(),
            model_lists: watch::Sender::default(),
            readings: watch::Sender::default(),
            version: 0,
            probes: Vec::new(),
            news: Arc::default(),
            warned: HashSet::new(),
            loads_sent_at: Instant::now(),
            started: 0,
        };
        let outputs = Outputs {
            loads: scraper.loads.subscribe(),
            model_lists: scraper.model_lists.subscribe(),
            readings: scraper.readings.subscribe(),
        };
        Ok((scraper, outputs))
    }

    pub async fn run(mut self) -> anyhow::Result<()> {
        let mut ticks = grid::publish_ticks();
        let mut reviews = tokio::time::interval(REVIEW_EVERY);
        let mut next_models = Instant::now();
        loop {
            let has_new_models = async {
                tokio::time::sleep_until(next_models).await;
                self.news.models_changed.notified().await;
            };
            tokio::select! {
                () = has_new_models => {
                    self.model_lists.send_replace(self.readings.borrow().model_lists());
                    next_models = Instant::now() + GATHER_MODELS;
                }
                () = self.news.first_asked.notified(), if self.started <= MOST_ASKED_AT_ONCE => {}
                _ = ticks.tick() => {}
                _ = reviews.tick() => {
                    self.log_new_warnings();
                    self.reschedule();
                }
                published = self.states.next() => self.reconcile(&published),
            }
            self.publish_loads();
        }
    }

    /// Loads go out when they have changed, and otherwise as the stream's keepalive.
    fn publish_loads(&mut self) {
        let now = Instant::now();
        let of_pool = |probes: &Vec<Arc<Probe>>| PoolLoads {
            endpoints: probes.iter().map(|probe| probe.publish(now)).collect(),
        };
        let loads = Loads { version: self.version, pools: self.probes.iter().map(of_pool).collect() };
        if **self.loads.borrow() != loads || now - self.loads_sent_at >= Duration::from_millis(KEEPALIVE_MS) {
            self.loads.send_replace(Arc::new(loads));
            self.loads_sent_at = now;
        }
    }

    fn log_new_warnings(&mut self) {
        let Some(published) = self.states.current() else { return };
        let before = std::mem::take(&mut self.warned);
        for spec in &published.specs {
            if let Some(warning) = self.readings.borrow().pool_warning(spec) {
                let id = spec.pool.id();
                if !before.contains(&id) {
                    tracing::warn!("pool {id}: {}", one_line(&warning));
                }
                self.warned.insert(id);
            }
        }
    }

    /// Starts and stops probes to match the endpoints.
    fn reconcile(&mut self, published: &Published) {
        let count: usize = published.specs.iter().map(|spec| spec.pool.endpoints.len()).sum();
        let spread = Schedule::new(self.options.interval, count, 0);
        // A pod that is in several pools is scraped once.
        let mut running: HashMap<Target, Arc<Probe>> =
            self.probes.drain(..).flatten().map(|probe| (probe.target.clone(), probe)).collect();
        let mut by_address = HashMap::new();
        self.started = 0;
        for spec in &published.specs {
            let mut probes = Vec::new();
            for endpoint in &spec.pool.endpoints {
                let target = Target::of(spec, endpoint, &self.options);
                let probe = running.entry(target.clone()).or_insert_with(|| {
                    self.started += 1;
                    let first = if self.started <= MOST_ASKED_AT_ONCE {
                        Instant::now()
                    } else {
                        grid::first(spread.floor, xxh3_64(endpoint.address.as_bytes()))
                    };
                    Arc::new(Probe::start(target, self.engines.clone(), spread, first, self.news.clone()))
                });
                by_address.insert((spec.pool.id(), endpoint.address.clone()), probe.clone());
                probes.push(probe.clone());
            }
            self.probes.push(probes);
        }
        self.version = published.version();
        self.readings.send_modify(|readings| readings.probes = Arc::new(by_address));
        self.reschedule();
    }

    /// Spaces the requests to each endpoint by how many there are, and says if that is too many.
    fn reschedule(&self) {
        let probes = || self.probes.iter().flatten();
        let present = probes().filter(|probe| probe.is_present()).count();
        let schedule = Schedule::new(self.options.interval, present, probes().count() - present);
        for probe in probes() {
            probe.set_schedule(schedule);
        }
        let interval = schedule.shortest_pause();
        self.readings.send_modify(|readings| readings.interval = interval);

        let is_stretched = self.options.interval.is_some_and(|asked| interval > asked);
        let stretched = format!("with this many endpoints, each is scraped every {interval:?}");
        self.diagnostics.set_warning("scraping", is_stretched.then_some(stretched));
        let (needed, limit) = (FILES_PER_ENDPOINT * present as u64, self.file_limit);
        let is_short = needed + OTHER_FILES > limit && needed > OTHER_FILES;
        let error = format!("the hard limit of {limit} open files is too low to scrape every pod: raise it");
        self.diagnostics.set_error("open files", is_short.then_some(error));
    }
}
