//! A pool as the requests of one lane see it, at one time.

use podpick_wire::routing::PoolSettings;

use super::Pool;
use crate::Micros;
use crate::admission::lanes::{Lane, LaneId};
use crate::eligibility::Role;
use crate::event::Pick;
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
}

impl<'a> View<'a> {
    pub fn new(pool: &'a Pool, id: LaneId, now: Micros) -> Self {
        let lane = pool.lanes.get(id);
        let has_usual_roles = id == LaneId::Own || lane.settings.selector == pool.settings().selector;
        Self { pool, lane, settings: &lane.settings, now, asker: Asker::Stranger, has_usual_roles }
    }

    pub fn for_request(self, pick: &'a Pick) -> Self {
        Self { asker: Asker::Request(pick), ..self }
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

    /// Whether the pod's role and the request's subset allow it.
    pub fn may_decode(self, pod: &Pod, pick: &Pick) -> bool {
        self.role(pod).decode && pick.subset.as_ref().is_none_or(|subset| subset.allows(pod.address()))
    }

    /// The pods that may well serve the asker.
    pub fn usable_pods(self) -> impl Iterator<Item = &'a Pod> {
        let pick = if let Asker::Request(pick) = self.asker { Some(pick) } else { None };
        let servers = self.pool.catalogs.servers(pick.map_or("", |pick| &pick.model));
        self.pods().filter(move |pod| {
            pick.map_or(self.role(pod).decode, |pick| self.may_decode(pod, pick))
                && servers.include(pod.spec.catalog)
                && self.state(pod).is_usable()
        })
    }

    pub fn is_down(self) -> bool {
        self.usable_pods().next().is_none()
    }

    pub fn can_take(self, pick: &Pick) -> bool {
        self.pods().any(|pod| self.may_decode(pod, pick))
    }
}
