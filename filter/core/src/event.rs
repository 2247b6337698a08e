//! What a worker and the Router tell each other about a request. They may be in different VMs.

use prost::{Enumeration, Message};

use crate::Micros;
use crate::eligibility::Subset;
use crate::prompt::Prompt;

/// Names a request among all those of one Envoy.
pub type RequestId = u64;

/// A request for a list of pods. Of its hashes, 0 means none.
#[derive(Clone, PartialEq, Message)]
pub struct Pick {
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
    /// The pod ran the prompt, and so has it cached. It did not if it turned the request down.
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
