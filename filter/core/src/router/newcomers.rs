//! The wait of a new or displaced session for a seat: room in some rank's cache.

use std::ops::Range;

use super::Router;
use super::pool::Pool;
use super::queue::Waiting;
use super::ranking::{Affinity, Ranking};
use super::reach::Reach;
use super::sessions::Sessions;
use crate::event::Pick;
use crate::{MILLISECOND, Micros};

/// The time between looks for free seats. It is random, or all gateways would give away the same seat at once.
const REVIEW_PERIOD: Range<Micros> = 20 * MILLISECOND..400 * MILLISECOND;

impl Router {
    pub(super) fn is_seat_review_due(&mut self, now: Micros) -> bool {
        let is_due = now >= self.next_seat_review;
        if is_due {
            self.next_seat_review = now + self.rng.u64(REVIEW_PERIOD);
        }
        is_due
    }

    pub(super) fn serve_newcomers(&mut self, now: Micros, pool_id: &str, reviews_seats: bool) {
        while let Some(pool) = self.pools.get_mut(pool_id) {
            let may_go = |request: &Waiting| {
                let pick = &request.pick;
                !pool.queue.holds_at_least(pick.priority.saturating_add(1))
                    && pool.has_headroom(now, pick)
                    && finds_seat(pool, now, pick, Affinity::of(pool, pick, &self.sessions, self.reach))
            };
            if reviews_seats
                && pool.newcomers.peek().is_some_and(may_go)
                && let Some(request) = pool.newcomers.pop()
            {
                self.send_waiting(now, request);
            } else if let Some(request) = pool.newcomers.expire(now) {
                // It goes without a seat, and displaces another session. A pool that is short of more than cache refuses it.
                if pool.is_backed_up(now, &request.pick) {
                    self.expire_waiting(&request);
                } else {
                    self.send_waiting(now, request);
                }
            } else {
                break;
            }
        }
    }
}

/// If the request must wait for a seat: until when at most.
pub(super) fn seat_deadline(
    pool: &Pool,
    now: Micros,
    request: &Waiting,
    sessions: &Sessions,
    reach: Reach,
) -> Option<Micros> {
    let (admission, pick) = (pool.settings().session_admission()?, &request.pick);
    let is_newcomer =
        !reach.is_cut_off() && pool.is_session_turn(pick) && pool.residents.rank_of(pick).is_none();
    let must_wait = is_newcomer
        && (pool.newcomers.holds_at_least(pick.priority)
            || !finds_seat(pool, now, pick, Affinity::of(pool, pick, sessions, reach)));
    must_wait.then_some(request.since + admission.max_wait_ms * MILLISECOND)
}

/// Whether the rank that the request would go to has a seat for it.
fn finds_seat(pool: &Pool, now: Micros, pick: &Pick, affinity: Affinity) -> bool {
    let ranking = Ranking::new(pool, now, pick, affinity);
    let candidates = ranking.candidates(|pod| ranking.may_decode(pod));
    ranking.best(1, &candidates).first().is_none_or(|first| !first.lacks_seat)
}
