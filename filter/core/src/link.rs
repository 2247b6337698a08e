//! A Router's stream to the controller: keeping it open, and what goes over it when.

use podpick_wire::config::PluginConfig;
use podpick_wire::stream::{Ack, Explanation, Hello, ToController, ToGateway};
use prost::Message;

use crate::directory::Directory;
use crate::event::Pick;
use crate::router::Router;
use crate::{MILLISECOND, Micros, SECOND};

/// Ticks bound how long news waits to be sent. They cost too much to keep this fast on an idle Envoy.
pub const BUSY_TICK: Micros = 10 * MILLISECOND;
pub const IDLE_TICK: Micros = 100 * MILLISECOND;
pub const IDLE_AFTER: Micros = SECOND;

const RETRY: Micros = 250 * MILLISECOND;
/// The controller speaks several times a second. Envoy would buffer our reports to a frozen one for ever.
const SILENCE: Micros = 2 * SECOND;
/// A little under the period, since a tick can come a hair early.
const UPKEEP: Micros = 95 * MILLISECOND;
/// How often events go out while there are other gateways. With none, they go with the reports.
const RELAY: Micros = 9 * MILLISECOND;

/// The host's gRPC stream. There is at most one at a time.
pub trait Line {
    /// Returns false if Envoy cannot even try.
    fn open(&mut self) -> bool;
    fn send(&mut self, message: &[u8]);
    /// Called after a remote close too.
    fn close(&mut self);
    fn record_connected(&mut self, connected: bool);
}

#[derive(PartialEq)]
enum Phase {
    Closed,
    Opening,
    /// The controller has spoken on this stream.
    Up,
}

pub struct Link {
    hello: Hello,
    cluster: String,
    phase: Phase,
    /// When to give the stream up, or to open the next.
    deadline: Micros,
    complained: bool,
    /// The version acknowledged on this stream.
    acknowledged: Option<u64>,
    /// The controller has not had every report on this stream.
    report_all: bool,

    peers: Option<u32>,
    next_upkeep: Micros,
    next_relay: Micros,
}

impl Link {
    pub fn new(config: &PluginConfig, gateway: String, epoch: u64) -> Self {
        Self {
            hello: Hello { gateway, epoch, config: config.to_json_for_controller() },
            cluster: config.controller.cluster.clone(),
            phase: Phase::Closed,
            deadline: 0,
            complained: false,
            acknowledged: None,
            report_all: true,

            peers: None,
            next_upkeep: 0,
            next_relay: 0,
        }
    }

    /// Whether ticks should come every 10 ms rather than every 100.
    pub fn is_busy(&self, router: &Router) -> bool {
        router.has_waiting() || (self.has_peers() && router.has_events())
    }

    /// Ticks the Router too. Returns true about ten times a second.
    pub fn handle_tick(&mut self, now: Micros, line: &mut dyn Line, router: &mut Router) -> bool {
        if now >= self.deadline {
            self.open_or_give_up(now, line, router);
        }
        if now < self.next_upkeep {
            router.serve_queues(now);
            self.relay(now, line, router);
            return false;
        }
        self.next_upkeep = now + UPKEEP;

        router.handle_tick(now);
        let events = router.poll_events();
        if self.phase == Phase::Up {
            let reports = router.poll_reports(now, std::mem::take(&mut self.report_all));

            self.send(line, ToController { reports, events, ..ToController::default() });
        }
        true
    }

    /// Sends the Router's events to the other gateways, unless it has only just done so.
    pub fn relay(&mut self, now: Micros, line: &mut dyn Line, router: &mut Router) {
        if self.has_peers() && now >= self.next_relay && router.has_events() {
            self.next_relay = now + RELAY;
            self.send(line, ToController { events: router.poll_events(), ..ToController::default() });
        }
    }

