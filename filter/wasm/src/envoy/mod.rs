//! The proxy-wasm SDK's callbacks, passed on to a [`Vm`].

mod host;
mod stream;

use std::cell::RefCell;
use std::rc::Rc;

use podpick_wire::config::PluginConfig;
use podpick_wire::stream::MAX_MESSAGE_BYTES;
use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::{Action, ContextType, LogLevel};
use xxhash_rust::xxh3::xxh3_64;

use self::host::Envoy;
use self::stream::Current;
use crate::host::ContextId;
use crate::vm::Vm;

proxy_wasm::main! {{
    proxy_wasm::set_log_level(LogLevel::Info);
    proxy_wasm::set_root_context(|_| Box::new(Root { vm: SharedVm(None) }));
}}

/// One wasm instance has a root context for each live config, so nothing here can be a global.
#[derive(Clone)]
struct SharedVm(Option<Rc<RefCell<Vm<Envoy>>>>);

impl SharedVm {
    /// Envoy puts off anything that would call back into the module, so the borrow cannot fail.
    fn with<T>(&self, act: impl FnOnce(&mut Vm<Envoy>) -> T) -> Option<T> {
        Some(act(&mut *self.0.as_ref()?.try_borrow_mut().ok()?))
    }
}

struct Root {
    vm: SharedVm,
}

impl RootContext for Root {
    fn on_configure(&mut self, _: usize) -> bool {
        match PluginConfig::parse(&self.get_plugin_configuration().unwrap_or_default()) {
            Ok(config) => {
                let generation =
                    xxh3_64(format!("{} {}", env!("CARGO_PKG_VERSION"), config.to_json()).as_bytes());
                let host = Envoy::new(&config.controller);
                self.vm.with(Vm::handle_shutdown);
                self.vm = SharedVm(Some(Rc::new(RefCell::new(Vm::new(host, config, generation)))));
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
        true
    }
}

struct Http {
    /// Empty once the request is known to be none of our business.
    vm: SharedVm,
    context: ContextId,
    wants_response_body: bool,
}

fn action(go_on: Option<bool>) -> Action {
    if go_on.unwrap_or(true) { Action::Continue } else { Action::Pause }
}

impl HttpContext for Http {
    fn on_http_request_headers(&mut self, _: usize, end: bool) -> Action {
        let outcome =
            self.vm.with(|vm| vm.handle_request_headers(self.context, &mut Current::default(), end));
        if let Some((_, false)) = outcome {
            self.vm = SharedVm(None);
        }
        action(outcome.map(|(go_on, _)| go_on))
    }

    fn on_http_request_body(&mut self, size: usize, end: bool) -> Action {
        action(self.vm.with(|vm| {
            vm.handle_request(self.context, &mut Current::with_body(size), |exchange, site, stream| {
                exchange.handle_request_body(site, stream, size, end)
            })
        }))
    }

    fn on_http_request_trailers(&mut self, _: usize) -> Action {
        action(self.vm.with(|vm| {
            vm.handle_request(self.context, &mut Current::with_body(usize::MAX), |exchange, site, stream| {
                exchange.handle_request_trailers(site, stream)
            })
        }))
    }

    fn on_http_response_headers(&mut self, _: usize, end: bool) -> Action {
        let wants_body = self.vm.with(|vm| {
            vm.with_exchange(self.context, |exchange, site, _| {
                exchange.handle_response_headers(site, &mut Current::default(), end);
                exchange.wants_response_body()
            })
        });
        self.wants_response_body = wants_body == Some(Some(true));
        Action::Continue
    }

    fn on_http_response_body(&mut self, size: usize, end: bool) -> Action {
        let chunk =
            (self.wants_response_body && size > 0).then(|| self.get_http_response_body(0, size)).flatten();
        if chunk.is_some() || end {
            let changed = self.vm.with(|vm| {
                vm.with_exchange(self.context, |exchange, _, now| {
                    exchange.handle_response_body(&chunk.unwrap_or_default(), end, now)
                })
            });
            if let Some(Some(Some(changed))) = changed {
                self.set_http_response_body(0, size, &changed);
            }
        }
        Action::Continue
    }

    fn on_http_response_trailers(&mut self, _: usize) -> Action {
        self.vm.with(|vm| {
            vm.with_exchange(self.context, |exchange, _, now| {
                exchange.handle_response_trailers(&Current::default(), now)
            })
        });
        Action::Continue
    }
}

impl Context for Http {
    fn on_done(&mut self) -> bool {
        self.vm.with(|vm| {
            vm.with_exchange(self.context, |exchange, site, _| {
                exchange.handle_end(site.budget, &Current::default())
            })
        });
        true
    }
}
