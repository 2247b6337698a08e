//! What a generation adds to the metrics of its pod. Health checks and model lists add nothing to these.

use podpick_wire::counters::Count;

use super::Entry;
use crate::event::Attribution;
use crate::response::outcome::Outcome;
use crate::router::pool::Pool;

impl Entry {
    /// Counts the response of the last attempt. Envoy does not tell the status of those before it.
    pub(super) fn count_response(&self, pool: &mut Pool, attempts: &Attribution, outcome: Option<Outcome>) {
        let status = if attempts.accepted { Some(200) } else { outcome.and_then(|outcome| outcome.status) };
        let class = match status {
            None => return,
            Some(..300) => Count::Responses2xx,
            Some(300..400) => Count::Responses3xx,
            Some(400..500) => Count::Responses4xx,
            Some(500..) => Count::Responses5xx,
        };
        if self.is_own()
            && !self.live.pick.is_auxiliary
            && let Some(pod) = attempts
                .last()
                .and_then(|address| pool.slot(address))
                .and_then(|slot| pool.pods.get_mut(slot))
        {
            pod.counters().add(class, 1);
        }
    }

    /// Adds it to the gauges of open requests.
    pub fn add_to_flows(&self, pool: &mut Pool) {
        let pick = &self.live.pick;
        if !self.is_own() || pick.is_auxiliary {
            return;
        }
        let model = pool.model_label(&pick.model);
        for (charge, is_prefill) in [(&self.charge, false), (&self.prefill, true)] {
            let Some((charge, pod)) = charge.as_ref().and_then(|charge| Some((charge, charge.pod(pool)?)))
            else {
                continue;
            };
            let flow = pod.flows().entry(model, pick);
            flow.requests += 1;
            flow.prefills += u32::from(is_prefill);
            if charge.is_prefilling() && (is_prefill || self.prefill.is_none()) {
                flow.uncached_tokens += charge.uncached_tokens();
            }
        }
    }
}
