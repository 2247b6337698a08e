//! Keeps one probe running for each endpoint, and publishes what they have read.

mod beat;
mod client;
pub mod engines;
mod heartbeat;
mod lora;
pub mod models;
mod pacing;
mod page;
mod pages;
mod probe;
mod reading;
mod series;
pub mod settings;
mod target;
mod tls;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use podpick_wire::state::{Loads, PoolLoads};
use podpick_wire::stream::KEEPALIVE_MS;
use tokio::sync::Notify;

use self::engines::Engines;
use self::models::ModelLists;
use self::pacing::Schedule;
use self::probe::Probe;
pub use self::reading::Reading;
use self::settings::Metrics;
use self::target::Target;
use crate::document;
use crate::hub::{Hub, PoolSpec, Published, one_line};

/// One connection for the page and one for the heartbeat.
const FILES_PER_ENDPOINT: u64 = 2;
/// For gateways and the admin port.
const OTHER_FILES: u64 = 300;
/// Each change to what pods serve sends the whole state again, so changes are gathered for this long.
const GATHER_MODELS: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Scraping")]
pub struct Args {
    /// How often to read each pod's metrics [default: from 250ms up, by its traffic and by what its page costs]
    #[arg(long, value_name = "TIME", value_parser = interval)]
    scrape_interval: Option<Duration>,
    /// Metric names of further kinds of model server, as YAML or JSON
    #[arg(long, value_name = "FILE")]
    engines: Option<PathBuf>,
    #[command(flatten)]
    metrics: Metrics,
}

impl Args {
    pub fn has_token(&self) -> bool {
        self.metrics.token_file.is_some()
    }
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
    if allowed.contains(&interval) { Ok(interval) } else { Err("it must be from 10ms to 1h".to_owned()) }
}

/// The probes of the current endpoints.
#[derive(Default)]
pub struct Readings {
    /// By pool and address.
    probes: HashMap<(String, String), Arc<Probe>>,
    /// The shortest time between two readings of a page.
    pub interval: Duration,
}

impl Readings {
    pub fn get(&self, pool: &str, address: &str) -> Reading {
        self.probes
            .get(&(pool.to_owned(), address.to_owned()))
            .map(|probe| probe.reading())
            .unwrap_or_default()
    }

    fn model_lists(&self) -> ModelLists {
        let list = |((_, address), probe): (&(_, String), &Arc<Probe>)| {
            Some((address.clone(), probe.reading().models?))
        };
        self.probes.iter().filter_map(list).collect()
    }

    /// What to tell an operator when no endpoint of a pool has metrics.
    pub fn pool_warning(&self, spec: &PoolSpec) -> Option<String> {
        let id = spec.pool.id();
        let readings = spec.pool.endpoints.iter().map(|pod| self.get(&id, &pod.address));
        let problems: Vec<_> =
            readings.map(|reading| Some((reading.problem?, reading.ever_answered))).collect::<Option<_>>()?;
        let (pod, (problem, _)) = (&spec.pool.endpoints.first()?.address, problems.first()?);
        let mut warning = format!(
            "no endpoint has metrics, so routing goes by the gateways' own counts ({pod}: {problem})"
        );
        if problems.iter().all(|(_, ever_answered)| !ever_answered) {
            warning += ". None has ever answered: do the pods listen on another port?";
            if !spec.declared_ports.is_empty() {
                warning += &format!(" Their containers declare {:?}", Vec::from_iter(&spec.declared_ports));
            }
        }
        Some(warning)
    }
}

/// Fails if the flags name a file that is unusable. Otherwise returns the task that scrapes.
pub fn open(args: Args, hub: Arc<Hub>) -> anyhow::Result<impl Future<Output = anyhow::Result<()>>> {
    let own =
        |path: &PathBuf| engines::parse(&document::read(path)?).with_context(|| path.display().to_string());
    let engines = Engines::new(args.engines.as_ref().map(own).transpose()?.unwrap_or_default());
    for file in args.metrics.ca_file.iter().chain(&args.metrics.token_file) {
        document::read(file)?;
    }
    Ok(run(args, Arc::new(engines), hub, crate::net::raise_file_limit()))
}

