//! The request that the host's calls apply to right now.
//!
//! The SDK panics on a header value that is not UTF-8 in its `String` getters, so only the byte ones are used.
//! Envoy's codecs let no such name through.

use std::borrow::Cow;
use std::ops::Range;

use podpick_core::budget::ConnectionId;
use podpick_core::host::Stream;
use podpick_core::refusal::Reply;
use podpick_core::request::body::{Body, WINDOW};
use podpick_wire::names::{SUBSET_KEY, SUBSET_NAMESPACE};
use proxy_wasm::hostcalls;
use proxy_wasm::types::{BufferType, GrpcStatusCode, MapType};

#[derive(Default)]
pub struct HttpStream {
    /// No body can be read past this.
    body_size: usize,
    /// The response's headers, if they have been fetched together.
    response_headers: Option<Vec<(String, Vec<u8>)>>,
}

impl HttpStream {
    pub fn with_body(body_size: usize) -> Self {
        Self { body_size, ..Self::default() }
    }

    /// For reading several of them. Each call that returns bytes costs about 12,000 instructions, however few they are.
    pub fn with_response_headers() -> Self {
        let response_headers = hostcalls::get_map_bytes(MapType::HttpResponseHeaders).ok();
        Self { response_headers, ..Self::default() }
    }
}

pub fn property(path: &[&str]) -> Option<Vec<u8>> {
    hostcalls::get_property(path.to_vec()).ok().flatten()
}

pub fn text_property(path: &[&str]) -> Option<String> {
    String::from_utf8(property(path)?).ok()
}

fn number_property(path: &[&str]) -> Option<u64> {
    Some(u64::from_le_bytes(property(path)?.try_into().ok()?))
}

/// How the host writes a map or a list: a count, two lengths for each pair, and then the texts, each with a NUL.
fn pairs(bytes: &[u8]) -> Option<Vec<(&[u8], &[u8])>> {
    let (count, rest) = bytes.split_first_chunk()?;
    let (lengths, mut texts) =
        rest.split_at_checked((u32::from_le_bytes(*count) as usize).checked_mul(8)?)?;
    let mut text = |length: &[u8; 4]| {
        let (text, rest) = texts.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        texts = rest.get(1..)?;
        Some(text)
    };
    lengths.as_chunks().0.as_chunks().0.iter().map(|[key, value]| Some((text(key)?, text(value)?))).collect()
}

impl Body for HttpStream {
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

impl Stream for HttpStream {
    fn request_headers(&self, visit: &mut dyn FnMut(&str, &[u8])) {
        let headers = hostcalls::get_map_bytes(MapType::HttpRequestHeaders).unwrap_or_default();
        for (name, value) in &headers {
            visit(name, value);
        }
    }

    /// Envoy can only change the start of a body or add to its end. So a part that lies far in is reached by
    /// moving the whole body from the start to the end, a window at a time.
    fn splice_request_body(&mut self, size: usize, part: Range<usize>, with: &[u8]) {
        let read = |length| {
            hostcalls::get_buffer(BufferType::HttpRequestBody, 0, length).ok().flatten().unwrap_or_default()
        };
        let write = |start, length, bytes: &[u8]| {
            hostcalls::set_buffer(BufferType::HttpRequestBody, start, length, bytes)
        };
        let rotate = |length: usize| {
            for start in (0..length).step_by(WINDOW) {
                let window = read(WINDOW.min(length - start));
                let _ = write(0, window.len(), &[]).and_then(|()| write(i32::MAX as usize, 0, &window));
            }
        };
        if part.start <= WINDOW {
            let before = read(part.start);
            let _ = write(0, part.end, with).and_then(|()| write(0, 0, &before));
        } else {
            rotate(part.start);
            let _ = write(0, part.len(), with);
            rotate(size.saturating_sub(part.end) + with.len());
        }
    }

    fn drop_request_body(&mut self) {
        // Unless we paused the request at the end of its body, there is no buffer, and the SDK would panic on the write.
        if let Ok(Some(_)) = hostcalls::get_buffer(BufferType::HttpRequestBody, 0, 1) {
            let _ = hostcalls::set_buffer(BufferType::HttpRequestBody, 0, i32::MAX as usize, &[]);
        }
    }

    fn annotate(&mut self, key: &str, value: &str) {
        let _ = hostcalls::set_property(vec![key], Some(value.as_bytes()));
    }

    fn subset_hint(&self) -> Option<Vec<String>> {
        let namespace = property(&["metadata", "filter_metadata", SUBSET_NAMESPACE])?;
        let (_, hint) = pairs(&namespace)?.into_iter().find(|(key, _)| *key == SUBSET_KEY.as_bytes())?;
        // A list, or one string.
        let entries =
            pairs(hint).map_or(vec![hint], |list| list.into_iter().map(|(entry, _)| entry).collect());
        Some(entries.into_iter().map(|entry| String::from_utf8_lossy(entry).into_owned()).collect())
    }

    fn set_request_header(&mut self, name: &str, value: Option<&str>) {
        let _ = hostcalls::set_map_value(MapType::HttpRequestHeaders, name, value);
    }

    fn response_header(&self, name: &str) -> Option<Vec<u8>> {
        match &self.response_headers {
            Some(headers) => headers.iter().find(|(known, _)| known == name).map(|(_, value)| value.clone()),
            None => hostcalls::get_map_value_bytes(MapType::HttpResponseHeaders, name).ok().flatten(),
        }
    }

    fn response_trailer(&self, name: &str) -> Option<Vec<u8>> {
        hostcalls::get_map_value_bytes(MapType::HttpResponseTrailers, name).ok().flatten()
    }

    fn set_response_header(&mut self, name: &str, value: Option<&str>) {
        let _ = hostcalls::set_map_value(MapType::HttpResponseHeaders, name, value);
    }

    fn connection(&self) -> ConnectionId {
        number_property(&["connection", "id"]).unwrap_or(0)
    }

    fn cluster(&self) -> Option<String> {
        text_property(&["xds", "cluster_name"])
    }

    fn upstream_address(&self) -> Option<String> {
        text_property(&["upstream", "address"])
    }

    fn attempts(&self) -> u32 {
        number_property(&["upstream", "request_attempt_count"]).unwrap_or(1) as u32
    }

    fn has_connected(&self) -> bool {
        property(&["upstream", "local_address"]).is_some_and(|address| !address.is_empty())
    }

    fn response_details(&self) -> Option<String> {
        property(&["response", "code_details"]).map(|details| String::from_utf8_lossy(&details).into_owned())
    }

    fn reply(&mut self, Reply { status, headers, body, grpc_code }: Reply) {
        let headers: Vec<_> = headers.iter().map(|(name, value)| (*name, value.as_str())).collect();
        let Some(code) = grpc_code else {
            let _ = hostcalls::send_http_response(status.into(), headers, Some(body.as_bytes()));
            return;
        };
        let code = match code {
            3 => GrpcStatusCode::InvalidArgument,
            5 => GrpcStatusCode::NotFound,
            8 => GrpcStatusCode::ResourceExhausted,
            16 => GrpcStatusCode::Unauthenticated,
            _ => GrpcStatusCode::Unavailable,
        };
        let metadata = headers.into_iter().map(|(name, value)| (name, value.as_bytes())).collect();
        let _ = hostcalls::send_grpc_response(code, Some(&body), metadata);
    }
}
