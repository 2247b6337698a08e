//! The memory that the workers of an Envoy may spend on request bodies. docs/access.md gives the rules.

use std::sync::{Mutex, PoisonError};

use podpick_wire::config::{MIB, PluginConfig};

use crate::client::largest_holder;
pub use crate::shared::{Reservation, Reservations};

/// A body up to this size is small. Envoy keeps as much of any body, for retries.
pub const SMALL_BYTES: usize = MIB;
/// Small bodies may go this far past `bodyBudgetBytes`, so that large ones cannot shut them out.
const KEPT_FOR_SMALL: u64 = 64 * MIB as u64;
/// The same, for one connection's share.
const KEPT_FOR_SMALL_ON_A_CONNECTION: u64 = 16 * MIB as u64;

/// Names a client's connection. All of its requests are on one worker.
pub type ConnectionId = u64;
/// Names a reservation among all that an Envoy has made.
pub type Ticket = u64;

/// A host's way to the one [`Reservations`] that all its workers share.
pub trait Budget {
    /// Applies `change` atomically. It may be called again if another worker got there first.
    fn update(&mut self, change: &mut dyn FnMut(&mut Reservations));

    fn is_evicted(&mut self, ticket: Ticket) -> bool;

    /// Names this worker, in a host where one can die and leave its reservations behind.
    fn worker(&self) -> u32 {
        0
    }
}

#[derive(Clone, Copy)]
pub struct Limits {
    in_all: u64,
    per_connection: u64,
}

impl Limits {
    /// Those for a body that has reached `size`.
    pub fn of(config: &PluginConfig, size: usize) -> Self {
        let in_all = config.body_budget_bytes;
        let per_connection = (in_all / 2).max((config.max_body_bytes + SMALL_BYTES) as u64);
        if size > SMALL_BYTES {
            Self { in_all, per_connection }
        } else {
            Self {
                in_all: in_all + KEPT_FOR_SMALL,
                per_connection: per_connection + KEPT_FOR_SMALL_ON_A_CONNECTION,
            }
        }
    }
}

/// What becomes of a request whose body gets no more room.
#[derive(Clone, Copy, PartialEq)]
pub enum IfDenied {
    GoesUnread,
    IsRefused,
}

impl Reservations {
    #[cfg(test)]
    pub fn total(&self) -> u64 {
        bytes_of(&self.open)
    }

    /// Makes or enlarges a reservation, and returns it. If the budget is full, the client that holds the most pays.
    pub fn reserve(
        &mut self,
        wanted: Reservation,
        limits: Limits,
        if_denied: IfDenied,
    ) -> Option<Reservation> {
        let mut others: Vec<_> =
            self.open.iter().filter(|one| one.ticket != wanted.ticket).copied().collect();
        let on_connection = bytes_of(others.iter().filter(|one| one.connection == wanted.connection));
        if self.is_evicted(wanted.ticket) || on_connection + wanted.bytes > limits.per_connection {
            return None;
        }
        let mut losers = Vec::new();
        while bytes_of(&others) + wanted.bytes > limits.in_all {
            losers.push(others.remove(next_loser(&others, wanted, if_denied)?));
            if bytes_of(self.evicted.iter().chain(&losers)) > limits.in_all {
                return None;
            }
        }
        let mut granted = wanted;
        if granted.ticket == 0 {
            self.last_ticket += 1;
            granted.ticket = self.last_ticket;
        }
        self.evicted.extend(losers);
        self.open = others;
        self.open.push(granted);
        Some(granted)
    }

    /// Replaces a reservation with one that is no larger. That takes back its eviction.
    pub fn amend(&mut self, amended: Reservation) {
        self.release(amended.ticket);
        self.open.push(amended);
    }

    pub fn release(&mut self, ticket: Ticket) {
        self.release_where(|one| one.ticket == ticket);
    }

    pub fn release_where(&mut self, is_over: impl Fn(&Reservation) -> bool) {
        self.open.retain(|one| !is_over(one));
        self.evicted.retain(|one| !is_over(one));
    }

    pub fn is_evicted(&self, ticket: Ticket) -> bool {
        self.evicted.iter().any(|one| one.ticket == ticket)
    }
}

impl Budget for Reservations {
    fn update(&mut self, change: &mut dyn FnMut(&mut Reservations)) {
        change(self);
    }

    fn is_evicted(&mut self, ticket: Ticket) -> bool {
        Reservations::is_evicted(self, ticket)
    }
}

/// For hosts whose workers share memory. After a panic, the other requests go on with whatever it left.
impl Budget for &Mutex<Reservations> {
    fn update(&mut self, change: &mut dyn FnMut(&mut Reservations)) {
        change(&mut self.lock().unwrap_or_else(PoisonError::into_inner));
    }

    fn is_evicted(&mut self, ticket: Ticket) -> bool {
        self.lock().unwrap_or_else(PoisonError::into_inner).is_evicted(ticket)
    }
}

fn bytes_of<'a>(reservations: impl IntoIterator<Item = &'a Reservation>) -> u64 {
    reservations.into_iter().map(|one| one.bytes).sum()
}

