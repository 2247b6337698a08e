//! What a worker and the Router tell each other about a request. They may be in different VMs.

use prost::Message;

use crate::prompt::Prompt;

/// Names a request among all those of one Envoy.
pub type RequestId = u64;

/// A request for a list of pods.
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
}

#[derive(Clone, PartialEq, Message)]
pub struct Decision {
    /// Distinct addresses, best first. Empty if the pool has none to offer.
    #[prost(string, repeated, tag = "1")]
    pub endpoints: Vec<String>,
}

/// A request under way that the Router may not know: it did not pick for it, or has only just started.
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
}

/// What has happened to a request since the last such message. The fields apply in order.
#[derive(Clone, PartialEq, Message)]
pub struct Progress {
    #[prost(message, optional, tag = "1")]
    pub attribution: Option<Attribution>,
    #[prost(bool, tag = "2")]
    pub first_token: bool,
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
}
