//! How often a pod is asked. Its page is made by the process that streams tokens, and can take that a long time.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// How to space the readings of a page.
struct Budget {
    /// The pause as a multiple of what the page costs. Its inverse is the share of a core that we take.
    times_cost: u32,
    shortest: Duration,
}

/// A path that the server did not have is tried again after this long. Each try is a line in its log.
pub const RETRY_OTHER_PATHS: Duration = Duration::from_secs(60);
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

/// Lets requests go one by one, in their order, at a bounded rate. It never catches up, so a controller that is short
/// of CPU sends fewer of them, and its other work does not wait behind thousands.
pub struct Pacer {
    per_step: u32,
    step: Mutex<Step>,
}

struct Step {
    ends: Instant,
    taken: u32,
}

impl Pacer {
    pub fn new(per_second: u32) -> Self {
        let per_step = (STEP * per_second).as_secs() as u32;
        Self { per_step, step: Mutex::new(Step { ends: Instant::now(), taken: 0 }) }
    }

    pub async fn turn(&self) {
        let mut step = self.step.lock().await;
        if step.taken >= self.per_step {
            sleep_until(step.ends).await;
        }
        let now = Instant::now();
        if now >= step.ends {
            *step = Step { ends: on_grid(now + STEP), taken: 0 };
        }
        step.taken += 1;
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
    use futures::FutureExt;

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

    #[tokio::test]
    async fn a_few_requests_go_at_once_and_a_stall_lets_no_more_than_one_step_go() {
        let pacer = Pacer::new(1000);
        let mut turns: Vec<_> =
            (0..3000).map(|_| Box::pin(tokio::task::unconstrained(pacer.turn()))).collect();
        let mut take_due_turns = || {
            let (start, before) = (Instant::now(), turns.len());
            turns.retain_mut(|turn| turn.now_or_never().is_none());
            let steps = 1 + (2 * start.elapsed()).div_duration_f64(STEP).ceil() as usize;
            assert!((50..=50 * steps).contains(&(before - turns.len())));
        };
        take_due_turns();
        tokio::time::sleep(10 * STEP).await;
        take_due_turns();
    }
}
