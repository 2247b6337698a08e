//! What a gateway reports of one pool, endpoint, model, team or class of requests, and how that is put on the wire.

use crate::counters::Counters;
use crate::proto;
use crate::proto::Absence;
pub use crate::proto::{Condition, EndpointState, Flow, SessionLevels};

/// In place of a pool's id: the counters of the gateway itself.
pub const WHOLE_GATEWAY: &str = "";

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub pool: String,
    pub subject: Subject,
    pub levels: Levels,
    pub counters: Counters,
    /// Names this run of `counters`. They start from zero for each new pod, and in a Router that inherits none.
    pub series: u64,
}

/// What a [`Report`] is about, within its pool.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Subject {
    Pool,
    /// An endpoint, by its address.
    Endpoint(String),
    Model(String),
    Team(String),
    Class(Class),
}

/// The requests that the EPP's metrics give the same labels.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Class {
    pub model: String,
    /// Empty for requests without a fairness id.
    pub tenant: String,
    pub priority: i32,
}

/// The parts of a report that are not running totals.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Levels {
    /// The requests that the gateway has open on an endpoint.
    pub in_flight: u32,
    /// An endpoint's state and speed.
    pub condition: Option<Condition>,
    /// The generations that the gateway has open on an endpoint. For a pool, those on endpoints that have left it.
    pub flows: Vec<Flow>,
    /// A pool's requests that wait in the gateway.
    pub queued: u32,
    pub queued_flows: Vec<Flow>,
    /// Every pod of a pool is full.
    pub saturated: bool,
    pub sessions: SessionLevels,
    /// A pool's last request passed no gate.
    pub lacks_gate: bool,
}

impl SessionLevels {
    /// The view of two gateways together. Each has its own waiting sessions, and both see all the others.
    pub fn merge(self, other: Self) -> Self {
        Self {
            live: self.live.max(other.live),
            waiting: self.waiting.saturating_add(other.waiting),
            displaced: self.displaced.max(other.displaced),
            live_tokens: self.live_tokens.max(other.live_tokens),
            waiting_tokens: self.waiting_tokens.saturating_add(other.waiting_tokens),
            capacity_tokens: self.capacity_tokens.max(other.capacity_tokens),
            thrashing: self.thrashing || other.thrashing,
        }
    }
}

impl EndpointState {
    pub fn is_usable(self) -> bool {
        self < Self::Failing
    }
}

impl From<Absence> for EndpointState {
    fn from(absence: Absence) -> Self {
        match absence {
            Absence::NoAnswer => Self::Silent,
            Absence::NotReady => Self::Loading,
            Absence::Asleep => Self::Asleep,
        }
    }
}

impl std::fmt::Display for EndpointState {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

impl From<Report> for proto::Report {
    fn from(Report { pool, subject, levels, counters, series }: Report) -> Self {
        let Levels { in_flight, condition, flows, queued, queued_flows, saturated, sessions, lacks_gate } =
            levels;
        let (subject, sessions) = match subject {
            Subject::Pool => (None, Some(sessions)),
            Subject::Endpoint(address) => (Some(proto::report::Subject::Endpoint(address)), None),
            Subject::Model(name) => (Some(proto::report::Subject::Model(name)), None),
            Subject::Team(name) => (Some(proto::report::Subject::Team(name)), None),
            Subject::Class(Class { model, tenant, priority }) => (
                Some(proto::report::Subject::Class(Flow { model, tenant, priority, ..Flow::default() })),
                None,
            ),
        };
        let counters = Some(counters);
        Self {
            pool,
            subject,
            counters,
            series,
            in_flight,
            condition,
            flows,
            queued,
            queued_flows,
            saturated,
            sessions,
            lacks_gate,
        }
    }
}

impl From<proto::Report> for Report {
    fn from(report: proto::Report) -> Self {
        let proto::Report {
            pool,
            series,
            in_flight,
            condition,
            flows,
            queued,
            queued_flows,
            saturated,
            lacks_gate,
            ..
        } = report;
        let subject = match report.subject {
            None => Subject::Pool,
            Some(proto::report::Subject::Endpoint(address)) => Subject::Endpoint(address),
            Some(proto::report::Subject::Model(name)) => Subject::Model(name),
            Some(proto::report::Subject::Team(name)) => Subject::Team(name),
            Some(proto::report::Subject::Class(Flow { model, tenant, priority, .. })) => {
                Subject::Class(Class { model, tenant, priority })
            }
        };
        let sessions = report.sessions.unwrap_or_default();
        let levels =
            Levels { in_flight, condition, flows, queued, queued_flows, saturated, sessions, lacks_gate };
        Self { pool, subject, levels, counters: report.counters.unwrap_or_default(), series }
    }
}
