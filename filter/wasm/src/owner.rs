//! The one VM in an Envoy that holds the Router and speaks to the controller.

use podpick_core::directory::Directory;
use podpick_core::event::{Decision, Pick, RequestId};
use podpick_core::link::{Line, Link};
use podpick_core::local::Pressures;
use podpick_core::router::Router;
use podpick_core::{MILLISECOND, Micros, SECOND};
use podpick_wire::config::{ControllerConfig, PluginConfig};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::host::{ContextId, Host, Stat, StreamToken};
use crate::mail::{Census, Mail, News, Note};
use crate::roster::{Seat, VmId};
use crate::shared::{HANDOVER, PRESSURES, find_config};

/// A new owner keeps its queues shut for at most this long, while it waits to hear what is in flight.
const LONGEST_CENSUS: Micros = SECOND;
/// Requests that waited under the last owner get this long to join the queue again, ahead of newcomers.
const TIME_TO_ASK_AGAIN: Micros = 20 * MILLISECOND;

struct Stream {
    controller: ControllerConfig,
    token: Option<StreamToken>,
}

impl Stream {
    fn on<'a>(&'a mut self, host: &'a dyn Host) -> impl Line + 'a {
        HostLine(host, self)
    }
}

struct HostLine<'a>(&'a dyn Host, &'a mut Stream);

impl Line for HostLine<'_> {
    fn open(&mut self) -> bool {
        self.1.token = self.0.open_stream(&self.1.controller);
        self.1.token.is_some()
    }

    fn send(&mut self, message: &[u8]) {
        self.1.token.into_iter().for_each(|token| self.0.send_on_stream(token, message));
    }

    /// Until this, Envoy keeps its record of a stream that the other side has closed.
    fn close(&mut self) {
        self.1.token.take().into_iter().for_each(|token| self.0.cancel_stream(token));
    }

    fn record_connected(&mut self, connected: bool) {
        self.0.record(Stat::ControllerConnected, connected.into());
    }
}

pub struct Owner {
    pub router: Router,
    link: Link,
    stream: Stream,
    pressures: Pressures,
    /// The plugin_configs of other listeners, by their generation.
    other_configs: FxHashMap<u64, Option<PluginConfig>>,
    /// The VMs that have yet to list their open requests. Until they have, a pod may look emptier than it is.
    uncounted: FxHashSet<VmId>,
}

impl Owner {
    pub fn new(
        host: &dyn Host,
        now: Micros,
        config: &PluginConfig,
        seat: &Seat,
        directory: Option<&Directory>,
    ) -> Self {
        let mut router = Router::new(config.clone(), host.wall_time() ^ seat.roster.epoch << 56);
        if let Some(directory) = directory {
            router.handle_state(now, directory);
        }
        router.open_queues_at(now + LONGEST_CENSUS);
        Self {
            other_configs: FxHashMap::default(),
            uncounted: seat.roster.members.iter().map(|member| member.id).collect(),
            router,
            link: Link::new(config, seat.roster.gateway.clone(), seat.roster.epoch),
            stream: Stream { controller: config.controller.clone(), token: None },
            pressures: Pressures::default(),
        }
    }

    pub fn owns(&self, token: StreamToken) -> bool {
        self.stream.token == Some(token)
    }

    pub fn is_busy(&self) -> bool {
        self.link.is_busy(&self.router)
    }

    /// Decides for a request on this VM.
    pub fn pick(
        &mut self,
        host: &dyn Host,
        now: Micros,
        seat: &Seat,
        context: ContextId,
        pick: Pick,
    ) -> Decision {
        let decision = self.router.pick(now, request_id(seat.me.id, context), pick);
        self.send_news(host, now, seat);
        decision
    }

    /// Applies a worker's news, and answers its questions.
    pub fn handle_mail(&mut self, host: &dyn Host, now: Micros, seat: &Seat, mail: Mail) {
        let mut reply = seat.mail_to(mail.from);
        let config = if mail.generation == seat.me.generation {
            &None
        } else {
            &*self.other_configs.entry(mail.generation).or_insert_with(|| find_config(host, mail.reply_queue))
        };
        for Note { context, news, has_waited } in mail.notes {
            let id = request_id(mail.from, context);
            match news {
                Some(News::Ask(pick)) => {
                    // A reload applies to the requests that were waiting too.
                    let is_inherited =
                        has_waited && seat.roster.has_just_replaced(mail.generation, host.wall_time());
                    let decision = match config {
                        Some(config) if !is_inherited => self.router.pick_under(config, now, id, pick),
                        _ => self.router.pick(now, id, pick),
                    };
                    reply.notes.push(Note::new(context, Some(News::Decided(decision))));
                }
                Some(News::Live(live)) => self.router.adopt(now, id, live),
                Some(News::Progress(progress)) => self.router.handle_progress(now, id, &progress),
                Some(News::Decided(_)) | None => {}
            }
        }
        if let Some(census) = mail.census {
            reply.notes.extend(self.handle_census(now, mail.from, census));
            self.count_in(now, |vm| vm == mail.from);
        }
        if !reply.notes.is_empty() {
            reply.send(host, mail.reply_queue);
        }
        self.send_news(host, now, seat);
    }

