//! Who sent a request, and which of several senders holds the most of something that is scarce.

use std::hash::Hash;

use rustc_hash::FxHashMap;

pub use crate::shared::Client;

/// The holder whose amounts add up to the most. Of equals, it is the one whose last amount comes last.
pub fn largest_holder<Holder: Eq + Hash>(amounts: impl Iterator<Item = (Holder, u64)>) -> Option<Holder> {
    let mut totals = FxHashMap::<Holder, (u64, usize)>::default();
    for (place, (holder, amount)) in amounts.enumerate() {
        let (total, last_place) = totals.entry(holder).or_default();
        *total = total.saturating_add(amount);
        *last_place = place;
    }
    totals.into_iter().max_by_key(|(_, total)| *total).map(|(holder, _)| holder)
}

/// The key that holds the most, at the address that holds the most.
pub fn largest_client(amounts: impl Iterator<Item = (Client, u64)> + Clone) -> Option<Client> {
    let address = largest_holder(amounts.clone().map(|(client, amount)| (client.address, amount)))?;
    largest_holder(amounts.filter(|(client, _)| client.address == address))
}
