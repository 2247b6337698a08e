//! The module as an upstream filter. It runs on its request's thread, and never while one of that request's hooks does.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use podpick_core::exchange::{AttemptId, BodyStep, GateStep};

use crate::envoy::HttpStream;
use crate::envoy::abi::FilterHandle;
use crate::request::{Request, listing};

/// One attempt.
pub struct Gate {
    /// Envoy's filter, which lasts as long as this does.
    handle: FilterHandle<'static>,
    /// Empty for a request that the filter does not follow.
    request: Weak<RefCell<Request>>,
    id: AttemptId,
    request_body: BodyStep,
    holds_response: bool,
}

impl Gate {
    pub fn new(handle: FilterHandle<'static>) -> Self {
        Self { handle, request: Weak::new(), id: 0, request_body: BodyStep::Send, holds_response: false }
    }

    /// Returns whether the attempt may go on.
    pub fn handle_request_headers(&mut self, stream: &mut HttpStream) -> bool {
        self.request = listing::find(stream).unwrap_or_default();
        let Some((id, step)) = self.with_request(|request| request.handle_attempt(self.handle, stream))
        else {
            return true;
        };
        self.id = id;
        self.request_body = step.unwrap_or(BodyStep::Drop);
        step.is_some()
    }

    /// Returns whether the body, or its trailers, may go on.
    pub fn handle_request_body(&mut self, stream: &mut HttpStream) -> bool {
        if self.request_body == BodyStep::Drop {
            stream.drop_received_request_body();
        }
        self.request_body == BodyStep::Send
    }

    /// Returns whether to hold them.
    pub fn handle_response_headers(&mut self, stream: &mut HttpStream, end: bool) -> bool {
        let step =
            self.with_request(|request| request.exchange().handle_attempt_headers(self.id, stream, end));
        self.holds_response = step == Some(GateStep::Hold);
        self.holds_response
    }

    /// Returns whether to go on holding the headers, and to drop the chunk.
    pub fn handle_response_body(&mut self, stream: &mut HttpStream, end: bool) -> bool {
        if !self.holds_response {
            return false;
        }
        let chunk = stream.response_chunk();
        let step =
            self.with_request(|request| request.exchange().handle_attempt_body(self.id, stream, &chunk, end));
        self.holds_response = step == Some(GateStep::Hold);
        match step {
            Some(GateStep::Pass(held)) if !held.is_empty() => {
                stream.set_response_chunk(&[held, chunk].concat())
            }
            Some(GateStep::Hold | GateStep::Abandon) => stream.set_response_chunk(&[]),
            Some(GateStep::Pass(_)) | None => {}
        }
        self.holds_response
    }

    /// Returns whether to hold them.
    pub fn handle_response_trailers(&mut self, stream: &mut HttpStream) -> bool {
        self.holds_response
            && self.with_request(|request| request.exchange().handle_attempt_trailers(self.id, stream))
                == Some(true)
    }

    fn with_request<T>(&self, act: impl FnOnce(&mut Request) -> T) -> Option<T> {
        let request: Rc<_> = self.request.upgrade()?;
        let mut request = request.try_borrow_mut().ok()?;
        Some(act(&mut request))
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.with_request(|request| request.handle_attempt_end(self.id));
    }
}
