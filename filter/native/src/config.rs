//! One plugin_config. While it is the newest, it ticks the coordinator and carries its stream to the controller.

use std::cell::RefCell;
use std::mem;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use podpick_core::coordinator::{Closure, Effect};
use podpick_core::directory::Directory;
use podpick_core::{MILLISECOND, Micros};
use podpick_wire::config::PluginConfig;
use podpick_wire::names::{GRPC_METHOD, GRPC_SERVICE};
use podpick_wire::state::State;
use podpick_wire::stream::ToGateway;
use prost::Message;

use crate::context::Context;
use crate::envoy::abi::FilterHandle;
use crate::envoy::{ConfigHandle, Waker};
use crate::gateway::{Gateway, MAKE_WAY, Shared};
use crate::inbox::{Inbox, frame};
use crate::lock::lock;
use crate::request::Request;
use crate::stats::Stats;
use crate::ticker::Ticker;

/// How often the watched requests are woken. A stalled upload times out at most this much late.
const WATCH_PERIOD: Micros = 500 * MILLISECOND;

struct OpenStream {
    id: u64,
    inbox: Inbox,
}

pub struct Config {
    context: Arc<Context>,
    stats: Stats,
    waker: Arc<Waker>,
    /// `None` while Envoy is only checking its configuration.
    ticker: Option<Ticker>,
    /// The stream's hooks can run within any call on it, so they only fill its inbox and ask for a wake-up.
    stream: Mutex<Option<OpenStream>>,
    watch_due: Mutex<Micros>,
    main_thread: ThreadId,
}

impl Config {
    pub fn new(envoy: ConfigHandle, text: &[u8]) -> Result<Self, String> {
        let config = PluginConfig::parse(text).map_err(|cause| format!("invalid plugin_config: {cause}"))?;
        let gateway = Gateway::get(&config);
        let waker = Arc::new(Waker::of_config(envoy));
        let mut ticker = None;
        if !envoy.is_validating() {
            let started = Ticker::start(waker.clone());
            ticker = Some(started.map_err(|error| format!("cannot start a thread: {error}"))?);
        }
        let serial = gateway.next_serial();
        let replaced = gateway.with(|shared, _| {
            shared.configs.push((serial, waker.clone()));
            shared.configs.iter().nth_back(1).map(|(_, waker)| waker.clone())
        });
        // It then closes its stream before Envoy lets go of it. Later, a request that outlives it could have Envoy
        // reset that stream from a worker's thread.
        if let Some(replaced) = replaced {
            replaced.wake();
        }
        gateway.handle_new_config();
        envoy.succeed_other_copy(&MAKE_WAY);
        if gateway.is_first
            && gateway.directory().is_none()
            && let Some(directory) = state_of_older_module(envoy)
        {
            gateway.with(|shared, now| shared.coordinator.handle_kept_state(now, directory.clone()));
            gateway.set_directory(directory);
        }
        Ok(Self {
            context: Arc::new(Context { serial, config, gateway }),
            stats: Stats::define(envoy),
            waker,
            ticker,
            stream: Mutex::default(),
            watch_due: Mutex::default(),
            main_thread: thread::current().id(),
        })
    }

    pub fn new_request(&self, handle: FilterHandle<'static>) -> Rc<RefCell<Request>> {
        self.context.gateway.handle_new_request();
        Request::new(self.context.clone(), handle)
    }

    /// Something has come on the stream with this id.
    pub fn receive(&self, id: u64, fill: impl FnOnce(&mut Inbox)) {
        let mut stream = lock(&self.stream);
        let Some(OpenStream { inbox, .. }) = stream.as_mut().filter(|open| open.id == id) else { return };
        fill(inbox);
        let has_news = !inbox.messages.is_empty() || inbox.closed.is_some();
        drop(stream);
        if has_news {
            self.waker.wake();
        }
    }

    /// On the main thread, for a tick or for news on the stream.
    pub fn handle_wake(&self, envoy: ConfigHandle) {
        let gateway = &self.context.gateway;
        if !gateway.with(|shared, now| self.drive_coordinator(envoy, shared, now)) {
            self.close_stream(envoy);
            return;
        }
        if gateway.has_made_way() {
            self.close_stream(envoy);
        }
        // Effects are carried out without the lock, so that workers can pick meanwhile.
        while let Some(effect) = gateway.with(|shared, now| shared.coordinator.poll_effect(now)) {
            self.carry_out(envoy, effect);
        }
        gateway.with(|shared, _| shared.alarm = self.ticker.as_ref().map(Ticker::alarm));
    }

