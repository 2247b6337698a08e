//! The one state of a pod. Lists, admission, `podpick explain` and status all go by it.

use std::fmt;

use podpick_wire::report::EndpointState;
use podpick_wire::state::Absence;

use crate::response::outcome::Outcome;

/// Each `cause` is the pod's latest failure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodState {
    Ok,
    /// It has been failing, and its rest is over. The next request shows whether it has recovered.
    OnTrial {
        cause: Outcome,
    },
    /// It is new, and has not answered the controller yet.
    Untried,
    /// It rests after a failure that may have been the request's fault.
    Doubted {
        cause: Outcome,
        /// The request was that of another client at the same address.
        is_hearsay: bool,
    },
    /// It turned a request away, and none of its requests has ended since.
    Full,
    /// It rests after a failure that was its own fault.
    Failing {
        cause: Outcome,
    },
    /// The controller finds that it cannot take requests. It may be failing them as well.
    Absent {
        why: Absence,
        is_failing: bool,
    },
}

/// How far a pod can be trusted with one request. Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Good,
    Untried,
    Doubted,
    /// It has just failed this very request.
    FailedThis,
    Full,
    /// The operator is taking it out, and this request is not one of its own conversations.
    Cordoned,
    Absent,
    Failing,
    /// It would hold a request until it is woken.
    Asleep,
}

impl PodState {
    pub fn standing(self) -> Standing {
        match self {
            Self::Ok | Self::OnTrial { .. } => Standing::Good,
            Self::Untried => Standing::Untried,
            Self::Doubted { .. } => Standing::Doubted,
            Self::Full => Standing::Full,
            Self::Absent { why: Absence::Asleep, .. } => Standing::Asleep,
            Self::Absent { is_failing: false, .. } => Standing::Absent,
            Self::Absent { is_failing: true, .. } | Self::Failing { .. } => Standing::Failing,
        }
    }

    /// Whether a request that is sent to it now may well be served.
    pub fn is_usable(self) -> bool {
        !matches!(self, Self::Failing { .. } | Self::Absent { .. })
    }

    /// What status calls it.
    pub fn name(self) -> EndpointState {
        match self {
            Self::Ok => EndpointState::Ok,
            Self::Untried => EndpointState::Untried,
            Self::Doubted { .. } => EndpointState::Doubted,
            Self::Full => EndpointState::Full,
            Self::OnTrial { .. } | Self::Failing { .. } => EndpointState::Failing,
            Self::Absent { why, .. } => why.into(),
        }
    }

    /// Why status gives it that name. For an absent pod, only the controller knows.
    pub fn reason(self) -> String {
        match self {
            Self::Ok | Self::Absent { .. } => String::new(),
            Self::Untried => "it has not answered the controller yet".to_owned(),
            Self::Full => "it turned a request away".to_owned(),
            Self::OnTrial { cause } | Self::Doubted { cause, .. } | Self::Failing { cause } => {
                cause.to_string()
            }
        }
    }
}

/// For `podpick explain`.
impl fmt::Display for PodState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Ok => "",
            Self::OnTrial { .. } => "has been failing, and is due for a trial",
            Self::Untried => "has not answered the controller yet",
            Self::Doubted { .. } => "rests after a failure",
            Self::Full => "has said that it is full",
            Self::Failing { .. } => "keeps failing",
            Self::Absent { why: Absence::NoAnswer, .. } => "does not answer scrapes",
            Self::Absent { why: Absence::NotReady, .. } => "is not ready",
            Self::Absent { why: Absence::Asleep, .. } => "is asleep",
        })
    }
}
