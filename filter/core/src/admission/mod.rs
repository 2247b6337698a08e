//! Whether a request goes now, waits or is refused.

mod claims;
pub mod lanes;
pub mod opening;
mod queue;
pub mod residents;
pub mod room;
pub mod seats;
mod turn;

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use podpick_wire::counters::{Count, Measure};
use rustc_hash::FxHashMap;

use self::lanes::LaneId;
use self::queue::Waiting;
pub use self::turn::claimed_priority;
use self::turn::{finds_seat, next_for_fallback_pool, next_to_evict, next_with_room, next_with_seat};
use crate::event::{Decision, Pick, Rejection, RequestId};
use crate::policy::affinity::Affinities;
use crate::pool::{Pool, View};
use crate::{MILLISECOND, Micros};

/// The time between looks for free seats. It is random, or all gateways would give away the same seat at once.
const SEAT_REVIEW: Range<Micros> = 20 * MILLISECOND..400 * MILLISECOND;

#[allow(
    clippy::large_enum_variant,
    reason = "it is matched at once, and a box would cost each pick an allocation"
)]
pub enum Admitted {
    Now(Pick),
    /// It waits, has been refused, or is left to Envoy.
    No(Decision),
}

/// The requests themselves wait in their pools' lanes.
#[derive(Default)]
pub struct Admission {
    /// The pool of each request that waits.
    waiting: FxHashMap<RequestId, String>,
    /// When each request began to wait under an earlier Router. Workers ask again in any order.
    pub inherited: FxHashMap<RequestId, Micros>,
    /// For requests that have left a queue.
    pub decisions: VecDeque<(RequestId, Decision)>,
    next_seat_review: Micros,
    /// The present round of [`Self::next_to_send`] looks for free seats.
    reviews_seats: bool,
}

impl Admission {
    pub fn waiting(&self) -> impl ExactSizeIterator<Item = RequestId> {
        self.waiting.keys().copied()
    }

    pub fn has(&self, id: RequestId) -> bool {
        self.waiting.contains_key(&id)
    }

    /// Forgets a request. If that was waiting, returns the pool whose lanes still have it.
    pub fn remove(&mut self, id: RequestId) -> Option<String> {
        self.waiting.remove(&id)
    }

    pub fn admit(
        &mut self,
        now: Micros,
        pool: &mut Pool,
        lane: LaneId,
        affinities: &Affinities,
        id: RequestId,
        pick: Pick,
    ) -> Admitted {
        if affinities.reach.is_cut_off() && pool.pods.is_empty() && pool.lanes.get(lane).settings.fails_open {
            return Admitted::No(Decision::LeftToEnvoy);
        }
        pool.count_turn(pick.is_auxiliary);
        let view = View::new(pool, lane, now).for_request(&pick);
        if pick.falls_back_on(Rejection::NoneEligible) && view.is_down() {
            return Admitted::No(refuse(pool, lane, &pick, Rejection::NoneEligible));
        }
        let timeout_ms = match &view.settings.flow_control {
            Some(flow)
                if pick.may_wait && !pool.is_retired() && (flow.hold_when_empty || view.can_decode()) =>
            {
                flow.timeout_ms
            }
            _ if pick.priority < 0 && view.can_take(&pick) && room::is_saturated(view) => {
                return Admitted::No(refuse(pool, lane, &pick, Rejection::Saturated));
            }
            _ => return Admitted::Now(pick),
        };
        // Waiting would not help such a request, so it goes on to be refused at once.
        if view.can_decode() && !view.can_take(&pick) {
            return Admitted::Now(pick);
        }
        let since = self.inherited.remove(&id).unwrap_or(now.saturating_sub(pick.waited));
        let pool_id = pick.pool.clone();
        let tokens = pool.calibration.tokens(pick.prompt.bytes) as u64;
        let request = Waiting { id, since, deadline: since + timeout_ms * MILLISECOND, tokens, pick };
        let view = View::new(pool, lane, now).for_request(&request.pick);
        let priority = request.pick.priority;
        let overtakes = || view.lane.queue.is_overtaken_by(priority) && room::has_headroom(view);
        let is_next = || room::has_room(view) && next_with_room(View::new(pool, lane, now)).is_none();
        if let Some(deadline) = seat_deadline(view, &request, affinities) {
            pool.lanes.get_mut(lane).newcomers.push(Waiting { deadline, ..request });
        } else if !pool.lanes.claims.gives_way(now, priority) && (overtakes() || is_next()) {
            return Admitted::Now(request.pick);
        } else {
            pool.lanes.get_mut(lane).queue.push(request);
        }
        self.waiting.insert(id, pool_id);
        Admitted::No(self.evict_over_limits(pool, lane, Some(id)).unwrap_or(Decision::Queued))
    }

