//! What a worker and the Router tell each other about a request. They may be in different VMs.

mod decision;
mod encoding;
mod pick;
mod progress;

pub use self::decision::{Choice, Decision, Forecast, Reason, Rejection};
pub use self::pick::Pick;
pub use self::progress::{Attribution, Live, Progress, Usage};

/// Names a request among all those of one gateway.
pub type RequestId = u64;
