//! How often a pod is asked. Its page is made by the process that streams tokens, and can take that a long time.

use std::collections::VecDeque;
use std::time::Duration;

/// How to space the readings of a page.
struct Budget {
    /// The pause as a multiple of what the page costs. Its inverse is the share of a core that we take.
    times_cost: u32,
    shortest: Duration,
}

/// About 3% of a core. Gateways count their own requests in between, so fresher gauges would not route better.
const WHILE_BUSY: Budget = Budget { times_cost: 30, shortest: Duration::from_millis(250) };
/// 1% of a core.
const WHILE_IDLE: Budget = Budget { times_cost: 100, shortest: Duration::from_secs(1) };
/// Even the dearest page is read this often, to see restarts and sleep.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The cost is the least of this many durations, since a page can be slow for reasons that cost the pod nothing.
const DURATIONS: usize = 3;
/// With [`HEARTBEAT_TIMEOUT`], this finds a frozen pod within two seconds.
pub const HEARTBEAT: Duration = Duration::from_millis(600);
pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(1200);

/// With more endpoints than the interval allows at this rate, the interval stretches...
const REQUESTS_PER_SECOND: u32 = 2000;
/// ...up to this, after which a reading is of little use.
const LONGEST_STRETCH: Duration = Duration::from_secs(4);
/// A pool this small is never stretched.
const FEW_ENDPOINTS: usize = 100;
/// When many endpoints are absent, each pauses for this many times as long as its last request started late.
const TIMES_LATENESS: u32 = 100;

/// What the flags and the number of endpoints allow.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Schedule {
    /// From `--scrape-interval`.
    pub fixed: Option<Duration>,
    /// The least pause that the controller can afford for each endpoint.
    pub floor: Duration,
    /// The same for an endpoint that is absent.
    absent_floor: Duration,
}

impl Schedule {
    /// Absent endpoints have a budget of their own, so that thousands of them do not slow the readings of the rest.
    pub fn new(fixed: Option<Duration>, present: usize, absent: usize) -> Self {
        let stretch = |count: usize| match count {
            ..=FEW_ENDPOINTS => Duration::ZERO,
            _ => Duration::from_secs(1) * count.next_multiple_of(FEW_ENDPOINTS) as u32 / REQUESTS_PER_SECOND,
        };
        Self { fixed, floor: stretch(present).min(LONGEST_STRETCH), absent_floor: stretch(absent) }
    }

    /// The pause after the cheapest page of a busy pod.
    pub fn shortest_pause(self) -> Duration {
        self.fixed.unwrap_or(WHILE_BUSY.shortest).max(self.floor)
    }

    /// The least pause for an absent endpoint whose request started `late`. Lateness shows that the controller is short
    /// of CPU. The answers of live pods would then wait behind thousands of dead ones, and time out.
    pub fn absent_pause(self, late: Duration) -> Duration {
        if self.absent_floor.is_zero() {
            return Duration::ZERO;
        }
        (late * TIMES_LATENESS).min(LONGEST_PAUSE).max(self.absent_floor)
    }

    /// A long `--scrape-interval` asks us to leave the pods alone, and so spaces the heartbeats too.
    pub fn heartbeat(self) -> Duration {
        self.fixed.unwrap_or_default().max(HEARTBEAT)
    }
}

/// How long one pod's latest pages took.
#[derive(Default)]
pub struct Cost(VecDeque<Duration>);

impl Cost {
    pub fn add(&mut self, duration: Duration) {
        if self.0.len() == DURATIONS {
            self.0.pop_front();
        }
        self.0.push_back(duration);
    }

    pub fn latest(&self) -> Duration {
        self.0.back().copied().unwrap_or_default()
    }

    /// Zero until there are two durations. The first page of a server is often slow.
    pub fn estimate(&self) -> Duration {
        if self.0.len() < 2 { Duration::ZERO } else { self.0.iter().copied().min().unwrap_or_default() }
    }

    pub fn pause(&self, schedule: Schedule, is_busy: bool) -> Duration {
        let budget = if is_busy { WHILE_BUSY } else { WHILE_IDLE };
        let adapted = (self.estimate() * budget.times_cost).clamp(budget.shortest, LONGEST_PAUSE);
        schedule.fixed.unwrap_or(adapted).max(schedule.floor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dear_page_is_read_seldom_and_one_slow_reading_changes_nothing() {
        let pauses = |durations: &[u64], fixed: Option<u64>| {
            let mut cost = Cost::default();
            for &millis in durations {
                cost.add(Duration::from_millis(millis));
            }
            let schedule = Schedule { fixed: fixed.map(Duration::from_millis), ..Schedule::default() };
            [true, false].map(|is_busy| cost.pause(schedule, is_busy).as_millis())
        };
        assert_eq!(pauses(&[1, 1, 900], None), [250, 1000]);
        assert_eq!(pauses(&[12, 11, 14], None), [330, 1100]);
        assert_eq!(pauses(&[160, 170], None), [4800, 16_000]);
        assert_eq!(pauses(&[160, 170], Some(50)), [50, 50]);
    }

    #[test]
    fn many_absent_endpoints_are_asked_less_often_while_the_controller_runs_late() {
        let pauses = |absent| {
            let schedule = Schedule::new(None, 4, absent);
            [1, 100, 5000].map(|late| schedule.absent_pause(Duration::from_millis(late)).as_secs())
        };
        assert_eq!(pauses(10_000), [5, 10, 30]);
        assert_eq!(pauses(3), [0, 0, 0]);
    }
}
