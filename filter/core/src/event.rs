//! What a worker and the Router tell each other about a request. They may be in different VMs.

use prost::{Enumeration, Message};

use crate::Micros;
use crate::eligibility::Subset;
use crate::outcome::Outcome;
use crate::prompt::Prompt;

/// Names a request among all those of one Envoy.
pub type RequestId = u64;

/// No engine runs more sequences at once, whatever a client asks for.
const MAX_SEQUENCES: u32 = 4096;
/// A list of this many still fits the 8 KiB that Envoy copies from a header to metadata.
const MAX_SEARCHED_PODS: u32 = 128;

/// A request for a list of pods. Of its hashes, 0 means none.
#[derive(Clone, PartialEq, Message)]
pub struct Pick {
    /// Empty if the request belongs wherever the response that it `continues` is stored.
    #[prost(string, tag = "1")]
    pub pool: String,
    #[prost(message, required, tag = "2")]
    pub prompt: Prompt,
    /// The response will show when the first token is ready.
    #[prost(bool, tag = "3")]
    pub stream: bool,
    #[prost(uint32, tag = "4")]
    pub max_endpoints: u32,
    /// The model or LoRA adapter, after any rewrite.
    #[prost(string, tag = "5")]
    pub model: String,
    #[prost(fixed64, tag = "6")]
    pub session: u64,
    /// State that only the pod of an earlier response has.
    #[prost(fixed64, tag = "7")]
    pub continues: u64,
    #[prost(message, optional, tag = "8")]
    pub subset: Option<Subset>,
    #[prost(sint32, tag = "9")]
    pub priority: i32,
    #[prost(fixed64, tag = "10")]
    pub tenant: u64,
    /// The size of its body if it can wait in the gateway's queue.
    #[prost(uint32, optional, tag = "11")]
    pub waits_with: Option<u32>,
    /// It is on a path without a parser, such as a model list. Its success does not show that a pod can generate.
    #[prost(bool, tag = "12")]
    pub is_auxiliary: bool,
    /// Tells clients apart by their credentials. It has too few bits to test a guess at a key with.
    #[prost(uint32, tag = "13")]
    pub client: u32,
    /// How many prompts it has, if it is a batch. Otherwise 0.
    #[prost(uint32, tag = "14")]
    pub batch: u32,
    /// How many answers it wants to each prompt, if more than one. Otherwise 0.
    #[prost(uint32, tag = "15")]
    pub choices: u32,
    /// It goes to its pod while its body is still coming, so a long wait may be the client's doing.
    #[prost(bool, tag = "16")]
    pub is_uploading: bool,
}

impl Pick {
    /// Whether to search the pool for the response that it continues, where that response's pod is not known.
    /// A cluster that takes no list cannot be searched.
    pub fn may_search(&self) -> bool {
        self.continues != 0 && self.max_endpoints > 1
    }

    pub fn list_length(&self, is_search: bool) -> usize {
        (if is_search { MAX_SEARCHED_PODS } else { self.max_endpoints }) as usize
    }

