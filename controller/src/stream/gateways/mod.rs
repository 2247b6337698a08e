//! The Envoys that are connected: which version each holds, and the sum of what they report.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant, SystemTime};

use podpick_core::event::Pick;
use podpick_wire::config::PluginConfig;
use podpick_wire::counters::Counters;
use podpick_wire::report::{Levels, Report, Subject, WHOLE_GATEWAY};
use podpick_wire::state::State;
use podpick_wire::stream::{Ack, Explanation, Hello, Question, ToController};
use prost::Message;
use tokio::sync::{mpsc, oneshot};

use super::requests::Requests;
use super::totals::{Key, Totals};
use podpick_common::access::Credential;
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
const MOST_SERVICES: usize = 256;
/// These bound what a tenant can make the controller keep. Honest gateways stay far below them.
const MOST_OF_A_TENANT: usize = 256;
const LONGEST_TENANTS_CONFIG: usize = 256 << 10;
const LARGEST_RECORD: usize = 8 << 10;
const LARGEST_REPORT: usize = 256 << 10;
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
    pub credential: Credential,
    /// For a picker: the Services that gateways call it through.
    pub picker_services: BTreeSet<String>,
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

    pub fn has_had_requests_for(&self, pool_id: &str) -> bool {
        let key = (pool_id.to_owned(), Subject::Pool);
        let mut counts = self.seen.get(&key).into_iter().flatten().flat_map(|(_, counters)| &counters.values);
        let is_busy = |((pool, _), levels): (&Key, &Levels)| {
            pool == pool_id && (levels.queued > 0 || levels.in_flight > 0)
        };
        counts.any(|&count| count > 0) || self.levels.iter().any(is_busy)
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
    /// By the gateway that was asked, and the number of the question.
    questions: HashMap<(String, u64), oneshot::Sender<Explanation>>,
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

    /// Those, and the ones that have left in the last hour.
    pub fn remembered(&self) -> impl Iterator<Item = &Gateway> {
        self.by_id.values().filter(|gateway| gateway.was_connected_within(REMEMBERED_FOR))
    }

    /// How many of a tenant's gateways are present. `None` stands for those that have all pools.
    pub fn count_of(&self, tenant: Option<&str>) -> usize {
        self.present().filter(|(_, gateway)| gateway.credential.tenant.as_deref() == tenant).count()
    }

    /// Whether some gateway may still send requests to a pool that has gone.
    pub fn is_any_behind(&self) -> bool {
        self.present().any(|(_, gateway)| gateway.behind_since.is_some())
    }

    /// The plugin_config of each gateway that is present, and that has the pool if one is named.
    pub fn configs(&self, pool_id: Option<&str>) -> Vec<&PluginConfig> {
        let mut configs =
            Vec::from_iter(self.with_pool(pool_id).filter_map(|(_, gateway)| gateway.config.as_ref()));
        configs.dedup();
        configs
    }

    fn with_pool(&self, pool_id: Option<&str>) -> impl Iterator<Item = (&str, &Gateway)> {
        self.present().filter(move |(_, gateway)| pool_id.is_none_or(|id| gateway.credential.opens(id)))
    }

    /// A gateway that has a state, with its plugin_config. If none is connected, it is one that may be changing its stream.
    pub fn one_to_ask(&self, pool_id: Option<&str>) -> Option<(&str, &PluginConfig)> {
        let usable = self
            .with_pool(pool_id)
            .filter(|(_, gateway)| gateway.version().is_some() && gateway.config.is_some());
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
            self.questions.insert((id.to_owned(), self.last_question), sender);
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

    /// Returns `None` for a former owner, whose gateway already has a stream from a later one, and for a tenant that has too
    /// many gateways.
    pub fn handle_hello(
        &mut self,
        hello: &Hello,
        credential: Credential,
    ) -> Option<(StreamId, mpsc::Receiver<Command>)> {
        self.by_id.retain(|_, gateway| gateway.was_connected_within(REMEMBERED_FOR));
        if let Some(tenant) = &credential.tenant
            && (hello.config.len() > LONGEST_TENANTS_CONFIG || !self.make_room_for(tenant, &hello.gateway))
        {
            return None;
        }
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
        gateway.credential = credential;
        // That of a later release may have keys that we lack.
        gateway.config = PluginConfig::parse(hello.config.as_bytes()).ok();
        Some((self.last_stream, commands))
    }

    /// At its limit, a tenant's gateway that left first is forgotten.
    fn make_room_for(&mut self, tenant: &str, id: &str) -> bool {
        let is_other = |(known, gateway): &(&String, &Gateway)| {
            *known != id && gateway.credential.tenant.as_deref() == Some(tenant)
        };
        let others: Vec<_> = self.by_id.iter().filter(is_other).collect();
        if others.len() < MOST_OF_A_TENANT {
            return true;
        }
        let gone = others.into_iter().filter(|(_, gateway)| !gateway.is_connected());
        let first = gone.min_by_key(|(_, gateway)| gateway.last_close).map(|(id, _)| id.clone());
        first.is_some_and(|id| self.by_id.remove(&id).is_some())
    }

    pub fn handle_message(&mut self, id: &str, stream: StreamId, message: ToController) {
        let Some(credential) = self.by_id.get(id).map(|gateway| gateway.credential.clone()) else { return };
        let may_report = |pool: &str| pool == WHOLE_GATEWAY || credential.opens(pool);
        for record in message
            .requests
            .into_iter()
            .filter(|record| may_report(&record.pool) && record.encoded_len() <= LARGEST_RECORD)
        {
            self.requests.add(record);
        }
        let own_reports = message
            .reports
            .into_iter()
            .filter(|report| may_report(&report.pool) && report.encoded_len() <= LARGEST_REPORT);
        let reports: Vec<_> = own_reports.map(Report::from).collect();
        for report in
            reports.iter().filter(|report| matches!(report.subject, Subject::Model(_) | Subject::Class(_)))
        {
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
            && let Some(asker) = self.questions.remove(&(id.to_owned(), explanation.id))
        {
            let _ = asker.send(explanation);
        }
        if !is_current {
            return;
        }
        if !message.picker_services.is_empty() {
            let services =
                message.picker_services.into_iter().filter(|service| service.len() < LONGEST_WARNING);
            gateway.picker_services = services.take(MOST_SERVICES).collect();
        }
        if let Some(warnings) = message.warnings {
            let shortened = |text: &String| text.chars().take(LONGEST_WARNING).collect();
            gateway.warnings = warnings.texts.iter().take(MOST_WARNINGS).map(shortened).collect();
        }
        match message.ack {
            Some(mut ack) if !ack.rejection.is_empty() => {
                ack.rejection = ack.rejection.chars().take(LONGEST_WARNING).collect();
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
mod tests;
