//! A request that has been sent, and what happens to it afterwards.

use podpick_wire::counters::Count;

use super::pick::Pick;
use crate::Micros;
use crate::response::outcome::Outcome;

/// A request that has been sent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Live {
    pub pick: Pick,
    /// The pod it is charged to.
    pub address: String,
    /// Its first token has been seen.
    pub decoding: bool,
    pub prefill: Option<String>,
    /// The data-parallel rank that the Router named.
    pub rank: Option<u32>,
    /// The pod has accepted it, and it counts as served once a token comes.
    pub awaits_token: bool,
}

/// What has happened to a request since the last such message. The fields apply in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    pub attribution: Option<Attribution>,
    /// The time from sending the request to its first token.
    pub first_token: Option<Micros>,
    /// The hash of the id under which the pod has stored the response.
    pub stored: Option<u64>,
    pub usage: Option<Usage>,
    /// How the last attempt ended.
    pub outcome: Option<Outcome>,
    pub finished: bool,
    /// The worker has refused the request itself, and this is the gateway's counter for that.
    pub refused: Option<Count>,
}

/// Which pod served a request, and which failed it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attribution {
    pub served: Option<String>,
    pub failed: Vec<String>,
    /// The pod answered with a 2xx status.
    pub accepted: bool,
    /// The pod that served was not the first choice.
    pub fallback: bool,
    /// Too few attempts were made to have reached that pod by walking the list.
    pub unexpected: bool,
    /// The request's pool, so that a Router that has only just started can count a request that it does not know.
    pub pool: String,
    /// The response is being read, so its first token and its outcome will follow. Otherwise `accepted` is all
    /// that will be known.
    pub awaits_token: bool,
    /// The pod that had the request when it ended without an answer or a fault.
    pub unanswered: Option<String>,
}

impl Progress {
    /// The request is over, and nothing more is known of it.
    pub fn finished() -> Self {
        Self { finished: true, ..Self::default() }
    }
}

impl Attribution {
    /// The pod of the last attempt.
    pub fn last(&self) -> Option<&String> {
        self.served.as_ref().or(self.unanswered.as_ref()).or(self.failed.last())
    }
}

/// The tokens of a request, as far as its response told.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub prompt: Option<u32>,
    pub output: Option<u32>,
    pub cached: Option<u32>,
    /// 0 if there is a count of the output.
    pub estimated_output: u32,
}