    /// How many requests the engine counts it as.
    pub fn sequences(&self) -> u32 {
        self.batch.max(1).saturating_mul(self.choices.max(1)).min(MAX_SEQUENCES)
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Decision {
    /// Distinct addresses, best first. If there are none, `verdict` says why.
    #[prost(string, repeated, tag = "1")]
    pub endpoints: Vec<String>,
    #[prost(enumeration = "Verdict", tag = "2")]
    pub verdict: i32,
    #[prost(string, optional, tag = "3")]
    pub prefill: Option<String>,
    /// The pool has pods that must not get this request, so Envoy must stop at the end of the list.
    #[prost(bool, tag = "4")]
    pub restricted: bool,
    /// How many other pods Envoy may try once the list is used up.
    #[prost(uint32, tag = "5")]
    pub spare_attempts: u32,
    /// Nobody knows which of `endpoints` has the stored response, so Envoy must go on after a 404.
    #[prost(bool, tag = "6")]
    pub is_search: bool,
    /// The pool that has the stored response, for a pick without a pool.
    #[prost(string, optional, tag = "7")]
    pub pool: Option<String>,
}

impl Decision {
    /// A search of these pods, or of as many as one request may ask.
    pub fn search<'a>(addresses: impl Iterator<Item = &'a String>) -> Self {
        let mut endpoints: Vec<String> = Vec::new();
        for address in addresses {
            if endpoints.len() < MAX_SEARCHED_PODS as usize && !endpoints.contains(address) {
                endpoints.push(address.clone());
            }
        }
        let verdict = if endpoints.is_empty() { Verdict::NoEndpoints } else { Verdict::Load };
        Self { endpoints, is_search: true, ..verdict.into() }
    }

    /// Lets Envoy try up to `most` more of the pool's `pods`, for when all those on the list have died together.
    pub fn allow_spare_attempts(&mut self, most: u32, pods: usize) {
        if !self.restricted && self.endpoints.len() > 1 {
            self.spare_attempts = most.min(pods.saturating_sub(self.endpoints.len()) as u32);
        }
    }
}

/// Why a request got its first choice, or no list at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Enumeration)]
#[repr(i32)]
pub enum Verdict {
    NoEndpoints = 0,
    /// The pool has pods, but none for this request.
    NoneEligible = 1,
    Saturated = 2,
    QueueFull = 3,
    Expired = 4,
    /// Another decision will follow.
    Queued = 5,
    Load = 6,
    Prefix = 7,
    Session = 8,
    Adapter = 9,
    /// The worker picked without the Router.
    Local = 10,
    /// The pool had no pods when the controller was last heard. Envoy may know better, and chooses.
    LeftToEnvoy = 11,
}

impl From<Verdict> for Decision {
    fn from(verdict: Verdict) -> Self {
        Self { verdict: verdict.into(), ..Self::default() }
    }
}

/// A request that has been sent.
#[derive(Clone, PartialEq, Message)]
pub struct Live {
    #[prost(message, required, tag = "1")]
    pub pick: Pick,
    /// The pod it is charged to.
    #[prost(string, tag = "2")]
    pub address: String,
    /// Its first token has been seen.
    #[prost(bool, tag = "3")]
    pub decoding: bool,
    #[prost(string, optional, tag = "4")]
    pub prefill: Option<String>,
    /// The pod has accepted it, and it counts as served once a token comes.
    #[prost(bool, tag = "5")]
    pub awaits_token: bool,
}

/// What has happened to a request since the last such message. The fields apply in order.
#[derive(Clone, PartialEq, Message)]
pub struct Progress {
    #[prost(message, optional, tag = "1")]
    pub attribution: Option<Attribution>,
    /// The time from sending the request to its first token.
    #[prost(uint64, optional, tag = "2")]
    pub first_token: Option<Micros>,
    /// The hash of the id under which the pod has stored the response.
    #[prost(fixed64, optional, tag = "4")]
    pub stored: Option<u64>,
    #[prost(message, optional, tag = "5")]
    pub usage: Option<Usage>,
    /// How the last attempt ended.
    #[prost(message, optional, tag = "6")]
    pub outcome: Option<Outcome>,
    #[prost(bool, tag = "3")]
    pub finished: bool,
}

/// Which pod served a request, and which failed it.
#[derive(Clone, PartialEq, Message)]
pub struct Attribution {
    #[prost(string, optional, tag = "1")]
    pub served: Option<String>,
    #[prost(string, repeated, tag = "2")]
    pub failed: Vec<String>,
    /// The pod answered with a 2xx status.
    #[prost(bool, tag = "3")]
    pub accepted: bool,
    /// The pod that served was not the first choice.
    #[prost(bool, tag = "4")]
    pub fallback: bool,
    /// Too few attempts were made to have reached that pod by walking the list.
    #[prost(bool, tag = "5")]
    pub unexpected: bool,
    /// With it, a Router that has only just started can count a request that it does not know.
    #[prost(string, tag = "6")]
    pub pool: String,
    /// The response is being read, so its first token and its outcome will follow. Otherwise `accepted` is all
    /// that will be known.
    #[prost(bool, tag = "7")]
    pub awaits_token: bool,
    /// The pod that had the request when it ended without an answer or a fault.
    #[prost(string, optional, tag = "8")]
    pub unanswered: Option<String>,
}

impl Attribution {
    /// The pod of the last attempt.
    pub fn last(&self) -> Option<&String> {
        self.served.as_ref().or(self.unanswered.as_ref()).or(self.failed.last())
    }
}

/// The tokens of a request, as far as its response told.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Usage {
    #[prost(uint32, optional, tag = "1")]
    pub prompt: Option<u32>,
    #[prost(uint32, optional, tag = "2")]
    pub output: Option<u32>,
    #[prost(uint32, optional, tag = "3")]
    pub cached: Option<u32>,
    /// 0 if there is a count of the output.
    #[prost(uint32, tag = "4")]
    pub estimated_output: u32,
}
