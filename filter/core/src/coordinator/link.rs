//! Keeps the stream to the controller open, and queues what the host is to do with it.

use std::collections::VecDeque;
use std::fmt;

use podpick_wire::config::PluginConfig;
use podpick_wire::stream::{Ack, Hello, PROTOCOL, ToController, ToGateway, Warnings};

use crate::router::{Reach, ReportScope};
use crate::{MILLISECOND, Micros, SECOND};

/// The pause before the next stream is opened. It is short, since a standby turns streams away until one finds the leader.
const RETRY: Micros = 250 * MILLISECOND;
/// The controller speaks several times a second. Envoy would buffer our reports to a frozen one for ever.
const SILENCE: Micros = 2 * SECOND;

const GRPC_UNIMPLEMENTED: u32 = 12;
const GRPC_UNAVAILABLE: u32 = 14;
const GRPC_UNAUTHENTICATED: u32 = 16;

/// Something for the host to do. There is at most one stream at a time.
#[derive(Debug, PartialEq)]
pub enum Effect {
    OpenStream,
    Send(Box<ToController>),
    /// It comes after a close by the controller too.
    CloseStream,
    /// The controller has answered on a new stream.
    Connected,
    /// It comes about ten times a second, for the host's own periodic work.
    Upkeep,
}

/// Why a stream has ended, or never began.
#[derive(Clone, Copy)]
pub enum Closure {
    /// The host could not even try.
    NoCluster,
    Silence,
    GrpcStatus(u32),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Closed,
    Opening,
    /// The controller has spoken on this stream.
    Up,
}

#[derive(Default)]
pub(super) struct Link {
    hello: Hello,
    cluster: String,
    phase: Phase,
    /// When to give the stream up, or to open the next.
    pub deadline: Micros,
    /// A stream has ended, and the controller has not spoken since.
    is_cut_off: bool,
    /// The version that has been acknowledged on this stream.
    acknowledged: Option<u64>,
    next_reports: ReportScope,
    /// The warnings that the controller has on this stream.
    warnings: Vec<String>,
    /// How many other gateways the controller has, once it has said.
    peers: Option<u32>,
    effects: VecDeque<Effect>,
}

impl Link {
    pub fn new(config: &PluginConfig, hello: Hello) -> Self {
        let hello = Hello { config: config.to_json(), protocol: PROTOCOL, ..hello };
        Self { hello, cluster: config.controller.cluster.clone(), ..Self::default() }
    }

    /// Starts again in the next epoch, so that the controller can tell which stream speaks for the gateway.
    pub fn handle_config(&mut self, config: &PluginConfig) {
        *self = Self::new(config, Hello { epoch: self.hello.epoch + 1, ..self.hello.clone() });
    }

    /// `last_relayed` goes into the hello, if a stream is opened.
    pub fn handle_tick(&mut self, now: Micros, last_relayed: u64) {
        if now < self.deadline {
            return;
        }
        if self.phase != Phase::Closed {
            return self.handle_close(now, Closure::Silence);
        }
        self.phase = Phase::Opening;
        self.deadline = now + SILENCE;
        self.push(Effect::OpenStream);
        let hello = Hello { last_relayed, ..self.hello.clone() };
        self.send(ToController { hello: Some(hello), ..ToController::default() });
    }

    /// Returns the message, or rejects one that could not be read.
    pub fn handle_message(&mut self, now: Micros, message: Result<ToGateway, String>) -> Option<ToGateway> {
        // It is from the stream of an earlier config, which the host has yet to replace.
        if self.phase == Phase::Closed {
            return None;
        }
        self.deadline = now + SILENCE;
        if self.phase != Phase::Up {
            log::info!("podpick: connected to the controller");
            self.phase = Phase::Up;
            self.is_cut_off = false;
            self.acknowledged = None;
            self.warnings.clear();
            self.next_reports = ReportScope::All;
            self.push(Effect::Connected);
        }
        let message = message.map_err(|cause| self.reject(0, cause)).ok()?;
        self.peers = message.peers.or(self.peers);
        Some(message)
    }

    pub fn handle_close(&mut self, now: Micros, closure: Closure) {
        if !self.is_cut_off {
            log::warn!(
                "podpick: no stream to the controller at cluster {:?}: {closure}; retrying",
                self.cluster
            );
        }
        self.is_cut_off = true;
        self.phase = Phase::Closed;
        self.deadline = now + RETRY;
        self.effects.retain(|effect| !matches!(effect, Effect::Send(_)));
        self.push(Effect::CloseStream);
    }

    /// A state has been accepted. It is acknowledged even if its version is the one before, as after a resync.
    pub fn handle_accepted_state(&mut self) {
        self.acknowledged = None;
    }

    pub fn acknowledge(&mut self, version: u64) {
        if self.phase == Phase::Up && self.acknowledged != Some(version) {
            self.acknowledged = Some(version);
            let ack = Some(Ack { version, rejection: String::new() });
            self.send(ToController { ack, ..ToController::default() });
        }
    }

    pub fn reject(&mut self, version: u64, rejection: String) {
        log::warn!("podpick: keeping the last good state, and rejecting version {version}: {rejection}");
        self.send(ToController { ack: Some(Ack { version, rejection }), ..ToController::default() });
    }

    /// Which reports the controller needs next. `None` while it cannot be sent any.
    pub fn take_report_scope(&mut self) -> Option<ReportScope> {
        (self.phase == Phase::Up).then(|| std::mem::replace(&mut self.next_reports, ReportScope::Changed))
    }

    pub fn set_warnings(&mut self, texts: Vec<String>) {
        if self.phase == Phase::Up && texts != self.warnings {
            self.warnings.clone_from(&texts);
            self.send(ToController { warnings: Some(Warnings { texts }), ..ToController::default() });
        }
    }

    pub fn has_peers(&self) -> bool {
        self.phase == Phase::Up && self.peers > Some(0)
    }

    pub fn reach(&self) -> Reach {
        match (self.is_cut_off, self.peers) {
            (false, _) => Reach::Connected,
            (true, Some(0)) => Reach::CutOffAlone,
            (true, _) => Reach::CutOffFromPeers,
        }
    }

    pub fn send(&mut self, message: ToController) {
        if message != ToController::default() {
            self.push(Effect::Send(Box::new(message)));
        }
    }

    pub fn push(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }
}

impl fmt::Display for Closure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::NoCluster => f.write_str("Envoy has no such cluster, or no host in it"),
            Self::Silence => f.write_str("it has gone silent"),
            Self::GrpcStatus(GRPC_UNIMPLEMENTED) => {
                f.write_str("that is not a podpick controller's gRPC port")
            }
            Self::GrpcStatus(GRPC_UNAVAILABLE) => f.write_str("it cannot be reached, or is a standby"),
            Self::GrpcStatus(GRPC_UNAUTHENTICATED) => {
                f.write_str("it wants a token, and PODPICK_TOKEN is missing or wrong in Envoy's environment")
            }
            Self::GrpcStatus(code) => write!(f, "the stream ended with gRPC status {code}"),
        }
    }
}
