//! Scrapes one endpoint for as long as it is in a pool, and judges whether it is still there.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use podpick_wire::state::{Endpoint, Load, Scrape};
use tokio::task::AbortHandle;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use super::beat;
use super::client::{Client, Failure};
use super::engines::{Engines, Gauges};
use super::settings::Metrics;
use crate::hub::{PoolSpec, lock};

/// A pod that has not answered for this long is silent. One lost scrape is not enough.
const PATIENCE: Duration = Duration::from_secs(1);
/// A pod with no usable page is only asked often enough to tell whether it is alive.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);
const ENGINE_LABELS: [&str; 2] = ["llm-d.ai/engine-type", "inference.networking.k8s.io/engine-type"];

/// Everything that decides how an endpoint is scraped. If any of it changes, the probe starts anew.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Target {
    pub address: SocketAddr,
    pub h2c: bool,
    pub metrics: Metrics,
    engine: Option<String>,
    instance: u64,
}

impl Target {
    pub fn of(spec: &PoolSpec, endpoint: &Endpoint, defaults: &Metrics) -> Self {
        let metrics = spec.metrics.clone().or(defaults.clone());
        // The hub publishes no address that does not parse.
        let mut address: SocketAddr = endpoint.address.parse().unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        address.set_port(
            spec.metrics_ports.get(&endpoint.address).copied().or(metrics.port).unwrap_or(address.port()),
        );
        Self {
            address,
            metrics,
            h2c: spec.is_h2c(),
            engine: ENGINE_LABELS.iter().find_map(|label| endpoint.labels.get(*label)).cloned(),
            instance: endpoint.instance,
        }
    }
}

#[derive(Clone, Default)]
pub struct Reading {
    pub load: Load,
    pub engine: Option<String>,
    /// Why the load is not fresh.
    pub problem: Option<String>,
    /// It has answered at least once.
    pub ever_answered: bool,
}

struct Shared {
    reading: Reading,
    interval: Duration,
}

pub struct Probe {
    pub target: Target,
    shared: Arc<Mutex<Shared>>,
    task: AbortHandle,
}

impl Probe {
    pub fn start(target: Target, engines: Arc<Engines>, interval: Duration) -> Arc<Self> {
        let shared = Arc::new(Mutex::new(Shared { reading: Reading::default(), interval }));
        let task = tokio::spawn(scrape_forever(target.clone(), engines, shared.clone())).abort_handle();
        Arc::new(Self { target, shared, task })
    }

    pub fn reading(&self) -> Reading {
        lock(&self.shared).reading.clone()
    }

    pub fn load(&self) -> Load {
        lock(&self.shared).reading.load.clone()
    }

    pub fn set_interval(&self, interval: Duration) {
        lock(&self.shared).interval = interval;
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn scrape_forever(target: Target, engines: Arc<Engines>, shared: Arc<Mutex<Shared>>) {
    let mut client = Client::new(target.clone());
    let mut judge = Judge::new(Instant::now());
    let place = xxh3_64(target.address.to_string().as_bytes());
    let mut next = beat::first(lock(&shared).interval.min(PATIENCE / 2), place);
    loop {
        tokio::time::sleep_until(next).await;
        let result = client
            .scrape(&engines)
            .await
            .and_then(|page| engines.read(&page, target.engine.as_deref()).map_err(Failure::Unusable));
        let now = Instant::now();
        let mut shared = lock(&shared);
        let pause = if result.is_ok() { shared.interval } else { shared.interval.max(IDLE_INTERVAL) };
        next = beat::after(next, pause, now);
        judge.apply(now, result, &mut shared.reading, target.address);
    }
}

/// Turns a run of scrapes into a [`Reading`].
struct Judge {
    last_answer: Instant,
    /// A connection was refused since the last answer, so the process that gave it is gone.
    was_refused: bool,
    started_at: Option<f64>,
}

impl Judge {
    fn new(now: Instant) -> Self {
        Self { last_answer: now, was_refused: false, started_at: None }
    }

    fn apply(
        &mut self,
        now: Instant,
        result: Result<Gauges, Failure>,
        reading: &mut Reading,
        address: SocketAddr,
    ) {
        let was_silent = reading.load.scrape() == Scrape::Silent;
        let Load { mut restarts, capacity_tokens, .. } = reading.load;
        let blank = |scrape: Scrape| Load { scrape: scrape.into(), capacity_tokens, ..Load::default() };
        match result {
            Err(Failure::NoAnswer { cause, refused }) => {
                self.was_refused |= refused;
                if now - self.last_answer >= PATIENCE {
                    if !was_silent {
                        tracing::warn!("{address} does not answer scrapes: {cause}");
                    }
                    reading.load = Load { restarts, ..blank(Scrape::Silent) };
                    reading.problem = Some(cause);
                }
                return;
            }
            Err(Failure::Unusable(cause)) => {
                reading.load = blank(Scrape::Unknown);
                reading.problem = Some(cause);
            }
            Ok(gauges) => {
                let before = std::mem::replace(&mut self.started_at, gauges.started_at);
                self.was_refused |= before.zip(gauges.started_at).is_some_and(|(before, now)| before != now);
                reading.load = gauges.load;
                reading.engine = Some(gauges.engine);
                reading.problem = None;
            }
        }
        if was_silent {
            tracing::info!("{address} answers scrapes again");
        }
        restarts += u32::from(std::mem::take(&mut self.was_refused) && reading.ever_answered);
        reading.load.restarts = restarts;
        reading.ever_answered = true;
        self.last_answer = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_turns_silent_after_a_second_and_a_refusal_in_between_means_a_restart() {
        let (start, address) = (Instant::now(), "127.0.0.1:1".parse().unwrap());
        let (mut judge, mut reading) = (Judge::new(start), Reading::default());
        let fresh = || {
            let load = Load { scrape: Scrape::Fresh.into(), ..Load::default() };
            Ok(Gauges { engine: "vllm".into(), load, started_at: None })
        };
        let down = |refused| Err(Failure::NoAnswer { cause: String::new(), refused });
        for (millis, result, expected) in [
            (0, down(true), (Scrape::Unknown, 0)),
            (100, fresh(), (Scrape::Fresh, 0)),
            (500, down(false), (Scrape::Fresh, 0)),
            (1100, down(false), (Scrape::Silent, 0)),
            (1200, Err(Failure::Unusable("404".into())), (Scrape::Unknown, 0)),
            (1300, down(true), (Scrape::Unknown, 0)),
            (1400, fresh(), (Scrape::Fresh, 1)),
        ] {
            judge.apply(start + Duration::from_millis(millis), result, &mut reading, address);
            assert_eq!((reading.load.scrape(), reading.load.restarts), expected, "at {millis} ms");
        }
    }
}
