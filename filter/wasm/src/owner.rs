//! The one VM in an Envoy that holds the coordinator. It passes mail and messages in, and carries out what comes back.

use std::sync::Arc;

use podpick_core::coordinator::{Closure, Coordinator, Effect};
use podpick_core::directory::Directory;
use podpick_core::event::{Decision, Hang, Pick, RequestId};
use podpick_core::shared::LoadSummary;
use podpick_core::{MILLISECOND, Micros, SECOND};
use podpick_wire::config::PluginConfig;
use podpick_wire::stream::{Hello, ToGateway};
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::host::{ContextId, Host, Stat, StreamToken, VmId};
use crate::mail::{Census, Mail, RequestEvent, Update};
use crate::roster::Membership;
use crate::shared::{HANDOVER, LOAD_SUMMARY, find_config};

/// A new owner keeps its queues shut for at most this long, while it waits to hear what is in flight.
/// It is longer than a silent VM stays in the roster, so a slow one is not taken for an idle one.
const LONGEST_CENSUS: Micros = 4 * SECOND;
/// Requests that waited under the last owner get this long to join the queue again, ahead of newcomers.
const TIME_TO_ASK_AGAIN: Micros = 20 * MILLISECOND;

/// Where a request is paused.
#[derive(Clone, Copy)]
struct Place {
    vm: VmId,
    context: ContextId,
}

impl Place {
    fn of(id: RequestId) -> Self {
        Self { vm: (id >> 32) as VmId, context: id as ContextId }
    }

    fn id(self) -> RequestId {
        u64::from(self.vm) << 32 | u64::from(self.context)
    }
}

