//! Who the VMs of this Envoy are, and which of them owns the Router.
//!
//! It is one record in shared data, changed by compare-and-swap. Liveness goes by counted heartbeats and
//! not by the clock, so a frozen process or a step in time does not make every VM look dead.

use podpick_core::{Micros, SECOND};
use rustc_hash::FxHashMap;

use crate::host::{Host, VmId};
use crate::proto::{Mail, Member, Roster};
use crate::shared::Key;

const ROSTER: Key<Roster> = Key::new("podpick.roster");

/// The owner loses its lease after missing this many of another VM's heartbeats.
const LEASE_BEATS: u32 = 5;
/// A VM loses its place, and with it its requests and its reserved memory, after this many.
const MEMBER_BEATS: u32 = 15;
/// A VM that has missed this many may be dead, and is not given the lease.
const SUCCESSOR_BEATS: u32 = 2;
/// By this long after a reload, every request that was waiting has asked the new owner.
const RELOAD_SPAN: Micros = 3 * SECOND;

impl Roster {
    pub fn member(&self, id: VmId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn owner(&self) -> Option<&Member> {
        self.member(self.owner)
    }

    /// Whether that VM has left or died. One that joined after this copy was read has not.
    pub fn has_lost(&self, id: VmId) -> bool {
        id <= self.last_id && self.member(id).is_none()
    }

    pub fn has_just_replaced(&self, generation: u64, wall_time: Micros) -> bool {
        generation == self.replaced_generation && wall_time < self.replaced_at + RELOAD_SPAN
    }

    fn give_lease(&mut self, to: VmId, wall_time: Micros) {
        self.owner = to;
        self.epoch += 1;
        if let Some(generation) = self.owner().map(|owner| owner.generation)
            && generation != self.owners_generation
        {
            self.replaced_generation = std::mem::replace(&mut self.owners_generation, generation);
            self.replaced_at = wall_time;
        }
    }
}

/// One VM's place in the roster, and its latest copy of it.
pub struct Membership {
    pub me: Member,
    pub roster: Roster,
    watched: FxHashMap<VmId, Watch>,
}

/// What this VM has seen of another's heartbeats.
struct Watch {
    /// The other's count when we last looked.
    beats: u64,
    /// For how many of our own heartbeats that count has stood still.
    missed: u32,
}

impl Membership {
    pub fn new(generation: u64) -> Self {
        Self {
            me: Member { generation, ..Member::default() },
            roster: Roster::default(),
            watched: FxHashMap::default(),
        }
    }

    pub fn is_owner(&self) -> bool {
        self.me.id != 0 && self.roster.owner == self.me.id
    }

    /// Mail from this VM with nothing in it yet.
    pub fn mail_to(&self, to: VmId) -> Mail {
        Mail {
            from: self.me.id,
            to,
            reply_queue: self.me.queue.unwrap_or_default(),
            generation: self.me.generation,
            ..Mail::default()
        }
    }

    fn wake(&self, host: &dyn Host, member: &Member) {
        if member.id != self.me.id
            && let Some(queue) = member.queue
        {
            Mail { wake: true, ..self.mail_to(member.id) }.send(host, queue);
        }
    }

    pub fn wake_all(&self, host: &dyn Host) {
        for member in &self.roster.members {
            self.wake(host, member);
        }
    }

    pub fn wake_owner(&self, host: &dyn Host) {
        if let Some(owner) = self.roster.owner() {
            self.wake(host, owner);
        }
    }

    /// Counts a heartbeat of ours against those of the others. [`Self::sync`] publishes it.
    pub fn beat(&mut self) {
        self.me.beats += 1;
        let before = std::mem::take(&mut self.watched);
        for member in &self.roster.members {
            let missed = match before.get(&member.id) {
                Some(watch) if watch.beats == member.beats => watch.missed + 1,
                _ => 0,
            };
            self.watched.insert(member.id, Watch { beats: member.beats, missed });
        }
    }

