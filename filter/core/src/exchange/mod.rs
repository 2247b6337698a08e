//! One request, from its headers to its end, on the worker that carries it.
//!
//! The host calls the `handle_*` methods as Envoy's callbacks arrive, and passes what
//! [`Exchange::poll_progress`] returns on to the engine.

mod annotations;
mod head;
mod pick;
mod request;
mod response;
mod rewrite;
#[cfg(test)]
mod tests;
mod upload;

use std::mem;

use podpick_wire::config::PluginConfig;
use podpick_wire::names::{ALL_POOLS, DESTINATION_HEADER, POOL_HEADER, PREFILL_HEADER, RANK_HEADER};

use self::annotations::Notes;
use self::head::Head;
use self::upload::Upload;
use crate::Micros;
use crate::budget::Budget;
use crate::directory::Directory;
use crate::event::{Choice, Decision, Live, Pick, Progress};
use crate::host::Stream;
use crate::refusal::{ErrorFormat, Refusal};
use crate::request::parser::Api;
use crate::request::prompt::Prompt;
use crate::response::Reader;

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

/// How much [`Exchange::live`] tells of a request.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// Enough to count its load. That is a few dozen bytes.
    LoadOnly,
    WithHashes,
}

#[derive(Clone, Copy, Default)]
enum Phase {
    /// Not for a pool, or over.
    #[default]
    Idle,
    Reading,
    Asking,
    /// The Router has put it in its queue.
    Queued,
    Refused,
    Sent,
    /// Response headers have come from the pod that serves it.
    Answered,
    /// So has the first token.
    Decoding,
}

/// What depends on reading a body, from least to most.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum BodyUse {
    #[default]
    Nothing,
    /// The choice of a good pod.
    Pod,
    /// Its place in the queue, where only a whole body can wait.
    Admission,
    /// Its pool or its rewrite.
    Model,
}

#[derive(Default)]
pub struct Exchange {
    phase: Phase,
    /// Its pool is empty while that depends on the body's model.
    pick: Pick,
    /// The route leaves the choice of pool to us.
    any_pool: bool,
    head: Head,
    /// `None` for a path that no parser claims.
    api: Option<&'static dyn Api>,
    /// The model that the client asked for, if the pod was given another.
    client_model: Option<String>,
    /// `None` unless annotations are wanted.
    notes: Option<Notes>,
    sets_retries: bool,
    hash_key: u64,
    /// The list that was sent. After the response headers, only the pod that serves.
    endpoints: Vec<String>,
    prefill: Option<String>,
    rank: Option<u32>,
    sent_at: Micros,
    reader: Option<Box<Reader>>,
    /// The outcome of its last attempt is known.
    is_settled: bool,
    upload: Upload,
    body_use: BodyUse,
    /// Its body was read and is not small, so it counts against the budget until a pod answers.
    is_large: bool,
    /// The list is a search for a stored response, so a pod that is passed over has not failed.
    is_search: bool,
    /// For a response that is not read, and must still get the client's model back.
    renamer: Option<Box<Reader>>,
    progress: Progress,
    refusal: Option<Refusal>,
}

