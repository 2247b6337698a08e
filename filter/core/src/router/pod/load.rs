//! A pod's load, which is that of its ranks, and whether it can take more.

use podpick_wire::routing::{Routing, Saturation};

use super::{Pod, Rank};
use crate::{MILLISECOND, Micros};

impl Pod {
    pub fn requests(&self) -> u32 {
        self.ranks.iter().fold(0, |sum, rank| sum.saturating_add(rank.requests()))
    }

    /// The requests of this gateway alone.
    pub fn own_in_flight(&self) -> u32 {
        self.ranks.iter().map(Rank::own_in_flight).sum()
    }

    pub fn is_full(&self, now: Micros, limits: &Saturation) -> bool {
        self.ranks.iter().all(|rank| rank.is_full(limits)) || self.is_at_limit(now, limits)
    }

    pub fn is_full_at(&self, rank: &Rank, now: Micros, limits: &Saturation) -> bool {
        rank.is_full(limits) || self.is_at_limit(now, limits)
    }

    /// Whether requests queue up on all its ranks.
    pub fn is_queueing(&self, now: Micros, limits: &Saturation) -> bool {
        self.ranks.iter().all(|rank| rank.is_queueing(limits)) || self.is_at_limit(now, limits)
    }

    /// Whether flow control may send it another request.
    pub fn has_room(&self, now: Micros, settings: &Routing) -> bool {
        self.ranks.iter().any(|rank| self.has_room_at(rank, now, settings))
    }

    pub fn has_room_at(&self, rank: &Rank, now: Micros, settings: &Routing) -> bool {
        let Some(flow) = &settings.flow_control else { return true };
        !self.is_full_at(rank, now, &settings.saturation)
            && !rank.is_queueing(&settings.saturation)
            && rank.own_backlog(now) < flow.max_backlog_ms * MILLISECOND
    }

    /// These limits are on the port as a whole.
    pub fn is_at_limit(&self, now: Micros, limits: &Saturation) -> bool {
        let requests = self.requests();
        (limits.max_requests > 0 && requests >= limits.max_requests) || self.health.is_full(now, requests)
    }
}