    /// Returns a new state, for the caller to publish.
    pub fn handle_message(
        &mut self,
        host: &dyn Host,
        now: Micros,
        seat: &Seat,
        message: Option<&[u8]>,
    ) -> Option<Directory> {
        let directory = self.link.handle_message(now, &mut self.stream.on(host), &mut self.router, message);
        self.send_news(host, now, seat);
        directory
    }

    pub fn handle_close(&mut self, host: &dyn Host, now: Micros, code: u32) {
        self.link.handle_close(now, &mut self.stream.on(host), &mut self.router, code);
    }

    /// Acts on a fresh copy of the roster.
    pub fn handle_roster(&mut self, host: &dyn Host, now: Micros, seat: &Seat) {
        let roster = &seat.roster;
        if roster.version != 0 && roster.members.iter().all(|member| member.version == roster.version) {
            self.link.acknowledge(&mut self.stream.on(host), roster.version);
        }
        self.other_configs
            .retain(|&generation, _| roster.members.iter().any(|member| member.generation == generation));
        self.count_in(now, |vm| roster.member(vm).is_none());
        // A trapped VM never reports the end of its requests.
        self.router.release_lost(now, |id| roster.member(vm_of(id)).is_none());
        if let Some((_, memory)) = HANDOVER.update(host, std::mem::take) {
            self.router.import(now, memory);
        }
    }

    pub fn handle_tick(&mut self, host: &dyn Host, now: Micros, seat: &Seat) {
        if self.link.handle_tick(now, &mut self.stream.on(host), &mut self.router) {
            let pressures = self.router.pressures(now);
            if pressures != self.pressures {
                PRESSURES.set(host, &pressures);
                self.pressures = pressures;
            }
        }
        self.send_news(host, now, seat);
    }

    /// Leaves what the Router has learned and counted to the next owner.
    pub fn hand_over(mut self, host: &dyn Host, now: Micros) {
        self.stream.on(host).close();
        HANDOVER.set(host, &self.router.export(now));
    }

    /// Stops waiting for the census of the VMs that are `done`.
    fn count_in(&mut self, now: Micros, done: impl Fn(VmId) -> bool) {
        if !self.uncounted.is_empty() {
            self.uncounted.retain(|&vm| !done(vm));
            if self.uncounted.is_empty() {
                self.router.open_queues_at(now + TIME_TO_ASK_AGAIN);
            }
        }
    }

    /// Sends workers the decisions on requests that have left a queue, and other gateways our events.
    fn send_news(&mut self, host: &dyn Host, now: Micros, seat: &Seat) {
        while let Some((id, decision)) = self.router.poll_decision() {
            if let Some(queue) = seat.roster.member(vm_of(id)).and_then(|member| member.queue) {
                let note = Note::new(id as ContextId, Some(News::Decided(decision)));
                Mail { notes: vec![note], ..seat.mail_to(vm_of(id)) }.send(host, queue);
            }
        }
        self.link.relay(now, &mut self.stream.on(host), &mut self.router);
    }

    /// Makes the ledger agree with a worker's own list of its requests. Returns those that it must ask for again.
    fn handle_census(&mut self, now: Micros, vm: VmId, census: Census) -> Vec<Note> {
        let open: FxHashSet<_> = census.requests.iter().map(|note| request_id(vm, note.context)).collect();
        self.router.release_lost(now, |id| vm_of(id) == vm && !open.contains(&id));
        let mut unknown = census.requests;
        unknown.retain(|note| !self.router.knows(request_id(vm, note.context)));
        for note in unknown.extract_if(.., |note| note.news.is_some()) {
            if let Some(News::Live(live)) = note.news {
                self.router.adopt(now, request_id(vm, note.context), live);
            }
        }
        unknown.sort_by_key(|note| note.context);
        unknown
    }
}

fn request_id(vm: VmId, context: ContextId) -> RequestId {
    u64::from(vm) << 32 | u64::from(context)
}

fn vm_of(id: RequestId) -> VmId {
    (id >> 32) as VmId
}
