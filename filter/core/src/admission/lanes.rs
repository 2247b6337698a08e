//! Listeners of one Envoy share its Router, and may have different plugin_configs. A lane is what one plugin_config
//! makes of a pool: the settings, and the requests that wait under them.

use podpick_wire::routing::PoolSettings;

use super::claims::Claims;
use super::opening::Opening;
use super::queue::{Queue, Waiting};
use crate::event::{Pick, RequestId};
use crate::{Micros, SECOND};

/// Another config's lane is kept for this long after its last request, with what its tenants owe.
const LANE_LIFETIME: Micros = 60 * SECOND;

#[derive(Clone, Copy, PartialEq)]
pub enum LaneId {
    /// That of the Router's own config.
    Own,
    /// It is valid until the next call of [`Lanes::tidy`].
    Other(usize),
}

#[derive(Default)]
pub struct Lane {
    pub settings: PoolSettings,
    pub queue: Queue,
    /// The first turns of sessions that wait for a seat.
    pub newcomers: Queue,
    last_used: Micros,
}

impl Lane {
    pub fn waiting(&self) -> usize {
        self.queue.len() + self.newcomers.len()
    }
}

#[derive(Default)]
pub struct Lanes {
    pub own: Lane,
    others: Vec<Lane>,
    pub opening: Opening,
    pub claims: Claims,
}

impl Lanes {
    /// The lane for a request that came under these settings. One in which requests wait is kept to, even if a reload has
    /// made its settings the Router's own.
    pub fn select(&mut self, now: Micros, settings: PoolSettings) -> LaneId {
        let alike = self.iter().filter(|(_, lane)| lane.settings == settings);
        let found = alike.min_by_key(|(_, lane)| lane.waiting() == 0).map(|(id, _)| id);
        let id = found.unwrap_or_else(|| {
            self.others.push(Lane { settings, ..Lane::default() });
            LaneId::Other(self.others.len() - 1)
        });
        self.get_mut(id).last_used = now;
        id
    }

    pub fn get(&self, id: LaneId) -> &Lane {
        match id {
            LaneId::Own => &self.own,
            LaneId::Other(place) => self.others.get(place).unwrap_or(&self.own),
        }
    }

    pub fn get_mut(&mut self, id: LaneId) -> &mut Lane {
        match id {
            LaneId::Own => &mut self.own,
            LaneId::Other(place) => self.others.get_mut(place).unwrap_or(&mut self.own),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        let others = self.others.iter().enumerate().map(|(place, lane)| (LaneId::Other(place), lane));
        std::iter::once((LaneId::Own, &self.own)).chain(others)
    }

    pub fn waiting(&self) -> usize {
        self.iter().map(|(_, lane)| lane.waiting()).sum()
    }

    pub fn requests(&self) -> impl Iterator<Item = &Waiting> {
        self.iter().flat_map(|(_, lane)| lane.queue.requests().chain(lane.newcomers.requests()))
    }

    /// The requests that wait for room on a pod, and not for a seat.
    pub fn queued(&self) -> impl Iterator<Item = &Waiting> {
        self.iter().flat_map(|(_, lane)| lane.queue.requests())
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Waiting> {
        self.iter_mut().find_map(|lane| lane.queue.remove(id).or_else(|| lane.newcomers.remove(id)))
    }

    /// Charges a tenant for output, wherever it has queued.
    pub fn charge(&mut self, pick: &Pick, tokens: u64) {
        for lane in self.iter_mut() {
            lane.queue.charge(pick, tokens);
        }
    }

    pub fn tidy(&mut self, now: Micros) {
        self.others.retain(|lane| lane.waiting() > 0 || now < lane.last_used + LANE_LIFETIME);
        for lane in self.iter_mut() {
            lane.queue.tidy();
            lane.newcomers.tidy();
        }
    }

    /// Drops all that wait.
    pub fn clear(&mut self) {
        self.own = Lane { settings: self.own.settings.clone(), ..Lane::default() };
        self.others.clear();
    }

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut Lane> {
        std::iter::once(&mut self.own).chain(&mut self.others)
    }
}