    /// Refuses waiting requests while the lane is over its limits. If `asking` is among them, its refusal is returned.
    pub fn evict_over_limits(
        &mut self,
        pool: &mut Pool,
        lane: LaneId,
        asking: Option<RequestId>,
    ) -> Option<Decision> {
        let mut own_refusal = None;
        while let Some(Waiting { id, pick, .. }) =
            next_to_evict(pool.lanes.get(lane)).and_then(|id| pool.lanes.remove(id))
        {
            let refusal = refuse(pool, lane, &pick, Rejection::QueueFull);
            self.waiting.remove(&id);
            if asking == Some(id) {
                own_refusal = Some(refusal);
            } else {
                self.decisions.push_back((id, refusal));
            }
        }
        own_refusal
    }

    /// Refuses the requests that wait for pools which have gone.
    pub fn refuse_orphans(&mut self, has_gone: impl Fn(&str) -> bool) {
        let orphans = self.waiting.extract_if(|_, pool| has_gone(pool));
        self.decisions.extend(orphans.map(|(id, _)| (id, Decision::Refuse(Rejection::NoEndpoints))));
    }

    /// Starts a round of calls to [`Self::next_to_send`].
    pub fn begin_round(&mut self, now: Micros, rng: &mut Rng) {
        self.reviews_seats = now >= self.next_seat_review;
        if self.reviews_seats {
            self.next_seat_review = now + rng.u64(SEAT_REVIEW);
        }
    }

    /// Takes the next request of a lane for which there is room, and refuses those whose time is up. The caller must
    /// send it before it asks again. Its `waited` is its whole wait.
    pub fn next_to_send(
        &mut self,
        now: Micros,
        pool: &mut Pool,
        lane: LaneId,
        affinities: &Affinities,
    ) -> Option<(RequestId, Pick)> {
        let request = self
            .next_of_queue(now, pool, lane, affinities)
            .or_else(|| self.next_newcomer(now, pool, lane, affinities))?;
        let waited = now.saturating_sub(request.since);
        pool.tally.counters().add(Count::Queued, 1);
        pool.tally.counters().add(Count::QueuedMicros, waited);
        self.waiting.remove(&request.id);
        Some((request.id, Pick { waited, ..request.pick }))
    }

