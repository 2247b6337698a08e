//! Keeps one probe running for each endpoint, and publishes what they have read.

mod client;
pub mod engines;
mod page;
mod probe;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use podpick_wire::state::{Loads, Pool, PoolLoads};
use podpick_wire::stream::KEEPALIVE_MS;
use tokio::time::MissedTickBehavior;

use self::engines::Engines;
pub use self::probe::Reading;
use self::probe::{Probe, Target};
use crate::gateways::EndpointKey;
use crate::hub::{Hub, Published};

/// With more endpoints than the interval allows at this rate, the interval stretches...
const SCRAPES_PER_SECOND: u32 = 2000;
/// ...up to this, which still finds a dead pod within two seconds.
const LONGEST_STRETCH: Duration = Duration::from_millis(750);
const PUBLISH_EVERY: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Scraping")]
pub struct Args {
    /// How often to read each pod's metrics
    #[arg(long, value_name = "TIME", default_value = "50ms", value_parser = interval)]
    scrape_interval: Duration,
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
    if allowed.contains(&interval) { Ok(interval) } else { Err("it must be from 10ms to 1h".to_owned()) }
}

/// The probes of the current endpoints.
#[derive(Default)]
pub struct Readings {
    probes: HashMap<EndpointKey, Arc<Probe>>,
    pub interval: Duration,
    /// There are too many endpoints for the interval that was asked for.
    pub stretched: bool,
}

impl Readings {
    pub fn get(&self, key: &EndpointKey) -> Reading {
        self.probes.get(key).map(|probe| probe.reading()).unwrap_or_default()
    }

    /// What to tell an operator when no endpoint of a pool has metrics.
    pub fn pool_warning(&self, pool: &Pool) -> Option<String> {
        let id = pool.id();
        let readings: Vec<_> =
            pool.endpoints.iter().map(|pod| self.get(&(id.clone(), pod.address.clone()))).collect();
        let (pod, problem) = (&pool.endpoints.first()?.address, readings.first()?.problem.as_ref()?);
        if readings.iter().any(|reading| reading.problem.is_none()) {
            return None;
        }
        let hint = if readings.iter().any(|reading| reading.ever_answered) {
            ""
        } else {
            ". None has ever answered: do the pods listen on another port?"
        };
        Some(format!(
            "no endpoint has metrics, so routing goes by the gateways' own counts ({pod}: {problem}){hint}"
        ))
    }
}

pub async fn run(args: Args, hub: Arc<Hub>) -> anyhow::Result<()> {
    let engines = Arc::new(Engines::built_in());
    let mut published = hub.subscribe();
    let mut ticks = tokio::time::interval(PUBLISH_EVERY);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut version, mut pools, mut last_sent) = (0, Vec::new(), Instant::now());
    loop {
        tokio::select! {
            _ = ticks.tick() => {}
            changed = published.changed() => {
                changed?;
                let Some(current) = published.borrow_and_update().clone() else { continue };
                version = current.version();
                pools = reconcile(&args, &engines, &hub, &current);
            }
        }
        let loads = |probes: &Vec<Arc<Probe>>| PoolLoads {
            endpoints: probes.iter().map(|probe| probe.load()).collect(),
        };
        let loads = Loads { version, pools: pools.iter().map(loads).collect() };
        if **hub.loads.borrow() != loads || last_sent.elapsed() >= Duration::from_millis(KEEPALIVE_MS) {
            hub.loads.send_replace(Arc::new(loads));
            last_sent = Instant::now();
        }
    }
}

/// Starts and stops probes to match the endpoints, and returns them in the state's order.
fn reconcile(args: &Args, engines: &Arc<Engines>, hub: &Hub, published: &Published) -> Vec<Vec<Arc<Probe>>> {
    let count: usize = published.specs.iter().map(|spec| spec.pool.endpoints.len()).sum();
    let affordable = (Duration::from_secs(1) * count as u32 / SCRAPES_PER_SECOND).min(LONGEST_STRETCH);
    let interval = args.scrape_interval.max(affordable);
    let mut readings = hub.readings();
    let mut before = std::mem::take(&mut readings.probes);
    // A pod that is in several pools is scraped once.
    let mut running: HashMap<Target, Arc<Probe>> =
        before.drain().map(|(_, probe)| (probe.target.clone(), probe)).collect();
    let mut pools = Vec::new();
    for spec in &published.specs {
        let mut probes = Vec::new();
        for endpoint in &spec.pool.endpoints {
            let target = Target::of(spec, endpoint);
            let probe = running
                .entry(target.clone())
                .or_insert_with(|| Probe::start(target, engines.clone(), interval));
            probe.set_interval(interval);
            readings.probes.insert((spec.pool.id(), endpoint.address.clone()), probe.clone());
            probes.push(probe.clone());
        }
        pools.push(probes);
    }
    let stretched = interval > args.scrape_interval;
    if stretched && !readings.stretched {
        tracing::info!("with {count} endpoints, each is scraped every {interval:?}");
    }
    (readings.interval, readings.stretched) = (interval, stretched);
    pools
}
