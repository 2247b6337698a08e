//! A request's body as it comes: whether it is held and read, passed on unread, or refused.

use podpick_wire::config::DEFAULT_MAX_BODY_BYTES;
use podpick_wire::names::UNBUFFERED_HEADER;

use super::intake::Content;
use super::route::BodyUse;
use super::{Exchange, Phase, Step};
use crate::budget::{IfDenied, SMALL_BYTES};
use crate::host::{Stream, WorkerContext};
use crate::refusal::Refusal;
use crate::{MILLISECOND, Micros};

impl Exchange {
    /// While [`Self::holds_body`], `size` counts all the bytes so far. After that it counts the newest.
    pub fn handle_request_body(
        &mut self,
        worker: &mut WorkerContext,
        stream: &mut dyn Stream,
        size: usize,
        end: bool,
    ) -> Step {
        self.intake.upload.received =
            if self.holds_body() { size } else { self.intake.upload.received.saturating_add(size) };
        let was_open = self.intake.upload.is_open;
        self.intake.upload.is_open &= !end;
        let step = match self.phase {
            Phase::Reading => self.continue_reading(worker, stream, end),
            Phase::Sent if was_open && !end => {
                let kept = self.intake.upload.received.min(SMALL_BYTES);
                if self.intake.upload.cover(worker, stream, kept, IfDenied::IsRefused) {
                    Step::Continue
                } else {
                    self.refuse(stream, Refusal::OverBudget)
                }
            }
            Phase::Asking | Phase::Queued { .. } if !end => Step::Ask,
            Phase::Asking | Phase::Queued { .. } | Phase::Refused => Step::Hold,
            _ => Step::Continue,
        };
        // A small body that has come whole is on its way out, or counts against the queue's own limit.
        if matches!(self.phase, Phase::Refused) || (end && !self.intake.upload.is_large) {
            self.intake.upload.release(worker.budget);
        } else if end {
            self.intake.upload.mark_whole(worker.budget);
        }
        // Envoy loses bytes if a request is resumed from elsewhere in mid-body.
        if step == Step::Ask && !end {
            self.intake.pick.may_wait = false;
            return Step::DecideNow;
        }
        step
    }

    /// With trailers, no body callback says that the body has ended.
    pub fn handle_request_trailers(&mut self, worker: &mut WorkerContext, stream: &mut dyn Stream) -> Step {
        let size = if self.holds_body() { self.intake.upload.received } else { 0 };
        self.handle_request_body(worker, stream, size, true)
    }

    /// Whether the body is still to come.
    pub fn awaits_body(&self) -> bool {
        match self.phase {
            Phase::Reading => true,
            // A gRPC stream may be silent for as long as it likes.
            Phase::Sent => self.intake.upload.is_open && !self.intake.head.is_grpc,
            _ => false,
        }
    }

    /// Whether [`Self::check_upload`] has anything to look at.
    pub fn needs_checks(&self) -> bool {
        self.awaits_body() || self.intake.upload.is_charged()
    }

    /// Refuses the request if its body has stopped coming, or has lost its room. Call a few times a second.
    pub fn check_upload(&mut self, now: Micros, worker: &mut WorkerContext, stream: &mut dyn Stream) {
        let timeout_ms = worker.config.upload_timeout_ms;
        let refusal = if self.intake.upload.is_evicted(worker.budget) {
            Refusal::OverBudget
        } else if self.awaits_body() && self.intake.upload.stalled_for(now) >= timeout_ms * MILLISECOND {
            Refusal::UploadStalled { timeout_ms }
        } else {
            return;
        };
        self.refuse(stream, refusal);
        self.intake.upload.release(worker.budget);
    }

    fn continue_reading(&mut self, worker: &mut WorkerContext, stream: &mut dyn Stream, end: bool) -> Step {
        let size = self.intake.upload.received;
        if size > worker.config.max_body_bytes {
            return self.handle_oversize(worker, stream);
        }
        let may_go_unread = self.intake.body_use == BodyUse::Pod && size > SMALL_BYTES;
        let if_denied = if may_go_unread { IfDenied::GoesUnread } else { IfDenied::IsRefused };
        if end {
            self.intake.upload.is_large = size > SMALL_BYTES;
            let content = if size == 0 { Content::None } else { Content::Whole };
            self.ask(worker, stream, content)
        } else if self.intake.upload.cover(worker, stream, size, if_denied) {
            Step::Hold
        } else if may_go_unread {
            self.send_unread(worker, stream)
        } else {
            self.refuse(stream, Refusal::OverBudget)
        }
    }

    pub(super) fn handle_oversize(&mut self, worker: &mut WorkerContext, stream: &mut dyn Stream) -> Step {
        // A cap that the operator has set is meant as a limit. The default only bounds what we hold.
        let is_only_a_bound = worker.config.max_body_bytes == DEFAULT_MAX_BODY_BYTES;
        let catalogs = worker.directory.and_then(|directory| directory.catalogs(&self.intake.pick.pool));
        let any_pod_would_do = catalogs.is_some_and(|catalogs| !catalogs.differ());
        let may_pass = self.intake.api.is_none() || (is_only_a_bound && any_pod_would_do);
        if may_pass && self.intake.body_use == BodyUse::Pod {
            self.send_unread(worker, stream)
        } else {
            self.refuse(stream, Refusal::BodyTooLarge { cap: worker.config.max_body_bytes })
        }
    }

    pub(super) fn send_unread(&mut self, worker: &mut WorkerContext, stream: &mut dyn Stream) -> Step {
        stream.set_request_header(UNBUFFERED_HEADER, Some("1"));
        self.intake.upload.shrink_to_small(worker.budget);
        self.intake.pick.is_uploading = true;
        self.ask(worker, stream, Content::Unread)
    }
}
