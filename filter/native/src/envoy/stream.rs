//! The request whose hook is running. Its body is read where it lies in Envoy's buffers.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::ops::Range;

use podpick_core::budget::ConnectionId;
use podpick_core::host::Stream;
use podpick_core::refusal::Reply;
use podpick_core::request::body::Body;
use podpick_wire::names::{DESTINATION_HEADER, POOL_HEADER, SUBSET_KEY, SUBSET_NAMESPACE, UNBUFFERED_HEADER};

use super::abi::{self, Attribute, Buffer, FilterHandle, Headers, Metadata, Text};

const REQUEST_KEY: &str = "podpick.request";

pub struct HttpStream<'a> {
    pub handle: FilterHandle<'a>,
    /// Where the request body is, in order.
    buffers: &'static [Buffer],
    /// Each piece of the body with its offset. Forgotten when the body changes.
    pieces: OnceCell<Vec<(usize, Text<'a>)>>,
    /// Sending a reply calls this request's hooks, so it waits until this hook has let go of the request.
    pub reply: Option<Reply>,
}

impl<'a> HttpStream<'a> {
    pub fn new(handle: FilterHandle<'a>) -> Self {
        Self { handle, buffers: &[Buffer::HeldRequest], pieces: OnceCell::new(), reply: None }
    }

    /// In the request body hook, the newest bytes are apart from those that are held.
    pub fn with_received_body(handle: FilterHandle<'a>) -> Self {
        let is_held = abi::http_received_buffered_request_body(handle);
        let buffers: &[_] =
            if is_held { &[Buffer::HeldRequest] } else { &[Buffer::HeldRequest, Buffer::ReceivedRequest] };
        Self { buffers, ..Self::new(handle) }
    }

    pub fn request_body_size(&self) -> usize {
        self.buffers.iter().map(|&buffer| abi::http_get_body_size(self.handle, buffer)).sum()
    }

    /// The size of what has just come of the body.
    pub fn newest_size(&self) -> usize {
        self.buffers.last().map_or(0, |&buffer| abi::http_get_body_size(self.handle, buffer))
    }

    /// Calls `read` with the part of the response that has just come, in pieces, and sends what it returns instead.
    pub fn filter_response(&mut self, mut read: impl FnMut(&[u8]) -> Option<Vec<u8>>) {
        let pieces = self.pieces_of(Buffer::ReceivedResponse);
        let mut changed: Option<Vec<u8>> = None;
        for (index, piece) in pieces.iter().enumerate() {
            let replacement = read(piece.bytes());
            if replacement.is_some() || changed.is_some() {
                let before = || pieces.iter().take(index).flat_map(|piece| piece.bytes()).copied().collect();
                changed
                    .get_or_insert_with(before)
                    .extend_from_slice(replacement.as_deref().unwrap_or(piece.bytes()));
            }
        }
        if let Some(changed) = changed {
            self.replace(&[Buffer::ReceivedResponse], &changed);
        }
    }

    /// The part of the response that has just come.
    pub fn response_chunk(&self) -> Vec<u8> {
        let pieces: Vec<_> = self.pieces_of(Buffer::ReceivedResponse).into_iter().map(Text::bytes).collect();
        pieces.concat()
    }

    pub fn set_response_chunk(&mut self, with: &[u8]) {
        self.replace(&[Buffer::ReceivedResponse], with);
    }

    pub fn drop_received_request_body(&mut self) {
        self.replace(&[Buffer::ReceivedRequest], &[]);
    }

    /// Leaves a number that the filters of the request's attempts can read.
    pub fn set_request_key(&mut self, key: usize) {
        abi::http_set_filter_state_bytes(self.handle, REQUEST_KEY.into(), (&key.to_ne_bytes()).into());
    }

    pub fn request_key(&self) -> Option<usize> {
        let bytes =
            got(|out| abi::http_get_filter_state_bytes(self.handle, REQUEST_KEY.into(), out))?.bytes();
        Some(usize::from_ne_bytes(bytes.try_into().ok()?))
    }

    fn pieces_of(&self, buffer: Buffer) -> Vec<Text<'a>> {
        let mut pieces = vec![Text::default(); abi::http_get_body_chunks_size(self.handle, buffer)];
        if !pieces.is_empty() {
            // SAFETY: there is room for as many as Envoy has just counted.
            unsafe { abi::http_get_body_chunks(self.handle, buffer, pieces.as_mut_ptr()) };
        }
        pieces
    }

    fn pieces(&self) -> &[(usize, Text<'a>)] {
        self.pieces.get_or_init(|| {
            let all = self.buffers.iter().flat_map(|&buffer| self.pieces_of(buffer));
            all.scan(0, |end, piece| Some((std::mem::replace(end, *end + piece.bytes().len()), piece)))
                .collect()
        })
    }

    fn replace(&mut self, buffers: &[Buffer], with: &[u8]) {
        self.pieces.take();
        for &buffer in buffers {
            abi::http_drain_body(self.handle, buffer, abi::http_get_body_size(self.handle, buffer));
        }
        if let Some(&last) = buffers.last() {
            abi::http_append_body(self.handle, last, with.into());
        }
    }

    fn header(&self, headers: Headers, name: &str) -> Option<Vec<u8>> {
        got(|out| abi::http_get_header(self.handle, headers, name.into(), out, 0, None))
            .map(|value| value.bytes().to_vec())
    }

    fn set_header(&mut self, headers: Headers, name: &str, value: Option<&str>) {
        abi::http_set_header(self.handle, headers, name.into(), value.map(Text::from).unwrap_or_default());
    }

    fn attribute(&self, attribute: Attribute) -> Option<String> {
        got(|out| abi::http_filter_get_attribute_string(self.handle, attribute, out)).map(Text::lossy)
    }
}

