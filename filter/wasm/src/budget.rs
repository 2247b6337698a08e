//! The body budget. Each VM's total is kept in the roster, so that a dead VM's share comes back by itself.

use podpick_core::budget::{Budget, ConnectionId, Limits, Reservations};

use crate::host::Host;
use crate::roster::Membership;

pub struct RosterBudget<'a> {
    pub host: &'a dyn Host,
    pub membership: &'a mut Membership,
    pub own: &'a mut Reservations,
}

impl Budget for RosterBudget<'_> {
    fn reserve(&mut self, connection: ConnectionId, bytes: u64, limits: Limits) -> bool {
        if !self.own.reserve(connection, bytes, limits) {
            return false;
        }
        let fits = self.membership.set_reserved(self.host, self.own.total(), limits.in_all);
        if !fits {
            self.own.release(connection, bytes);
        }
        fits
    }

    fn release(&mut self, connection: ConnectionId, bytes: u64) {
        self.own.release(connection, bytes);
        self.membership.set_reserved(self.host, self.own.total(), u64::MAX);
    }
}