    /// `message` is `None` if it is too large to take in. Returns a new state, which the Router now has. Once
    /// the workers have it too, call [`Self::acknowledge`].
    pub fn handle_message(
        &mut self,
        now: Micros,
        line: &mut dyn Line,
        router: &mut Router,
        message: Option<&[u8]>,
    ) -> Option<Directory> {
        self.deadline = now + SILENCE;
        if std::mem::replace(&mut self.phase, Phase::Up) != Phase::Up {
            log::info!("podpick: connected to the controller");
            line.record_connected(true);
            router.set_peers_out_of_reach(false);
            router.is_cut_off = false;
            (self.complained, self.acknowledged, self.report_all) = (false, None, true);
        }
        let decoded = message.ok_or_else(|| "the message is too large".to_owned());
        let decoded = decoded.and_then(|bytes| {
            ToGateway::decode(bytes).map_err(|error| format!("the message is corrupt: {error}"))
        });
        let message = decoded.map_err(|cause| self.reject(line, 0, cause)).ok()?;
        let directory = message.state.and_then(|state| {
            let version = state.version;
            Directory::new(state).map_err(|cause| self.reject(line, version, cause)).ok()
        });
        if let Some(directory) = &directory {
            self.acknowledged = None;
            router.handle_state(now, directory);
        }
        self.peers = message.peers.or(self.peers);
        message.loads.inspect(|loads| router.handle_loads(now, loads));
        message.relayed.iter().for_each(|batch| router.handle_events(now, batch.origin, &batch.events));

        if let Some(question) = message.question {
            let explanation =
                router.explain(now, &Pick::decode(question.pick.as_slice()).unwrap_or_default());
            self.send(
                line,
                ToController {
                    explanation: Some(Explanation { id: question.id, ..explanation }),
                    ..ToController::default()
                },
            );
        }
        directory
    }

    /// Every worker routes by this version.
    pub fn acknowledge(&mut self, line: &mut dyn Line, version: u64) {
        if self.phase == Phase::Up && self.acknowledged.replace(version) != Some(version) {
            self.send(
                line,
                ToController {
                    ack: Some(Ack { version, rejection: String::new() }),
                    ..ToController::default()
                },
            );
        }
    }

    /// The stream has ended with this gRPC status.
    pub fn handle_close(&mut self, now: Micros, line: &mut dyn Line, router: &mut Router, code: u32) {
        let cause = match code {
            12 => "that is not a podpick controller's gRPC port".to_owned(),
            14 => "it cannot be reached, or is a standby".to_owned(),
            16 => "it wants a token, and PODPICK_TOKEN is missing or wrong in Envoy's environment".to_owned(),
            code => format!("the stream ended with gRPC status {code}"),
        };
        self.lose(now, line, router, &cause);
    }

    fn has_peers(&self) -> bool {
        self.phase == Phase::Up && self.peers > Some(0)
    }

    fn open_or_give_up(&mut self, now: Micros, line: &mut dyn Line, router: &mut Router) {
        if self.phase != Phase::Closed {
            self.lose(now, line, router, "it has gone silent");
        } else if line.open() {
            (self.phase, self.deadline) = (Phase::Opening, now + SILENCE);
            self.send(line, ToController { hello: Some(self.hello.clone()), ..ToController::default() });
        } else {
            self.lose(now, line, router, "Envoy has no such cluster, or no host in it");
        }
    }

    fn lose(&mut self, now: Micros, line: &mut dyn Line, router: &mut Router, cause: &str) {
        router.set_peers_out_of_reach(self.peers != Some(0));
        router.is_cut_off = true;
        if !std::mem::replace(&mut self.complained, true) {
            log::warn!(
                "podpick: no stream to the controller at cluster {:?}: {cause}; retrying",
                self.cluster
            );
        }
        line.record_connected(false);
        line.close();
        (self.phase, self.deadline) = (Phase::Closed, now + RETRY);
    }

    fn reject(&self, line: &mut dyn Line, version: u64, rejection: String) {
        log::warn!("podpick: keeping the last good state, and rejecting version {version}: {rejection}");
        self.send(line, ToController { ack: Some(Ack { version, rejection }), ..ToController::default() });
    }

    fn send(&self, line: &mut dyn Line, message: ToController) {
        if message != ToController::default() {
            line.send(&message.encode_to_vec());
        }
    }
}
