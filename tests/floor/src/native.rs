//! The native module. A request needs no state, so Envoy's pointer for each one is that of the settings.

#[expect(dead_code, reason = "podpick calls more of Envoy")]
#[path = "../../../filter/native/src/envoy/abi.rs"]
mod abi;

use std::ffi::c_char;

use self::abi::{Attribute, Buffer, ConfigHandle, FilterHandle, Headers, Metadata, Text};
use crate::settings::{DESTINATION, Settings};

const CONTINUE: u32 = 0;
const HOLD: u32 = 1;

/// Finds out where the bytes are, and reads none of them.
fn fetch(handle: FilterHandle, buffer: Buffer) {
    let mut pieces = vec![Text::default(); abi::http_get_body_chunks_size(handle, buffer)];
    if !pieces.is_empty() {
        // SAFETY: there is room for as many as Envoy has just counted.
        unsafe { abi::http_get_body_chunks(handle, buffer, pieces.as_mut_ptr()) };
    }
}

macro_rules! hooks {
    ($(fn $name:ident $(<$life:lifetime>)? ($($argument:tt: $kind:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(export_name = concat!("envoy_dynamic_module_on_", stringify!($name)))]
        extern "C" fn $name $(<$life>)? ($($argument: $kind),*) $(-> $result)? $body
    )*};
}

hooks! {
    fn program_init() -> *const c_char {
        c"v0.2.0".as_ptr()
    }

    fn http_filter_config_new(_: ConfigHandle, _: Text, text: Text) -> Box<Settings> {
        Box::new(Settings::parse(text.bytes()))
    }

    fn http_filter_config_destroy(_: Option<Box<Settings>>) {}

    fn http_filter_new<'a>(settings: &'a Settings, _: FilterHandle) -> &'a Settings {
        settings
    }

    fn http_filter_request_headers(handle: FilterHandle, settings: &Settings, end: bool) -> u32 {
        if settings.reads_properties {
            abi::http_get_cluster_name(handle, &mut Text::default());
            abi::http_get_metadata_keys_count(handle, Metadata::Dynamic, "envoy.lb.subset_hint".into());
            let mut headers = vec![[Text::default(); 2]; abi::http_get_headers_size(handle, Headers::Request)];
            // SAFETY: there is room for as many as Envoy has just counted.
            unsafe { abi::http_get_headers(handle, Headers::Request, headers.as_mut_ptr()) };
        }
        if end || settings.is_idle { CONTINUE } else { HOLD }
    }

    fn http_filter_request_body(handle: FilterHandle, settings: &Settings, end: bool) -> u32 {
        if settings.is_idle {
            return CONTINUE;
        }
        if !end {
            return HOLD;
        }
        if settings.fetches_bodies {
            fetch(handle, Buffer::HeldRequest);
            fetch(handle, Buffer::ReceivedRequest);
        }
        abi::http_set_header(handle, Headers::Request, DESTINATION.into(), settings.next_list().into());
        if settings.rematches_route {
            abi::http_clear_route_cache(handle);
        }
        CONTINUE
    }

    fn http_filter_response_headers(handle: FilterHandle, settings: &Settings, _: bool) -> u32 {
        if settings.reads_properties {
            abi::http_get_header(handle, Headers::Response, ":status".into(), &mut Text::default(), 0, None);
            abi::http_filter_get_attribute_string(handle, Attribute::UpstreamAddress, &mut Text::default());
        }
        CONTINUE
    }

    fn http_filter_response_body(handle: FilterHandle, settings: &Settings, _: bool) -> u32 {
        if settings.fetches_bodies {
            fetch(handle, Buffer::ReceivedResponse);
        }
        CONTINUE
    }

    // Envoy refuses a module that lacks these. In C a function may ignore its arguments.
    fn http_filter_request_trailers() -> u32 { CONTINUE }
    fn http_filter_response_trailers() -> u32 { CONTINUE }
    fn http_filter_stream_complete() {}
    fn http_filter_destroy() {}
    fn http_filter_scheduled() {}
    fn http_filter_config_scheduled() {}
    fn http_filter_http_callout_done() {}
    fn http_filter_http_stream_headers() {}
    fn http_filter_http_stream_data() {}
    fn http_filter_http_stream_trailers() {}
    fn http_filter_http_stream_complete() {}
    fn http_filter_http_stream_reset() {}
    fn http_filter_downstream_above_write_buffer_high_watermark() {}
    fn http_filter_downstream_below_write_buffer_low_watermark() {}
}
