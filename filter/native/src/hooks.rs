//! The functions that Envoy calls. No panic gets past them.
//!
//! Envoy hands back the pointers that the `new` hooks returned, until the matching `destroy`. It calls a
//! request's hooks on one thread, and nests them only within the calls that are made once a hook has let go of it.

use std::cell::RefCell;
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use podpick_core::exchange::{Order, Step};
use podpick_core::host::Stream;
use podpick_core::refusal::{ErrorFormat, Refusal, Reply};
use podpick_wire::names::{GATE_CONFIG, RETRY_HEADER};

use crate::config::Config;
use crate::envoy::abi::{self, ConfigHandle, FilterHandle, Header, Text};
use crate::envoy::{HttpStream, Log};
use crate::gate::Gate;
use crate::gate_config::GateConfig;
use crate::inbox::Inbox;
use crate::request::Request;

/// For headers and trailers this stops iteration. For a body it buffers too.
const HOLD: u32 = 1;
const CONTINUE: u32 = 0;
/// For a body: stops iteration, and keeps nothing.
const HOLD_AND_DROP: u32 = 3;

/// What Envoy has for one place in its configuration.
enum Role {
    Filter(Box<Config>),
    Gate(GateConfig),
}

/// What Envoy has for one request in that place.
enum Filter {
    Request(Rc<RefCell<Request>>),
    Gate(Gate),
}

impl Role {
    fn config(&self) -> Option<&Config> {
        if let Self::Filter(config) = self { Some(config) } else { None }
    }

    fn receive(&self, id: u64, fill: impl FnOnce(&mut Inbox)) {
        if let Some(config) = self.config() {
            config.receive(id, fill);
        }
    }
}

fn guarded<T>(act: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(act)).ok()
}

fn status_of(goes_on: bool) -> u32 {
    if goes_on { CONTINUE } else { HOLD }
}

/// Runs a hook of the filter or of the gate, and then answers the request if that was asked for. After a panic, the
/// status is `after_panic`. A request that is held then is answered.
///
/// # Safety
/// `filter` is from the `new` hook. It may have been destroyed by the time this returns.
unsafe fn run(
    mut stream: HttpStream,
    filter: *mut Filter,
    after_panic: u32,
    as_request: impl FnOnce(&mut Request, &mut HttpStream) -> u32,
    as_gate: impl FnOnce(&mut Gate, &mut HttpStream) -> u32,
) -> u32 {
    // SAFETY: no other hook of the request runs during these, which the borrow does not outlast.
    let status = guarded(|| match unsafe { filter.as_mut() } {
        Some(Filter::Request(request)) => as_request(&mut request.borrow_mut(), &mut stream),
        Some(Filter::Gate(gate)) => as_gate(gate, &mut stream),
        None => CONTINUE,
    });
    let has_failed = status.is_none() && after_panic == HOLD;
    let reply = if has_failed { Some(Refusal::Panic.reply(ErrorFormat::OpenAi)) } else { stream.reply };
    let Some(reply) = reply else { return status.unwrap_or(after_panic) };
    // SAFETY: the filter is no longer borrowed.
    unsafe { send_reply(stream.handle, reply) };
    HOLD
}

/// # Safety
/// It calls the request's hooks, so nothing may borrow the request.
unsafe fn send_reply(handle: FilterHandle, Reply { status, mut headers, body, grpc_code }: Reply) {
    // Envoy makes a gRPC reply of it by itself, but would pick the code by the HTTP status.
    let code = grpc_code.map(|code| code.to_string());
    if code.is_some() {
        headers.push(("content-type", "application/grpc".to_owned()));
    }
    let all = headers
        .iter()
        .map(|(name, value)| (*name, value.as_str()))
        .chain(code.as_deref().map(|code| ("grpc-status", code)));
    let headers: Vec<Header> = all.map(|(name, value)| [name.into(), value.into()]).collect();
    // SAFETY: the pointer and the length are one vector's.
    unsafe {
        abi::http_send_response(
            handle,
            status.into(),
            headers.as_ptr(),
            headers.len(),
            (&body).into(),
            "podpick".into(),
        )
    };
}

