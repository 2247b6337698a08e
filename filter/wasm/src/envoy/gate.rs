//! The module as an upstream filter. It shares its worker's instance with the filter, and so finds the filter's requests.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use podpick_core::Micros;
use podpick_core::exchange::{BodyStep, Exchange, GateStep};
use podpick_core::host::{Stream, WorkerContext};
use proxy_wasm::hostcalls;
use proxy_wasm::traits::{Context, HttpContext};
use proxy_wasm::types::Action;

use super::SharedVm;
use super::host::Envoy;
use super::stream::{HttpStream, text_property};
use crate::host::{ContextId, REQUEST_PROPERTY};
use crate::vm::Vm;

thread_local! {
    /// The filters of this instance, one for each live config.
    static VMS: RefCell<Vec<Weak<RefCell<Vm<Envoy>>>>> = const { RefCell::new(Vec::new()) };
}

pub fn register(vm: &Rc<RefCell<Vm<Envoy>>>) {
    VMS.with_borrow_mut(|vms| {
        vms.retain(|known| known.strong_count() > 0);
        vms.push(Rc::downgrade(vm));
    });
}

/// One attempt.
pub struct Gate {
    context: ContextId,
    root: ContextId,
    /// Empty for a request that the filter does not follow. During an update of the module, another instance may.
    vm: SharedVm,
    /// The filter's context.
    request: ContextId,
    request_body: BodyStep,
    holds_response: bool,
}

impl Gate {
    pub fn new(context: ContextId, root: ContextId) -> Self {
        Self {
            context,
            root,
            vm: SharedVm(None),
            request: 0,
            request_body: BodyStep::Send,
            holds_response: false,
        }
    }

    fn find_request(&mut self) -> Option<()> {
        let name = text_property(&[REQUEST_PROPERTY])?;
        let (born_at, request) = name.split_once('.')?;
        let (born_at, request): (Micros, ContextId) = (born_at.parse().ok()?, request.parse().ok()?);
        let has_it = |vm: &Rc<RefCell<Vm<Envoy>>>| {
            vm.try_borrow().is_ok_and(|vm| vm.born_at() == born_at && vm.follows(request))
        };
        self.vm = SharedVm(VMS.with_borrow(|vms| vms.iter().filter_map(Weak::upgrade).find(has_it)));
        self.request = request;
        Some(())
    }

    fn with_exchange<T>(
        &self,
        act: impl FnOnce(&mut Exchange, &mut WorkerContext, &mut HttpStream) -> T,
    ) -> Option<T> {
        let act = |exchange: &mut Exchange, worker: &mut WorkerContext, _: &mut dyn FnMut() -> _| {
            act(exchange, worker, &mut HttpStream::default())
        };
        self.vm.with(|vm| vm.with_exchange_quietly(self.request, act))?
    }

    /// Envoy 1.36 sends what it has buffered of an abandoned response to the client, or crashes. The SDK cannot say
    /// "stop, and buffer nothing", but Envoy takes any callback that has sent a local reply to mean that. A reply from
    /// the root context goes nowhere.
    fn stop_without_buffering(&self, size: usize) -> Action {
        self.set_http_response_body(0, size, &[]);
        if hostcalls::set_effective_context(self.root).is_ok() {
            let _ = hostcalls::send_http_response(200, Vec::new(), None);
        }
        Action::Pause
    }
}

impl HttpContext for Gate {
    fn on_http_request_headers(&mut self, _: usize, _: bool) -> Action {
        self.find_request();
        match self.with_exchange(|exchange, worker, stream| {
            exchange.handle_attempt(self.context.into(), worker, stream)
        }) {
            Some(None) => {
                self.request_body = BodyStep::Drop;
                return Action::Pause;
            }
            Some(Some(step)) => self.request_body = step,
            None => {}
        }
        // A pod closes an idle connection, but not one that has begun a request. Yet if headers have to wait for their
        // connection, Envoy sends the buffered body with them.
        let may_begin = self.request_body == BodyStep::Send || HttpStream::default().has_connected();
        if may_begin { Action::Continue } else { Action::Pause }
    }

    fn on_http_request_body(&mut self, size: usize, _: bool) -> Action {
        if self.request_body == BodyStep::Drop {
            self.set_http_request_body(0, size, &[]);
        }
        self.on_http_request_trailers(0)
    }

    fn on_http_request_trailers(&mut self, _: usize) -> Action {
        if self.request_body == BodyStep::Send { Action::Continue } else { Action::Pause }
    }

    fn on_http_response_headers(&mut self, _: usize, end: bool) -> Action {
        let step = self.with_exchange(|exchange, _, _| {
            exchange.handle_attempt_headers(
                self.context.into(),
                &mut HttpStream::with_response_headers(),
                end,
            )
        });
        self.holds_response = step == Some(GateStep::Hold);
        if self.holds_response { Action::Pause } else { Action::Continue }
    }

    fn on_http_response_body(&mut self, size: usize, end: bool) -> Action {
        if !self.holds_response {
            return Action::Continue;
        }
        let chunk =
            if size > 0 { self.get_http_response_body(0, size).unwrap_or_default() } else { Vec::new() };
        let step = self.with_exchange(|exchange, _, stream| {
            exchange.handle_attempt_body(self.context.into(), stream, &chunk, end)
        });
        self.holds_response = step == Some(GateStep::Hold);
        match step {
            Some(GateStep::Hold) => self.stop_without_buffering(size),
            // Envoy resumes as soon as this callback is over, before it would buffer the chunk.
            Some(GateStep::Abandon) => {
                self.resume_http_response();
                Action::Pause
            }
            Some(GateStep::Pass(held)) if !held.is_empty() => {
                self.set_http_response_body(0, 0, &held);
                Action::Continue
            }
            Some(GateStep::Pass(_)) | None => Action::Continue,
        }
    }

    fn on_http_response_trailers(&mut self, _: usize) -> Action {
        let has_answered = self.holds_response
            && self.with_exchange(|exchange, _, stream| {
                exchange.handle_attempt_trailers(self.context.into(), stream)
            }) == Some(true);
        if has_answered { Action::Pause } else { Action::Continue }
    }
}

impl Context for Gate {
    fn on_done(&mut self) -> bool {
        self.with_exchange(|exchange, _, stream| exchange.handle_attempt_end(self.context.into(), stream));
        true
    }
}
