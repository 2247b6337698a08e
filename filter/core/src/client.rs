//! Who sent a request, and which of several senders holds the most of something that is scarce.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// A client can make up keys but not addresses, so shares are compared by address first, and then by key.
#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
pub struct Client {
    /// A hash of its IP address, or 0 if the gateway does not tell.
    #[prost(fixed64, tag = "1")]
    pub address: u64,
    /// A hash of its API key, or 0. A guess at a key could be tested against this, so it stays in the gateway.
    #[prost(fixed64, tag = "2")]
    pub key: u64,
}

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
