//! What a gateway reports of one pool, endpoint or model, and how that is put on the wire.

use crate::counters::Counters;
use crate::proto;
pub use crate::proto::{Condition, Flow, SessionLevels};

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
}

/// The parts of a report that are not running totals.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Levels {
    /// The requests that the gateway has open on an endpoint.
    pub in_flight: u32,
    /// An endpoint keeps failing, and is listed last.
    pub failing: bool,
    /// What requests have shown of an endpoint.
    pub condition: Option<Condition>,
    /// The generations that the gateway has open on an endpoint.
    pub flows: Vec<Flow>,
    /// A pool's requests that wait in the gateway.
    pub queued: u32,
    /// Every pod of a pool is full.
    pub saturated: bool,
    pub sessions: SessionLevels,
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

impl From<Report> for proto::Report {
    fn from(report: Report) -> Self {
        let Levels { in_flight, failing, condition, flows, queued, saturated, sessions } = report.levels;
        let common = Self {
            pool: report.pool,
            counters: Some(report.counters),
            series: report.series,
            ..Self::default()
        };
        match report.subject {
            Subject::Pool => Self {
                queued: Some(queued),
                saturated: Some(saturated),
                sessions: Some(sessions),
                // A controller of release 0.1.0 reads the two from these tags.
                in_flight: queued,
                failing: saturated,
                ..common
            },
            Subject::Endpoint(address) => {
                let subject = Some(proto::report::Subject::Endpoint(address));
                Self { subject, in_flight, failing, condition, flows, ..common }
            }
            Subject::Model(name) => Self { subject: Some(proto::report::Subject::Model(name)), ..common },
        }
    }
}

impl From<proto::Report> for Report {
    fn from(report: proto::Report) -> Self {
        let proto::Report { in_flight, failing, condition, flows, queued, saturated, .. } = report;
        let (subject, levels) = match report.subject {
            None => {
                // A gateway of release 0.1.0 sends only the older tags.
                let queued = queued.unwrap_or(in_flight);
                let saturated = saturated.unwrap_or(failing);
                let sessions = report.sessions.unwrap_or_default();
                (Subject::Pool, Levels { queued, saturated, sessions, ..Levels::default() })
            }
            Some(proto::report::Subject::Endpoint(address)) => (
                Subject::Endpoint(address),
                Levels { in_flight, failing, condition, flows, ..Levels::default() },
            ),
            Some(proto::report::Subject::Model(name)) => (Subject::Model(name), Levels::default()),
        };
        let counters = report.counters.unwrap_or_default();
        Self { pool: report.pool, subject, levels, counters, series: report.series }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pools_levels_survive_a_peer_that_knows_only_the_older_tags() {
        let report = Report {
            pool: "p".into(),
            subject: Subject::Pool,
            levels: Levels { queued: 3, saturated: true, ..Levels::default() },
            counters: Counters::default(),
            series: 1,
        };
        let older = proto::Report { queued: None, saturated: None, ..report.clone().into() };
        assert_eq!(Report::from(older), report);
    }
}