/// # Safety
/// `gate` is that of an open attempt. It calls the request's hooks, so nothing may borrow the request.
unsafe fn carry_out(gate: FilterHandle, order: Order, format: ErrorFormat) {
    // SAFETY: as above, for each of these calls.
    unsafe {
        match order {
            Order::Release => abi::http_filter_continue_encoding(gate),
            Order::Abandon => {
                HttpStream::new(gate).set_response_header(RETRY_HEADER, Some("1"));
                abi::http_filter_continue_encoding(gate);
            }
            Order::Answer => {
                let headers = [[":status", "503"], [RETRY_HEADER, "1"]].map(|header| header.map(Text::from));
                // If the response ended here, Envoy would leave the pod's connection open.
                abi::http_send_response_headers(gate, headers.as_ptr(), headers.len(), false);
            }
            Order::SendBody => abi::http_filter_continue_decoding(gate),
            Order::Refuse(refusal) => send_reply(gate, refusal.reply(format)),
        }
    }
}

/// # Safety
/// Envoy passed both, to the hook that is running.
unsafe fn array<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: Envoy's array lasts for the hook. It may be null if it is empty.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

macro_rules! hooks {
    ($(fn $name:ident $(<$life:lifetime>)? ($($argument:tt: $kind:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(export_name = concat!("envoy_dynamic_module_on_", stringify!($name)))]
        unsafe extern "C" fn $name $(<$life>)? ($($argument: $kind),*) $(-> $result)? $body
    )*};
}

hooks! {
    fn program_init() -> *const c_char {
        if log::set_logger(&Log).is_ok() {
            log::set_max_level(log::LevelFilter::Info);
        }
        c"v0.2.0".as_ptr()
    }

    fn http_filter_config_new(handle: ConfigHandle, _: Text, text: Text) -> Option<Box<Role>> {
        if text.bytes() == GATE_CONFIG.as_bytes() {
            return Some(Box::new(Role::Gate(GateConfig::new())));
        }
        let config = guarded(|| Config::new(handle, text.bytes()))?;
        config.inspect_err(|cause| log::error!("podpick: {}", cause.escape_debug())).ok().map(|config| Box::new(Role::Filter(Box::new(config))))
    }

    fn http_filter_config_destroy(role: Option<Box<Role>>) {
        guarded(|| drop(role));
    }

    fn http_filter_config_scheduled(handle: ConfigHandle, role: &Role, _: u64) {
        guarded(|| role.config().map(|config| config.handle_wake(handle)));
    }

    fn http_filter_config_http_stream_headers(_: ConfigHandle, role: &Role, id: u64, headers: *const Header, count: usize, _: bool) {
        // SAFETY: they are this hook's.
        let headers = unsafe { array(headers, count) };
        guarded(|| role.receive(id, |inbox| inbox.read_status(headers.iter().map(|header| header.map(Text::bytes)))));
    }

    fn http_filter_config_http_stream_trailers(handle: ConfigHandle, role: &Role, id: u64, headers: *const Header, count: usize) {
        // SAFETY: the arguments are Envoy's own, and mean the same there.
        unsafe { http_filter_config_http_stream_headers(handle, role, id, headers, count, true) }
    }

    fn http_filter_config_http_stream_data(_: ConfigHandle, role: &Role, id: u64, pieces: *const Text, count: usize, _: bool) {
        // SAFETY: they are this hook's.
        let pieces = unsafe { array(pieces, count) };
        guarded(|| role.receive(id, |inbox| {
            for piece in pieces {
                inbox.push(piece.bytes());
            }
        }));
    }

    fn http_filter_config_http_stream_complete(_: ConfigHandle, role: &Role, id: u64) {
        guarded(|| role.receive(id, |inbox| inbox.close()));
    }

    fn http_filter_config_http_stream_reset(_: ConfigHandle, role: &Role, id: u64, _: u32) {
        guarded(|| role.receive(id, |inbox| inbox.close()));
    }

    fn http_filter_new(role: &Role, handle: FilterHandle) -> Option<Box<Filter>> {
        guarded(|| Box::new(match role {
            // SAFETY: the request is dropped in the `destroy` hook.
            Role::Filter(config) => Filter::Request(config.new_request(unsafe { handle.keep() })),
            // SAFETY: the gate is dropped in the `destroy` hook, and takes its request's copy of the handle back then.
            Role::Gate(_) => Filter::Gate(Gate::new(unsafe { handle.keep() })),
        }))
    }

    fn http_filter_request_headers(handle: FilterHandle, filter: *mut Filter, end: bool) -> u32 {
        // SAFETY: the filter is not used after this, here or in the hooks below.
        unsafe {
            run(HttpStream::new(handle), filter, HOLD,
                |request, stream| status_of(request.handle_headers(stream, end) == Step::Continue),
                |gate, stream| status_of(gate.handle_request_headers(stream)))
        }
    }

    fn http_filter_request_body(handle: FilterHandle, filter: *mut Filter, end: bool) -> u32 {
        // SAFETY: as above.
        unsafe {
            run(HttpStream::with_received_body(handle), filter, HOLD,
                |request, stream| status_of(request.handle_body(stream, end) == Step::Continue),
                |gate, stream| status_of(gate.handle_request_body(stream)))
        }
    }

    fn http_filter_request_trailers(handle: FilterHandle, filter: *mut Filter) -> u32 {
        // SAFETY: as above.
        unsafe {
            run(HttpStream::new(handle), filter, HOLD,
                |request, stream| status_of(request.handle_trailers(stream) == Step::Continue),
                |gate, stream| status_of(gate.handle_request_body(stream)))
        }
    }

    fn http_filter_scheduled(handle: FilterHandle, filter: *mut Filter, _: u64) {
        let mut due = None;
        let wake = |request: &mut Request, stream: &mut HttpStream| {
            let step = request.handle_wake(stream);
            due = request.poll_order().map(|order| (order, request.exchange().error_format()));
            status_of(step == Step::Continue)
        };
        // SAFETY: as above. A request that has just been answered or decided has no order.
        unsafe {
            if run(HttpStream::new(handle), filter, HOLD, wake, |_, _| HOLD) == CONTINUE {
                abi::http_filter_continue_decoding(handle);
            } else if let Some(((gate, order), format)) = due {
                carry_out(gate, order, format);
            }
        }
    }

    fn http_filter_response_headers(handle: FilterHandle, filter: *mut Filter, end: bool) -> u32 {
        // SAFETY: as above.
        unsafe {
            run(HttpStream::new(handle), filter, CONTINUE,
                |request, stream| { request.handle_response_headers(stream, end); CONTINUE },
                |gate, stream| status_of(!gate.handle_response_headers(stream, end)))
        }
    }

    fn http_filter_response_body(handle: FilterHandle, filter: *mut Filter, end: bool) -> u32 {
        // SAFETY: as above.
        unsafe {
            run(HttpStream::new(handle), filter, CONTINUE,
                |request, stream| { request.handle_response_body(stream, end); CONTINUE },
                |gate, stream| if gate.handle_response_body(stream, end) { HOLD_AND_DROP } else { CONTINUE })
        }
    }

    fn http_filter_response_trailers(handle: FilterHandle, filter: *mut Filter) -> u32 {
        // SAFETY: as above.
        unsafe {
            run(HttpStream::new(handle), filter, CONTINUE,
                |request, stream| { request.handle_response_trailers(stream); CONTINUE },
                |gate, stream| status_of(!gate.handle_response_trailers(stream)))
        }
    }

    fn http_filter_stream_complete(handle: FilterHandle, filter: Option<&Filter>) {
        if let Some(Filter::Request(request)) = filter {
            guarded(|| request.borrow_mut().handle_end(&mut HttpStream::new(handle)));
        }
    }

    fn http_filter_destroy(filter: Option<Box<Filter>>) {
        guarded(|| drop(filter));
    }

    // Envoy refuses a module that lacks these. Requests make no calls of their own, so the first six never run,
    // and in C a function may ignore its arguments.
    fn http_filter_http_callout_done() {}
    fn http_filter_http_stream_headers() {}
    fn http_filter_http_stream_data() {}
    fn http_filter_http_stream_trailers() {}
    fn http_filter_http_stream_complete() {}
    fn http_filter_http_stream_reset() {}
    fn http_filter_downstream_above_write_buffer_high_watermark() {}
    fn http_filter_downstream_below_write_buffer_low_watermark() {}
}