    /// Writes our entry, joining if need be, drops dead VMs, and takes the lease if it is ours to take.
    pub fn sync(&mut self, host: &dyn Host) {
        let updated = ROSTER.update(host, |roster| {
            let mut me = self.me;
            if me.id == 0 {
                roster.last_id += 1;
                me.id = roster.last_id;
            }
            if roster.gateway.is_empty() {
                roster.gateway = gateway_id(host);
            }
            let is_new = roster.member(me.id).is_none();
            roster.members.retain(|other| other.id != me.id && self.missed_beats(other) < MEMBER_BEATS);
            if is_new {
                me.slot = (0..u32::MAX)
                    .find(|&slot| roster.members.iter().all(|other| other.slot != slot))
                    .unwrap_or(0);
                me.queue = None;
            }
            roster.members.insert(roster.members.partition_point(|other| other.id < me.id), me);
            if roster.owner().is_none_or(|owner| self.missed_beats(owner) >= LEASE_BEATS) {
                roster.give_lease(me.id, host.wall_time());
            }
            me
        });
        let Some((roster, me)) = updated else { return };
        self.roster = roster;
        self.me = me;
        if self.me.queue.is_none() {
            self.me.queue = Some(host.register_queue(&format!("podpick.inbox.{}", self.me.slot)));
            self.sync(host);
            self.wake_owner(host);
        }
    }

    /// The VM that should have the lease in our place. The newest config goes first. Then a worker does, which
    /// decides for its own requests without mail, and is not held up by xDS updates as the main thread is.
    pub fn successor(&self) -> Option<VmId> {
        let newest = self.roster.members.last()?.generation;
        let merit = |member: &Member| (member.generation == newest, member.serves);
        let ready = self
            .roster
            .members
            .iter()
            .filter(|member| member.queue.is_some() && self.missed_beats(member) < SUCCESSOR_BEATS);
        ready
            .max_by_key(|member| merit(member))
            .filter(|best| merit(best) > merit(&self.me))
            .map(|best| best.id)
    }

    pub fn pass_lease(&mut self, host: &dyn Host, to: VmId) {
        self.change_as_owner(host, |roster| roster.give_lease(to, host.wall_time()));
    }

    /// From now on, this VM is the one that is told of mail for the owner.
    pub fn claim_owner_queue(&mut self, host: &dyn Host) {
        let queue = Some(host.register_queue("podpick.owner"));
        if self.roster.owner_queue != queue {
            self.change_as_owner(host, |roster| roster.owner_queue = queue);
        }
    }

    /// Tells the others of a new state in shared data, unless the lease has moved on.
    pub fn announce(&mut self, host: &dyn Host, version: u64) {
        self.change_as_owner(host, |roster| {
            roster.version = version;
            roster.revision += 1;
        });
    }

    fn change_as_owner(&mut self, host: &dyn Host, change: impl Fn(&mut Roster)) {
        let id = self.me.id;
        if let Some((roster, ())) = ROSTER.update(host, |roster| {
            if roster.owner == id {
                change(roster)
            }
        }) {
            self.roster = roster;
            self.wake_all(host);
        }
    }

    pub fn leave(&mut self, host: &dyn Host) {
        let id = self.me.id;
        if let Some((roster, ())) =
            ROSTER.update(host, |roster| roster.members.retain(|member| member.id != id))
        {
            self.roster = roster;
            self.wake_all(host);
        }
    }

    fn missed_beats(&self, member: &Member) -> u32 {
        match self.watched.get(&member.id) {
            Some(watch) if watch.beats == member.beats && member.id != self.me.id => watch.missed,
            _ => 0,
        }
    }
}

/// Envoy's node id need not be unique, and does not change when Envoy restarts.
fn gateway_id(host: &dyn Host) -> String {
    let nonce = xxhash_rust::xxh3::xxh3_64(&host.wall_time().to_le_bytes()) as u32;
    format!("{}#{nonce:08x}", host.node_id())
}
