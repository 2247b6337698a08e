//! A pool as the requests of one lane see it, at one time.

use podpick_wire::routing::PoolSettings;

use super::Pool;
use crate::Micros;
use crate::admission::lanes::{Lane, LaneId};
use crate::eligibility::Role;
use crate::event::Pick;
use crate::pod::adapters::Room;
use crate::pod::health::Asker;
use crate::pod::{Pod, PodState};

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub pool: &'a Pool,
    pub lane: &'a Lane,
    pub settings: &'a PoolSettings,
    pub now: Micros,
    pub asker: Asker<'a>,
    /// The roles that the pods keep, which are those of the pool's own lane, hold in this lane too.
    has_usual_roles: bool,
    /// The context limit that a pod must have to take the asker's request.
    pub needed_context: u32,
    /// Adapters compete in the pool, and the asker's request has no pod with room for all that it lists. Such an engine
    /// serves out of order, and needs a long queue to batch each adapter.
    pub needs_long_queue: bool,
}

impl<'a> View<'a> {
    pub fn new(pool: &'a Pool, id: LaneId, now: Micros) -> Self {
        let lane = pool.lanes.get(id);
        let has_usual_roles = id == LaneId::Own || lane.settings.selector == pool.settings().selector;
        Self {
            pool,
            lane,
            settings: &lane.settings,
            now,
            asker: Asker::Stranger,
            has_usual_roles,
            needed_context: 0,
            needs_long_queue: pool.has_competing_adapters,
        }
    }

    pub fn for_request(self, pick: &'a Pick) -> Self {
        let view = Self { asker: Asker::Request(pick), needed_context: self.context_for(pick), ..self };
        let serves_in_order = |pod: &Pod| view.pool.adapter_room(pod) == Room::Enough;
        let needs_long_queue = view.pool.has_competing_adapters && !view.usable_pods().any(serves_in_order);
        Self { needs_long_queue, ..view }
    }

    pub fn state(self, pod: &Pod) -> PodState {
        pod.state(self.pool.moment(self.now, self.asker))
    }

    pub fn pods(self) -> impl Iterator<Item = &'a Pod> {
        self.pool.pods.iter().map(|(_, pod)| pod)
    }

    pub fn role(self, pod: &Pod) -> Role {
        if self.has_usual_roles { pod.spec.role } else { Role::of(&pod.spec.labels, &self.settings.selector) }
    }

    pub fn can_decode(self) -> bool {
        self.pods().any(|pod| self.role(pod).decode)
    }

    /// Whether the pod's role, its context limit and the request's subset allow it.
    pub fn may_decode(self, pod: &Pod, pick: &Pick) -> bool {
        self.role(pod).decode
            && self.has_context(pod)
            && pick.subset.as_ref().is_none_or(|subset| subset.allows(pod.address()))
    }

    pub fn has_context(self, pod: &Pod) -> bool {
        pod.server.context_tokens >= self.needed_context
    }

    /// The pods that have the asker's model and room for its prompt, whatever their role and state.
    pub fn servers(self) -> impl Iterator<Item = &'a Pod> {
        let servers = self.pool.catalogs.servers(self.request().map_or("", |pick| &pick.model));
        self.pods().filter(move |pod| servers.include(pod.spec.catalog) && self.has_context(pod))
    }

    /// Those of [`Self::servers`] that may decode for the asker.
    pub fn decoders(self) -> impl Iterator<Item = &'a Pod> {
        self.servers().filter(move |pod| {
            self.request().map_or(self.role(pod).decode, |pick| self.may_decode(pod, pick))
        })
    }

    /// The pods that may well serve the asker.
    pub fn usable_pods(self) -> impl Iterator<Item = &'a Pod> {
        self.decoders().filter(move |pod| self.state(pod).is_usable())
    }

    pub fn is_down(self) -> bool {
        self.usable_pods().next().is_none()
    }

    pub fn can_take(self, pick: &Pick) -> bool {
        self.pods().any(|pod| self.may_decode(pod, pick))
    }

    fn request(self) -> Option<&'a Pick> {
        if let Asker::Request(pick) = self.asker { Some(pick) } else { None }
    }

    /// The context limit that a pod needs. Tokens are only estimated, so if no limit surely fits, the largest decides.
    fn context_for(self, pick: &'a Pick) -> u32 {
        // Only one pod has a stored response.
        let Some(least) = self.pool.least_context.filter(|_| pick.continues.is_none()) else { return 0 };
        let prompt = self.pool.calibration.most_tokens(pick.prompt.bytes) / f64::from(pick.batch.max(1));
        let tokens = (prompt as u32).saturating_add(pick.max_output_tokens);
        if tokens <= least {
            return 0;
        }
        let any_size = Self { asker: Asker::Request(pick), needed_context: 0, ..self };
        // Requests that fit the same pods get the same answer, so that a queue need ask only once for all of them.
        let limit = |pod: &Pod| pod.server.context_tokens;
        let too_small = self.pods().map(limit).filter(|&limit| limit < tokens).max().unwrap_or(0);
        // A pod that does not tell its limit may be no larger than the others.
        let known = any_size
            .usable_pods()
            .filter(|pod| !pod.spec.is_cordoned)
            .map(limit)
            .filter(|&limit| limit < u32::MAX);
        (too_small + 1).min(known.max().unwrap_or(u32::MAX))
    }
}
