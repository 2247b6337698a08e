//! What the Router is told of a request that needs a pod.

use super::{FallsBack, Pick, Rejection};

/// No engine runs more sequences at once, whatever a client asks for.
const MAX_SEQUENCES: u32 = 4096;
/// A list of this many still fits the 8 KiB that Envoy copies from a header to metadata.
pub(super) const MAX_SEARCHED_PODS: u32 = 128;

impl Pick {
    /// Whether to search the pool for the response that it continues, where that response's pod is not known.
    /// A cluster that takes no list cannot be searched.
    pub fn may_search(&self) -> bool {
        self.continues.is_some() && self.max_endpoints > 1
    }

    pub fn list_length(&self, is_search: bool) -> usize {
        (if is_search { MAX_SEARCHED_PODS } else { self.max_endpoints }) as usize
    }

    /// Whether it goes to its pool's fallback pool in place of this refusal.
    pub fn falls_back_on(&self, rejection: Rejection) -> bool {
        match rejection {
            Rejection::NoEndpoints | Rejection::NoneEligible | Rejection::NoPrefillPod => {
                self.falls_back() != FallsBack::Never
            }
            Rejection::Saturated | Rejection::QueueFull | Rejection::Expired => {
                self.falls_back() == FallsBack::WhenDownOrShed
            }
            Rejection::NoPoolToSearch => false,
        }
    }

    /// The hash of the API key that pods see, or 0. A team's key stops at the gateway.
    pub fn key_for_pods(&self) -> u64 {
        if self.has_team { 0 } else { self.client.key }
    }

    /// How many requests the engine counts it as.
    pub fn sequences(&self) -> u32 {
        self.batch.max(1).saturating_mul(self.choices.max(1)).min(MAX_SEQUENCES)
    }
}
