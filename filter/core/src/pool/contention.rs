//! How often gateways choose a pod before they have heard of each other's last choice.

use crate::learned::{Fading, Learned, MEMORY};
use crate::shared::PoolTraffic;
use crate::{Micros, RELAY};

#[derive(Default)]
pub struct Contention {
    /// When this gateway last sent a request, and when another did.
    own_dispatch_at: Option<Micros>,
    peers_dispatch_at: Option<Micros>,
    /// For each request of this gateway, those of others that it heard of just too late.
    crossings: Learned,
}

impl Contention {
    pub fn handle_dispatch(&mut self, now: Micros, is_own: bool) {
        if is_own {
            self.own_dispatch_at = Some(now);
            self.crossings.add(0.0, 1.0);
        } else {
            self.peers_dispatch_at = Some(now);
            self.crossings.add(if self.has_just_sent(now) { 1.0 } else { 0.0 }, 0.0);
        }
    }

    /// Whether requests are now coming faster than gateways hear of each other's.
    pub fn is_in_burst(&self, now: Micros) -> bool {
        self.has_just_sent(now) && self.peers_dispatch_at.is_some_and(|at| now < at + MEMORY)
    }

    /// The chance that another gateway is choosing at the same time as this one.
    pub fn chance(&self) -> f64 {
        self.crossings.mean_from(0.0, 1.0).min(1.0)
    }

    pub fn fade(&mut self, fading: Fading) {
        self.crossings.fade(fading);
    }

    pub fn export(&self, saved: &mut PoolTraffic) {
        saved.crossings = self.crossings.export();
    }

    pub fn import(&mut self, saved: &PoolTraffic) {
        self.crossings.import(saved.crossings);
    }

    fn has_just_sent(&self, now: Micros) -> bool {
        self.own_dispatch_at.is_some_and(|at| now < at + RELAY)
    }
}
