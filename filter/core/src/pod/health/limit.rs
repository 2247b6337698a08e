//! The number of requests at which a pod has said that it is full.

use std::collections::VecDeque;

use crate::shared::SavedLimit;
use crate::{MILLISECOND, Micros, SECOND};

/// A limit is believed for this long, and then for twice as long each time that a trial confirms it.
const FIRST_PAUSE: Micros = SECOND;
const LONGEST_PAUSE: Micros = 4 * SECOND;
/// A full engine refuses at once, so a trial that has lasted this long has been accepted.
const TRIAL: Micros = 250 * MILLISECOND;
/// An engine keeps a request for up to this long after its client has left, since it looks only between steps.
const ABORT_LAG: Micros = 500 * MILLISECOND;

#[derive(Clone, Copy)]
struct Limit {
    requests: u32,
    until: Micros,
    pause: Micros,
    /// One request has been sent past the limit, to see whether it still holds.
    is_on_trial: bool,
}

#[derive(Default)]
pub struct QueueLimit {
    limit: Option<Limit>,
    /// When the engine should have dropped each request whose client has left, soonest first.
    aborts: VecDeque<Micros>,
}

impl QueueLimit {
    /// The pod has room again as soon as one of its requests ends.
    pub fn is_reached(&self, now: Micros, requests: u32) -> bool {
        match self.limit {
            Some(limit) if requests >= limit.requests => now < limit.until,
            Some(limit) => requests.saturating_add(self.aborting(now)) >= limit.requests,
            None => false,
        }
    }

    /// The requests that the engine may still have, although their clients have left.
    pub fn aborting(&self, now: Micros) -> u32 {
        (self.aborts.len() - self.aborts.partition_point(|&dropped| dropped <= now)) as u32
    }

    pub fn handle_abort(&mut self, now: Micros) {
        self.aborts.retain(|&dropped| dropped > now);
        self.aborts.push_back(now + ABORT_LAG);
    }

    /// Another pod's trial will come here if it is refused, so this pod needs none of its own meanwhile.
    pub fn postpone_trial(&mut self, now: Micros) {
        if let Some(limit) = &mut self.limit {
            limit.until = limit.until.max(now + TRIAL);
        }
    }

    /// Whether a request that is sent now goes past a limit, to see whether that still holds.
    pub fn is_trial_due(&self, now: Micros, requests: u32) -> bool {
        self.limit.is_some_and(|limit| now >= limit.until && requests >= limit.requests && !limit.is_on_trial)
    }

    /// The pod has refused a request while it had this many others.
    pub fn handle_refusal(&mut self, now: Micros, requests: u32) {
        let pause = match self.limit {
            Some(limit) if limit.is_on_trial && now < limit.until => (2 * limit.pause).min(LONGEST_PAUSE),
            Some(limit) if now < limit.until => limit.pause,
            _ => FIRST_PAUSE,
        };
        self.limit = Some(Limit { requests, until: now + pause, pause, is_on_trial: false });
    }

    /// A request is being sent to the pod, which has this many already.
    pub fn handle_dispatch(&mut self, now: Micros, requests: u32) {
        match &mut self.limit {
            Some(limit) if now < limit.until || requests < limit.requests => {}
            Some(limit) if !limit.is_on_trial => {
                limit.is_on_trial = true;
                limit.until = now + TRIAL;
            }
            _ => self.limit = None,
        }
    }

    pub fn handle_success(&mut self) {
        self.limit.take_if(|limit| limit.is_on_trial || limit.requests == 0);
    }

    pub fn save(&self, now: Micros) -> Option<SavedLimit> {
        let Limit { requests, until, pause, is_on_trial } = self.limit?;
        let aborts = self.aborts.iter().map(|dropped| dropped.saturating_sub(now)).collect();
        Some(SavedLimit { requests, until: until.saturating_sub(now), pause, is_on_trial, aborts })
    }

    pub fn restore(&mut self, now: Micros, saved: SavedLimit) {
        let SavedLimit { requests, until, pause, is_on_trial, aborts } = saved;
        self.limit = Some(Limit { requests, until: now + until, pause, is_on_trial });
        self.aborts = aborts.into_iter().map(|dropped| now + dropped).collect();
    }
}
