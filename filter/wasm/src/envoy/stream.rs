//! The request that the host's calls apply to right now.
//!
//! The SDK panics on a header that is not UTF-8 in its `String` getters, so only the byte ones are used.

use std::borrow::Cow;

use podpick_core::body::{Body, WINDOW};
use podpick_core::host::Stream;
use podpick_core::refusal::Reply;
use proxy_wasm::hostcalls;
use proxy_wasm::types::{BufferType, GrpcStatusCode, MapType};

#[derive(Default)]
pub struct Current {
    /// No body can be read past this.
    body_size: usize,
}

impl Current {
    pub fn with_body(body_size: usize) -> Self {
        Self { body_size }
    }
}

pub fn property(path: &[&str]) -> Option<Vec<u8>> {
    hostcalls::get_property(path.to_vec()).ok().flatten()
}

pub fn text_property(path: &[&str]) -> Option<String> {
    String::from_utf8(property(path)?).ok()
}

impl Body for Current {
    fn window(&self, start: usize) -> Cow<'_, [u8]> {
        if start >= self.body_size {
            return Cow::Borrowed(&[]);
        }
        Cow::Owned(
            hostcalls::get_buffer(BufferType::HttpRequestBody, start, WINDOW)
                .ok()
                .flatten()
                .unwrap_or_default(),
        )
    }
}

impl Stream for Current {
    fn request_header(&self, name: &str) -> Option<Vec<u8>> {
        hostcalls::get_map_value_bytes(MapType::HttpRequestHeaders, name).ok().flatten()
    }

    fn set_request_header(&mut self, name: &str, value: Option<&str>) {
        let _ = hostcalls::set_map_value(MapType::HttpRequestHeaders, name, value);
    }

    fn response_header(&self, name: &str) -> Option<Vec<u8>> {
        hostcalls::get_map_value_bytes(MapType::HttpResponseHeaders, name).ok().flatten()
    }

    fn set_response_header(&mut self, name: &str, value: Option<&str>) {
        let _ = hostcalls::set_map_value(MapType::HttpResponseHeaders, name, value);
    }

    fn cluster(&self) -> Option<String> {
        text_property(&["xds", "cluster_name"])
    }

    fn upstream_address(&self) -> Option<String> {
        text_property(&["upstream", "address"])
    }

    fn attempts(&self) -> Option<u32> {
        let bytes = property(&["upstream", "request_attempt_count"])?;
        u64::from_le_bytes(bytes.try_into().ok()?).try_into().ok()
    }

    fn response_details(&self) -> Option<String> {
        property(&["response", "code_details"]).map(|details| String::from_utf8_lossy(&details).into_owned())
    }

    fn reply(&mut self, reply: Reply) {
        let _ = match reply {
            Reply::Json { status, body } => {
                let headers = vec![("content-type", "application/json")];
                hostcalls::send_http_response(status.into(), headers, Some(body.as_bytes()))
            }
            Reply::Grpc { code, message } => {
                let code = match code {
                    5 => GrpcStatusCode::NotFound,
                    8 => GrpcStatusCode::ResourceExhausted,
                    _ => GrpcStatusCode::Unavailable,
                };
                hostcalls::send_grpc_response(code, Some(&message), Vec::new())
            }
        };
    }
}
