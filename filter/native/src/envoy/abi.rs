//! The few functions of Envoy's dynamic-module ABI that we call. It is frozen from Envoy 1.40.
//!
//! A function is declared `safe` where its types say all that Envoy asks: a handle exists only during a hook,
//! and a [`Text`] borrows what it points to.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::NonNull;

/// A request, for the length of one of its hooks.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct FilterHandle<'a>(NonNull<c_void>, PhantomData<&'a ()>);

impl FilterHandle<'_> {
    /// # Safety
    /// The copy must be used only on this thread, and not after the filter's `destroy` hook.
    pub unsafe fn keep(self) -> FilterHandle<'static> {
        FilterHandle(self.0, PhantomData)
    }
}

/// A filter config, for the length of one of its hooks.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct ConfigHandle<'a>(NonNull<c_void>, PhantomData<&'a ()>);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Text<'a>(Option<NonNull<u8>>, usize, PhantomData<&'a [u8]>);

/// A name and a value.
pub type Header<'a> = [Text<'a>; 2];

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Text<'a> {
    fn from(bytes: &'a T) -> Self {
        Self(Some(NonNull::from(bytes.as_ref()).cast()), bytes.as_ref().len(), PhantomData)
    }
}

impl<'a> Text<'a> {
    pub fn bytes(self) -> &'a [u8] {
        // SAFETY: it was made from a slice, or Envoy filled it in with memory that lasts for 'a.
        self.0.map_or(&[], |start| unsafe { std::slice::from_raw_parts(start.as_ptr(), self.1) })
    }

    pub fn lossy(self) -> String {
        String::from_utf8_lossy(self.bytes()).into_owned()
    }
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Headers {
    Request = 0,
    Response = 2,
    ResponseTrailers = 3,
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Buffer {
    ReceivedRequest = 0,
    HeldRequest = 1,
    ReceivedResponse = 2,
}

#[repr(u32)]
pub enum Attribute {
    ResponseCodeDetails = 16,
    ConnectionId = 28,
    UpstreamAddress = 41,
    UpstreamAttemptCount = 53,
}

#[repr(u32)]
pub enum Metadata {
    Dynamic = 0,
}

pub type Scheduler = *mut c_void;

macro_rules! callbacks {
    ($($safety:ident fn $name:ident $(<$life:lifetime>)? ($($argument:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        unsafe extern "C" {$(
            #[link_name = concat!("envoy_dynamic_module_callback_", stringify!($name))]
            pub $safety fn $name $(<$life>)? ($(_: $argument),*) $(-> $result)?;
        )*}
    };
}

// What a getter returns is good until the next change to the request, which `HttpStream` sees to. The `unsafe` ones
// take an array or a scheduler by pointer, or can call back into the module.
callbacks! {
    safe fn log(u32, Text);
    safe fn is_validation_mode() -> bool;
    unsafe fn register_shared_data(Text, *const Text) -> bool;
    safe fn get_shared_data(Text, &mut *const Text) -> bool;

    safe fn http_get_header<'a>(FilterHandle<'a>, Headers, Text, &mut Text<'a>, usize, Option<&mut usize>) -> bool;
    safe fn http_get_headers_size(FilterHandle, Headers) -> usize;
    unsafe fn http_get_headers<'a>(FilterHandle<'a>, Headers, *mut Header<'a>) -> bool;
    safe fn http_set_header(FilterHandle, Headers, Text, Text) -> bool;
    safe fn http_clear_route_cache(FilterHandle);
    safe fn http_get_upstream_connection_id(FilterHandle) -> u64;
    safe fn http_get_cluster_name<'a>(FilterHandle<'a>, &mut Text<'a>) -> bool;

    safe fn http_received_buffered_request_body(FilterHandle) -> bool;
    safe fn http_get_body_size(FilterHandle, Buffer) -> usize;
    safe fn http_get_body_chunks_size(FilterHandle, Buffer) -> usize;
    unsafe fn http_get_body_chunks<'a>(FilterHandle<'a>, Buffer, *mut Text<'a>) -> bool;
    safe fn http_drain_body(FilterHandle, Buffer, usize) -> bool;
    safe fn http_append_body(FilterHandle, Buffer, Text) -> bool;

    safe fn http_set_dynamic_metadata_string(FilterHandle, Text, Text, Text);
    safe fn http_get_metadata_string<'a>(FilterHandle<'a>, Metadata, Text, Text, &mut Text<'a>) -> bool;
    safe fn http_get_metadata_keys_count(FilterHandle, Metadata, Text) -> usize;
    unsafe fn http_get_metadata_keys<'a>(FilterHandle<'a>, Metadata, Text, *mut Text<'a>) -> bool;
    safe fn http_get_metadata_list_size(FilterHandle, Metadata, Text, Text, &mut usize) -> bool;
    safe fn http_get_metadata_list_string<'a>(FilterHandle<'a>, Metadata, Text, Text, usize, &mut Text<'a>) -> bool;
    safe fn http_set_filter_state_bytes(FilterHandle, Text, Text) -> bool;
    safe fn http_get_filter_state_bytes<'a>(FilterHandle<'a>, Text, &mut Text<'a>) -> bool;
    safe fn http_filter_get_attribute_string<'a>(FilterHandle<'a>, Attribute, &mut Text<'a>) -> bool;
    safe fn http_filter_get_attribute_int(FilterHandle, Attribute, &mut u64) -> bool;

    unsafe fn http_send_response(FilterHandle, u32, *const Header, usize, Text, Text);
    unsafe fn http_send_response_headers(FilterHandle, *const Header, usize, bool);
    unsafe fn http_filter_continue_decoding(FilterHandle);
    unsafe fn http_filter_continue_encoding(FilterHandle);

    safe fn http_filter_scheduler_new(FilterHandle) -> Scheduler;
    unsafe fn http_filter_scheduler_commit(Scheduler, u64);
    unsafe fn http_filter_scheduler_delete(Scheduler);
    safe fn http_filter_config_scheduler_new(ConfigHandle) -> Scheduler;
    unsafe fn http_filter_config_scheduler_commit(Scheduler, u64);
    unsafe fn http_filter_config_scheduler_delete(Scheduler);

    unsafe fn http_filter_config_start_http_stream(ConfigHandle, &mut u64, Text, *const Header, usize, Text, bool, u64) -> u32;
    safe fn http_filter_config_stream_send_data(ConfigHandle, u64, Text, bool) -> bool;
    safe fn http_filter_config_reset_http_stream(ConfigHandle, u64);

    unsafe fn http_filter_config_define_counter(ConfigHandle, Text, *const Text, usize, &mut usize) -> u32;
    unsafe fn http_filter_config_define_gauge(ConfigHandle, Text, *const Text, usize, &mut usize) -> u32;
    unsafe fn http_filter_config_increment_counter(ConfigHandle, usize, *const Text, usize, u64) -> u32;
    unsafe fn http_filter_config_set_gauge(ConfigHandle, usize, *const Text, usize, u64) -> u32;
}
