//! The request half of an exchange: whether to hold the body, and what to do as it arrives.

use podpick_wire::config::{ControlHeader, FailureMode, PluginConfig};
use podpick_wire::names::{POOL_HEADER, UNBUFFERED_HEADER};
use serde_json::{Value, json};

use super::head::Head;
use super::pick::Content;
use super::{BodyUse, Exchange, Phase, Step};
use crate::budget::{IfDenied, SMALL_BYTES};
use crate::directory::{Directory, Route};
use crate::host::{Stream, WorkerContext};
use crate::refusal::{Refusal, Reply};
use crate::request::parser::{self, Api};
use crate::request::paths;
use crate::{MILLISECOND, Micros};

/// No real chain of proxies is longer.
const MAX_HOPS: usize = 16;
/// A refusal repeats this much of a request's method and path.
const LONGEST_QUOTE: usize = 200;

impl Exchange {
    pub fn handle_request_headers(
        &mut self,
        worker: &mut WorkerContext,
        stream: &mut dyn Stream,
        end: bool,
    ) -> Step {
        let cluster = stream.cluster();
        let Some(route) = cluster.as_deref().and_then(|cluster| Route::of(worker.config, cluster)) else {
            return Step::Continue;
        };
        self.notes = (worker.config.annotations || worker.config.access_log).then(Default::default);
        self.head = Head::take(worker.config, stream);
        if let Some(refusal) = self.refusal_by_head(worker.config) {
            return self.refuse(stream, refusal);
        }
        // If the route was matched by the client's pool header, Envoy would take another route without it. The
        // request must go to the pool whose rules it gets.
        if let Route::Pool(name) = route
            && self.head.named_a_pool
        {
            stream.set_request_header(POOL_HEADER, Some(name));
        }
        self.upload.client = self.head.client;
        self.any_pool = route == Route::AnyPool;
        match worker.directory.ok_or(Refusal::NoState).and_then(|directory| directory.resolve(route)) {
            Ok(pool) => self.pick.pool = pool.unwrap_or_default().to_owned(),
            Err(_) if worker.config.failure_mode == FailureMode::FailOpen => return Step::Continue,
            Err(refusal) => return self.refuse(stream, refusal),
        }
        let Some(directory) = worker.directory else { return Step::Continue };
        if end {
            let Some(models) = self.model_list(directory) else {
                return self.ask(worker, stream, Content::None);
            };
            stream.reply(Reply::json(200, &models));
            self.phase = Phase::Refused;
            return Step::Hold;
        }
        self.upload.is_open = !self.head.is_upgrade;
        self.api = self.choose_api(worker.config, directory);
        self.body_use = self.body_use(worker.config, directory);
        // Where Envoy leaves `100 Continue` to the pod, the client sends no body while we hold its headers.
        let would_stall = self.head.expects_continue && self.body_use == BodyUse::Pod;
        if self.body_use == BodyUse::Nothing || worker.config.headers_only || would_stall {
            return self.send_unread(worker, stream);
        }
        if self.head.length.is_some_and(|length| length > worker.config.max_body_bytes) {
            return self.handle_oversize(worker, stream);
        }
        self.phase = Phase::Reading;
        Step::Hold
    }

    /// While [`Self::holds_body`], `size` counts all the bytes so far. After that it counts the newest.
    pub fn handle_request_body(
        &mut self,
        worker: &mut WorkerContext,
        stream: &mut dyn Stream,
        size: usize,
        end: bool,
    ) -> Step {
        self.upload.received =
            if self.holds_body() { size } else { self.upload.received.saturating_add(size) };
        let was_open = self.upload.is_open;
        self.upload.is_open &= !end;
        let step = match self.phase {
            Phase::Reading => self.continue_reading(worker, stream, end),
            Phase::Sent if was_open && !end => {
                let kept = self.upload.received.min(SMALL_BYTES);
                if self.upload.cover(worker, stream, kept, IfDenied::IsRefused) {
                    Step::Continue
                } else {
                    self.refuse(stream, Refusal::OverBudget)
                }
            }
            Phase::Asking | Phase::Queued if !end => Step::Ask,
            Phase::Asking | Phase::Queued | Phase::Refused => Step::Hold,
            _ => Step::Continue,
        };
        // A small body that has come whole is on its way out, or counts against the queue's own limit.
        if matches!(self.phase, Phase::Refused) || (end && !self.is_large) {
            self.upload.release(worker.budget);
        } else if end {
            self.upload.mark_whole(worker.budget);
        }
        // Envoy loses bytes if a request is resumed from elsewhere in mid-body.
        if step == Step::Ask && !end {
            self.pick.may_wait = false;
            return Step::DecideNow;
        }
        step
    }

    /// With trailers, no body callback says that the body has ended.
    pub fn handle_request_trailers(&mut self, worker: &mut WorkerContext, stream: &mut dyn Stream) -> Step {
        let size = if self.holds_body() { self.upload.received } else { 0 };
        self.handle_request_body(worker, stream, size, true)
    }

    /// Whether the body is still to come.
    pub fn awaits_body(&self) -> bool {
        match self.phase {
            Phase::Reading => true,
            // A gRPC stream may be silent for as long as it likes.
            Phase::Sent => self.upload.is_open && !self.head.is_grpc,
            _ => false,
        }
    }

