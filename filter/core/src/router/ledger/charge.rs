//! What one request adds to one pod: its load, and its blocks in the prefix index.

use crate::event::Pick;
use crate::router::estimate::Estimate;
use crate::router::index::{Hit, Pins};
use crate::router::pod::{Pod, Work};
use crate::router::pool::Pool;
use crate::{Micros, SECOND};

/// Who computes the prompt.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Prefill {
    ThisPod,
    /// A prefill pod does, and this one gets the KV from it.
    Elsewhere,
}

pub(super) struct Charge {
    pub slot: usize,
    serial: u64,
    work: Work,
    /// What the index expected the pod to have of the prompt.
    pub hit: Hit,
    pub cached_tokens: u64,
    /// `None` once the prefill is over.
    prefill: Option<Micros>,
    pub first_token_due: Micros,
    /// The prefill's length on the model engine. `None` if its timing would say nothing of the pod's speed.
    pub nominal_seconds: Option<f64>,
    /// No other prefill was ahead of it.
    pub runs_alone: bool,
    pins: Pins,
}

impl Charge {
    /// Charges the pod at `address`. Returns `None` if the pool has no such pod.
    pub fn open(
        now: Micros,
        pool: &mut Pool,
        address: &str,
        pick: &Pick,
        is_own: bool,
        prefill: Prefill,
    ) -> Option<Self> {
        let slot = pool.slot(address)?;
        let (pins, hit) = pool.index.pin(slot, &pick.prompt);
        let pod = pool.pods.get(slot)?;
        let Estimate { tokens, uncached, nominal_prefill, .. } =
            Estimate::new(now, pool, pod, pick, hit.sure_bytes);
        let computes = prefill == Prefill::ThisPod;
        let nominal = if computes { nominal_prefill } else { 0.0 };
        let seconds = nominal * pod.slowdown();
        let runs_alone = pod.is_clear();
        let turn = pool.count_dispatch(tokens, seconds);

        let moment = pool.moment(now, pick.is_auxiliary);
        let work = Work { tokens: tokens as u64, sequences: pick.sequences(), is_own };
        let prefill = (seconds * SECOND as f64) as Micros;
        let pod = pool.pods.get_mut(slot)?;
        pod.handle_dispatch(moment, pick, turn);
        Some(Self {
            slot,
            serial: pod.serial(),
            work,
            hit,
            cached_tokens: (tokens - uncached) as u64,
            prefill: Some(prefill),
            first_token_due: pod.admit(now, work, prefill),
            nominal_seconds: (computes && !pick.prompt.hashes.is_empty()).then_some(nominal),
            runs_alone,
            pins,
        })
    }

    /// The pod that it was made to, unless that has left the pool since.
    pub fn pod<'a>(&self, pool: &'a mut Pool) -> Option<&'a mut Pod> {
        pool.pods.get_mut(self.slot).filter(|pod| pod.serial() == self.serial)
    }

    pub fn is_prefilling(&self) -> bool {
        self.prefill.is_some()
    }

    /// The pod has computed the prompt, and so has it cached.
    pub fn confirm_prefix(&self, pool: &mut Pool) {
        if self.pod(pool).is_some_and(|pod| pod.cache().keeps_prefixes) {
            pool.index.confirm(&self.pins, pool.capacity_bytes(self.slot));
        }
    }

    pub fn end_prefill(&mut self, now: Micros, pool: &mut Pool) {
        if let (Some(prefill), Some(pod)) = (self.prefill.take(), self.pod(pool)) {
            pod.end_prefill(now, prefill);
        }
    }

    pub fn release(mut self, now: Micros, pool: &mut Pool) {
        self.end_prefill(now, pool);
        if let Some(pod) = self.pod(pool) {
            pod.dismiss(self.work);
            pool.index.unpin(now, self.pins);
        }
    }
}