    /// Returns false, and does nothing, if a newer config has the coordinator.
    fn drive_coordinator(&self, envoy: ConfigHandle, shared: &mut Shared, now: Micros) -> bool {
        let Context { serial, config, gateway } = &*self.context;
        if shared.configs.last().is_none_or(|(newest, _)| newest != serial) {
            shared.leader.take_if(|leader| leader == serial);
            return false;
        }
        let coordinator = &mut shared.coordinator;
        if shared.leader != Some(*serial) {
            shared.leader = Some(*serial);
            self.close_stream(envoy);
            coordinator.handle_config(now, config);
        }
        let inbox =
            lock(&self.stream).as_mut().map(|open| (mem::take(&mut open.inbox.messages), open.inbox.closed));
        let (messages, closed) = inbox.unwrap_or_default();
        for message in messages {
            coordinator.handle_message(now, ToGateway::read(message.as_deref()));
        }
        if let Some(directory) = coordinator.poll_state() {
            let version = directory.state().version;
            if gateway.is_first {
                envoy.leave_state(directory.state().encode_to_vec());
            }
            gateway.set_directory(directory);
            envoy.record(self.stats.state_version, [], version);
            coordinator.handle_state_in_use(version);
        }
        if let Some(code) = closed {
            coordinator.handle_stream_closed(now, Closure::GrpcStatus(code));
        }
        coordinator.handle_timeout(now);
        true
    }

    fn carry_out(&self, envoy: ConfigHandle, effect: Effect) {
        match effect {
            Effect::OpenStream if self.context.gateway.has_made_way() => {}
            Effect::OpenStream => self.open_stream(envoy),
            Effect::Send(message) => {
                let id = lock(&self.stream).as_ref().map(|open| open.id);
                if let Some(id) = id {
                    envoy.send_on_stream(id, &frame(&message.encode_to_vec()));
                }
            }
            Effect::CloseStream => {
                envoy.record(self.stats.controller_connected, [], 0);
                self.close_stream(envoy);
            }
            Effect::Connected => envoy.record(self.stats.controller_connected, [], 1),
            Effect::Upkeep => {
                let picks = self.context.gateway.with(|shared, _| mem::take(&mut shared.picks));
                self.stats.record_picks(envoy, picks);
                self.wake_watched();
            }
        }
    }

    fn open_stream(&self, envoy: ConfigHandle) {
        let path = format!("/{GRPC_SERVICE}/{GRPC_METHOD}");
        let headers = [
            [":method", "POST"],
            [":path", &path],
            [":authority", "podpick"],
            ["content-type", "application/grpc"],
            ["te", "trailers"],
        ];
        match envoy.open_stream(&self.context.config.controller.cluster, &headers) {
            Some(id) => *lock(&self.stream) = Some(OpenStream { id, inbox: Inbox::default() }),
            None => self
                .context
                .gateway
                .with(|shared, now| shared.coordinator.handle_stream_closed(now, Closure::NoCluster)),
        }
    }

    fn close_stream(&self, envoy: ConfigHandle) {
        let open = lock(&self.stream).take();
        if let Some(open) = open {
            envoy.reset_stream(open.id);
        }
    }

    /// Has each of them check its upload and its gate.
    fn wake_watched(&self) {
        let (gateway, mut due) = (&self.context.gateway, lock(&self.watch_due));
        if gateway.now() >= *due {
            *due = gateway.now() + WATCH_PERIOD;
            for waker in lock(&gateway.watched).values() {
                waker.wake();
            }
        }
    }
}

impl Drop for Config {
    /// Envoy resets the stream itself, on whichever thread has let go of the config last.
    fn drop(&mut self) {
        if lock(&self.stream).is_some() && thread::current().id() != self.main_thread {
            log::error!(
                "podpick: Envoy resets the stream to the controller from the wrong thread, and may crash"
            );
        }
        self.context.gateway.with(|shared, _| {
            shared.configs.retain(|(serial, _)| *serial != self.context.serial);
            shared.leader.take_if(|leader| *leader == self.context.serial);
        });
    }
}

fn state_of_older_module(envoy: ConfigHandle) -> Option<Arc<Directory>> {
    let state = State::decode(envoy.find_state()?.as_slice()).ok()?;
    Directory::new(state).ok().map(Arc::new)
}
