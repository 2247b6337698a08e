//! The Envoys that are connected: which version each holds, and the sum of what they report.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant, SystemTime};

use podpick_core::event::Pick;
use podpick_wire::config::PluginConfig;
use podpick_wire::counters::Counters;
use podpick_wire::report::{Levels, Report, Subject};
use podpick_wire::state::State;
use podpick_wire::stream::{Ack, Explanation, Hello, Question, ToController};
use prost::Message;
use tokio::sync::{mpsc, oneshot};

use super::requests::Requests;
use super::totals::{Key, Totals};
use podpick_common::text::one_line;

/// How many of the versions that a gateway has held are shown in status.
const HISTORY: usize = 20;
/// A late report from an earlier engine must find its series, or it would be counted again.
const SERIES_KEPT: usize = 8;
/// Commands are rare. A stream with this many unsent is not reading.
const COMMAND_BACKLOG: usize = 16;
/// How many past versions `podpick wait` can place in order.
const VERSION_ORDER: usize = 4096;
/// A gateway without a stream still counts for this long, since a reload or a new owner reopens it.
const GRACE: Duration = Duration::from_secs(3);
/// A gateway's last counters are kept for this long, so that they are not added twice if it returns.
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);

pub type StreamId = u64;

/// A gateway's own warnings are kept and shown, so they are bounded.
const MOST_WARNINGS: usize = 16;
const LONGEST_WARNING: usize = 1000;
const SHA256_DIGITS: usize = 64;

/// What a gateway's stream is to send.
pub enum Command {
    Resync,
    Ask(Question),
}

struct OpenStream {
    commands: mpsc::Sender<Command>,
    /// It has sent more than its hello.
    has_spoken: bool,
}

#[derive(Default)]
pub struct Gateway {
    epoch: u64,
    /// The streams of its latest epoch. After a freeze, the streams that it has given up on arrive in any order with the
    /// one that it is using.
    streams: BTreeMap<StreamId, OpenStream>,
    pub last_close: Option<Instant>,
    /// The version of the protocol that it speaks.
    pub protocol: u32,
    pub config: Option<PluginConfig>,
    /// The SHA-256 of its module, if its configuration gives one.
    pub module: Option<String>,
    pub warnings: Vec<String>,
    /// The versions it has acknowledged, newest last.
    pub history: VecDeque<(u64, SystemTime)>,
    /// The last version it was sent, if it rejected that.
    pub rejection: Option<Ack>,
    /// `None` while it holds the current version.
    pub behind_since: Option<Instant>,
    levels: HashMap<Key, Levels>,
    /// The counters last seen in each series, the newest few for each endpoint.
    seen: HashMap<Key, VecDeque<(u64, Counters)>>,
}

impl Gateway {
    pub fn version(&self) -> Option<u64> {
        self.history.back().map(|&(version, _)| version)
    }

    pub fn is_connected(&self) -> bool {
        !self.streams.is_empty()
    }

    /// Returns false if its stream is gone or too far behind.
    pub fn command(&self, command: Command) -> bool {
        self.live_stream().is_some_and(|(_, stream)| stream.commands.try_send(command).is_ok())
    }

    /// A stream that was given up never speaks, so this is the newest that has.
    fn live_stream(&self) -> Option<(&StreamId, &OpenStream)> {
        self.streams.iter().max_by_key(|(_, stream)| stream.has_spoken)
    }

    fn was_connected_within(&self, span: Duration) -> bool {
        self.is_connected() || self.last_close.is_some_and(|at| at.elapsed() < span)
    }
}

#[derive(Default)]
pub struct Gateways {
    by_id: BTreeMap<String, Gateway>,
    last_stream: StreamId,
    pub totals: Totals,
    pub requests: Requests,
    last_question: u64,
    questions: HashMap<u64, oneshot::Sender<Explanation>>,
    versions: VecDeque<u64>,
}

impl Gateways {
    /// The gateways that are connected, or were a moment ago.
    pub fn present(&self) -> impl Iterator<Item = (&str, &Gateway)> {
        self.by_id
            .iter()
            .filter(|(_, gateway)| gateway.was_connected_within(GRACE))
            .map(|(id, gateway)| (id.as_str(), gateway))
    }

    /// Whether some gateway may still send requests to a pool that has gone.
    pub fn is_any_behind(&self) -> bool {
        self.present().any(|(_, gateway)| gateway.behind_since.is_some())
    }

    /// The plugin_config of each gateway that is present.
    pub fn configs(&self) -> impl Iterator<Item = &PluginConfig> {
        self.present().filter_map(|(_, gateway)| gateway.config.as_ref())
    }

