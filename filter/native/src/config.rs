//! One plugin_config. While it is the newest, it drives the Router's clock and its stream to the controller.

use std::mem;
use std::sync::{Arc, Mutex};

use podpick_core::directory::Directory;
use podpick_core::link::{BUSY_TICK, IDLE_AFTER, IDLE_TICK, Line, Link};
use podpick_core::{MILLISECOND, Micros};
use podpick_wire::config::PluginConfig;
use podpick_wire::names::{GRPC_METHOD, GRPC_SERVICE};
use podpick_wire::state::State;
use prost::Message;

use crate::envoy::{ConfigHandle, Waker};
use crate::gateway::{Gateway, Shared};
use crate::inbox::{Inbox, frame};
use crate::lock;
use crate::request::Request;
use crate::stats::Stats;
use crate::ticker::Ticker;

const UPLOAD_CHECK: Micros = 500 * MILLISECOND;

/// What a request needs of the config that it began under.
pub struct Context {
    pub serial: u64,
    pub config: PluginConfig,
    pub gateway: Arc<Gateway>,
}

pub struct Config {
    context: Arc<Context>,
    stats: Stats,
    waker: Arc<Waker>,
    ticker: Option<Ticker>,
    /// The open stream's id, and what has come on it. Its hooks can run within any call on the stream, so they
    /// only fill this and ask for a wake-up.
    stream: Mutex<Option<(u64, Inbox)>>,
    last_busy: Mutex<Option<Micros>>,
    uploads_due: Mutex<Micros>,
}

impl Config {
    pub fn new(envoy: ConfigHandle, text: &[u8]) -> Result<Self, String> {
        let config = PluginConfig::parse(text).map_err(|cause| format!("invalid plugin_config: {cause}"))?;
        let (gateway, waker) = (Gateway::get(&config), Arc::new(Waker::of_config(envoy)));
        let for_ticks = waker.clone();
        let ticker = (!envoy.is_validating()).then(|| Ticker::start(move || for_ticks.wake())).transpose();
        let ticker = ticker.map_err(|error| format!("cannot start a thread: {error}"))?;
        let serial = gateway.next_serial();
        let left = (gateway.is_first && gateway.directory().is_none()).then(|| envoy.find_state()).flatten();
        let left = left.and_then(|bytes| Directory::new(State::decode(bytes.as_slice()).ok()?).ok());
        gateway.with(|shared, now| {
            shared.configs.push(serial);
            if let Some(directory) = left {
                shared.router.handle_state(now, &directory);
                gateway.set_directory(directory);
            }
        });
        Ok(Self {
            context: Arc::new(Context { serial, config, gateway }),
            stats: Stats::define(envoy),
            waker,
            ticker,
            stream: Mutex::default(),
            last_busy: Mutex::default(),
            uploads_due: Mutex::default(),
        })
    }

    pub fn new_request(&self) -> Request {
        Request::new(self.context.clone())
    }

    pub fn receive(&self, id: u64, fill: impl FnOnce(&mut Inbox)) {
        let mut stream = lock(&self.stream);
        let Some((_, inbox)) = stream.as_mut().filter(|(open, _)| *open == id) else { return };
        fill(inbox);
        let has_news = !inbox.messages.is_empty() || inbox.closed.is_some();
        drop(stream);
        if has_news {
            self.waker.wake();
        }
    }

    /// On the main thread, for a tick or for news on the stream.
    pub fn handle_wake(&self, envoy: ConfigHandle) {
        let mut line = EnvoyLine { envoy, config: self, outgoing: Vec::new() };
        let picks = self.context.gateway.with(|shared, now| {
            if shared.configs.last() != Some(&self.context.serial) {
                line.close();
                self.set_period(IDLE_TICK);
                return None;
            }
            self.lead(shared, now, &mut line).then(|| mem::take(&mut shared.picks))
        });
        line.flush();
        if let Some(picks) = picks {
            self.stats.record_picks(envoy, picks);
            self.wake_uploads();
        }
    }

