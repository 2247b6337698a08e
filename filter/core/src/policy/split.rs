//! Whether a request's prefill runs on another pod than its decoding, and on which.

use super::Candidate;
use super::ranking::Ranking;
use crate::pod::Pod;
use crate::pod::Standing;
use crate::pool::View;

/// What a pool's prefill pods mean for one request.
pub struct Split<'a> {
    view: View<'a>,
    /// The uncached tokens from which a split is worth it. `None` if the request cannot be split.
    threshold: Option<f64>,
    /// The pool's settings ask for a split of every request.
    is_forced: bool,
    has_prefill_pods: bool,
    /// The revisions of the prefill pods that are up and serve the model.
    revisions: Vec<Option<u64>>,
}

impl<'a> Split<'a> {
    pub fn new(ranking: &Ranking<'a>) -> Self {
        let view @ View { settings, .. } = ranking.view;
        let mut split =
            Self { view, threshold: None, is_forced: false, has_prefill_pods: false, revisions: Vec::new() };
        if !ranking.pick.may_split || settings.min_prefill_tokens == 0 {
            return split;
        }
        split.threshold = Some(settings.min_prefill_tokens.into());
        split.is_forced = settings.always_split;
        for pod in view.pods().filter(|pod| view.role(pod).prefill) {
            split.has_prefill_pods = true;
            let is_usable = ranking.servers.include(pod.spec.catalog) && pod.absence(view.now).is_none();
            if is_usable && !split.revisions.contains(&pod.spec.revision) {
                split.revisions.push(pod.spec.revision);
            }
        }
        split
    }

    /// Whether a decode pod needs a prefill pod, and has none to pair with.
    pub fn is_stranded(&self, pod: &Pod) -> bool {
        self.is_required_by(pod) && !self.revisions.iter().any(|&revision| pod.pairs_with(revision))
    }

    /// Whether a decode pod can take the request, if that names this prefill pod or none.
    pub fn suits(&self, pod: &Pod, prefill: Option<&Pod>) -> bool {
        match prefill {
            Some(prefill) => pod.pairs_with(prefill.spec.revision) && pod.serial() != prefill.serial(),
            None => !self.is_required_by(pod),
        }
    }

    /// The prefill pod for a request whose first choice is `decoder`, if it is to have one, and then a spare one.
    pub fn prefill_pods(&self, ranking: &mut Ranking<'a>, decoder: &Candidate) -> Vec<&'a Pod> {
        let Some(threshold) = self.threshold else { return Vec::new() };
        let was_read = !ranking.pick.prompt.hashes.is_empty();
        let is_long = was_read && decoder.estimate.tokens - decoder.cached >= threshold;
        let is_required = self.is_required_by(decoder.pod);
        if !self.has_prefill_pods || !(is_required || (is_long && !ranking.is_search())) {
            return Vec::new();
        }
        // A session is tied to the pod that decodes.
        let session = ranking.affinity.session.take();
        let mut candidates = ranking.candidates(|pod| {
            self.view.role(pod).prefill
                && self.view.has_context(pod)
                && ranking.servers.include(pod.spec.catalog)
                && self.suits(decoder.pod, Some(pod))
        });
        ranking.affinity.session = session;
        // The same pair failing again would not show which of the two is at fault.
        if let Some(suspicion) = decoder.pod.health.suspicion() {
            let is_another = |other: &Candidate| other.pod.identity() != suspicion.prefill_pod;
            if !is_required
                || candidates.iter().any(|other| is_another(other) && other.standing < Standing::Failing)
            {
                candidates.retain(is_another);
            }
        }
        // The sidecar has no second prefill pod to try, so one that is down is worse than none.
        candidates.retain(|candidate| is_required || candidate.standing < Standing::Absent);
        ranking.best(2, &candidates).iter().map(|candidate| candidate.pod).collect()
    }

    /// llm-d labels pods `decode` even where nothing is split, so the engine's need counts only beside prefill pods.
    pub fn is_required_by(&self, pod: &Pod) -> bool {
        (self.is_forced || (self.has_prefill_pods && pod.server.needs_prefill_pod))
            && !self.view.role(pod).prefill
    }
}
