//! How often a pod is asked. Its page is made by the process that streams tokens, and can take that a long time.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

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
const HEARTBEAT: Duration = Duration::from_millis(600);
pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(1200);

/// What the controller can afford, over all endpoints.
pub const PAGES_PER_SECOND: u32 = 2000;
pub const NEW_ENDPOINTS_PER_SECOND: u32 = 2000;
pub const DEAD_ENDPOINTS_PER_SECOND: u32 = 1000;

/// Waking up costs more than a scrape does, so requests keep to a grid of times with this step.
const STEP: Duration = Duration::from_millis(50);
static GRID_START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The point of the grid that is nearest to `time`.
fn on_grid(time: Instant) -> Instant {
    *GRID_START + STEP * (time - *GRID_START).div_duration_f64(STEP).round() as u32
}

/// Sleeps until `pause` after `start`. A pause that is short for the grid is kept exactly.
pub async fn rest(start: Instant, pause: Duration) {
    sleep_until(if pause > 4 * STEP { on_grid(start + pause) } else { start + pause }).await;
}

/// Sleeps until halfway between two points of the grid.
pub async fn until_most_have_answered() {
    sleep_until(on_grid(Instant::now() + STEP / 4) + STEP / 2).await;
}

/// A long `--scrape-interval` asks us to leave the pods alone, and so spaces the heartbeats too.
pub fn heartbeat_pause(interval: Option<Duration>) -> Duration {
    interval.unwrap_or_default().max(HEARTBEAT)
}

/// The least time between two readings of a page, if this many endpoints are all busy.
pub fn shortest_pause(interval: Option<Duration>, endpoints: usize) -> Duration {
    interval.unwrap_or(WHILE_BUSY.shortest).max(Duration::from_secs(endpoints as u64) / PAGES_PER_SECOND)
}

/// Lets requests go in their order, at a bounded rate. One step's worth may go at once.
pub struct Pacer {
    gap: Duration,
    next: Mutex<Instant>,
}

impl Pacer {
    pub fn new(per_second: u32) -> Self {
        Self { gap: Duration::from_secs(1) / per_second, next: Mutex::new(Instant::now()) }
    }

    pub async fn turn(&self) {
        if let Some(turn) = self.take_turn(Instant::now()) {
            sleep_until(turn).await;
        }
    }

    /// `None` if the turn is now.
    fn take_turn(&self, now: Instant) -> Option<Instant> {
        let mut next = self.next.lock();
        *next = now.max(*next) + self.gap;
        (*next > now + STEP).then(|| on_grid(*next))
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

    /// `interval` is that of `--scrape-interval`.
    pub fn pause(&self, interval: Option<Duration>, is_busy: bool) -> Duration {
        let budget = if is_busy { WHILE_BUSY } else { WHILE_IDLE };
        interval.unwrap_or((self.estimate() * budget.times_cost).clamp(budget.shortest, LONGEST_PAUSE))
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
            [true, false].map(|is_busy| cost.pause(fixed.map(Duration::from_millis), is_busy).as_millis())
        };
        assert_eq!(pauses(&[1, 1, 900], None), [250, 1000]);
        assert_eq!(pauses(&[12, 11, 14], None), [330, 1100]);
        assert_eq!(pauses(&[160, 170], None), [4800, 16_000]);
        assert_eq!(pauses(&[160, 170], Some(50)), [50, 50]);
    }

    #[test]
    fn a_few_requests_go_at_once_and_thousands_at_the_pacers_rate() {
        let (pacer, now) = (Pacer::new(1000), on_grid(Instant::now()) + STEP);
        let turns: Vec<_> = (0..3000).map(|_| pacer.take_turn(now)).collect();
        assert_eq!(turns.iter().take_while(|turn| turn.is_none()).count(), 50);
        assert_eq!(turns[2999], Some(now + Duration::from_secs(3)));
    }
}
