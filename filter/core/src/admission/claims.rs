//! Shares a pool's room among gateways. Each hears first of the room that its own requests leave, and would keep it.
//!
//! So a gateway whose requests wait says so. The others give way to a higher priority, and to a queue that is stuck.

use rustc_hash::FxHashMap;

use crate::ledger::{LIST_EVERY, SILENCE};
use crate::shared::RoomClaim;
use crate::{Micros, SECOND};

/// At equal priority, a gateway gives way once another's queue has stood still for this much longer than its own.
const HEAD_START: Micros = SECOND;

#[derive(Clone, Copy, PartialEq)]
struct Claim {
    priority: i32,
    stuck_since: Micros,
}

#[derive(Default)]
pub struct Claims {
    /// Since when requests have been waiting here, and none has been let go.
    stuck_since: Option<Micros>,
    /// What the other gateways were last told, and when.
    told: Option<(Claim, Micros)>,
    /// Each with the time at which it came.
    of_peers: FxHashMap<u64, (Claim, Micros)>,
}

impl Claims {
    /// Whether a request of this priority must leave the room to another gateway.
    pub fn gives_way(&self, now: Micros, priority: i32) -> bool {
        let goes_first = |claim: &Claim| {
            let is_more_stuck = claim.stuck_since + HEAD_START < self.stuck_since.unwrap_or(now);
            claim.priority > priority || (claim.priority == priority && is_more_stuck)
        };
        self.of_peers.values().any(|(claim, heard_at)| now < heard_at + SILENCE && goes_first(claim))
    }

    pub fn handle_peer(&mut self, now: Micros, peer: u64, claim: &RoomClaim) {
        self.of_peers.retain(|&other, (_, heard_at)| other != peer && now < *heard_at + SILENCE);
        if let Some(priority) = claim.priority {
            self.of_peers
                .insert(peer, (Claim { priority, stuck_since: now.saturating_sub(claim.stuck_for) }, now));
        }
    }

    /// A request has been let go.
    pub fn handle_turn(&mut self) {
        self.stuck_since = None;
    }

    pub fn is_claiming(&self) -> bool {
        self.told.is_some()
    }

    /// `priority` is the highest that waits for room here. Returns what the other gateways must be told.
    pub fn update(&mut self, now: Micros, pool: &str, priority: Option<i32>) -> Option<RoomClaim> {
        self.stuck_since = priority.map(|_| self.stuck_since.unwrap_or(now));
        let claim =
            priority.zip(self.stuck_since).map(|(priority, stuck_since)| Claim { priority, stuck_since });
        let is_known = match self.told {
            Some((told, at)) => Some(told) == claim && now < at + LIST_EVERY,
            None => claim.is_none(),
        };
        if is_known {
            return None;
        }
        self.told = claim.map(|claim| (claim, now));
        Some(RoomClaim { pool: pool.to_owned(), priority, stuck_for: now - self.stuck_since.unwrap_or(now) })
    }
}