    fn next_of_queue(
        &mut self,
        now: Micros,
        pool: &mut Pool,
        lane: LaneId,
        affinities: &Affinities,
    ) -> Option<Waiting> {
        let view = View::new(pool, lane, now);
        let holds =
            view.can_decode() || view.settings.flow_control.as_ref().is_some_and(|flow| flow.hold_when_empty);
        while let Some(request) = pool.lanes.get_mut(lane).queue.expire(if holds { now } else { Micros::MAX })
        {
            // The controller may be the only one that cannot reach the pods, so a try is better than a refusal.
            let view = View::new(pool, lane, now).for_request(&request.pick);
            if view.can_decode() && view.is_down() {
                return Some(request);
            }
            self.turn_away(pool, lane, &request, Rejection::Expired);
        }
        while let Some(request) =
            next_for_fallback_pool(View::new(pool, lane, now)).and_then(|id| pool.lanes.remove(id))
        {
            self.turn_away(pool, lane, &request, Rejection::NoneEligible);
        }
        while let Some(id) = next_with_room(View::new(pool, lane, now)) {
            let request = pool.lanes.get_mut(lane).queue.let_go(id)?;
            pool.lanes.claims.handle_turn();
            // Others may have taken the last seats while it waited here.
            match seat_deadline(View::new(pool, lane, now), &request, affinities) {
                Some(deadline) => pool.lanes.get_mut(lane).newcomers.push(Waiting { deadline, ..request }),
                None => return Some(request),
            }
        }
        None
    }

    fn next_newcomer(
        &mut self,
        now: Micros,
        pool: &mut Pool,
        lane: LaneId,
        affinities: &Affinities,
    ) -> Option<Waiting> {
        loop {
            let view = View::new(pool, lane, now);
            if self.reviews_seats
                && let Some(id) = next_with_seat(view, affinities)
            {
                return pool.lanes.get_mut(lane).newcomers.let_go(id);
            }
            let request = pool.lanes.get_mut(lane).newcomers.expire(now)?;
            // It goes without a seat, and displaces another session. A pool that is short of more than cache refuses it.
            if !room::is_backed_up(View::new(pool, lane, now).for_request(&request.pick)) {
                return Some(request);
            }
            self.turn_away(pool, lane, &request, Rejection::Expired);
        }
    }

    fn turn_away(&mut self, pool: &mut Pool, lane: LaneId, request: &Waiting, rejection: Rejection) {
        self.waiting.remove(&request.id);
        if rejection == Rejection::Expired
            && let Some(counters) = pool.tally.of_class(&request.pick, &pool.catalogs)
        {
            counters.observe(Measure::WaitUntilExpired, request.deadline.saturating_sub(request.since));
        }
        self.decisions.push_back((request.id, refuse(pool, lane, &request.pick, rejection)));
    }
}

/// Counts a refusal, or the move to a fallback pool that it leads to. A pool without pods is unavailable, whatever else
/// is true of it.
pub fn refuse(pool: &mut Pool, lane: LaneId, pick: &Pick, rejection: Rejection) -> Decision {
    let can_decode = View::new(pool, lane, 0).can_decode();
    let (rejection, count) = match rejection {
        _ if pool.pods.is_empty() => (Rejection::NoEndpoints, Count::RefusedNoEndpoints),
        Rejection::NoPrefillPod => (rejection, Count::RefusedNoEndpoints),
        Rejection::Saturated if can_decode => (rejection, Count::RefusedSaturated),
        Rejection::QueueFull if can_decode => (rejection, Count::RefusedQueueFull),
        Rejection::Expired if can_decode => (rejection, Count::RefusedExpired),
        _ => (Rejection::NoneEligible, Count::RefusedNoEndpoints),
    };
    let count = if pick.falls_back_on(rejection) { Count::SentToFallbackPool } else { count };
    pool.tally.counters().add(count, 1);
    Decision::Refuse(rejection)
}

/// If the request must wait for a seat: until when at most.
fn seat_deadline(view: View, request: &Waiting, affinities: &Affinities) -> Option<Micros> {
    let (admission, pick) = (view.settings.session_admission()?, &request.pick);
    let is_newcomer = !affinities.reach.is_cut_off()
        && view.pool.residents.are_worth_room()
        && seats::is_session_turn(view.pool, pick)
        && view.pool.residents.rank_of(pick).is_none();
    let must_wait = is_newcomer
        && (view.lane.newcomers.holds_at_least(pick.priority) || !finds_seat(view, pick, affinities));
    must_wait.then_some(request.since + admission.max_wait_ms * MILLISECOND)
}
