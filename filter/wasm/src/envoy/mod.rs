//! The proxy-wasm SDK's callbacks, passed on to a [`Vm`].

mod gate;
mod gates;
mod host;
mod stream;

use std::cell::RefCell;
use std::rc::Rc;

use podpick_core::Micros;
use podpick_core::exchange::Exchange;
use podpick_core::host::WorkerContext;
use podpick_wire::config::PluginConfig;
use podpick_wire::names::GATE_CONFIG;
use podpick_wire::stream::MAX_MESSAGE_BYTES;
use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::{Action, ContextType, LogLevel};
use xxhash_rust::xxh3::xxh3_64;

use self::gate::Gate;
use self::gates::Presence;
use self::host::Envoy;
use self::stream::HttpStream;
use crate::host::{ContextId, Flow};
use crate::vm::Vm;

proxy_wasm::main! {{
    proxy_wasm::set_log_level(LogLevel::Info);
    proxy_wasm::set_root_context(|id| Box::new(Root { id, vm: SharedVm(None), gate: None, module_hash: String::new() }));
}}

/// One wasm instance has a root context for each live config, so a VM cannot be a global.
#[derive(Clone)]
struct SharedVm(Option<Rc<RefCell<Vm<Envoy>>>>);

impl SharedVm {
    /// Envoy puts off anything that would call back into the module, so the borrow cannot fail.
    fn with<T>(&self, act: impl FnOnce(&mut Vm<Envoy>) -> T) -> Option<T> {
        Some(act(&mut *self.0.as_ref()?.try_borrow_mut().ok()?))
    }
}

/// It is the filter's, with a VM, or the gate's.
struct Root {
    id: ContextId,
    vm: SharedVm,
    gate: Option<Presence>,
    /// A module cannot read its own code, so its hash comes as the VM's configuration.
    module_hash: String,
}

impl RootContext for Root {
    fn on_vm_start(&mut self, _: usize) -> bool {
        self.module_hash =
            String::from_utf8_lossy(&self.get_vm_configuration().unwrap_or_default()).into_owned();
        true
    }

    fn on_configure(&mut self, _: usize) -> bool {
        let text = self.get_plugin_configuration().unwrap_or_default();
        if text == GATE_CONFIG.as_bytes() {
            self.gate = Some(Presence::new());
            return true;
        }
        match PluginConfig::parse(&text) {
            Ok(config) => {
                let build = format!("{} {}", env!("CARGO_PKG_VERSION"), self.module_hash);
                let generation = xxh3_64(format!("{build} {}", config.to_json()).as_bytes());
                let host = Envoy::new(self.id, config.controller.cluster.clone(), self.module_hash.clone());
                self.vm.with(Vm::handle_shutdown);
                let vm = Rc::new(RefCell::new(Vm::new(host, config, generation)));
                gate::register(&vm);
                self.vm = SharedVm(Some(vm));
                true
            }
            Err(cause) => {
                log::error!("podpick: invalid plugin_config: {}", cause.escape_debug());
                false
            }
        }
    }

    fn on_tick(&mut self) {
        self.vm.with(Vm::handle_tick);
    }

    fn on_queue_ready(&mut self, queue: u32) {
        self.vm.with(|vm| vm.handle_mail(queue));
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }

    fn create_http_context(&self, context: ContextId) -> Option<Box<dyn HttpContext>> {
        if self.gate.is_some() {
            return Some(Box::new(Gate::new(context, self.id)));
        }
        Some(Box::new(Http { vm: self.vm.clone(), context, wants_response_body: false }))
    }
}

impl Context for Root {
    fn on_grpc_stream_message(&mut self, token: u32, size: usize) {
        let message =
            (size <= MAX_MESSAGE_BYTES).then(|| self.get_grpc_stream_message(0, size).unwrap_or_default());
        self.vm.with(|vm| vm.handle_stream_message(token, message.as_deref()));
    }

