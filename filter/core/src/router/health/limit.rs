//! The number of requests at which a pod has said that it is full.

use crate::{MILLISECOND, Micros, SECOND};

/// A limit is believed for this long, and then for twice as long each time that a trial confirms it.
const FIRST_PAUSE: Micros = SECOND;
const LONGEST_PAUSE: Micros = 4 * SECOND;
/// A full engine refuses at once, so a trial that has lasted this long has been accepted.
const TRIAL: Micros = 250 * MILLISECOND;

#[derive(Clone, Copy)]
struct Limit {
    requests: u32,
    until: Micros,
    pause: Micros,
    /// One request has been sent past the limit, to see whether it still holds.
    is_on_trial: bool,
}

#[derive(Default)]
pub(super) struct QueueLimit(Option<Limit>);

impl QueueLimit {
    /// The pod has room again as soon as one of its requests ends.
    pub fn is_reached(&self, now: Micros, requests: u32) -> bool {
        self.0.is_some_and(|limit| now < limit.until && requests >= limit.requests)
    }

    /// The pod has refused a request while it had this many others.
    pub fn handle_refusal(&mut self, now: Micros, requests: u32) {
        let pause = match self.0 {
            Some(limit) if limit.is_on_trial && now < limit.until => (2 * limit.pause).min(LONGEST_PAUSE),
            Some(limit) if now < limit.until => limit.pause,
            _ => FIRST_PAUSE,
        };
        self.0 = Some(Limit { requests, until: now + pause, pause, is_on_trial: false });
    }

    /// A request is being sent to the pod, which has this many already.
    pub fn handle_dispatch(&mut self, now: Micros, requests: u32) {
        match &mut self.0 {
            Some(limit) if now < limit.until || requests < limit.requests => {}
            Some(limit) if !limit.is_on_trial => {
                limit.is_on_trial = true;
                limit.until = now + TRIAL;
            }
            _ => self.0 = None,
        }
    }

    pub fn handle_success(&mut self) {
        self.0.take_if(|limit| limit.is_on_trial || limit.requests == 0);
    }
}
