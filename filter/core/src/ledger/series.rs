//! The counters of one pool, pod or model, and whether the controller has seen them.

use podpick_wire::counters::Counters;
use podpick_wire::report::{Levels, Report, Subject};

/// Which reports are wanted.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ReportScope {
    #[default]
    All,
    /// Those whose numbers have changed since they were last taken.
    Changed,
}

#[derive(Default)]
pub struct Series {
    id: u64,
    counters: Counters,
    has_changed: bool,
    /// The levels of the last report, if there has been one.
    reported: Option<Levels>,
}

impl Series {
    pub fn new(id: u64) -> Self {
        Self { id, ..Self::default() }
    }

    pub fn counters(&mut self) -> &mut Counters {
        self.has_changed = true;
        &mut self.counters
    }

    pub fn uses(&self) -> u64 {
        self.counters.uses()
    }

    /// Goes on with an earlier Router's series. Once we have reported our own, that would count things twice.
    pub fn continue_from(&mut self, last: &Report) {
        if self.reported.is_none() {
            self.id = last.series;
            self.counters = self.counters.zip(&last.counters, u64::saturating_add);
        }
    }

    /// A report with these levels, if `scope` wants one.
    pub fn poll(
        &mut self,
        pool: &str,
        subject: impl FnOnce() -> Subject,
        levels: Levels,
        scope: ReportScope,
    ) -> Option<Report> {
        let has_changed = std::mem::take(&mut self.has_changed) || self.reported.as_ref() != Some(&levels);
        if !has_changed && scope == ReportScope::Changed {
            return None;
        }
        self.reported = Some(levels.clone());
        let counters = self.counters.clone();
        Some(Report { pool: pool.to_owned(), subject: subject(), levels, counters, series: self.id })
    }
}
