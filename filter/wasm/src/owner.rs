//! The one VM in an Envoy that holds the Router and speaks to the controller.

use podpick_core::directory::Directory;
use podpick_core::event::RequestId;
use podpick_core::local::Pressures;
use podpick_core::router::Router;
use podpick_core::{MILLISECOND, Micros};
use podpick_wire::config::PluginConfig;
use podpick_wire::state::State;
use podpick_wire::stream::{Ack, Hello, PodCache, Report, ToController};
use prost::Message;
use rustc_hash::FxHashSet;

use crate::clock::Every;
use crate::host::{ContextId, Host, Stat};
use crate::link::Link;
use crate::mail::{Census, Mail, News, Note};
use crate::roster::{Seat, VmId};
use crate::shared::{HANDOVER, PRESSURES, STATE};

const UPKEEP: Micros = 100 * MILLISECOND;
/// Reloads while the controller is away would otherwise pile these up.
const MAX_SETTLED_REPORTS: usize = 1 << 16;

/// What an owner leaves in shared data for the next.
#[derive(Clone, PartialEq, Message)]
pub struct Handover {
    #[prost(message, repeated, tag = "1")]
    caches: Vec<PodCache>,
    #[prost(message, repeated, tag = "2")]
    reports: Vec<Report>,
}

pub struct Owner {
    pub router: Router,
    pub link: Link,
    /// The version acknowledged on the current stream.
    acknowledged: Option<u64>,
    /// The controller has not had every endpoint's report on the current stream.
    report_all: bool,
    settled: Vec<Report>,
    pressures: Pressures,
    upkeep: Every,
}

impl Owner {
    pub fn new(host: &dyn Host, config: &PluginConfig, seat: &Seat, directory: Option<&Directory>) -> Self {
        let mut router = Router::new(host.wall_time() ^ seat.roster.epoch << 56);
        if let Some(directory) = directory {
            router.handle_state(directory);
        }
        let hello = Hello {
            gateway: seat.roster.gateway.clone(),
            epoch: seat.roster.epoch,
            config: config.to_json(),
        };
        Self {
            router,
            link: Link::new(config.controller.clone(), hello),
            acknowledged: None,
            report_all: true,
            settled: Vec::new(),
            pressures: Pressures::default(),
            upkeep: Every::new(UPKEEP),
        }
    }

    /// Applies a worker's news, and answers its questions.
    pub fn handle_mail(&mut self, host: &dyn Host, now: Micros, seat: &Seat, mail: Mail) {
        let mut reply = seat.mail_to(mail.from);
        for Note { context, news } in mail.notes {
            let id = request_id(mail.from, context);
            match news {
                Some(News::Ask(pick)) => {
                    reply
                        .notes
                        .push(Note { context, news: Some(News::Decided(self.router.pick(now, id, pick))) });
                }
                Some(News::Live(live)) => self.router.adopt(now, id, live),
                Some(News::Progress(progress)) => self.router.handle_progress(now, id, &progress),
                Some(News::Decided(_)) | None => {}
            }
        }
        if !reply.notes.is_empty() {
            reply.send(host, mail.reply_queue);
        }
        if let Some(census) = mail.census {
            self.handle_census(now, mail.from, census);
        }
    }

    pub fn handle_new_stream(&mut self) {
        self.acknowledged = None;
        self.report_all = true;
    }

    /// Publishes a state to all VMs, or rejects it and leaves the last one in force.
    pub fn handle_state(&mut self, host: &dyn Host, seat: &mut Seat, state: State) {
        let version = state.version;
        match Directory::new(state) {
            Ok(directory) => {
                self.acknowledged = None;
                STATE.set(host, directory.state());
                seat.announce(host, version);
                host.record(Stat::StateVersion, version);
            }
            Err(cause) => self.reject(host, seat, version, cause),
        }
    }

    pub fn reject(&mut self, host: &dyn Host, seat: &Seat, version: u64, rejection: String) {
        log::warn!("podpick: keeping state {} and rejecting {version}: {rejection}", seat.roster.version);
        self.link
            .send(host, &ToController { ack: Some(Ack { version, rejection }), ..ToController::default() });
    }

    /// Acts on a fresh copy of the roster.
    pub fn handle_roster(&mut self, host: &dyn Host, now: Micros, seat: &Seat) {
        let roster = &seat.roster;
        let version = roster.version;
        let in_force = version != 0 && roster.members.iter().all(|member| member.version == version);
        if in_force && self.link.is_up() && self.acknowledged.replace(version) != Some(version) {
            let ack = Ack { version, rejection: String::new() };
            self.link.send(host, &ToController { ack: Some(ack), ..ToController::default() });
        }
        // A trapped VM never reports the end of its requests.
        self.router.release_lost(now, |id| roster.member(vm_of(id)).is_none());
        if let Some((_, handover)) = HANDOVER.update(host, std::mem::take) {
            self.router.import_caches(handover.caches);
            self.settled.extend(handover.reports);
            self.settled.truncate(MAX_SETTLED_REPORTS);
        }
    }

    pub fn handle_tick(&mut self, host: &dyn Host, now: Micros) {
        self.link.handle_tick(host, now);
        if !self.upkeep.is_due(now) {
            return;
        }
        self.router.handle_tick(now);
        let pressures = self.router.pressures();
        if pressures != self.pressures {
            PRESSURES.set(host, &pressures);
            self.pressures = pressures;
        }
        if self.link.is_up() {
            let reports = self.router.poll_reports(std::mem::take(&mut self.report_all));
            let settled = std::mem::take(&mut self.settled);
            if !reports.is_empty() || !settled.is_empty() {
                self.link.send(host, &ToController { reports, settled, ..ToController::default() });
            }
        }
    }

    /// Leaves the prefix index and the counters to the next owner. Doing so again updates the counters.
    pub fn hand_over(&mut self, host: &dyn Host, with_caches: bool) {
        self.link.close(host);
        let caches = with_caches.then(|| self.router.export_caches());
        let mut reports = std::mem::take(&mut self.settled);
        reports.extend(self.router.poll_reports(true));
        HANDOVER.update(host, |handover| {
            if let Some(caches) = &caches {
                handover.caches.clone_from(caches);
            }
            handover.reports.extend_from_slice(&reports);
        });
    }

    /// Makes the ledger agree with a worker's own list of its requests.
    fn handle_census(&mut self, now: Micros, vm: VmId, census: Census) {
        let open: FxHashSet<_> = census.requests.iter().map(|note| request_id(vm, note.context)).collect();
        self.router.release_lost(now, |id| vm_of(id) == vm && !open.contains(&id));
        for Note { context, news } in census.requests {
            let id = request_id(vm, context);
            if let Some(News::Live(live)) = news.filter(|_| !self.router.knows(id)) {
                self.router.adopt(now, id, live);
            }
        }
    }
}

fn request_id(vm: VmId, context: ContextId) -> RequestId {
    u64::from(vm) << 32 | u64::from(context)
}

fn vm_of(id: RequestId) -> VmId {
    (id >> 32) as VmId
}
