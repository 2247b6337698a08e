//! A request that has been sent, and what happens to it afterwards.

use podpick_wire::counters::Count;
pub use podpick_wire::proto::{Attribution, Usage};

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

impl Progress {
    /// The request is over, and nothing more is known of it.
    pub fn finished() -> Self {
        Self { finished: true, ..Self::default() }
    }
}
