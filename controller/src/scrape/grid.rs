//! When to scrape and publish. Waking up costs more than a scrape does, so scrapes keep to one grid of times.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior};

/// Short against any scrape interval, and long enough for many scrapes to share a wake-up.
const STEP: Duration = Duration::from_millis(50);

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The time of a first scrape. By `place`, the scrapes of a large pool are spread over the points of `interval`.
pub fn first(interval: Duration, place: u64) -> Instant {
    let points = (interval.as_millis() / STEP.as_millis()).max(1) as u64;
    next_point(Instant::now()) + STEP * (place % points) as u32
}

/// The time of the scrape after the one that was due at `last`.
pub fn after(last: Instant, pause: Duration, now: Instant) -> Instant {
    // Under a fixed interval, a pod that takes longer than that to answer is asked again at once.
    let due = (last + pause).max(now);
    // A long pause loses little by being rounded up.
    let suits_grid = pause > 4 * STEP || pause.as_nanos().is_multiple_of(STEP.as_nanos());
    if due > now && suits_grid { next_point(due) } else { due }
}

/// Ticks halfway between points, by when most pods have answered.
pub fn publish_ticks() -> Interval {
    let mut ticks = tokio::time::interval_at(next_point(Instant::now()) + STEP / 2, STEP);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    ticks
}

/// The last point of the grid at or before `time`.
pub fn last_point_by(time: Instant) -> Instant {
    next_point(time - STEP + Duration::from_nanos(1))
}

/// The first point of the grid at or after `time`.
fn next_point(time: Instant) -> Instant {
    *START + Duration::from_nanos((time - *START).as_nanos().next_multiple_of(STEP.as_nanos()) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scrape_that_ran_late_gets_back_on_the_grid_unless_the_interval_is_off_it() {
        let at = |millis| *START + Duration::from_millis(millis);
        let after = |last, pause, now| after(at(last), Duration::from_millis(pause), at(now));
        assert_eq!([after(100, 50, 103), after(100, 50, 170), after(170, 50, 173)], [150, 170, 250].map(at));
        assert_eq!(after(100, 20, 103), at(120));
    }
}