    /// A gateway that has a state, with its plugin_config. If none is connected, it is one that may be changing its stream.
    pub fn one_to_ask(&self) -> Option<(&str, &PluginConfig)> {
        let usable =
            self.present().filter(|(_, gateway)| gateway.version().is_some() && gateway.config.is_some());
        let (id, gateway) = usable.min_by_key(|(_, gateway)| !gateway.is_connected())?;
        Some((id, gateway.config.as_ref()?))
    }

    /// What each gateway that is present has last reported of a pool or an endpoint.
    pub fn levels<'a>(&'a self, key: &'a Key) -> impl Iterator<Item = &'a Levels> {
        self.present().filter_map(|(_, gateway)| gateway.levels.get(key))
    }

    /// Asks a gateway how it would route a request.
    pub fn ask(&mut self, id: &str, pick: &Pick) -> oneshot::Receiver<Explanation> {
        let (sender, receiver) = oneshot::channel();
        self.questions.retain(|_, asker| !asker.is_closed());
        self.last_question += 1;
        let question = Question { id: self.last_question, pick: pick.encode_to_vec() };
        if self.by_id.get(id).is_some_and(|gateway| gateway.command(Command::Ask(question))) {
            self.questions.insert(self.last_question, sender);
        }
        receiver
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
        self.totals.handle_state(state);
        for gateway in self.by_id.values_mut() {
            gateway.behind_since = (gateway.version() != Some(state.version))
                .then(|| gateway.behind_since.unwrap_or_else(Instant::now));
            gateway.levels.retain(|key, _| self.totals.has(key));
            gateway.seen.retain(|key, _| self.totals.has(key));
        }
        if self.versions.back() != Some(&state.version) {
            push_bounded(&mut self.versions, state.version, VERSION_ORDER);
        }
    }

    /// Returns `None` for a former owner, whose gateway already has a stream from a later one.
    pub fn handle_hello(&mut self, hello: &Hello) -> Option<(StreamId, mpsc::Receiver<Command>)> {
        self.by_id.retain(|_, gateway| gateway.was_connected_within(REMEMBERED_FOR));
        self.last_stream += 1;
        let (sender, commands) = mpsc::channel(COMMAND_BACKLOG);
        let new = || Gateway { behind_since: Some(Instant::now()), ..Gateway::default() };
        let gateway = self.by_id.entry(hello.gateway.clone()).or_insert_with(new);
        if hello.epoch < gateway.epoch {
            return None;
        }
        if hello.epoch > gateway.epoch {
            gateway.streams.clear();
        }
        gateway.epoch = hello.epoch;
        gateway.streams.insert(self.last_stream, OpenStream { commands: sender, has_spoken: false });
        gateway.warnings.clear();
        gateway.module = (hello.module.len() == SHA256_DIGITS).then(|| hello.module.clone());
        gateway.protocol = hello.protocol;
        // That of a later release may have keys that we lack.
        gateway.config = PluginConfig::parse(hello.config.as_bytes()).ok();
        Some((self.last_stream, commands))
    }