    fn on_grpc_stream_close(&mut self, token: u32, code: u32) {
        // The SDK panics on a status message that is not UTF-8, so only the code is read.
        self.vm.with(|vm| vm.handle_stream_close(token, code));
    }

    fn on_done(&mut self) -> bool {
        self.vm.with(Vm::handle_shutdown);
        self.vm = SharedVm(None);
        self.gate = None;
        true
    }
}

struct Http {
    /// Empty once the request is known to be none of our business.
    vm: SharedVm,
    context: ContextId,
    wants_response_body: bool,
}

fn action(flow: Option<Flow>) -> Action {
    if flow == Some(Flow::Pause) { Action::Pause } else { Action::Continue }
}

/// The worker forgets an exchange as soon as that is idle.
fn annotate_if_over(exchange: &mut Exchange) {
    if exchange.is_idle() {
        exchange.annotate_usage(&mut HttpStream::default());
    }
}

impl Http {
    /// Runs `act` with a clock, if the request is still followed.
    fn with_exchange<T>(
        &self,
        act: impl FnOnce(&mut Exchange, &mut WorkerContext, &mut dyn FnMut() -> Micros) -> T,
    ) -> Option<T> {
        self.vm.with(|vm| vm.with_exchange(self.context, act))?
    }
}

impl HttpContext for Http {
    fn on_http_request_headers(&mut self, _: usize, end: bool) -> Action {
        let flow =
            self.vm.with(|vm| vm.handle_request_headers(self.context, &mut HttpStream::default(), end));
        if self.vm.with(|vm| vm.follows(self.context)) == Some(false) {
            self.vm = SharedVm(None);
        }
        action(flow)
    }

    fn on_http_request_body(&mut self, size: usize, end: bool) -> Action {
        action(self.vm.with(|vm| {
            vm.handle_request(self.context, &mut HttpStream::with_body(size), |exchange, worker, stream| {
                exchange.handle_request_body(worker, stream, size, end)
            })
        }))
    }

    fn on_http_request_trailers(&mut self, _: usize) -> Action {
        action(self.vm.with(|vm| {
            vm.handle_request(
                self.context,
                &mut HttpStream::with_body(usize::MAX),
                |exchange, worker, stream| exchange.handle_request_trailers(worker, stream),
            )
        }))
    }

    fn on_http_response_headers(&mut self, _: usize, end: bool) -> Action {
        let wants_body = self.with_exchange(|exchange, worker, _| {
            exchange.handle_response_headers(worker, &mut HttpStream::default(), end);
            annotate_if_over(exchange);
            exchange.wants_response_body()
        });
        self.wants_response_body = wants_body == Some(true);
        Action::Continue
    }

    fn on_http_response_body(&mut self, size: usize, end: bool) -> Action {
        let chunk =
            if self.wants_response_body && size > 0 { self.get_http_response_body(0, size) } else { None };
        if chunk.is_some() || end {
            let chunk = chunk.unwrap_or_default();
            let recently = self.vm.with(|vm| vm.recent_time()).unwrap_or(0);
            let changed = self.with_exchange(|exchange, _, now| {
                let changed = exchange.handle_response_body(&chunk, end, now);
                exchange.handle_flow(recently);
                annotate_if_over(exchange);
                changed
            });
            if let Some(changed) = changed.flatten() {
                self.set_http_response_body(0, size, &changed);
            }
        }
        Action::Continue
    }

    fn on_http_response_trailers(&mut self, _: usize) -> Action {
        self.with_exchange(|exchange, _, now| {
            exchange.handle_response_trailers(&HttpStream::default(), now);
            annotate_if_over(exchange);
        });
        Action::Continue
    }

    /// For a response that has broken off. Envoy calls `on_done` only after it has written its access log.
    fn on_log(&mut self) {
        self.with_exchange(|exchange, _, _| exchange.annotate_usage(&mut HttpStream::default()));
    }
}

impl Context for Http {
    fn on_done(&mut self) -> bool {
        self.with_exchange(|exchange, worker, _| exchange.handle_end(worker.budget, &HttpStream::default()));
        true
    }
}
