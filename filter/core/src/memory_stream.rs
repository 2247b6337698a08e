//! A request in memory, with no proxy behind it. `podpick explain` reads a body through it, and so do tests.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::budget::ConnectionId;
use crate::host::Stream;
use crate::refusal::Reply;
use crate::request::body::Body;

#[derive(Clone, Default)]
pub struct MemoryStream {
    pub connection: ConnectionId,
    pub cluster: String,
    pub request: BTreeMap<String, String>,
    pub response: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub subset: Option<Vec<String>>,
    pub body: Vec<u8>,
    /// Address, attempts and details.
    pub upstream: Option<(String, u32, &'static str)>,
    pub replies: Vec<Reply>,
}

fn set(headers: &mut BTreeMap<String, String>, name: &str, value: Option<&str>) {
    match value {
        Some(value) => headers.insert(name.into(), value.into()),
        None => headers.remove(name),
    };
}

impl Body for MemoryStream {
    fn window(&self, start: usize) -> Cow<'_, [u8]> {
        Cow::Borrowed(self.body.get(start..).unwrap_or_default())
    }
}

impl Stream for MemoryStream {
    fn request_headers(&self, visit: &mut dyn FnMut(&str, &[u8])) {
        for (name, value) in &self.request {
            visit(name, value.as_bytes());
        }
    }

    fn set_request_header(&mut self, name: &str, value: Option<&str>) {
        set(&mut self.request, name, value);
    }

    fn splice_request_body(&mut self, _: usize, part: Range<usize>, with: &[u8]) {
        self.body.splice(part, with.iter().copied());
    }

    fn drop_request_body(&mut self) {
        self.body.clear();
    }

    fn annotate(&mut self, key: &str, value: &str) {
        set(&mut self.annotations, key, Some(value));
    }

    fn subset_hint(&self) -> Option<Vec<String>> {
        self.subset.clone()
    }

    fn response_header(&self, name: &str) -> Option<Vec<u8>> {
        self.response.get(name).map(|value| value.clone().into())
    }

    fn response_trailer(&self, name: &str) -> Option<Vec<u8>> {
        self.response_header(name)
    }

    fn set_response_header(&mut self, name: &str, value: Option<&str>) {
        set(&mut self.response, name, value);
    }

    fn connection(&self) -> ConnectionId {
        self.connection
    }

    fn cluster(&self) -> Option<String> {
        Some(self.cluster.clone())
    }

    fn upstream_address(&self) -> Option<String> {
        Some(self.upstream.as_ref()?.0.clone())
    }

    fn attempts(&self) -> u32 {
        self.upstream.as_ref().map_or(1, |upstream| upstream.1)
    }

    fn has_connected(&self) -> bool {
        self.upstream.as_ref().is_some_and(|upstream| !upstream.2.contains("connection_failure"))
    }

    fn response_details(&self) -> Option<String> {
        Some(self.upstream.as_ref()?.2.into())
    }

    fn reply(&mut self, reply: Reply) {
        self.replies.push(reply);
    }
}
