//! The functions that Envoy calls. No panic gets past them.
//!
//! Envoy hands back the pointers that the `new` hooks returned, until the matching `destroy`. It calls a
//! request's hooks on one thread, and nests them only within the calls that [`on_request`] makes last.

use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

use podpick_core::exchange::Step;
use podpick_core::refusal::{ErrorFormat, Refusal, Reply};

use crate::config::Config;
use crate::envoy::abi::{self, ConfigHandle, FilterHandle, Header, Text};
use crate::envoy::{HttpStream, Log};
use crate::request::Request;

/// For headers and trailers this stops iteration. For a body it buffers too.
const HOLD: u32 = 1;
const CONTINUE: u32 = 0;

fn guarded<T>(act: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(act)).ok()
}

/// Runs one of the hooks that can hold a request, and then answers the request if that was asked for.
///
/// # Safety
/// `request` is from the `new` hook. It may have been destroyed by the time this returns.
unsafe fn on_request(
    mut stream: HttpStream,
    request: *mut Request,
    act: impl FnOnce(&mut Request, &mut HttpStream) -> Step,
) -> u32 {
    // SAFETY: no other hook of the request runs during `act`, which the borrow does not outlast.
    let step =
        guarded(|| unsafe { request.as_mut() }.map_or(Step::Continue, |request| act(request, &mut stream)));
    let reply = if step.is_some() { stream.reply } else { Some(Refusal::Panic.reply(ErrorFormat::OpenAi)) };
    if let Some(Reply { status, mut headers, body, grpc_code }) = reply {
        // Envoy makes a gRPC reply of it by itself, but would pick the code by the HTTP status.
        let code = grpc_code.map(|code| code.to_string());
        if code.is_some() {
            headers.push(("content-type", "application/grpc"));
        }
        let all = headers.into_iter().chain(code.as_deref().map(|code| ("grpc-status", code)));
        let headers: Vec<Header> = all.map(|(name, value)| [name.into(), value.into()]).collect();
        // SAFETY: the pointer and the length are one vector's, and the request is no longer borrowed.
        unsafe {
            abi::http_send_response(
                stream.handle,
                status.into(),
                headers.as_ptr(),
                headers.len(),
                (&body).into(),
                "podpick".into(),
            )
        };
    }
    if step == Some(Step::Continue) { CONTINUE } else { HOLD }
}

/// A response goes on whatever happens here.
fn on_response(
    handle: FilterHandle,
    request: Option<&mut Request>,
    act: impl FnOnce(&mut Request, &mut HttpStream),
) -> u32 {
    guarded(|| request.map(|request| act(request, &mut HttpStream::new(handle))));
    CONTINUE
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

    fn http_filter_config_new(handle: ConfigHandle, _: Text, text: Text) -> Option<Box<Config>> {
        let config = guarded(|| Config::new(handle, text.bytes()))?;
        config.inspect_err(|cause| log::error!("podpick: {}", cause.escape_debug())).ok().map(Box::new)
    }

    fn http_filter_config_destroy(config: Option<Box<Config>>) {
        guarded(|| drop(config));
    }

    fn http_filter_config_scheduled(handle: ConfigHandle, config: &Config, _: u64) {
        guarded(|| config.handle_wake(handle));
    }

    fn http_filter_config_http_stream_headers(_: ConfigHandle, config: &Config, id: u64, headers: *const Header, count: usize, _: bool) {
        // SAFETY: they are this hook's.
        let headers = unsafe { array(headers, count) };
        guarded(|| config.receive(id, |inbox| inbox.read_status(headers.iter().map(|header| header.map(Text::bytes)))));
    }

    fn http_filter_config_http_stream_trailers(handle: ConfigHandle, config: &Config, id: u64, headers: *const Header, count: usize) {
        // SAFETY: the arguments are Envoy's own, and mean the same there.
        unsafe { http_filter_config_http_stream_headers(handle, config, id, headers, count, true) }
    }

    fn http_filter_config_http_stream_data(_: ConfigHandle, config: &Config, id: u64, pieces: *const Text, count: usize, _: bool) {
        // SAFETY: they are this hook's.
        let pieces = unsafe { array(pieces, count) };
        guarded(|| config.receive(id, |inbox| {
            for piece in pieces {
                inbox.push(piece.bytes());
            }
        }));
    }

    fn http_filter_config_http_stream_complete(_: ConfigHandle, config: &Config, id: u64) {
        guarded(|| config.receive(id, |inbox| inbox.close()));
    }

    fn http_filter_config_http_stream_reset(_: ConfigHandle, config: &Config, id: u64, _: u32) {
        guarded(|| config.receive(id, |inbox| inbox.close()));
    }

    fn http_filter_new(config: &Config, _: FilterHandle) -> Option<Box<Request>> {
        guarded(|| Box::new(config.new_request()))
    }

    fn http_filter_request_headers(handle: FilterHandle, request: *mut Request, end: bool) -> u32 {
        // SAFETY: the request is not used after this, here or in the next three.
        unsafe { on_request(HttpStream::new(handle), request, |request, stream| request.handle_headers(stream, end)) }
    }

    fn http_filter_request_body(handle: FilterHandle, request: *mut Request, end: bool) -> u32 {
        // SAFETY: as above.
        unsafe { on_request(HttpStream::with_received_body(handle), request, |request, stream| request.handle_body(stream, end)) }
    }

    fn http_filter_request_trailers(handle: FilterHandle, request: *mut Request) -> u32 {
        // SAFETY: as above.
        unsafe { on_request(HttpStream::new(handle), request, Request::handle_trailers) }
    }

    fn http_filter_scheduled(handle: FilterHandle, request: *mut Request, _: u64) {
        // SAFETY: as above, and nothing borrows the request when it is resumed.
        unsafe {
            if on_request(HttpStream::new(handle), request, Request::handle_wake) == CONTINUE {
                abi::http_filter_continue_decoding(handle);
            }
        }
    }

    fn http_filter_response_headers(handle: FilterHandle, request: Option<&mut Request>, end: bool) -> u32 {
        on_response(handle, request, |request, stream| request.handle_response_headers(stream, end))
    }

    fn http_filter_response_body(handle: FilterHandle, request: Option<&mut Request>, end: bool) -> u32 {
        on_response(handle, request, |request, stream| request.handle_response_body(stream, end))
    }

    fn http_filter_response_trailers(handle: FilterHandle, request: Option<&mut Request>) -> u32 {
        on_response(handle, request, |request, stream| request.handle_response_trailers(stream))
    }

    fn http_filter_stream_complete(handle: FilterHandle, request: Option<&mut Request>) {
        on_response(handle, request, |request, stream| request.handle_end(stream));
    }

    fn http_filter_destroy(request: Option<Box<Request>>) {
        guarded(|| drop(request));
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
