//! Follows a request or a client from pod to pod, to tell its faults from a pod's.

use rustc_hash::FxHashMap;

use crate::event::Pick;
use crate::request::prompt::mix;
use crate::response::outcome::{Outcome, OutcomeKind};
use crate::{Micros, SECOND};

/// A trail is forgotten this long after its last failure. Clients retry sooner.
const TRAIL_LIFETIME: Micros = 60 * SECOND;
/// Clients can make up conversations, so only this many are followed.
const MAX_TRAILS: usize = 4096;
/// No list is longer, so a request cannot fail on more pods in one go.
const MAX_STEPS: usize = 16;

/// Where a request came from, as far as that is known.
#[derive(Clone, Copy, Default)]
pub struct Source {
    /// Its session or conversation, which a retry shares.
    request: Option<u64>,
    client: Option<u64>,
}

impl Source {
    pub fn of(pick: &Pick) -> Self {
        let request = pick.session.or(pick.prompt.conversation);
        Self { request, client: pick.client_tag.map(|tag| mix(1, tag.into())) }
    }

    fn keys(self) -> impl Iterator<Item = u64> {
        self.request.into_iter().chain(self.client)
    }
}

/// The pods on which one source has failed since it was last delivered to.
struct Trail {
    first_at: Micros,
    last_at: Micros,
    steps: Vec<Step>,
}

struct Step {
    pod: u64,
    /// A retry should go elsewhere. One refusal is not enough for that: the client may mend its request.
    is_avoided: bool,
}

#[derive(Default)]
pub struct FailureHistory(FxHashMap<u64, Trail>);

impl FailureHistory {
    pub fn handle_failure(&mut self, now: Micros, source: Source, pod: u64, outcome: Outcome) {
        for key in source.keys() {
            if self.0.len() >= MAX_TRAILS && !self.0.contains_key(&key) {
                continue;
            }
            let trail = self.0.entry(key).or_insert(Trail { first_at: now, last_at: now, steps: Vec::new() });
            trail.last_at = now;
            if let Some(step) = trail.steps.iter_mut().find(|step| step.pod == pod) {
                step.is_avoided = true;
            } else if trail.steps.len() < MAX_STEPS {
                trail.steps.push(Step { pod, is_avoided: outcome.kind() != OutcomeKind::Refused });
            }
        }
    }

    /// Some pod can serve this source, so its failures were those of the other pods after all.
    pub fn handle_delivery(&mut self, source: Source) {
        for key in source.keys() {
            self.0.remove(&key);
        }
    }

    /// The pods that a retry of this request should not go back to.
    pub fn avoided_by(&self, source: Source) -> Vec<u64> {
        let steps =
            source.request.and_then(|key| self.0.get(&key)).into_iter().flat_map(|trail| &trail.steps);
        steps.filter(|step| step.is_avoided).map(|step| step.pod).collect()
    }

    /// When this source began to fail, if it has failed on several pods and been served by none.
    pub fn fails_everywhere_since(&self, source: Source) -> Option<Micros> {
        let trails = source.keys().filter_map(|key| self.0.get(&key));
        trails.filter(|trail| trail.steps.len() >= 2).map(|trail| trail.first_at).min()
    }

    pub fn forget_old(&mut self, now: Micros) {
        self.0.retain(|_, trail| now < trail.last_at + TRAIL_LIFETIME);
    }
}
