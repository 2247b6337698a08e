//! Whether a pool has room for a request, and what it refuses when it has none.

use podpick_wire::counters::Count;

use super::Pool;
use crate::Micros;
use crate::event::{Decision, Pick, Rejection, RequestId};
use crate::router::health::Standing;
use crate::router::pod::Pod;
use crate::router::queue::{Waiting, first_to_go};

impl Pool {
    /// Counts a refusal. A pool without pods is unavailable, whatever else is true of it.
    pub fn refuse(&mut self, rejection: Rejection) -> Decision {
        let (rejection, count) = match rejection {
            _ if self.pods.is_empty() => (Rejection::NoEndpoints, Count::RefusedNoEndpoints),
            Rejection::NoPrefillPod => (rejection, Count::RefusedNoEndpoints),
            Rejection::Saturated if self.can_decode() => (rejection, Count::RefusedSaturated),
            Rejection::QueueFull if self.can_decode() => (rejection, Count::RefusedQueueFull),
            Rejection::Expired if self.can_decode() => (rejection, Count::RefusedExpired),
            _ => (Rejection::NoneEligible, Count::RefusedNoEndpoints),
        };
        self.counters().add(count, 1);
        Decision::Refuse(rejection)
    }

    /// Refuses one waiting request, if the two queues together are over the limits.
    pub fn evict_over_limits(&mut self) -> Option<(RequestId, Decision)> {
        let flow = self.settings.flow_control.as_ref()?;
        let size: fn(&Waiting) -> u64 = if self.queue.bytes() + self.newcomers.bytes() > flow.max_bytes {
            |request| request.pick.body_bytes.into()
        } else if self.queue.len() + self.newcomers.len() > flow.max_requests as usize {
            |_| 1
        } else {
            return None;
        };
        let id = first_to_go(self.queue.requests().chain(self.newcomers.requests()), size)?;
        self.queue.remove(id).or_else(|| self.newcomers.remove(id))?;
        Some((id, self.refuse(Rejection::QueueFull)))
    }

    /// A request that tries the limit of the first pod on its list tries those of the others too, if it is refused.
    /// A trial for each of them would only fail more requests.
    pub fn share_trial(&mut self, now: Micros, list: &[String]) {
        let Some((first, others)) = list.split_first() else { return };
        if !self.pod(first).is_some_and(|pod| pod.health().is_trial_due(now, pod.requests())) {
            return;
        }
        for address in others {
            if let Some(pod) = self.slot(address).and_then(|slot| self.pods.get_mut(slot)) {
                pod.health_mut().postpone_trial(now);
            }
        }
    }

    /// Lets no request out of the queue before `time`.
    pub fn open_at(&mut self, time: Micros) {
        self.opens_at = time;
    }

    /// The queue leaves pods some headroom. A request that outranks all those in the queue may use that headroom.
    pub fn lets_overtake(&self, now: Micros, pick: &Pick) -> bool {
        self.queue.is_overtaken_by(pick.priority) && self.has_headroom(now, pick)
    }

    /// Whether some pod can take the request without a queue building up in it.
    pub fn has_headroom(&self, now: Micros, pick: &Pick) -> bool {
        self.is_open(now) && !self.is_backed_up(now, pick)
    }

    /// Whether requests queue up in all the pods that could take this one.
    pub fn is_backed_up(&self, now: Micros, pick: &Pick) -> bool {
        self.is_blocked(now, &pick.model, |pod| pod.is_queueing(now, &self.settings.saturation))
    }

    pub fn can_decode(&self) -> bool {
        self.pods.iter().any(|(_, pod)| pod.role().decode)
    }

    fn is_open(&self, now: Micros) -> bool {
        self.can_decode() && now >= self.opens_at
    }

    pub fn can_take(&self, pick: &Pick) -> bool {
        self.pods.iter().any(|(_, pod)| pod.role().decode && pod.is_in(pick.subset.as_ref()))
    }

    /// Every usable pod of some stage says that it is full.
    pub fn is_saturated(&self, now: Micros) -> bool {
        self.is_saturated_for(now, "")
    }

    pub fn is_saturated_for(&self, now: Micros, model: &str) -> bool {
        self.is_blocked(now, model, |pod| pod.is_full(now, &self.settings.saturation))
    }

    /// Whether the queue may let a request go.
    pub fn has_room(&self, now: Micros) -> bool {
        self.is_open(now) && !self.is_blocked(now, "", |pod| !pod.has_room(now, &self.settings))
    }

    /// Whether all the pods that `model` would go to are full, in either stage.
    fn is_blocked(&self, now: Micros, model: &str, is_full: impl Fn(&Pod) -> bool) -> bool {
        let servers = self.catalogs.servers(model);
        let pods = || self.pods.iter().map(|(_, pod)| pod).filter(|pod| servers.include(pod.catalog()));
        self.is_stage_blocked(now, pods().filter(|pod| pod.role().decode), &is_full)
            || self.is_stage_blocked(now, pods().filter(|pod| pod.role().prefill), &is_full)
    }

    /// Only the most trusted of a stage's pods count. A pod that fails at once always looks as if it had room.
    fn is_stage_blocked<'a>(
        &self,
        now: Micros,
        pods: impl Iterator<Item = &'a Pod>,
        is_full: impl Fn(&Pod) -> bool,
    ) -> bool {
        let moment = self.moment(now, false);
        // For each kind of pod: `None` if there are none, or else whether all are full.
        let (mut doubted, mut failing, mut absent, mut has_trusted) = (None, None, None, false);
        for pod in pods.filter(|pod| !pod.is_cordoned()) {
            match pod.health().standing(moment, "") {
                // When no pod answers the controller, requests still go to them.
                _ if pod.absence(now).is_some() => *absent.get_or_insert(true) &= is_full(pod),
                Standing::Good if !is_full(pod) => return false,
                Standing::Good => has_trusted = true,
                Standing::Failing => *failing.get_or_insert(true) &= is_full(pod),
                _ => *doubted.get_or_insert(true) &= is_full(pod),
            }
        }
        has_trusted || doubted.or(failing).or(absent).unwrap_or(false)
    }
}