/// The place in `others` of the reservation that must make room for `wanted`. `None` if `wanted` must go without.
fn next_loser(others: &[Reservation], wanted: Reservation, if_denied: IfDenied) -> Option<usize> {
    let all = || others.iter().chain([&wanted]);
    let address_of = |one: &Reservation| one.client.map(|client| client.address);
    let address = largest_holder(all().map(|one| (address_of(one), one.bytes)))?;
    // With a new key for each upload, no key would hold much. So an upload counts for more the longer it stands still.
    let by_staleness = all().rev().zip(1..).filter(|(one, _)| address_of(one) == address);
    let weights = by_staleness
        .map(|(one, staleness)| (one.client, if one.is_whole { one.bytes } else { one.bytes * staleness }));
    let client = largest_holder(weights)?;
    let is_another = client != wanted.client;
    others.iter().position(|one| {
        let may_fail = match if_denied {
            // Some request must fail, and a client gains nothing if that is one of its own that a pod is working on.
            IfDenied::IsRefused => is_another || !one.is_whole,
            // Only a good choice of pod is at stake.
            IfDenied::GoesUnread => is_another && !one.is_whole,
        };
        one.client == client && may_fail
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::Client;
    use crate::portable_test;

    const LIMITS: Limits = Limits { in_all: 100, per_connection: 100 };
    const GREEDY: Client = Client { address: 1, key: 1 };
    const MODEST: Client = Client { address: 2, key: 1 };

    fn body(client: Client, bytes: u64) -> Reservation {
        Reservation {
            client: Some(client),
            bytes,
            connection: client.address << 32 | client.key,
            ..Reservation::default()
        }
    }

    /// Each of the bodies is on a connection of its own. Their tickets count from 1.
    fn filled_with(bodies: impl Iterator<Item = Reservation>) -> Reservations {
        let mut reservations = Reservations::default();
        for (body, connection) in bodies.zip(1..) {
            reservations.reserve(Reservation { connection, ..body }, LIMITS, IfDenied::IsRefused).unwrap();
        }
        assert!(reservations.total() == LIMITS.in_all && reservations.evicted.is_empty());
        reservations
    }

    fn evicted(reservations: &Reservations) -> Vec<Ticket> {
        reservations.evicted.iter().map(|one| one.ticket).collect()
    }

    #[portable_test]
    fn the_client_that_holds_the_most_loses_its_stalest_bodies_and_cannot_take_them_back() {
        let mut budget = filled_with([body(MODEST, 10)].into_iter().chain([body(GREEDY, 5); 18]));
        let stalest = budget.open[1];
        assert!(budget.reserve(body(MODEST, 10), LIMITS, IfDenied::IsRefused).is_some());
        assert_eq!((evicted(&budget), budget.total()), (vec![2, 3], 100));
        assert!(budget.reserve(Reservation { bytes: 6, ..stalest }, LIMITS, IfDenied::IsRefused).is_none());
        assert!(budget.reserve(body(GREEDY, 5), LIMITS, IfDenied::IsRefused).is_some());
        assert_eq!(evicted(&budget), [2, 3, 4]);
    }

    #[portable_test]
    fn neither_a_shared_address_nor_made_up_keys_shield_stalled_uploads() {
        let neighbour = Client { key: 0, ..GREEDY };
        let key_of: [fn(u64) -> u64; 3] = [|_| 0, |_| 1, |upload| upload + 1];
        for key_of in key_of {
            let mut budget =
                filled_with((0..20).map(|upload| body(Client { key: key_of(upload), ..GREEDY }, 5)));
            assert!(budget.reserve(body(neighbour, 10), LIMITS, IfDenied::IsRefused).is_some());
            assert_eq!(evicted(&budget), [1, 2]);
        }
    }

    #[portable_test]
    fn a_running_request_does_not_count_as_a_stalled_upload() {
        let running = Reservation { is_whole: true, ..body(Client { key: 0, ..GREEDY }, 10) };
        let uploads = (1..19).map(|key| body(Client { key, ..GREEDY }, 5));
        let mut budget = filled_with([running].into_iter().chain(uploads));
        assert!(budget.reserve(body(Client { key: 99, ..GREEDY }, 5), LIMITS, IfDenied::IsRefused).is_some());
        assert_eq!(evicted(&budget), [2]);
    }

    #[portable_test]
    fn a_running_request_fails_only_to_save_another_clients_from_failing() {
        for (client, if_denied, is_whole, is_granted) in [
            (MODEST, IfDenied::IsRefused, true, true),
            (GREEDY, IfDenied::IsRefused, true, false),
            (MODEST, IfDenied::GoesUnread, true, false),
            (MODEST, IfDenied::GoesUnread, false, true),
            (GREEDY, IfDenied::GoesUnread, false, false),
        ] {
            let mut budget = filled_with([Reservation { is_whole, ..body(GREEDY, 25) }; 4].into_iter());
            assert_eq!(budget.reserve(body(client, 10), LIMITS, if_denied).is_some(), is_granted);
            assert_eq!(evicted(&budget).len(), usize::from(is_granted));
        }
    }

    #[portable_test]
    fn a_body_that_can_never_fit_evicts_nothing_and_evicted_memory_is_bounded() {
        let mut budget = filled_with([body(GREEDY, 5); 20].into_iter());
        let limits = Limits { per_connection: 1000, ..LIMITS };
        assert!(budget.reserve(body(GREEDY, 101), limits, IfDenied::IsRefused).is_none());
        assert!(budget.evicted.is_empty());
        let granted = (0..99).filter_map(|_| budget.reserve(body(GREEDY, 5), limits, IfDenied::IsRefused));
        assert_eq!(granted.count(), 20);
    }
}
