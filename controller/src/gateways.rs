//! The Envoys that are connected: which version each holds, and the sum of what they report.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use podpick_wire::config::PluginConfig;
use podpick_wire::state::State;
use podpick_wire::stream::{Ack, Counters, Hello, Report, ToController};
use tokio::sync::Notify;

use crate::hub::one_line;

const HISTORY: usize = 20;
/// How many past versions `podpick wait` can place in order.
const VERSION_ORDER: usize = 4096;
/// A gateway without a stream still counts for this long, since a reload or a new owner reopens it.
const GRACE: Duration = Duration::from_secs(3);
/// Its last counters are kept for this long, so that they are not added twice if it returns.
const MEMORY: Duration = Duration::from_secs(3600);

pub type StreamId = u64;
/// A pool's id and an address.
pub type EndpointKey = (String, String);

pub struct Gateway {
    epoch: u64,
    stream: Result<StreamId, Instant>,
    pub config: Option<PluginConfig>,
    /// The versions it has acknowledged, newest last.
    pub history: VecDeque<(u64, SystemTime)>,
    /// The last version it was sent, if it rejected that.
    pub rejection: Option<Ack>,
    /// Makes its stream send the state again.
    pub resync: Arc<Notify>,
    reports: HashMap<EndpointKey, Report>,
    /// The counters last seen in each series, the newest few for each endpoint.
    seen: HashMap<EndpointKey, VecDeque<(u64, Counters)>>,
}

impl Gateway {
    pub fn version(&self) -> Option<u64> {
        self.history.back().map(|&(version, _)| version)
    }

    pub fn is_connected(&self) -> bool {
        self.stream.is_ok()
    }
}

/// One endpoint's numbers, over all gateways.
#[derive(Default)]
pub struct Traffic {
    pub in_flight: u64,
    pub failing: bool,
    pub counters: Counters,
}

#[derive(Default)]
pub struct Gateways {
    by_id: BTreeMap<String, Gateway>,
    last_stream: StreamId,
    /// Has a key for each endpoint of the current state, and no others.
    totals: HashMap<EndpointKey, Counters>,
    versions: VecDeque<u64>,
}

impl Gateways {
    /// The gateways that are connected, or were a moment ago.
    pub fn present(&self) -> impl Iterator<Item = (&str, &Gateway)> {
        let present = |gateway: &Gateway| gateway.stream.map_or_else(|lost| lost.elapsed() < GRACE, |_| true);
        self.by_id
            .iter()
            .filter(move |(_, gateway)| present(gateway))
            .map(|(id, gateway)| (id.as_str(), gateway))
    }

    pub fn traffic(&self, key: &EndpointKey) -> Traffic {
        let reports = || self.present().filter_map(|(_, gateway)| gateway.reports.get(key));
        Traffic {
            in_flight: reports().map(|report| u64::from(report.in_flight)).sum(),
            failing: reports().any(|report| report.failing),
            counters: self.totals.get(key).copied().unwrap_or_default(),
        }
    }

    /// Whether `gateway` holds `version`, or one that this controller published after it.
    pub fn has_reached(&self, gateway: &Gateway, version: u64) -> bool {
        let place = |version: u64| self.versions.iter().rposition(|&known| known == version);
        gateway
            .version()
            .is_some_and(|held| held == version || place(version).is_some_and(|at| place(held) > Some(at)))
    }

    /// Numbers leave with their endpoint.
    pub fn handle_state(&mut self, state: &State) {
        let mut before = std::mem::take(&mut self.totals);
        for pool in &state.pools {
            for key in pool.endpoints.iter().map(|endpoint| (pool.id(), endpoint.address.clone())) {
                let counters = before.remove(&key).unwrap_or_default();
                self.totals.insert(key, counters);
            }
        }
        for gateway in self.by_id.values_mut() {
            for key in before.keys() {
                gateway.reports.remove(key);
                gateway.seen.remove(key);
            }
        }
        if self.versions.back() != Some(&state.version) {
            push_bounded(&mut self.versions, state.version, VERSION_ORDER);
        }
    }

    /// Returns `None` for a former owner, whose gateway already has a stream from a later one.
    pub fn handle_hello(&mut self, hello: &Hello) -> Option<(StreamId, Arc<Notify>)> {
        self.by_id.retain(|_, gateway| gateway.stream.map_or_else(|lost| lost.elapsed() < MEMORY, |_| true));
        self.last_stream += 1;
        let gateway = self.by_id.entry(hello.gateway.clone()).or_insert_with(|| Gateway {
            epoch: 0,
            stream: Err(Instant::now()),
            config: None,
            history: VecDeque::new(),
            rejection: None,
            resync: Arc::default(),
            reports: HashMap::new(),
            seen: HashMap::new(),
        });
        if hello.epoch < gateway.epoch {
            return None;
        }
        gateway.epoch = hello.epoch;
        gateway.stream = Ok(self.last_stream);
        gateway.config = PluginConfig::parse(hello.config.as_bytes()).ok();
        gateway.resync = Arc::default();
        Some((self.last_stream, gateway.resync.clone()))
    }

