//! Plays one script through one contender.

use std::cell::Cell;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, sleep_until};

use crate::client::{Client, Outcome};
use crate::prompts::Prompt;

/// A trial is given up once this many requests have failed, if they are also [`FAILING_SHARE`] of those that have ended.
const FEWEST_FAILURES: usize = 5;
const FAILING_SHARE: f64 = 0.2;

pub struct Script {
    pub sessions: Vec<Session>,
    /// In a closed loop, no turn starts after this second. Otherwise every turn is sent.
    pub deadline: Option<f64>,
}

/// One client, which sends its turns one after another.
pub struct Session {
    pub start: f64,
    pub turns: Vec<Turn>,
}

pub struct Turn {
    pub prompt: Prompt,
    pub output_tokens: usize,
    /// Chooses among a contender's replicas.
    pub replica: usize,
    /// The seconds from its answer to the next turn.
    pub pause: f64,
}

pub struct Trial<'a> {
    pub client: &'a Client,
    pub base_urls: &'a [String],
    /// How long a request may take.
    pub patience: Duration,
    /// Whether to stop sending when many requests fail.
    pub may_give_up: bool,
}

pub struct Played {
    pub outcomes: Vec<Outcome>,
    /// Until the last answer.
    pub seconds: f64,
    /// So many requests failed that the rest were not sent.
    pub was_given_up: bool,
}

impl Played {
    pub fn first_failure(&self) -> Option<&str> {
        self.outcomes.iter().find_map(|outcome| outcome.failure.as_deref())
    }
}

/// What the sessions of a trial share.
struct Course {
    start: Instant,
    deadline: Option<f64>,
    salt: u64,
    ended: Cell<usize>,
    failed: Cell<usize>,
    is_failing: Cell<bool>,
    last_answer: Cell<f64>,
}

impl Course {
    fn count(&self, outcome: &Outcome) {
        self.ended.update(|ended| ended + 1);
        self.failed.update(|failed| failed + usize::from(outcome.failure.is_some()));
        self.last_answer.set(self.start.elapsed().as_secs_f64());
        let failed = self.failed.get();
        if failed >= FEWEST_FAILURES && failed as f64 >= FAILING_SHARE * self.ended.get() as f64 {
            self.is_failing.set(true);
        }
    }

    fn is_past_deadline(&self) -> bool {
        self.deadline.is_some_and(|deadline| self.start.elapsed().as_secs_f64() > deadline)
    }
}

impl Trial<'_> {
    /// Each call has a new salt, which no seed repeats.
    pub async fn play(&self, script: &Script) -> Played {
        let course = Course {
            start: Instant::now(),
            deadline: script.deadline,
            salt: fastrand::u64(..),
            ended: Cell::new(0),
            failed: Cell::new(0),
            is_failing: Cell::new(false),
            last_answer: Cell::new(0.0),
        };
        let sessions: FuturesUnordered<_> =
            script.sessions.iter().map(|session| self.play_session(session, &course)).collect();
        let outcomes = sessions.concat().await;
        Played { outcomes, seconds: course.last_answer.get(), was_given_up: self.has_given_up(&course) }
    }

    fn has_given_up(&self, course: &Course) -> bool {
        self.may_give_up && course.is_failing.get()
    }

    async fn play_session(&self, session: &Session, course: &Course) -> Vec<Outcome> {
        let (mut outcomes, mut pause) = (Vec::new(), 0.0);
        sleep_until(course.start + Duration::from_secs_f64(session.start)).await;
        for turn in &session.turns {
            if pause > 0.0 {
                sleep(Duration::from_secs_f64(pause)).await;
            }
            if self.has_given_up(course) || (course.is_past_deadline() && !outcomes.is_empty()) {
                break;
            }
            let url = &self.base_urls[turn.replica % self.base_urls.len()];
            let prompt = turn.prompt.text(course.salt);
            let outcome = self.client.complete(url, prompt, turn.output_tokens, self.patience).await;
            course.count(&outcome);
            outcomes.push(outcome);
            pause = turn.pause;
        }
        outcomes
    }
}
