//! One request, from its headers to its end, on the worker that carries it.
//!
//! The host calls the `handle_*` methods as Envoy's callbacks arrive, and passes what
//! [`Exchange::poll_progress`] returns on to the Router.

mod request;
mod response;
#[cfg(test)]
mod tests;

use std::mem;

use podpick_wire::names::DESTINATION_HEADER;

use crate::event::{Decision, Live, Pick, Progress};
use crate::host::{Site, Stream};
use crate::parser::Api;
use crate::prompt::Prompt;
use crate::refusal::Refusal;

/// What the host must do with the request next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Forward it.
    Continue,
    /// Keep it: more is to come, or it has been answered.
    Hold,
    /// Keep it, and get a decision on [`Exchange::pick`].
    Ask,
    /// Get a decision without leaving this callback. The body is still arriving, and Envoy loses bytes if
    /// a request is resumed from elsewhere in mid-body.
    DecideNow,
}

#[derive(Clone, Copy, Default)]
enum Phase {
    /// Not for a pool, or over.
    #[default]
    Idle,
    Reading(&'static dyn Api),
    Asking,
    Refused,
    Sent,
    /// Response headers have come from the pod that serves it.
    Answered,
    /// So has the first of the body.
    Decoding,
}

#[derive(Default)]
pub struct Exchange {
    phase: Phase,
    /// Its pool is empty while that depends on the body's model.
    pick: Pick,
    /// The route leaves the choice of pool to us.
    any_pool: bool,
    /// The list that was sent. After the response headers, only the pod that serves.
    endpoints: Vec<String>,
    /// Taken from the budget. Envoy keeps a body for retries until the request ends.
    reserved: u64,
    progress: Progress,
}

impl Exchange {
    /// Whether the rest of this request's callbacks can be ignored.
    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Idle) && self.reserved == 0
    }

    /// What to decide on, while a decision is awaited.
    pub fn pick(&self) -> Option<&Pick> {
        matches!(self.phase, Phase::Asking).then_some(&self.pick)
    }

    /// What a Router that does not know this request needs in order to count it.
    pub fn live(&self, with_hashes: bool) -> Option<Live> {
        let address = self.endpoints.first()?.clone();
        let Pick { pool, prompt, stream, .. } = &self.pick;
        let prompt = if with_hashes { prompt.clone() } else { Prompt::opaque(prompt.bytes as usize) };
        let pick = Pick { pool: pool.clone(), prompt, stream: *stream, ..Pick::default() };
        Some(Live { pick, address, decoding: matches!(self.phase, Phase::Decoding) })
    }

    /// Returns [`Step::Continue`], or [`Step::Hold`] if the request was refused.
    pub fn handle_decision(&mut self, stream: &mut dyn Stream, decision: Decision) -> Step {
        if decision.endpoints.is_empty() {
            let pool = mem::take(&mut self.pick.pool);
            return self.refuse(stream, Refusal::NoEndpoints { pool });
        }
        stream.set_request_header(DESTINATION_HEADER, Some(&decision.endpoints.join(",")));
        self.endpoints = decision.endpoints;
        self.phase = Phase::Sent;
        Step::Continue
    }

    /// The request is over, however that came about. Calling this again does nothing.
    pub fn handle_end(&mut self, site: &mut Site, stream: &dyn Stream) {
        if matches!(self.phase, Phase::Sent) {
            self.attribute(stream, None);
        }
        self.finish();
        if self.reserved > 0 {
            site.budget.release(mem::take(&mut self.reserved));
        }
    }

    /// What the Router has not been told yet.
    pub fn poll_progress(&mut self) -> Option<Progress> {
        (self.progress != Progress::default()).then(|| mem::take(&mut self.progress))
    }

    fn finish(&mut self) {
        // While we are asking, the Router may already have charged a pod.
        self.progress.finished |=
            matches!(self.phase, Phase::Asking | Phase::Sent | Phase::Answered | Phase::Decoding);
        self.phase = Phase::Idle;
        self.endpoints.clear();
    }

    fn refuse(&mut self, stream: &mut dyn Stream, refusal: Refusal) -> Step {
        let grpc =
            stream.request_header("content-type").is_some_and(|kind| kind.starts_with(b"application/grpc"));
        stream.reply(refusal.reply(grpc));
        self.finish();
        self.phase = Phase::Refused;
        Step::Hold
    }
}

fn number<T: std::str::FromStr>(header: Option<Vec<u8>>) -> Option<T> {
    str::from_utf8(&header?).ok()?.trim().parse().ok()
}