pub struct Owner {
    coordinator: Coordinator<Place>,
    stream: Option<StreamToken>,
    /// The summary that is in shared data.
    summary: LoadSummary,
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
        membership: &Membership,
        directory: Option<Arc<Directory>>,
    ) -> Self {
        let roster = &membership.roster;
        let hello = Hello {
            gateway: roster.gateway.clone(),
            epoch: roster.epoch,
            module: host.module_hash(),
            ..Hello::default()
        };
        let mut coordinator = Coordinator::new(config, hello, host.wall_time() ^ roster.epoch << 56);
        if let Some(directory) = directory {
            coordinator.handle_kept_state(now, directory);
        }
        coordinator.await_census_until(now + LONGEST_CENSUS);
        Self {
            coordinator,
            stream: None,
            summary: LoadSummary::default(),
            other_configs: FxHashMap::default(),
            uncounted: roster.members.iter().map(|member| member.id).collect(),
        }
    }

    pub fn owns(&self, token: StreamToken) -> bool {
        self.stream == Some(token)
    }

    pub fn poll_timeout(&self) -> Micros {
        self.coordinator.poll_timeout()
    }

    /// Decides for a request on this VM.
    pub fn pick(
        &mut self,
        host: &dyn Host,
        now: Micros,
        membership: &Membership,
        context: ContextId,
        pick: Pick,
    ) -> Decision {
        let place = Place { vm: membership.me.id, context };
        let decision = self.coordinator.handle_pick(now, place.id(), pick, None, || place);
        self.carry_out(host, now, membership);
        decision
    }

    /// Applies a worker's updates, and answers its questions.
    pub fn handle_mail(&mut self, host: &dyn Host, now: Micros, membership: &Membership, mail: Mail) {
        let mut reply = membership.mail_to(mail.from);
        let senders_config = if mail.generation == membership.me.generation {
            None
        } else {
            self.other_configs
                .entry(mail.generation)
                .or_insert_with(|| find_config(host, mail.reply_queue))
                .as_ref()
        };
        for Update { context, event } in mail.updates {
            let place = Place { vm: mail.from, context };
            match event {
                Some(RequestEvent::Ask(pick)) => {
                    // A reload applies to the requests that were waiting too.
                    let is_inherited = pick.waited > 0
                        && membership.roster.has_just_replaced(mail.generation, host.wall_time());
                    let config = if is_inherited { None } else { senders_config };
                    let decision = self.coordinator.handle_pick(now, place.id(), pick, config, || place);
                    reply.updates.push(Update::new(context, Some(RequestEvent::Decided(decision.into()))));
                }
                Some(RequestEvent::Live(live)) => self.coordinator.handle_live(now, place.id(), live),
                Some(RequestEvent::Progress(progress)) => {
                    self.coordinator.handle_progress(now, place.id(), &progress)
                }
                Some(RequestEvent::Decided(_) | RequestEvent::Hung(_)) | None => {}
            }
        }
        if let Some(census) = mail.census {
            // One that was meant for the last owner may lack what that owner decided afterwards.
            let is_for_us = census.epoch >= membership.roster.epoch;
            reply.updates.extend(self.handle_census(now, mail.from, census));
            if is_for_us {
                self.stop_awaiting_census(now, |vm| vm == mail.from);
            }
        }
        if !reply.updates.is_empty() {
            reply.send(host, mail.reply_queue);
        }
        self.carry_out(host, now, membership);
    }

    /// Returns a new state, for the caller to publish.
    pub fn handle_message(
        &mut self,
        host: &dyn Host,
        now: Micros,
        membership: &Membership,
        message: Option<&[u8]>,
    ) -> Option<Arc<Directory>> {
        self.coordinator.handle_message(now, ToGateway::read(message));
        self.carry_out(host, now, membership);
        let state = self.coordinator.poll_state()?;
        // A worker with the state and no summary of it would take new, untried pods for idle ones.
        self.publish_summary(host, now);
        Some(state)
    }

    /// Takes a state that another owner has published.
    pub fn handle_shared_state(&mut self, now: Micros, directory: Arc<Directory>) {
        self.coordinator.handle_kept_state(now, directory);
    }

    pub fn handle_close(&mut self, host: &dyn Host, now: Micros, membership: &Membership, code: u32) {
        self.coordinator.handle_stream_closed(now, Closure::GrpcStatus(code));
        self.carry_out(host, now, membership);
    }

    /// Acts on a fresh copy of the roster.
    pub fn handle_roster(&mut self, host: &dyn Host, now: Micros, membership: &Membership) {
        let roster = &membership.roster;
        if roster.version != 0 && roster.members.iter().all(|member| member.version == roster.version) {
            self.coordinator.handle_state_in_use(roster.version);
        }
        self.other_configs
            .retain(|&generation, _| roster.members.iter().any(|member| member.generation == generation));
        self.stop_awaiting_census(now, |vm| roster.member(vm).is_none());
        // A trapped VM never reports the end of its requests.
        self.coordinator.handle_lost(now, |id| roster.member(Place::of(id).vm).is_none());
        self.take_handover(host, now);
        self.carry_out(host, now, membership);
    }

    pub fn handle_tick(&mut self, host: &dyn Host, now: Micros, membership: &Membership) {
        self.coordinator.handle_timeout(now);
        self.carry_out(host, now, membership);
    }

    /// Leaves what the coordinator has learned and counted to the next owner.
    pub fn hand_over(mut self, host: &dyn Host, now: Micros) {
        self.close_stream(host);
        // An owner that stalled and lost the lease may have left its own only just now.
        self.take_handover(host, now);
        HANDOVER.set(host, &self.coordinator.snapshot(now));
    }

    fn take_handover(&mut self, host: &dyn Host, now: Micros) {
        if let Some((_, snapshot)) = HANDOVER.update(host, std::mem::take) {
            self.coordinator.handle_snapshot(now, snapshot);
        }
    }

    /// Does what the coordinator asks for.
    fn carry_out(&mut self, host: &dyn Host, now: Micros, membership: &Membership) {
        let tell = |Place { vm, context }, event| {
            if let Some(queue) = membership.roster.member(vm).and_then(|member| member.queue) {
                Mail { updates: vec![Update::new(context, Some(event))], ..membership.mail_to(vm) }
                    .send(host, queue);
            }
        };
        while let Some((place, decision)) = self.coordinator.poll_decision() {
            tell(place, RequestEvent::Decided(decision.into()));
        }
        while let Some(Hang { id, address }) = self.coordinator.poll_hang() {
            tell(Place::of(id), RequestEvent::Hung(address));
        }
        while let Some(effect) = self.coordinator.poll_effect(now) {
            match effect {
                Effect::OpenStream => {
                    self.stream = host.open_stream();
                    if self.stream.is_none() {
                        self.coordinator.handle_stream_closed(now, Closure::NoCluster);
                    }
                }
                Effect::Send(message) => {
                    if let Some(token) = self.stream {
                        host.send_on_stream(token, &message.encode_to_vec());
                    }
                }
                Effect::CloseStream => {
                    host.record(Stat::ControllerConnected, 0);
                    self.close_stream(host);
                }
                Effect::Connected => host.record(Stat::ControllerConnected, 1),
                Effect::Upkeep => self.publish_summary(host, now),
            }
        }
    }

    /// Until it is cancelled, Envoy keeps its record even of a stream that the other side has closed.
    fn close_stream(&mut self, host: &dyn Host) {
        if let Some(token) = self.stream.take() {
            host.cancel_stream(token);
        }
    }

    fn publish_summary(&mut self, host: &dyn Host, now: Micros) {
        let summary = self.coordinator.load_summary(now).after(&self.summary);
        if summary != self.summary {
            LOAD_SUMMARY.set(host, &summary);
            self.summary = summary;
        }
    }

    /// Once no census is awaited, the queues open.
    fn stop_awaiting_census(&mut self, now: Micros, is_done: impl Fn(VmId) -> bool) {
        if !self.uncounted.is_empty() {
            self.uncounted.retain(|&vm| !is_done(vm));
            if self.uncounted.is_empty() {
                self.coordinator.await_census_until(now + TIME_TO_ASK_AGAIN);
            }
        }
    }

    /// Makes the ledger agree with a worker's own list of its requests. Returns those that it must ask for again.
    fn handle_census(&mut self, now: Micros, vm: VmId, census: Census) -> Vec<Update> {
        let open: FxHashSet<_> = census.requests.iter().map(|update| update.context).collect();
        self.coordinator
            .handle_lost(now, |id| Place::of(id).vm == vm && !open.contains(&Place::of(id).context));
        let mut to_ask_again = Vec::new();
        for update in census.requests {
            let id = Place { vm, context: update.context }.id();
            match update.event {
                _ if self.coordinator.knows(id) => {}
                Some(RequestEvent::Live(live)) => self.coordinator.handle_live(now, id, live),
                Some(_) => {}
                None => to_ask_again.push(update),
            }
        }
        to_ask_again.sort_by_key(|update| update.context);
        to_ask_again
    }
}
