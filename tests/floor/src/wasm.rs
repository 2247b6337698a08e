//! The wasm module.

use std::rc::Rc;

use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::{Action, ContextType};

use crate::settings::{DESTINATION, Settings};

/// podpick fetches a body in pieces of this size.
const WINDOW: usize = 64 << 10;

proxy_wasm::main! {{
    proxy_wasm::set_root_context(|_| Box::new(Filter(Rc::new(Settings::parse(b"")))));
}}

struct Filter(Rc<Settings>);

impl Context for Filter {}

impl RootContext for Filter {
    fn on_configure(&mut self, _: usize) -> bool {
        self.0 = Rc::new(Settings::parse(&self.get_plugin_configuration().unwrap_or_default()));
        true
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }

    fn create_http_context(&self, _: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(Self(self.0.clone())))
    }
}

impl HttpContext for Filter {
    fn on_http_request_headers(&mut self, _: usize, end: bool) -> Action {
        if self.0.reads_properties {
            self.get_property(vec!["xds", "cluster_name"]);
            self.get_property(vec!["metadata", "filter_metadata", "envoy.lb.subset_hint"]);
            self.get_http_request_headers_bytes();
        }
        if end || self.0.is_idle { Action::Continue } else { Action::Pause }
    }

    fn on_http_request_body(&mut self, size: usize, end: bool) -> Action {
        if self.0.is_idle {
            return Action::Continue;
        }
        if !end {
            return Action::Pause;
        }
        if self.0.fetches_bodies {
            for start in (0..size).step_by(WINDOW) {
                self.get_http_request_body(start, WINDOW);
            }
        }
        self.set_http_request_header(DESTINATION, Some(self.0.next_list()));
        Action::Continue
    }

    fn on_http_response_headers(&mut self, _: usize, _: bool) -> Action {
        if self.0.reads_properties {
            self.get_http_response_header_bytes(":status");
            self.get_property(vec!["upstream", "address"]);
        }
        Action::Continue
    }

    fn on_http_response_body(&mut self, size: usize, _: bool) -> Action {
        if self.0.fetches_bodies && size > 0 {
            self.get_http_response_body(0, size);
        }
        Action::Continue
    }
}
