//! Whose turn it is, among the requests that wait in a lane.

use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_64;

use super::lanes::Lane;
use super::queue::{Waiting, first_to_go};
use super::{room, seats};
use crate::Micros;
use crate::event::{Pick, Rejection, RequestId};
use crate::policy::affinity::Affinities;
use crate::policy::ranking::Ranking;
use crate::pool::{Pool, View};

/// A request that cannot go holds up no other. Its pods may be few, or full for its client only.
pub fn next_with_room(view: View) -> Option<RequestId> {
    let gives_way = |priority| view.pool.lanes.claims.gives_way(view.now, priority);
    if view.lane.queue.highest_priority().is_none_or(gives_way) || !room::has_room(view) {
        return None;
    }
    // Requests that have the same pods get the same answer, and thousands may be waiting.
    let mut asked = FxHashSet::default();
    let may_go = |pick: &Pick| {
        let view = view.for_request(pick);
        let kind = (xxh3_64(pick.model.as_bytes()), pick.sender, view.needed_context);
        !gives_way(pick.priority) && (pick.subset.is_some() || asked.insert(kind)) && room::has_room(view)
    };
    view.lane.queue.peek_where(may_go).map(|request| request.id)
}

/// Sessions that want the same pods go in order, or small ones would take each bit of room that a larger one waits for.
pub fn next_with_seat(view: View, affinities: &Affinities) -> Option<RequestId> {
    let mut held_up = FxHashSet::default();
    let may_go = |pick: &Pick| {
        let view = view.for_request(pick);
        let pods = (xxh3_64(pick.model.as_bytes()), view.needed_context);
        if held_up.contains(&pods)
            || view.lane.queue.holds_at_least(pick.priority.saturating_add(1))
            || !room::has_headroom(view)
        {
            return false;
        }
        let has_seat = finds_seat(view, pick, affinities);
        if !has_seat && pick.subset.is_none() && !seats::is_outsize(view, pick) {
            held_up.insert(pods);
        }
        has_seat
    };
    view.lane.newcomers.peek_where(may_go).map(|request| request.id)
}

/// The highest priority that waits for the pool's room. A request that waits for something else has no claim on it.
pub fn claimed_priority(pool: &Pool, now: Micros) -> Option<i32> {
    let claim = |(lane, _)| {
        let view = View::new(pool, lane, now);
        let priority = view.lane.queue.highest_priority()?;
        let is_for_room = !room::has_room(view) || pool.lanes.claims.gives_way(now, priority);
        (room::is_open(view) && is_for_room).then_some(priority)
    };
    pool.lanes.iter().filter_map(claim).max()
}

/// A request that need not wait for pods that have gone down.
pub fn next_for_fallback_pool(view: View) -> Option<RequestId> {
    if !view.is_down() && view.pods().all(|pod| view.state(pod).is_usable()) {
        return None;
    }
    let leaves =
        |pick: &Pick| pick.falls_back_on(Rejection::NoneEligible) && view.for_request(pick).is_down();
    view.lane.queue.peek_where(leaves).map(|request| request.id)
}

/// The request to refuse, if the lane's two queues together are over its limits.
pub fn next_to_evict(lane: &Lane) -> Option<RequestId> {
    let flow = lane.settings.flow_control.as_ref()?;
    let size: fn(&Waiting) -> u64 = if lane.queue.bytes() + lane.newcomers.bytes() > flow.max_bytes {
        |request| request.pick.body_bytes.into()
    } else if lane.waiting() > flow.max_requests as usize {
        |_| 1
    } else {
        return None;
    };
    first_to_go(lane.queue.requests().chain(lane.newcomers.requests()), size)
}

/// Whether the rank that the request would go to has a seat for it.
pub fn finds_seat(view: View, pick: &Pick, affinities: &Affinities) -> bool {
    let ranking = Ranking::new(view, pick, affinities);
    let candidates = ranking.candidates(|pod| ranking.may_decode(pod));
    ranking.best(1, &candidates).first().is_none_or(|first| !first.lacks_seat)
}