    pub fn handle_message(&mut self, id: &str, stream: StreamId, message: ToController) {
        let Some(gateway) = self.by_id.get_mut(id) else { return };
        for report in message.settled.iter().chain(&message.reports) {
            let key = (report.pool.clone(), report.address.clone());
            let Some(total) = self.totals.get_mut(&key) else { continue };
            let seen = gateway.seen.entry(key).or_default();
            let place = seen.iter().position(|&(series, _)| series == report.series);
            let before =
                place.and_then(|place| seen.remove(place)).map(|(_, counters)| counters).unwrap_or_default();
            *total = total.zip(report.counters.zip(before, u64::saturating_sub), u64::saturating_add);
            push_bounded(seen, (report.series, report.counters.zip(before, u64::max)), 8);
        }
        if gateway.stream != Ok(stream) {
            return;
        }
        let reports =
            message.reports.into_iter().map(|report| ((report.pool.clone(), report.address.clone()), report));
        gateway.reports.extend(reports.filter(|(key, _)| self.totals.contains_key(key)));
        match message.ack {
            Some(ack) if !ack.rejection.is_empty() => {
                tracing::warn!(
                    "gateway {} rejected version {}: {}",
                    one_line(id),
                    ack.version,
                    one_line(&ack.rejection)
                );
                gateway.rejection = Some(ack);
            }
            Some(ack) => {
                gateway.rejection = None;
                if gateway.version() != Some(ack.version) {
                    push_bounded(&mut gateway.history, (ack.version, SystemTime::now()), HISTORY);
                }
            }
            None => {}
        }
    }

    pub fn handle_close(&mut self, id: &str, stream: StreamId) {
        if let Some(gateway) = self.by_id.get_mut(id).filter(|gateway| gateway.stream == Ok(stream)) {
            gateway.stream = Err(Instant::now());
        }
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, limit: usize) {
    if queue.len() == limit {
        queue.pop_front();
    }
    queue.push_back(item);
}

#[cfg(test)]
mod tests {
    use podpick_wire::state::{Endpoint, Pool};

    use super::*;

    fn state(version: u64) -> State {
        let endpoints = vec![Endpoint { address: "a".into(), ..Endpoint::default() }];
        State { version, hash_key: 0, pools: vec![Pool { name: "p".into(), endpoints, ..Pool::default() }] }
    }

    fn connect(gateways: &mut Gateways, epoch: u64) -> Option<StreamId> {
        gateways
            .handle_hello(&Hello { gateway: "g".into(), epoch, config: "{}".into() })
            .map(|(stream, _)| stream)
    }

    fn report(series: u64, served: u64, in_flight: u32) -> Vec<Report> {
        let counters = Counters { served, ..Counters::default() };
        vec![Report {
            pool: "p".into(),
            address: "a".into(),
            in_flight,
            counters,
            series,
            ..Report::default()
        }]
    }

    #[test]
    fn counters_add_up_once_across_reconnects_and_owners() {
        let mut gateways = Gateways::default();
        gateways.handle_state(&state(1));
        for (epoch, reports, settled) in [
            (1, report(1, 5, 9), vec![]),
            (1, report(1, 6, 9), vec![]),
            (2, report(2, 10, 1), report(1, 7, 9)),
            (2, vec![], report(1, 6, 9)),
        ] {
            let stream = connect(&mut gateways, epoch).unwrap();
            gateways.handle_message(
                "g",
                stream,
                ToController { reports, settled, ..ToController::default() },
            );
        }
        let traffic = gateways.traffic(&("p".into(), "a".into()));
        assert_eq!((traffic.counters.served, traffic.in_flight), (17, 1));
        assert_eq!(connect(&mut gateways, 1), None);
    }

    #[test]
    fn a_later_version_counts_as_having_reached_an_earlier_one_and_history_is_bounded() {
        let mut gateways = Gateways::default();
        let stream = connect(&mut gateways, 1).unwrap();
        for version in 1..=50 {
            gateways.handle_state(&state(version));
            let ack = Some(Ack { version, rejection: String::new() });
            gateways.handle_message("g", stream, ToController { ack, ..ToController::default() });
        }
        gateways.handle_state(&state(51));
        let gateway = &gateways.by_id["g"];
        assert_eq!(
            [3, 50, 51, 999].map(|version| gateways.has_reached(gateway, version)),
            [true, true, false, false]
        );
        assert_eq!(gateway.history.len(), HISTORY);
    }
}
