//! What a worker and the Router tell each other about a request. They may be in different VMs, so `request.proto`
//! describes the messages.

mod decision;
mod pick;

pub use self::decision::Decision;
pub use crate::shared::choice::Reason;
pub use crate::shared::decision::Rejection;
pub use crate::shared::pick::FallsBack;
pub use crate::shared::{
    Attribution, Choice, Forecast, Live, Move, OverQuota, Pick, Progress, Quota, Sender, Usage,
};

/// Names a request among all those of one gateway.
pub type RequestId = u64;

/// A request waits for a pod that has stopped working.
#[derive(Debug, PartialEq)]
pub struct Hang {
    pub id: RequestId,
    /// The pod's address.
    pub address: String,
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
