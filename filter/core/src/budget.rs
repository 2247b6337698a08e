//! The memory that the workers of an Envoy may spend on request bodies. docs/limits.md gives the rules.

use podpick_wire::config::{MIB, PluginConfig};
use rustc_hash::FxHashMap;

/// A body up to this size is small. Envoy keeps as much of any body, for retries.
pub const SMALL_BYTES: usize = MIB;
/// Small bodies may go this far past `bodyBudgetBytes`, so that large ones cannot shut them out.
const KEPT_FOR_SMALL: u64 = 64 * MIB as u64;
/// The same, for one connection's share.
const KEPT_FOR_SMALL_ON_A_CONNECTION: u64 = 16 * MIB as u64;

/// Names a client's connection. All of its requests are on one worker.
pub type ConnectionId = u64;

pub trait Budget {
    /// Takes `bytes`, unless that would pass one of the limits.
    fn reserve(&mut self, connection: ConnectionId, bytes: u64, limits: Limits) -> bool;
    fn release(&mut self, connection: ConnectionId, bytes: u64);
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub in_all: u64,
    pub per_connection: u64,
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

/// What has been reserved, in all and by each connection.
#[derive(Default)]
pub struct Reservations {
    total: u64,
    by_connection: FxHashMap<ConnectionId, u64>,
}

impl Reservations {
    pub fn total(&self) -> u64 {
        self.total
    }
}

impl Budget for Reservations {
    fn reserve(&mut self, connection: ConnectionId, bytes: u64, limits: Limits) -> bool {
        let held = self.by_connection.get(&connection).copied().unwrap_or(0) + bytes;
        let fits = self.total + bytes <= limits.in_all && held <= limits.per_connection;
        if fits {
            self.total += bytes;
            self.by_connection.insert(connection, held);
        }
        fits
    }

    fn release(&mut self, connection: ConnectionId, bytes: u64) {
        self.total = self.total.saturating_sub(bytes);
        if let Some(held) = self.by_connection.remove(&connection).filter(|&held| held > bytes) {
            self.by_connection.insert(connection, held - bytes);
        }
    }
}