async fn run(args: Args, engines: Arc<Engines>, hub: Arc<Hub>, file_limit: u64) -> anyhow::Result<()> {
    let mut published = hub.subscribe();
    let mut ticks = beat::offbeats();
    let (mut reviews, mut warned) = (tokio::time::interval(Duration::from_millis(500)), HashSet::new());
    let (mut version, mut pools, mut last_sent) = (0, Vec::new(), Instant::now());
    let (models_changed, mut next_models) = (Arc::new(Notify::new()), tokio::time::Instant::now());
    loop {
        let has_new_models = async {
            tokio::time::sleep_until(next_models).await;
            models_changed.notified().await;
        };
        tokio::select! {
            () = has_new_models => {
                let lists = hub.readings().model_lists();
                hub.set_model_lists(lists);
                next_models = tokio::time::Instant::now() + GATHER_MODELS;
            }
            _ = ticks.tick() => {}
            _ = reviews.tick() => {
                warned = log_new_warnings(&hub, &warned);
                reschedule(&args, &hub, &pools);
                check_file_limit(&hub, file_limit, &pools);
            }
            changed = published.changed() => {
                changed?;
                let Some(current) = published.borrow_and_update().clone() else { continue };
                version = current.version();
                pools = reconcile(&args, &engines, &hub, &current, &models_changed);
            }
        }
        let now = tokio::time::Instant::now();
        let loads = |probes: &Vec<Arc<Probe>>| PoolLoads {
            endpoints: probes.iter().map(|probe| probe.load(now)).collect(),
        };
        let loads = Loads { version, pools: pools.iter().map(loads).collect() };
        if **hub.loads.borrow() != loads || last_sent.elapsed() >= Duration::from_millis(KEEPALIVE_MS) {
            hub.loads.send_replace(Arc::new(loads));
            last_sent = Instant::now();
        }
    }
}

/// Returns the pools that have a warning now.
fn log_new_warnings(hub: &Hub, warned: &HashSet<String>) -> HashSet<String> {
    let (published, readings) = (hub.published(), hub.readings());
    let specs = published.iter().flat_map(|published| &published.specs);
    let warnings = specs.filter_map(|spec| Some((spec.pool.id(), readings.pool_warning(spec)?)));
    let log = |(id, warning): (String, String)| {
        if !warned.contains(&id) {
            tracing::warn!("pool {id}: {}", one_line(&warning));
        }
        id
    };
    warnings.map(log).collect()
}

/// Starts and stops probes to match the endpoints, and returns them in the state's order.
fn reconcile(
    args: &Args,
    engines: &Arc<Engines>,
    hub: &Hub,
    published: &Published,
    models_changed: &Arc<Notify>,
) -> Vec<Vec<Arc<Probe>>> {
    let count: usize = published.specs.iter().map(|spec| spec.pool.endpoints.len()).sum();
    let spread = Schedule::new(args.scrape_interval, count, 0);
    let mut readings = hub.readings();
    let mut before = std::mem::take(&mut readings.probes);
    // A pod that is in several pools is scraped once.
    let mut running: HashMap<Target, Arc<Probe>> =
        before.drain().map(|(_, probe)| (probe.target.clone(), probe)).collect();
    let mut pools = Vec::new();
    for spec in &published.specs {
        let mut probes = Vec::new();
        for endpoint in &spec.pool.endpoints {
            let target = Target::of(spec, endpoint, &args.metrics);
            let probe = running.entry(target.clone()).or_insert_with(|| {
                Arc::new(Probe::start(target, engines.clone(), spread, models_changed.clone()))
            });
            readings.probes.insert((spec.pool.id(), endpoint.address.clone()), probe.clone());
            probes.push(probe.clone());
        }
        pools.push(probes);
    }
    drop(readings);
    reschedule(args, hub, &pools);
    pools
}

/// Spaces the requests to each endpoint by how many there are.
fn reschedule(args: &Args, hub: &Hub, pools: &[Vec<Arc<Probe>>]) {
    let probes = || pools.iter().flatten();
    let present = probes().filter(|probe| probe.is_present()).count();
    let schedule = Schedule::new(args.scrape_interval, present, probes().count() - present);
    for probe in probes() {
        probe.set_schedule(schedule);
    }
    let interval = schedule.shortest_pause();
    hub.readings().interval = interval;
    let stretched = format!("with this many endpoints, each is scraped every {interval:?}");
    hub.set_warning(
        "scraping",
        args.scrape_interval.is_some_and(|asked| interval > asked).then_some(stretched),
    );
}

fn check_file_limit(hub: &Hub, limit: u64, pools: &[Vec<Arc<Probe>>]) {
    let needed =
        FILES_PER_ENDPOINT * pools.iter().flatten().filter(|probe| probe.is_present()).count() as u64;
    let problem = format!("the hard limit of {limit} open files is too low to scrape every pod: raise it");
    hub.set_problem("open files", (needed + OTHER_FILES > limit && needed > OTHER_FILES).then_some(problem));
}
