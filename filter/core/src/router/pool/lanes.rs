//! Listeners of one Envoy share its Router, and may have different plugin_configs.
//!
//! A pool goes by the settings of the Router's own config. A request that came under other settings is handled in a
//! lane: those settings and a queue of their own take the place of the pool's for that while.

use std::mem;

use podpick_wire::routing::Routing;

use super::Pool;
use crate::event::RequestId;
use crate::router::queue::Queue;

pub(in crate::router) struct Lane {
    settings: Routing,
    queue: Queue,
    newcomers: Queue,
}

impl Pool {
    /// The requests that wait, in all lanes.
    pub fn queued(&self) -> usize {
        let in_lanes = self.lanes.iter().map(|lane| lane.queue.len() + lane.newcomers.len());
        self.queue.len() + self.newcomers.len() + in_lanes.sum::<usize>()
    }

    /// The sessions that wait for room in a cache, in all lanes, and their tokens.
    pub(super) fn waiting_sessions(&self) -> (u32, u64) {
        let queues = self.lanes.iter().map(|lane| &lane.newcomers).chain([&self.newcomers]);
        queues.fold((0, 0), |(count, tokens), queue| (count + queue.len() as u32, tokens + queue.tokens()))
    }

    /// The settings of each lane that has requests waiting.
    pub fn lane_settings(&self) -> impl Iterator<Item = &Routing> {
        self.lanes.iter().map(|lane| &lane.settings)
    }

    /// Puts `settings` and their queue in place, and returns the pool's own for [`Self::leave_lane`]. Returns `None`
    /// if there is nothing to change.
    pub fn enter_lane(&mut self, settings: Routing) -> Option<Lane> {
        // A lane lasts until it is empty, even if a reload has made its settings the pool's own.
        let lane = match self.lanes.iter().position(|lane| lane.settings == settings) {
            Some(place) => self.lanes.swap_remove(place),
            None if self.settings == settings => return None,
            None => Lane { settings, queue: Queue::default(), newcomers: Queue::default() },
        };
        Some(self.swap_with(lane))
    }

    pub fn leave_lane(&mut self, own: Lane) {
        let lane = self.swap_with(own);
        if lane.queue.len() + lane.newcomers.len() > 0 {
            self.lanes.push(lane);
        }
    }

    pub fn remove_from_queues(&mut self, id: RequestId) {
        self.queue.remove(id);
        self.newcomers.remove(id);
        for lane in &mut self.lanes {
            lane.queue.remove(id);
            lane.newcomers.remove(id);
        }
    }

    fn swap_with(&mut self, mut lane: Lane) -> Lane {
        mem::swap(&mut self.settings, &mut lane.settings);
        mem::swap(&mut self.queue, &mut lane.queue);
        mem::swap(&mut self.newcomers, &mut lane.newcomers);
        if self.settings.selector != lane.settings.selector {
            for (_, pod) in &mut self.pods {
                pod.apply_selector(&self.settings.selector);
            }
        }
        lane
    }
}
