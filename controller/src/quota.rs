//! Leaves out the pools that gateways would reject, so that one bad or surplus pool cannot freeze all the others.

use std::cmp::Reverse;

use podpick_core::directory;
use podpick_wire::state::{MAX_ENDPOINTS, MAX_POOLS};
use prost::Message;

use crate::model::PoolSpec;

/// A message to a gateway may have 16 MiB. This leaves room for model lists and load.
const MAX_POOL_BYTES: usize = 10 << 20;
/// A complaint names this many pools.
const MOST_NAMED: usize = 3;

/// Returns the pools that fit, and a complaint if any does not. `is_known` says whether gateways have a pool now.
pub fn admit(specs: Vec<PoolSpec>, is_known: impl Fn(&str) -> bool) -> (Vec<PoolSpec>, Option<String>) {
    let mut causes: Vec<Option<String>> =
        specs.iter().map(|spec| directory::check(&spec.pool).err()).collect();

    let mut places: Vec<usize> = (0..specs.len()).filter(|&place| causes[place].is_none()).collect();
    places.sort_by_cached_key(|&place| {
        let spec = &specs[place];
        (spec.is_annotated.then_some(spec.created), !is_known(&spec.pool.id()))
    });
    for place in places.split_off(places.len().min(MAX_POOLS)) {
        causes[place] = Some(format!("there may be at most {MAX_POOLS} pools"));
    }

    // The largest go first, or one pool that grows would push out many.
    let mut endpoints: usize = places.iter().map(|&place| specs[place].pool.endpoints.len()).sum();
    let mut bytes: usize = places.iter().map(|&place| specs[place].pool.encoded_len()).sum();
    places.sort_by_cached_key(|&place| Reverse(specs[place].pool.encoded_len()));
    for place in places {
        causes[place] = if endpoints > MAX_ENDPOINTS {
            Some(format!("{endpoints} endpoints are over the limit of {MAX_ENDPOINTS}"))
        } else if bytes > MAX_POOL_BYTES {
            Some(format!("the pools' names, labels and rules take more than {} MiB", MAX_POOL_BYTES >> 20))
        } else {
            break;
        };
        endpoints -= specs[place].pool.endpoints.len();
        bytes -= specs[place].pool.encoded_len();
    }

    let (mut admitted, mut left_out) = (Vec::new(), Vec::new());
    for (spec, cause) in specs.into_iter().zip(causes) {
        match cause {
            Some(cause) => left_out.push(format!("pool {} is left out: {cause}", spec.pool.id())),
            None => admitted.push(spec),
        }
    }
    if left_out.len() > MOST_NAMED {
        let more = left_out.split_off(MOST_NAMED).len();
        left_out.push(format!("so are {more} more"));
    }
    (admitted, (!left_out.is_empty()).then(|| left_out.join("; ")))
}

#[cfg(test)]
mod tests {
    use podpick_wire::state::{Endpoint, Pool};

    use super::*;

    fn spec(name: &str, endpoints: usize, annotated_since: Option<i64>) -> PoolSpec {
        let endpoint = |port| Endpoint { address: format!("10.0.0.1:{port}"), ..Endpoint::default() };
        let pool =
            Pool { name: name.into(), endpoints: (1..=endpoints).map(endpoint).collect(), ..Pool::default() };
        let created = annotated_since.unwrap_or(0);
        PoolSpec { pool, is_annotated: annotated_since.is_some(), created, ..PoolSpec::default() }
    }

    #[test]
    fn the_bad_the_largest_and_the_newest_annotated_pools_go_and_the_others_stay() {
        let mut specs =
            vec![spec("new", 1, Some(9)), spec("a b", 1, None), spec("huge", MAX_ENDPOINTS, None)];
        specs.extend((2..MAX_POOLS).map(|n| spec(&format!("old-{n}"), 1, Some(1))));
        specs.push(spec("last", 1, None));
        let (admitted, complaint) = admit(specs, |_| false);
        assert_eq!((admitted.len(), admitted.last().unwrap().pool.name.as_str()), (MAX_POOLS - 1, "last"));
        let complaint = complaint.unwrap();
        for words in ["new is left out: there may be", "a b is left out: its name", "huge is left out"] {
            assert!(complaint.contains(words), "{complaint}");
        }
    }
}
