//! Whether a request goes now, waits or is refused.

use podpick_wire::counters::Count;

use super::Router;
use super::health::Standing;
use super::pod::Pod;
use super::pool::Pool;
use super::queue::Waiting;
use super::rank::Homes;
use crate::event::{Decision, Live, Pick, RequestId, Verdict};
use crate::{MILLISECOND, Micros};

impl Router {
    /// Ranks the pool's pods and charges the request to the first. If the verdict is [`Verdict::Queued`], the
    /// decision comes later, from [`Self::poll_decision`].
    pub fn pick(&mut self, now: Micros, id: RequestId, mut pick: Pick) -> Decision {
        self.release(now, id);
        let found = self.find_pool(&mut pick);
        if pick.pool.is_empty() {
            let pods = self.pools.values().flat_map(|pool| &pool.pods).map(|(_, pod)| pod);
            return Decision::search(pods.filter(|pod| pod.absence(now).is_none()).map(|pod| &pod.address));
        }
        Decision { pool: found, ..self.admit(now, id, pick) }
    }

    /// Gives a pick without a pool the one that has its stored response, and returns that.
    pub(super) fn find_pool(&self, pick: &mut Pick) -> Option<String> {
        if !pick.pool.is_empty() {
            return None;
        }
        let (id, _) =
            self.pools.iter().find(|(_, pool)| self.sessions.get(pool.salt, pick.continues).is_some())?;
        pick.pool.clone_from(id);
        Some(id.clone())
    }

    fn admit(&mut self, now: Micros, id: RequestId, pick: Pick) -> Decision {
        let Some(pool) = self.pools.get_mut(&pick.pool) else { return Decision::default() };
        if self.is_cut_off && pool.pods.is_empty() && pool.settings.fails_open {
            return Verdict::LeftToEnvoy.into();
        }
        pool.count_turn(pick.is_auxiliary);
        let can_wait = pick.waits_with.is_some() && pool.retired_until.is_none();
        let flow = if can_wait { pool.settings.flow_control.as_ref() } else { None };
        let Some(flow) = flow.filter(|flow| flow.hold_when_empty || pool.can_decode()) else {
            let is_shed =
                pick.priority < 0 && pool.can_take(&pick) && pool.is_saturated_for(now, &pick.model);
            return if is_shed { pool.refuse(Verdict::Saturated) } else { self.dispatch(now, id, pick, 0) };
        };
        let is_hopeless = pool.can_decode() && !pool.can_take(&pick);
        // What the queue holds back leaves pods some headroom. That is for requests that outrank it all.
        let overtakes = pool.queue.is_overtaken_by(pick.priority)
            && pool.is_open(now)
            && !pool.is_blocked(now, &pick.model, |pod| pod.is_queueing(now, &pool.settings.saturation));
        if is_hopeless || overtakes || (pool.queue.len() == 0 && pool.has_room(now)) {
            return self.dispatch(now, id, pick, 0);
        }

        let deadline = now + flow.timeout_ms * MILLISECOND;
        self.waiting.insert(id, pick.pool.clone());
        pool.queue.push(Waiting {
            id,
            since: now,
            deadline,
            tokens: pool.tokens(pick.prompt.bytes) as u64,
            pick,
        });
        let mut decision = Verdict::Queued.into();
        for (evicted, refusal) in pool.evict_over_limits() {
            self.waiting.remove(&evicted);
            if evicted == id { decision = refusal } else { self.decisions.push_back((evicted, refusal)) }
        }
        decision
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
            queues.extend(pool.lanes.iter().map(|lane| (id.clone(), Some(lane.settings.clone()))));
        }
        // No listener may always come first.
        self.rng.shuffle(&mut queues);
        for (pool_id, lane) in queues {
            match lane {
                Some(settings) => {
                    self.in_lane(&pool_id, settings, |router| router.serve_queue(now, &pool_id))
                }
                None => self.serve_queue(now, &pool_id),
            }
        }
    }

    fn serve_queue(&mut self, now: Micros, pool_id: &str) {
        while let Some(pool) = self.pools.get_mut(pool_id) {
            let holds = pool.can_decode()
                || pool.settings.flow_control.as_ref().is_some_and(|flow| flow.hold_when_empty);
            let (id, decision) = if let Some(id) = pool.queue.expire(if holds { now } else { Micros::MAX }) {
                (id, pool.refuse(Verdict::Expired))
            } else if pool.queue.len() > 0
                && pool.has_room(now)
                && let Some(Waiting { id, since, pick, .. }) = pool.queue.pop()
            {
                let waited = now.saturating_sub(since);
                pool.tally.add(Count::Queued, 1);
                pool.tally.add(Count::QueuedMicros, waited);
                (id, self.dispatch(now, id, pick, waited))
            } else {
                break;
            };
            self.waiting.remove(&id);
            self.decisions.push_back((id, decision));
        }
    }

    pub(super) fn leave_queue(&mut self, id: RequestId) {
        if let Some(pool) = self.waiting.remove(&id).and_then(|pool| self.pools.get_mut(&pool)) {
            pool.queue.remove(id);
            for lane in &mut pool.lanes {
                lane.queue.remove(id);
            }
        }
    }

    pub(super) fn homes(&self, pool: &Pool, pick: &Pick) -> Homes {
        let [session, stored] = [pick.session, pick.continues].map(|key| self.sessions.get(pool.salt, key));
        Homes { session, stored, by_hash: self.peers.are_out_of_reach }
    }

    fn dispatch(&mut self, now: Micros, id: RequestId, pick: Pick, waited: Micros) -> Decision {
        let Some(pool) = self.pools.get(&pick.pool) else { return Decision::default() };
        let decision = pool.decide(now, &pick, self.homes(pool, &pick));
        let Some(address) = decision.endpoints.first().cloned() else {
            return self
                .pools
                .get_mut(&pick.pool)
                .map(|pool| pool.refuse(decision.verdict()))
                .unwrap_or_default();
        };
        self.open(
            now,
            id,
            Live { pick, address, prefill: decision.prefill.clone(), ..Live::default() },
            waited,
        );
        decision
    }
}

