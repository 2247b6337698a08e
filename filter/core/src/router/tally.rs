//! The counters of one pool, pod or model, and whether the controller has seen them.

use podpick_wire::counters::{Count, Counters};
use podpick_wire::stream::{Condition, Report, Subject};

/// The parts of a report that are not running totals.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Levels {
    pub in_flight: u32,
    pub failing: bool,
    pub condition: Option<Condition>,
}

pub(super) struct Tally {
    series: u64,
    counters: Counters,
    changed: bool,
    /// The levels of the last report, if there has been one.
    reported: Option<Levels>,
}

impl Tally {
    pub fn new(series: u64) -> Self {
        Self { series, counters: Counters::default(), changed: true, reported: None }
    }

    pub fn counters(&mut self) -> &mut Counters {
        self.changed = true;
        &mut self.counters
    }

    pub fn add(&mut self, count: Count, amount: u64) {
        self.counters().add(count, amount);
    }

    /// Goes on with an earlier Router's series. Once we have reported our own, that would count things twice.
    pub fn continue_from(&mut self, last: &Report) {
        if self.reported.is_none() {
            (self.series, self.counters) =
                (last.series, self.counters.zip(&last.counters, u64::saturating_add));
        }
    }

    /// A report with these levels, unless it would repeat the last one and `always` is false.
    pub fn poll(
        &mut self,
        pool: &str,
        subject: impl FnOnce() -> Option<Subject>,
        levels: Levels,
        always: bool,
    ) -> Option<Report> {
        let changed = std::mem::take(&mut self.changed) || self.reported.as_ref() != Some(&levels);
        if !changed && !always {
            return None;
        }
        self.reported = Some(levels.clone());
        let Levels { in_flight, failing, condition } = levels;
        Some(Report {
            pool: pool.to_owned(),
            subject: subject(),
            in_flight,
            failing,
            condition,
            counters: self.counters.clone(),
            series: self.series,
        })
    }
}
