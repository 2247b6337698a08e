//! The body budget. Its reservations are in shared data, so that a body on one worker can evict one on another.

use podpick_core::budget::{Budget, Reservations, Ticket};

use crate::host::Host;
use crate::roster::Membership;
use crate::shared::Key;

const RESERVATIONS: Key<Reservations> = Key::new("podpick.reservations");

/// It lasts for one callback.
pub struct SharedBudget<'a> {
    host: &'a dyn Host,
    membership: &'a Membership,
    /// Read once, however many requests a tick checks.
    copy: Option<Reservations>,
}

impl<'a> SharedBudget<'a> {
    pub fn new(host: &'a dyn Host, membership: &'a Membership) -> Self {
        Self { host, membership, copy: None }
    }
}

impl Budget for SharedBudget<'_> {
    fn update(&mut self, change: &mut dyn FnMut(&mut Reservations)) {
        let updated = RESERVATIONS.update(self.host, |all| {
            all.release_where(|one| self.membership.roster.has_lost(one.worker));
            change(all);
        });
        self.copy = updated.map(|(all, ())| all);
    }

    fn is_evicted(&mut self, ticket: Ticket) -> bool {
        let read = || RESERVATIONS.get(self.host).unwrap_or_default();
        Reservations::is_evicted(self.copy.get_or_insert_with(read), ticket)
    }

    fn worker(&self) -> u32 {
        self.membership.me.id
    }
}