    pub fn handle_message(&mut self, id: &str, stream: StreamId, message: ToController) {
        for record in message.requests {
            self.requests.add(record);
        }
        let reports: Vec<_> = message.reports.into_iter().map(Report::from).collect();
        for report in reports.iter().filter(|report| matches!(report.subject, Subject::Model(_))) {
            if let Some(loser) = self.totals.make_place(&(report.pool.clone(), report.subject.clone())) {
                for gateway in self.by_id.values_mut() {
                    gateway.levels.remove(&loser);
                    gateway.seen.remove(&loser);
                }
            }
        }
        let Some(gateway) = self.by_id.get_mut(id) else { return };
        if let Some(open) = gateway.streams.get_mut(&stream) {
            open.has_spoken = true;
        }
        let is_current = gateway.live_stream().is_some_and(|(&live, _)| live == stream);
        for report in reports {
            let key = (report.pool, report.subject);
            let seen = gateway
                .seen
                .get_mut(&key)
                .and_then(|seen| seen.remove(seen.iter().position(|&(series, _)| series == report.series)?));
            let before = seen.map(|(_, counters)| counters).unwrap_or_default();
            if self.totals.add(&key, &report.counters.zip(&before, u64::saturating_sub)) {
                if is_current {
                    gateway.levels.insert(key.clone(), report.levels);
                }
                let newest = (report.series, report.counters.zip(&before, u64::max));
                push_bounded(gateway.seen.entry(key).or_default(), newest, SERIES_KEPT);
            }
        }
        if let Some(explanation) = message.explanation
            && let Some(asker) = self.questions.remove(&explanation.id)
        {
            let _ = asker.send(explanation);
        }
        if !is_current {
            return;
        }
        if let Some(warnings) = message.warnings {
            let shortened = |text: &String| text.chars().take(LONGEST_WARNING).collect();
            gateway.warnings = warnings.texts.iter().take(MOST_WARNINGS).map(shortened).collect();
        }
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
                if self.versions.back() == Some(&ack.version) {
                    gateway.behind_since = None;
                } else if gateway.behind_since.is_none() {
                    // It has gone back from the current version, which its stream would not send twice.
                    gateway.behind_since = Some(Instant::now());
                    gateway.command(Command::Resync);
                }
                if gateway.version() != Some(ack.version) {
                    push_bounded(&mut gateway.history, (ack.version, SystemTime::now()), HISTORY);
                }
            }
            None => {}
        }
    }

    /// Returns whether the gateway has another stream, as it does when its Router has moved.
    pub fn handle_close(&mut self, id: &str, stream: StreamId) -> bool {
        let Some(gateway) = self.by_id.get_mut(id) else { return false };
        if gateway.streams.remove(&stream).is_some() {
            gateway.last_close = Some(Instant::now());
        }
        gateway.is_connected()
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
    use podpick_wire::counters::Count;
    use podpick_wire::state::{Endpoint, Pool};

    use super::*;

    fn state(version: u64) -> State {
        let endpoints = vec![Endpoint { address: "a".into(), ..Endpoint::default() }];
        State {
            version,
            pools: vec![Pool { name: "p".into(), endpoints, ..Pool::default() }],
            ..State::default()
        }
    }

    fn connect(gateways: &mut Gateways, epoch: u64) -> Option<StreamId> {
        gateways
            .handle_hello(&Hello { gateway: "g".into(), epoch, config: "{}".into(), ..Hello::default() })
            .map(|(stream, _)| stream)
    }

    fn report(series: u64, served: u64, in_flight: u32) -> Vec<podpick_wire::proto::Report> {
        let mut counters = Counters::default();
        counters.add(Count::Served, served);
        vec![
            Report {
                pool: "p".into(),
                subject: Subject::Endpoint("a".into()),
                levels: Levels { in_flight, ..Levels::default() },
                counters,
                series,
            }
            .into(),
        ]
    }

    #[test]
    fn counters_add_up_once_across_reconnects_and_owners() {
        let mut gateways = Gateways::default();
        gateways.handle_state(&state(1));
        for (epoch, reports) in [
            (1, report(1, 5, 9)),
            (1, report(1, 6, 9)),
            (2, report(1, 7, 9)),
            (2, report(1, 6, 9)),
            (3, report(2, 10, 1)),
        ] {
            let stream = connect(&mut gateways, epoch).unwrap();
            gateways.handle_message("g", stream, ToController { reports, ..ToController::default() });
        }
        let key = ("p".into(), Subject::Endpoint("a".into()));
        assert_eq!(gateways.totals.get(&key).get(Count::Served), 17);
        assert_eq!(Vec::from_iter(gateways.levels(&key).map(|levels| levels.in_flight)), [1]);
        assert_eq!(connect(&mut gateways, 1), None);
    }

    #[test]
    fn a_stream_that_was_given_up_does_not_displace_the_live_one() {
        let mut gateways = Gateways::default();
        gateways.handle_state(&state(1));
        let [live, given_up] = [(); 2].map(|()| connect(&mut gateways, 1).unwrap());
        let ack = Some(Ack { version: 1, rejection: String::new() });
        gateways.handle_message("g", live, ToController { ack, ..ToController::default() });
        gateways.handle_close("g", given_up);
        assert!(gateways.by_id["g"].is_connected() && gateways.by_id["g"].version() == Some(1));
    }

    #[test]
    fn a_gateway_that_is_between_two_streams_can_still_be_asked() {
        let mut gateways = Gateways::default();
        gateways.handle_state(&state(1));
        let stream = connect(&mut gateways, 1).unwrap();
        assert!(gateways.one_to_ask().is_none());
        let ack = Some(Ack { version: 1, rejection: String::new() });
        gateways.handle_message("g", stream, ToController { ack, ..ToController::default() });
        gateways.handle_close("g", stream);
        assert_eq!(gateways.one_to_ask().map(|(id, _)| id), Some("g"));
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
