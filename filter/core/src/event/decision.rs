//! The Router's answer to a [`Pick`](super::Pick).

use super::pick::MAX_SEARCHED_PODS;
use crate::Micros;

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Send(Choice),
    /// The request waits in the gateway's queue. Another decision will follow.
    Queued,
    Refuse(Rejection),
    /// The pool has just gone, or had no pods when the controller was last heard. Envoy may know better, and chooses.
    LeftToEnvoy,
}

/// Where a request goes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    /// Distinct addresses, best first. There is at least one.
    pub endpoints: Vec<String>,
    pub reason: Reason,
    /// The address of the pod that is to compute the prompt, if that is not the one that serves.
    pub prefill: Option<String>,
    /// The data-parallel rank to run it on. Every pod of the list has a rank of this number.
    pub rank: Option<u32>,
    /// The pool has pods that must not get this request, so Envoy must stop at the end of the list.
    pub is_restricted: bool,
    /// How many other pods Envoy may try once the list is used up.
    pub spare_attempts: u32,
    /// Nobody knows which of `endpoints` has the stored response, so Envoy must go on after a 404.
    pub is_search: bool,
    /// The pool that has the stored response, for a pick without a pool.
    pub pool: Option<String>,
    pub forecast: Forecast,
    /// The time that it spent in the gateway's queue.
    pub waited: Micros,
}

/// What the Router expects of a request on its first choice. All 0 if a worker picked alone.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Forecast {
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
}

/// Why a request got its first choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reason {
    #[default]
    Load,
    Prefix,
    Session,
    Adapter,
    /// The worker picked without the Router.
    Local,
}

/// Why a request got no pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    NoEndpoints,
    /// The pool has pods, but none for this request.
    NoneEligible,
    /// Its decode pods need a prefill pod, and none is there.
    NoPrefillPod,
    /// It names a stored response and no model, and a search would show it to other tenants' pods.
    NoPoolToSearch,
    Saturated,
    QueueFull,
    Expired,
}

impl Decision {
    /// A search of these pods, or of as many as one request may ask.
    pub fn search<'a>(addresses: impl Iterator<Item = &'a str>) -> Self {
        let mut endpoints: Vec<String> = Vec::new();
        for address in addresses {
            if endpoints.len() < MAX_SEARCHED_PODS as usize && endpoints.iter().all(|known| known != address)
            {
                endpoints.push(address.to_owned());
            }
        }
        if endpoints.is_empty() {
            return Self::Refuse(Rejection::NoEndpoints);
        }
        Self::Send(Choice { endpoints, is_search: true, ..Choice::default() })
    }

    pub fn into_choice(self) -> Option<Choice> {
        if let Self::Send(choice) = self { Some(choice) } else { None }
    }

    /// What stats and access logs call it. Users match on these names.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Send(choice) => choice.reason.name(),
            Self::Queued => "Queued",
            Self::LeftToEnvoy => "LeftToEnvoy",
            Self::Refuse(Rejection::NoEndpoints) => "NoEndpoints",
            Self::Refuse(Rejection::NoneEligible) => "NoneEligible",
            Self::Refuse(Rejection::NoPrefillPod) => "NoPrefillPod",
            Self::Refuse(Rejection::NoPoolToSearch) => "NoPoolToSearch",
            Self::Refuse(Rejection::Saturated) => "Saturated",
            Self::Refuse(Rejection::QueueFull) => "QueueFull",
            Self::Refuse(Rejection::Expired) => "Expired",
        }
    }
}

impl Choice {
    /// Lets Envoy try up to `most` more of the pool's `pods`, for when all those on the list have died together.
    pub fn allow_spare_attempts(&mut self, most: u32, pods: usize) {
        if !self.is_restricted && self.endpoints.len() > 1 {
            self.spare_attempts = most.min(pods.saturating_sub(self.endpoints.len()) as u32);
        }
    }
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Load => "Load",
            Self::Prefix => "Prefix",
            Self::Session => "Session",
            Self::Adapter => "Adapter",
            Self::Local => "Local",
        }
    }
}
