//! Whether a request goes now, waits or is refused.

use podpick_wire::config::PluginConfig;
use podpick_wire::counters::Count;
use podpick_wire::routing::Routing;

use super::Router;
use super::choice::choose;
use super::newcomers::seat_deadline;
use super::queue::Waiting;
use super::ranking::Affinity;
use super::search::Search;
use crate::event::{Choice, Decision, Live, Pick, Rejection, RequestId};
use crate::{MILLISECOND, Micros};

impl Router {
    /// Ranks the pool's pods and charges the request to the first. After [`Decision::Queued`], the decision comes
    /// later, from [`Self::poll_decision`].
    pub fn pick(&mut self, now: Micros, id: RequestId, pick: Pick) -> Decision {
        self.decide(None, now, id, pick)
    }

    /// Like [`Self::pick`], for a request that came under another config than the Router's.
    pub fn pick_under(&mut self, config: &PluginConfig, now: Micros, id: RequestId, pick: Pick) -> Decision {
        self.decide(Some(config), now, id, pick)
    }

    /// The decision on a request that was queued.
    pub fn poll_decision(&mut self) -> Option<(RequestId, Decision)> {
        self.decisions.pop_front()
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Refuses the requests whose time is up, and sends those for which there is room.
    pub fn serve_queues(&mut self, now: Micros) {
        if !self.has_waiting() {
            return;
        }
        let mut queues = Vec::new();
        for (id, pool) in self.pools.iter().filter(|(_, pool)| pool.queued() > 0) {
            queues.push((id.clone(), None));
            queues.extend(pool.lane_settings().map(|settings| (id.clone(), Some(settings.clone()))));
        }
        let reviews_seats = self.is_seat_review_due(now);
        // No listener may always come first.
        self.rng.shuffle(&mut queues);
        for (pool_id, lane) in queues {
            match lane {
                Some(settings) => self
                    .in_lane(&pool_id, settings, |router| router.serve_queue(now, &pool_id, reviews_seats)),
                None => self.serve_queue(now, &pool_id, reviews_seats),
            }
        }
    }

    pub(super) fn leave_queue(&mut self, id: RequestId) {
        if let Some(pool) = self.waiting.remove(&id).and_then(|pool| self.pools.get_mut(&pool)) {
            pool.remove_from_queues(id);
        }
    }

    fn decide(
        &mut self,
        other_config: Option<&PluginConfig>,
        now: Micros,
        id: RequestId,
        mut pick: Pick,
    ) -> Decision {
        self.release(now, id);
        let mut found_pool = None;
        if pick.pool.is_empty() {
            match self.search(now, id, &pick) {
                Search::InPool(pool_id) => pick.pool = pool_id,
                Search::AcrossPools(decision) => return decision,
            }
            found_pool = Some(pick.pool.clone());
        }
        let mut decision = match other_config.zip(self.pools.get(&pick.pool)) {
            Some((config, pool)) => {
                let pool_id = pick.pool.clone();
                let settings = config.routing_of(&pool_id, &pool.owners_settings);
                self.in_lane(&pool_id, settings, |router| router.admit(now, id, pick))
            }
            None => self.admit(now, id, pick),
        };
        if let Decision::Send(choice) = &mut decision {
            choice.pool = found_pool;
        }
        decision
    }

    /// Runs `act` while the pool has these settings, and the queue that goes with them.
    fn in_lane<T>(&mut self, pool_id: &str, settings: Routing, act: impl FnOnce(&mut Self) -> T) -> T {
        let own = self.pools.get_mut(pool_id).and_then(|pool| pool.enter_lane(settings));
        let result = act(self);
        if let (Some(own), Some(pool)) = (own, self.pools.get_mut(pool_id)) {
            pool.leave_lane(own);
        }
        result
    }

    fn admit(&mut self, now: Micros, id: RequestId, pick: Pick) -> Decision {
        // The request's worker has a state in which the pool still exists. Envoy keeps its pods for a while.
        let Some(pool) = self.pools.get_mut(&pick.pool) else { return Decision::LeftToEnvoy };
        if self.reach.is_cut_off() && pool.pods.is_empty() && pool.settings().fails_open {
            return Decision::LeftToEnvoy;
        }
        pool.count_turn(pick.is_auxiliary);
        let timeout_ms = match &pool.settings().flow_control {
            Some(flow)
                if pick.may_wait && !pool.is_retired() && (flow.hold_when_empty || pool.can_decode()) =>
            {
                flow.timeout_ms
            }
            _ if pick.priority < 0 && pool.can_take(&pick) && pool.is_saturated_for(now, &pick.model) => {
                return pool.refuse(Rejection::Saturated);
            }
            _ => return self.dispatch(now, id, pick, 0),
        };
        // Waiting would not help such a request, so it is refused at once.
        let has_no_eligible_pod = pool.can_decode() && !pool.can_take(&pick);
        if has_no_eligible_pod {
            return self.dispatch(now, id, pick, 0);
        }
        let tokens = pool.tokens(pick.prompt.bytes) as u64;
        let request = Waiting { id, since: now, deadline: now + timeout_ms * MILLISECOND, tokens, pick };
        let (pick, pool_id) = (&request.pick, request.pick.pool.clone());
        if let Some(deadline) = seat_deadline(pool, now, &request, &self.sessions, self.reach) {
            pool.newcomers.push(Waiting { deadline, ..request });
        } else if pool.lets_overtake(now, pick) || (pool.queue.len() == 0 && pool.has_room(now)) {
            return self.dispatch(now, id, request.pick, 0);
        } else {
            pool.queue.push(request);
        }
        self.waiting.insert(id, pool_id);
        let mut decision = Decision::Queued;
        while let Some((evicted, refusal)) = pool.evict_over_limits() {
            self.waiting.remove(&evicted);
            if evicted == id {
                decision = refusal;
            } else {
                self.decisions.push_back((evicted, refusal));
            }
        }
        decision
    }

    /// Sends a request that has left a queue.
    pub(super) fn send_waiting(&mut self, now: Micros, request: Waiting) {
        let waited = now.saturating_sub(request.since);
        if let Some(pool) = self.pools.get_mut(&request.pick.pool) {
            pool.counters().add(Count::Queued, 1);
            pool.counters().add(Count::QueuedMicros, waited);
        }
        let decision = self.dispatch(now, request.id, request.pick, waited);
        self.waiting.remove(&request.id);
        self.decisions.push_back((request.id, decision));
    }

    /// Refuses a request that has left a queue.
    pub(super) fn expire_waiting(&mut self, request: &Waiting) {
        if let Some(pool) = self.pools.get_mut(&request.pick.pool) {
            self.decisions.push_back((request.id, pool.refuse(Rejection::Expired)));
        }
        self.waiting.remove(&request.id);
    }

    fn serve_queue(&mut self, now: Micros, pool_id: &str, reviews_seats: bool) {
        while let Some(pool) = self.pools.get_mut(pool_id) {
            let holds = pool.can_decode()
                || pool.settings().flow_control.as_ref().is_some_and(|flow| flow.hold_when_empty);
            if let Some(request) = pool.queue.expire(if holds { now } else { Micros::MAX }) {
                self.expire_waiting(&request);
            } else if pool.queue.len() > 0
                && pool.has_room(now)
                && let Some(request) = pool.queue.pop()
            {
                // Others may have taken the last seats while it waited here.
                match seat_deadline(pool, now, &request, &self.sessions, self.reach) {
                    Some(deadline) => pool.newcomers.push(Waiting { deadline, ..request }),
                    None => self.send_waiting(now, request),
                }
            } else {
                break;
            }
        }
        self.serve_newcomers(now, pool_id, reviews_seats);
    }

    fn dispatch(&mut self, now: Micros, id: RequestId, pick: Pick, waited: Micros) -> Decision {
        let Some(pool) = self.pools.get_mut(&pick.pool) else {
            return Decision::Refuse(Rejection::NoEndpoints);
        };
        let affinity = Affinity::of(pool, &pick, &self.sessions, self.reach);
        let choice = match choose(pool, now, &pick, affinity) {
            Ok(choice) => choice,
            Err(rejection) => return pool.refuse(rejection),
        };
        if waited == 0 {
            let tokens = pool.tokens(pick.prompt.bytes) as u64;
            pool.newcomers.charge(&pick, tokens);
        }
        pool.share_trial(now, &choice.endpoints);
        let address = choice.endpoints.first().cloned().unwrap_or_default();
        self.open(
            now,
            id,
            Live { pick, address, prefill: choice.prefill.clone(), rank: choice.rank, ..Live::default() },
            waited,
        );
        Decision::Send(Choice { waited, ..choice })
    }
}
