//! Requests of whose end a gateway will tell nothing. Only the pods' gauges can show their load, since we could but guess how
//! long each runs. Gauges lag, though, so a burst would all go to the pod that looked best. A pod that is ahead of the others
//! is therefore charged for its further requests until its gauges show them.

use std::collections::{HashMap, VecDeque};

use podpick_core::{MILLISECOND, Micros};
use podpick_wire::state::Endpoint;

/// A busy pod is scraped twice in this time.
pub const GAUGES_LAG: Micros = 500 * MILLISECOND;
/// Chance alone puts a pod this many requests ahead of its pool's mean.
const USUAL_LEAD: usize = 4;

/// Those of the last [`GAUGES_LAG`].
#[derive(Default)]
pub struct Unheard {
    /// Oldest first.
    sent: VecDeque<(Micros, String)>,
    by_pod: HashMap<String, usize>,
}

impl Unheard {
    /// Notes a request for the pod at `address`, and returns whether it is to stay charged.
    pub fn add(&mut self, now: Micros, address: &str, pool: &[Endpoint]) -> bool {
        while let Some((_, old)) = self.sent.pop_front_if(|(at, _)| *at + GAUGES_LAG <= now) {
            if let Some(count) = self.by_pod.remove(&old).filter(|&count| count > 1) {
                self.by_pod.insert(old, count - 1);
            }
        }
        self.sent.push_back((now, address.to_owned()));
        *self.by_pod.entry(address.to_owned()).or_default() += 1;
        let count = |address: &str| self.by_pod.get(address).copied().unwrap_or(0);
        let in_pool: usize = pool.iter().map(|pod| count(&pod.address)).sum();
        count(address) > in_pool / pool.len().max(1) + USUAL_LEAD
    }
}