    /// Has each request whose body is still to come check that it has not stalled.
    fn wake_uploads(&self) {
        let (gateway, mut due) = (&self.context.gateway, lock(&self.uploads_due));
        if gateway.now() >= *due {
            *due = gateway.now() + UPLOAD_CHECK;
            lock(&gateway.uploads).values().for_each(Waker::wake);
        }
    }

    /// Returns true about ten times a second.
    fn lead(&self, shared: &mut Shared, now: Micros, line: &mut EnvoyLine) -> bool {
        let Context { config, gateway, .. } = &*self.context;
        let router = &mut shared.router;
        shared.link.take_if(|(holder, _)| *holder != self.context.serial);
        let (_, link) = shared.link.get_or_insert_with(|| {
            line.close();
            router.set_config(now, config.clone(), gateway.directory().as_deref());
            (self.context.serial, Link::new(config, gateway.id.clone(), gateway.next_serial()))
        });

        let news =
            lock(&self.stream).as_mut().map(|(_, inbox)| (mem::take(&mut inbox.messages), inbox.closed));
        let (messages, closed) = news.unwrap_or_default();
        for message in messages {
            if let Some(directory) = link.handle_message(now, line, router, message.as_deref()) {
                let version = directory.state().version;
                if gateway.is_first {
                    line.envoy.leave_state(directory.state().encode_to_vec());
                }
                gateway.set_directory(directory);
                line.envoy.record(self.stats.state_version, [], version);
                link.acknowledge(line, version);
            }
        }
        if let Some(code) = closed {
            link.handle_close(now, line, router, code);
        }

        let mut last_busy = lock(&self.last_busy);
        *last_busy =
            if link.is_busy(router) { Some(now) } else { last_busy.filter(|&then| now < then + IDLE_AFTER) };
        self.set_period(if last_busy.is_some() { BUSY_TICK } else { IDLE_TICK });
        shared.alarm = last_busy.is_none().then(|| self.waker.clone());
        link.handle_tick(now, line, router)
    }

    fn set_period(&self, period: Micros) {
        self.ticker.iter().for_each(|ticker| ticker.set_period(period));
    }
}

impl Drop for Config {
    /// Envoy resets the stream itself.
    fn drop(&mut self) {
        self.context.gateway.with(|shared, _| {
            shared.configs.retain(|&serial| serial != self.context.serial);
            shared.link.take_if(|(holder, _)| *holder == self.context.serial);
        });
    }
}

struct EnvoyLine<'a> {
    envoy: ConfigHandle<'a>,
    config: &'a Config,
    /// Sent once the workers can pick again.
    outgoing: Vec<u8>,
}

impl EnvoyLine<'_> {
    fn flush(self) {
        let id = lock(&self.config.stream).as_ref().map(|(id, _)| *id);
        if let Some(id) = id.filter(|_| !self.outgoing.is_empty()) {
            self.envoy.send_on_stream(id, &self.outgoing);
        }
    }
}

impl Line for EnvoyLine<'_> {
    fn open(&mut self) -> bool {
        let path = format!("/{GRPC_SERVICE}/{GRPC_METHOD}");
        let headers = [
            [":method", "POST"],
            [":path", &path],
            [":authority", "podpick"],
            ["content-type", "application/grpc"],
            ["te", "trailers"],
        ];
        let id = self.envoy.open_stream(&self.config.context.config.controller.cluster, &headers);
        *lock(&self.config.stream) = id.map(|id| (id, Inbox::default()));
        id.is_some()
    }

    fn send(&mut self, message: &[u8]) {
        self.outgoing.extend(frame(message));
    }

    fn close(&mut self) {
        self.outgoing.clear();
        let open = lock(&self.config.stream).take();
        open.into_iter().for_each(|(id, _)| self.envoy.reset_stream(id));
    }

    fn record_connected(&mut self, connected: bool) {
        self.envoy.record(self.config.stats.controller_connected, [], connected.into());
    }
}
