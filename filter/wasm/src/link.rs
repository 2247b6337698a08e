//! The owner's stream to the controller: opening it, noticing that it is dead, and opening it again.

use podpick_core::{MILLISECOND, Micros, SECOND};
use podpick_wire::config::ControllerConfig;
use podpick_wire::stream::{Hello, ToController};
use prost::Message;

use crate::host::{Host, Stat, StreamToken};

const RETRY: Micros = 250 * MILLISECOND;
/// The controller speaks several times a second. Envoy would buffer our reports to a frozen one for ever.
const SILENCE: Micros = 2 * SECOND;

pub struct Link {
    controller: ControllerConfig,
    hello: Hello,
    token: Option<StreamToken>,
    /// The controller has spoken on this stream.
    up: bool,
    /// When to give the stream up, or to open the next.
    deadline: Micros,
    complained: bool,
}

impl Link {
    pub fn new(controller: ControllerConfig, hello: Hello) -> Self {
        Self { controller, hello, token: None, up: false, deadline: 0, complained: false }
    }

    pub fn is_up(&self) -> bool {
        self.up
    }

    pub fn owns(&self, token: StreamToken) -> bool {
        self.token == Some(token)
    }

    pub fn handle_tick(&mut self, host: &dyn Host, now: Micros) {
        if now < self.deadline {
            return;
        }
        if self.token.is_some() {
            return self.handle_loss(host, now, "it has gone silent");
        }
        self.token = host.open_stream(&self.controller);
        self.deadline = now + SILENCE;
        match self.token {
            Some(_) => {
                self.send(host, &ToController { hello: Some(self.hello.clone()), ..ToController::default() })
            }
            None => self.handle_loss(host, now, "Envoy has no such cluster, or no host in it"),
        }
    }

    /// Returns whether this is the stream's first message.
    pub fn handle_message(&mut self, host: &dyn Host, now: Micros) -> bool {
        self.deadline = now + SILENCE;
        let first = !std::mem::replace(&mut self.up, true);
        if first {
            log::info!("podpick: connected to the controller");
            host.record(Stat::ControllerConnected, 1);
            self.complained = false;
        }
        first
    }

    pub fn handle_loss(&mut self, host: &dyn Host, now: Micros, cause: &str) {
        if !std::mem::replace(&mut self.complained, true) {
            let cluster = &self.controller.cluster;
            log::warn!("podpick: no stream to the controller at cluster {cluster:?}: {cause}; retrying");
        }
        host.record(Stat::ControllerConnected, 0);
        self.close(host);
        self.deadline = now + RETRY;
    }

    pub fn send(&self, host: &dyn Host, message: &ToController) {
        if let Some(token) = self.token {
            host.send_on_stream(token, &message.encode_to_vec());
        }
    }

    /// Needed after a remote close too: until then, Envoy keeps its record of the stream.
    pub fn close(&mut self, host: &dyn Host) {
        self.up = false;
        if let Some(token) = self.token.take() {
            host.cancel_stream(token);
        }
    }
}