impl Pool {
    /// Counts a refusal. A pool without pods is unavailable, whatever else is true of it.
    fn refuse(&mut self, verdict: Verdict) -> Decision {
        let (verdict, count) = match verdict {
            _ if self.pods.is_empty() => (Verdict::NoEndpoints, Count::RefusedNoEndpoints),
            Verdict::Saturated if self.can_decode() => (verdict, Count::RefusedSaturated),
            Verdict::QueueFull if self.can_decode() => (verdict, Count::RefusedQueueFull),
            Verdict::Expired if self.can_decode() => (verdict, Count::RefusedExpired),
            _ => (Verdict::NoneEligible, Count::RefusedNoEndpoints),
        };
        self.tally.add(count, 1);
        verdict.into()
    }

    pub(super) fn evict_over_limits(&mut self) -> Vec<(RequestId, Decision)> {
        let evict = || {
            let flow = self.settings.flow_control.as_ref()?;
            Some((
                self.queue.evict_over(flow.max_requests as usize, flow.max_bytes)?,
                self.refuse(Verdict::QueueFull),
            ))
        };
        std::iter::from_fn(evict).collect()
    }

    fn can_decode(&self) -> bool {
        self.pods.iter().any(|(_, pod)| pod.role.decode)
    }

    fn is_open(&self, now: Micros) -> bool {
        self.can_decode() && now >= self.opens_at
    }

    fn can_take(&self, pick: &Pick) -> bool {
        self.pods.iter().any(|(_, pod)| pod.role.decode && pod.is_in(pick.subset.as_ref()))
    }

    /// Every usable pod of some stage says that it is full.
    pub(super) fn is_saturated(&self, now: Micros) -> bool {
        self.is_saturated_for(now, "")
    }

    fn is_saturated_for(&self, now: Micros, model: &str) -> bool {
        self.is_blocked(now, model, |pod| pod.is_full(now, &self.settings.saturation))
    }

    /// Whether the queue may let a request go.
    fn has_room(&self, now: Micros) -> bool {
        self.is_open(now) && !self.is_blocked(now, "", |pod| !pod.has_room(now, &self.settings))
    }

    /// Whether all the pods that `model` would go to are full, in either stage.
    fn is_blocked(&self, now: Micros, model: &str, is_full: impl Fn(&Pod) -> bool) -> bool {
        let servers = self.catalogs.servers(model);
        let pods = || self.pods.iter().map(|(_, pod)| pod).filter(|pod| servers.include(pod.catalog));
        self.is_stage_blocked(now, pods().filter(|pod| pod.role.decode), &is_full)
            || self.is_stage_blocked(now, pods().filter(|pod| pod.role.prefill), &is_full)
    }

    /// Only the most trusted of a stage's pods count. A pod that fails at once always looks as if it had room.
    fn is_stage_blocked<'a>(
        &self,
        now: Micros,
        pods: impl Iterator<Item = &'a Pod>,
        is_full: impl Fn(&Pod) -> bool,
    ) -> bool {
        let moment = self.moment(now, false);
        // For pods in doubt, and for failing ones: `None` if there are none, or else whether all are full.
        let (mut doubted, mut failing, mut has_trusted) = (None, None, false);
        for pod in pods.filter(|pod| pod.absence(now).is_none() && !pod.is_cordoned) {
            match pod.health.standing(moment, "") {
                Standing::Good if !is_full(pod) => return false,
                Standing::Good => has_trusted = true,
                Standing::Failing => *failing.get_or_insert(true) &= is_full(pod),
                _ => *doubted.get_or_insert(true) &= is_full(pod),
            }
        }
        has_trusted || doubted.or(failing).unwrap_or(false)
    }
}