fn got<'a>(get: impl FnOnce(&mut Text<'a>) -> bool) -> Option<Text<'a>> {
    let mut text = Text::default();
    get(&mut text).then_some(text)
}

impl Body for HttpStream<'_> {
    fn window(&self, start: usize) -> Cow<'_, [u8]> {
        let pieces = self.pieces();
        let found =
            pieces.get(pieces.partition_point(|(offset, piece)| offset + piece.bytes().len() <= start));
        Cow::Borrowed(
            found.and_then(|(offset, piece)| piece.bytes().get(start - offset..)).unwrap_or_default(),
        )
    }
}

impl Stream for HttpStream<'_> {
    fn request_headers(&self, visit: &mut dyn FnMut(&str, &[u8])) {
        let mut headers =
            vec![[Text::default(); 2]; abi::http_get_headers_size(self.handle, Headers::Request)];
        // SAFETY: there is room for as many as Envoy has just counted.
        unsafe { abi::http_get_headers(self.handle, Headers::Request, headers.as_mut_ptr()) };
        for [name, value] in headers {
            visit(str::from_utf8(name.bytes()).unwrap_or_default(), value.bytes());
        }
    }

    fn set_request_header(&mut self, name: &str, value: Option<&str>) {
        self.set_header(Headers::Request, name, value);
        if matches!(name, POOL_HEADER | UNBUFFERED_HEADER) {
            abi::http_clear_route_cache(self.handle);
        }
    }

    fn splice_request_body(&mut self, size: usize, part: Range<usize>, with: &[u8]) {
        let mut body = Vec::with_capacity(size + with.len());
        for (_, piece) in self.pieces() {
            body.extend_from_slice(piece.bytes());
        }
        body.splice(part, with.iter().copied());
        self.replace(self.buffers, &body);
    }

    fn drop_request_body(&mut self) {
        self.pieces.take();
        let size = abi::http_get_body_size(self.handle, Buffer::HeldRequest);
        abi::http_drain_body(self.handle, Buffer::HeldRequest, size);
    }

    fn set_destination(&mut self, list: &str) {
        abi::http_set_dynamic_metadata_string(
            self.handle,
            "envoy.lb".into(),
            DESTINATION_HEADER.into(),
            list.into(),
        );
    }

    /// Under the name that Envoy gives a wasm module's values, so that one log format suits both builds.
    fn annotate(&mut self, key: &str, value: &str) {
        abi::http_set_filter_state_bytes(self.handle, (&format!("wasm.{key}")).into(), value.into());
    }

    fn subset_hint(&self) -> Option<Vec<String>> {
        let (handle, namespace, key, mut count) =
            (self.handle, SUBSET_NAMESPACE.into(), SUBSET_KEY.into(), 0);
        let mut keys =
            vec![Text::default(); abi::http_get_metadata_keys_count(handle, Metadata::Dynamic, namespace)];
        if keys.is_empty() {
            return None;
        }
        // SAFETY: there is room for as many as Envoy has just counted.
        unsafe { abi::http_get_metadata_keys(handle, Metadata::Dynamic, namespace, keys.as_mut_ptr()) };
        keys.iter().find(|key| key.bytes() == SUBSET_KEY.as_bytes())?;
        if abi::http_get_metadata_list_size(handle, Metadata::Dynamic, namespace, key, &mut count) {
            let entry = |index| {
                got(|out| {
                    abi::http_get_metadata_list_string(handle, Metadata::Dynamic, namespace, key, index, out)
                })
            };
            return Some((0..count).filter_map(entry).map(Text::lossy).collect());
        }
        // A value of any other type, such as Lua's empty table, allows no endpoint.
        let text = got(|out| abi::http_get_metadata_string(handle, Metadata::Dynamic, namespace, key, out));
        Some(text.map(Text::lossy).into_iter().collect())
    }

    fn response_header(&self, name: &str) -> Option<Vec<u8>> {
        self.header(Headers::Response, name)
    }

    fn response_trailer(&self, name: &str) -> Option<Vec<u8>> {
        self.header(Headers::ResponseTrailers, name)
    }

    fn set_response_header(&mut self, name: &str, value: Option<&str>) {
        self.set_header(Headers::Response, name, value);
    }

    fn connection(&self) -> ConnectionId {
        let mut id = 0;
        abi::http_filter_get_attribute_int(self.handle, Attribute::ConnectionId, &mut id);
        id
    }

    fn cluster(&self) -> Option<String> {
        got(|out| abi::http_get_cluster_name(self.handle, out)).map(Text::lossy)
    }

    fn upstream_address(&self) -> Option<String> {
        self.attribute(Attribute::UpstreamAddress)
    }

    /// Envoy's list of attempted hosts would say more, but it leaves out those that refused the connection.
    fn attempts(&self) -> u32 {
        let mut count = 1;
        abi::http_filter_get_attribute_int(self.handle, Attribute::UpstreamAttemptCount, &mut count);
        count as u32
    }

    fn has_connected(&self) -> bool {
        abi::http_get_upstream_connection_id(self.handle) != 0
    }

    fn response_details(&self) -> Option<String> {
        self.attribute(Attribute::ResponseCodeDetails)
    }

    fn reply(&mut self, reply: Reply) {
        self.reply = Some(reply);
    }
}
