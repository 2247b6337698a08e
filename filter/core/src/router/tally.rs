//! The counters of one pool, pod or model, and whether the controller has seen them.

use podpick_wire::counters::{Count, Counters};
use podpick_wire::stream::{Report, Subject};

pub(super) struct Tally {
    series: u64,
    counters: Counters,
    changed: bool,
    /// The gauges of the last report, if there has been one.
    reported: Option<(u32, bool)>,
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

    /// A report with these gauges, unless it would repeat the last one and `always` is false.
    pub fn poll(
        &mut self,
        pool: &str,
        subject: impl FnOnce() -> Option<Subject>,
        gauges: (u32, bool),
        always: bool,
    ) -> Option<Report> {
        let changed = std::mem::take(&mut self.changed) | (self.reported.replace(gauges) != Some(gauges));
        let (in_flight, failing) = gauges;
        (changed || always).then(|| Report {
            pool: pool.to_owned(),
            subject: subject(),
            in_flight,
            failing,
            counters: self.counters.clone(),
            series: self.series,
        })
    }
}