impl Exchange {
    /// Whether the rest of this request's callbacks can be ignored.
    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Idle) && !self.upload.is_charged()
    }

    /// What to decide on, while a decision is awaited.
    pub fn pick(&self) -> Option<&Pick> {
        matches!(self.phase, Phase::Asking | Phase::Queued).then_some(&self.pick)
    }

    /// Whether Envoy is keeping the body from the pod, on our word.
    pub fn holds_body(&self) -> bool {
        matches!(self.phase, Phase::Reading | Phase::Asking | Phase::Queued)
    }

    pub fn has_large_body(&self) -> bool {
        self.is_large
    }

    /// Whether only the Router may let it go, because its pool has a queue or is not known.
    pub fn needs_admission(&self, config: &PluginConfig, directory: &Directory) -> bool {
        let pool = &self.pick.pool;
        let has_queue = self.pick.may_wait && config.has_flow_control(pool, directory.owners_settings(pool));
        !self.pick.is_uploading && (has_queue || pool.is_empty())
    }

    pub fn is_queued(&self) -> bool {
        matches!(self.phase, Phase::Queued)
    }

    pub fn error_format(&self) -> ErrorFormat {
        self.head.error_format()
    }

    /// Why podpick has answered the request itself, if it has refused it.
    pub fn refusal(&self) -> Option<&Refusal> {
        self.refusal.as_ref()
    }

    /// What a Router that does not know this request needs in order to count it.
    pub fn live(&self, detail: Detail) -> Option<Live> {
        let address = self.endpoints.first()?.clone();
        let Pick { pool, prompt, stream, model, is_auxiliary, .. } = &self.pick;
        let pick = if detail == Detail::WithHashes {
            self.pick.clone()
        } else {
            Pick {
                pool: pool.clone(),
                prompt: Prompt::opaque(prompt.bytes as usize),
                stream: *stream,
                model: model.clone(),
                is_auxiliary: *is_auxiliary,
                is_uploading: self.pick.is_uploading,
                ..Pick::default()
            }
        };
        Some(Live {
            pick,
            address,
            decoding: matches!(self.phase, Phase::Decoding),
            prefill: self.prefill.clone(),
            rank: self.rank.or(self.pick.rank),
            awaits_token: matches!(self.phase, Phase::Answered) && self.reader.is_some(),
        })
    }

    /// Returns [`Step::Continue`], or [`Step::Hold`] if the request was refused or must wait.
    pub fn handle_decision(&mut self, now: Micros, stream: &mut dyn Stream, decision: Decision) -> Step {
        match decision {
            Decision::Send(choice) => {
                self.send_to(now, stream, choice);
                Step::Continue
            }
            Decision::Queued => {
                self.phase = Phase::Queued;
                Step::Hold
            }
            Decision::Refuse(rejection) => {
                let pool = self.pick.pool.clone();
                self.refuse(stream, Refusal::Rejected(rejection, pool))
            }
            Decision::LeftToEnvoy => {
                self.finish();
                Step::Continue
            }
        }
    }

    /// Sets the headers that make Envoy walk the list.
    fn send_to(&mut self, now: Micros, stream: &mut dyn Stream, choice: Choice) {
        let spans_pools = self.pick.pool.is_empty() && choice.pool.is_none();
        if self.pick.pool.is_empty() {
            stream.set_request_header(POOL_HEADER, Some(choice.pool.as_deref().unwrap_or(ALL_POOLS)));
            self.pick.pool = choice.pool.clone().unwrap_or_default();
        }
        self.is_search = choice.is_search;
        if self.is_search {
            if !self.sets_retries {
                stream.set_request_header("x-envoy-retry-on", Some("retriable-status-codes"));
            }
            // The pods of another pool may have another key.
            let misses = if spans_pools { "401,403,404,503" } else { "404,503" };
            stream.set_request_header("x-envoy-retriable-status-codes", Some(misses));
        }
        let list = choice.endpoints.join(",");
        self.annotate_choice(stream, &choice, &list);
        stream.set_request_header(DESTINATION_HEADER, Some(&list));
        stream.set_destination(&list);
        if choice.prefill.is_some() {
            stream.set_request_header(PREFILL_HEADER, choice.prefill.as_deref());
        }
        if let Some(rank) = choice.rank {
            stream.set_request_header(RANK_HEADER, Some(&rank.to_string()));
        }
        if choice.is_restricted || choice.spare_attempts > 0 || self.sets_retries || self.is_search {
            // Past the end of the list, Envoy retries on any pod of the cluster.
            let retries = choice.endpoints.len() - 1 + choice.spare_attempts as usize;
            stream.set_request_header("x-envoy-max-retries", Some(&retries.to_string()));
        }
        self.endpoints = choice.endpoints;
        self.prefill = choice.prefill;
        self.rank = choice.rank;
        self.sent_at = now;
        self.phase = Phase::Sent;
    }

    /// The request is over, however that came about. Calling this again does nothing.
    pub fn handle_end(&mut self, budget: &mut dyn Budget, stream: &dyn Stream) {
        self.handle_interruption(stream);
        self.finish();
        self.release_budget(budget);
    }

    pub fn release_budget(&mut self, budget: &mut dyn Budget) {
        self.upload.release(budget);
    }

    /// What the Router has not been told yet.
    pub fn poll_progress(&mut self) -> Option<Progress> {
        (self.progress != Progress::default() && !self.can_wait_for_token())
            .then(|| mem::take(&mut self.progress))
    }

    fn finish(&mut self) {
        // While we are asking, the Router may already have charged a pod.
        self.progress.finished |= !matches!(self.phase, Phase::Idle | Phase::Reading | Phase::Refused);
        if let Some(reader) = self.reader.take() {
            self.progress.usage = Some(reader.usage());
            if let Some(notes) = &mut self.notes {
                notes.usage = self.progress.usage;
            }
        }
        self.phase = Phase::Idle;
        self.endpoints.clear();
    }

    fn refuse(&mut self, stream: &mut dyn Stream, refusal: Refusal) -> Step {
        self.annotate_request(stream, refusal.code());
        self.finish();
        self.annotate_usage(stream);
        stream.reply(refusal.reply(self.head.error_format()));
        self.progress.refused = refusal.count();
        self.phase = Phase::Refused;
        self.refusal = Some(refusal);
        Step::Hold
    }
}

fn number<T: std::str::FromStr>(header: &[u8]) -> Option<T> {
    str::from_utf8(header).ok()?.trim().parse().ok()
}