    /// Whether [`Self::check_upload`] has anything to look at.
    pub fn needs_checks(&self) -> bool {
        self.awaits_body() || self.upload.is_charged()
    }

    /// Refuses the request if its body has stopped coming, or has lost its room. Call a few times a second.
    pub fn check_upload(&mut self, now: Micros, worker: &mut WorkerContext, stream: &mut dyn Stream) {
        let timeout_ms = worker.config.upload_timeout_ms;
        let refusal = if self.upload.is_evicted(worker.budget) {
            Refusal::OverBudget
        } else if self.awaits_body() && self.upload.stalled_for(now) >= timeout_ms * MILLISECOND {
            Refusal::UploadStalled { timeout_ms }
        } else {
            return;
        };
        self.refuse(stream, refusal);
        self.upload.release(worker.budget);
    }

    /// These hold even on a gateway that has no state and fails open.
    fn refusal_by_head(&self, config: &PluginConfig) -> Option<Refusal> {
        let Head { method, url, hops, .. } = &self.head;
        if !paths::is_allowed(method, url, &config.allow_paths) {
            let path = if url.path().is_empty() { "/" } else { url.path() };
            let quote = format!("{method} {path}").chars().take(LONGEST_QUOTE).collect();
            let can_be_opened = paths::has_one_reading(path);
            return Some(if can_be_opened {
                Refusal::PathNotAllowed(quote)
            } else {
                Refusal::AmbiguousPath(quote)
            });
        }
        (*hops > MAX_HOPS).then_some(Refusal::Loop)
    }

    fn continue_reading(&mut self, worker: &mut WorkerContext, stream: &mut dyn Stream, end: bool) -> Step {
        let size = self.upload.received;
        if size > worker.config.max_body_bytes {
            return self.handle_oversize(worker, stream);
        }
        let may_go_unread = self.body_use == BodyUse::Pod && size > SMALL_BYTES;
        let if_denied = if may_go_unread { IfDenied::GoesUnread } else { IfDenied::IsRefused };
        if end {
            self.is_large = size > SMALL_BYTES;
            let content = if size == 0 { Content::None } else { Content::Whole };
            self.ask(worker, stream, content)
        } else if self.upload.cover(worker, stream, size, if_denied) {
            Step::Hold
        } else if may_go_unread {
            self.send_unread(worker, stream)
        } else {
            self.refuse(stream, Refusal::OverBudget)
        }
    }

    fn handle_oversize(&mut self, worker: &mut WorkerContext, stream: &mut dyn Stream) -> Step {
        if self.api.is_none() && self.body_use == BodyUse::Pod {
            self.send_unread(worker, stream)
        } else {
            self.refuse(stream, Refusal::BodyTooLarge { cap: worker.config.max_body_bytes })
        }
    }

    fn send_unread(&mut self, worker: &mut WorkerContext, stream: &mut dyn Stream) -> Step {
        stream.set_request_header(UNBUFFERED_HEADER, Some("1"));
        self.upload.shrink_to_small(worker.budget);
        self.pick.is_uploading = true;
        self.ask(worker, stream, Content::Unread)
    }

    fn body_use(&self, config: &PluginConfig, directory: &Directory) -> BodyUse {
        let is_readable = self.api.is_some() || parser::may_name_model(&self.head.content_type);
        if self.head.is_upgrade || !is_readable {
            return BodyUse::Nothing;
        }
        let Some((id, pool)) = directory.pool(&self.pick.pool) else { return BodyUse::Model };
        if !pool.rewrites.is_empty() || self.head.control(ControlHeader::Rewrite).is_some() {
            BodyUse::Model
        } else if self.api.is_some() && config.has_flow_control(id, directory.owners_settings(id)) {
            BodyUse::Admission
        } else if self.api.is_some() || pool.catalogs.len() > 1 {
            BodyUse::Pod
        } else {
            BodyUse::Nothing
        }
    }

    /// The answer to `GET /v1/models`, where no one pod knows all the models.
    fn model_list(&self, directory: &Directory) -> Option<Value> {
        if !self.head.is_get() || !self.head.url.is_model_list() {
            return None;
        }
        let models = match directory.pool(&self.pick.pool) {
            None => directory.models(),
            Some((id, pool)) if pool.catalogs.len() > 1 => {
                let names = pool.catalogs.iter().flat_map(|own| own.models.iter().chain(&own.adapters));
                names.map(|name| (name.as_str(), id)).collect()
            }
            Some(_) => return None,
        };
        let entry = |(model, pool)| json!({"id": model, "object": "model", "created": 0, "owned_by": pool});
        Some(json!({"object": "list", "data": models.into_iter().map(entry).collect::<Vec<_>>()}))
    }

    fn choose_api(&self, config: &PluginConfig, directory: &Directory) -> Option<&'static dyn Api> {
        let url = &self.head.url;
        if !self.head.is_post() {
            None
        } else if self.pick.pool.is_empty() {
            directory.pools().find_map(|(id, _)| parser::select(config.parsers_of(id), url))
        } else {
            parser::select(config.parsers_of(&self.pick.pool), url)
        }
    }
}
