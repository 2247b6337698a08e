//! One HTTP request as the core sees it: what the gateway has told of it, and the changes that are to be sent back.

use std::borrow::Cow;
use std::mem;
use std::ops::Range;

use envoy_types::pb::envoy::config::core::v3::{HeaderMap, HeaderValue};
use envoy_types::pb::envoy::service::ext_proc::v3::{CommonResponse, HeaderMutation, ProcessingRequest};
use envoy_types::pb::google::protobuf::Struct;
use podpick_core::budget::ConnectionId;
use podpick_core::host::Stream;
use podpick_core::refusal::Reply;
use podpick_core::request::body::Body;
use podpick_wire::names::{
    ANY_POOL_CLUSTER, DESTINATION_HEADER, POOL_HEADER, SERVED_HEADER, SUBSET_KEY, SUBSET_NAMESPACE,
    UNBUFFERED_HEADER,
};

use crate::messages::{self, attribute, change_header};

/// The namespace of the metadata that a gateway's load balancer reads and writes.
const LOAD_BALANCER: &str = "envoy.lb";
/// The body of Envoy's 503 for a cluster in which it knows no endpoint.
const NO_HOST: &str = "no healthy upstream";

#[derive(Default)]
pub struct Http {
    pub request_headers: HeaderMap,
    /// What has come of the body, and has not been handed back.
    pub body: Vec<u8>,
    pub is_body_changed: bool,
    pub response_headers: HeaderMap,
    pub response_trailers: HeaderMap,
    pub reply: Option<Reply>,
    pub metadata: Struct,
    changes: HeaderMutation,
    changes_route: bool,
    /// Only an Envoy that podpick has configured tells this.
    cluster: Option<String>,
    connection: ConnectionId,
    subset: Option<Vec<String>>,
    list: String,
    served: Option<String>,
    attempts: Option<u32>,
    details: Option<String>,
}

impl Http {
    /// Notes what comes with the request's headers. Without the client's connection, `id` stands for that.
    pub fn read_request_context(&mut self, message: &ProcessingRequest, id: u64) {
        self.cluster = attribute(&message.attributes, "xds.cluster_name").and_then(messages::text);
        self.connection =
            attribute(&message.attributes, "connection.id").and_then(messages::number).unwrap_or(!id);
        self.subset =
            messages::metadata_texts(message.metadata_context.as_ref(), SUBSET_NAMESPACE, SUBSET_KEY);
    }

    /// Notes what comes with the response's headers.
    pub fn read_response_context(&mut self, message: &ProcessingRequest) {
        let text = |name| attribute(&message.attributes, name).and_then(messages::text);
        let in_metadata = || {
            messages::metadata_texts(message.metadata_context.as_ref(), LOAD_BALANCER, SERVED_HEADER)?.pop()
        };
        self.served = text("upstream.address").or_else(in_metadata);
        self.details = text("response.code_details");
        // Only the length of Envoy's words shows that it has tried no pod.
        let length = NO_HOST.len().to_string().into_bytes();
        if self.served.is_none()
            && self.is_gateways_own_error()
            && self.response_header("content-length") == Some(length)
        {
            self.details.get_or_insert_with(|| NO_HOST.replace(' ', "_"));
        }
        let attempts =
            attribute(&message.attributes, "upstream.request_attempt_count").and_then(messages::number);
        self.attempts = attempts.map(|count| count as u32);
    }

    pub fn assume_accepted(&mut self) {
        let status =
            HeaderValue { key: ":status".to_owned(), value: "200".to_owned(), ..HeaderValue::default() };
        self.response_headers.headers.push(status);
    }

    /// A gateway never says why it has closed a stream early. Most often, the client has left.
    pub fn handle_close(&mut self) {
        self.served = self.upstream_address();
        self.details = Some("downstream_remote_disconnect".to_owned());
    }

    /// Whether the gateway has the routes and the ext_proc settings of `podpick render envoy`.
    pub fn is_from_our_envoy(&self) -> bool {
        self.cluster.is_some()
    }

    pub fn was_sent(&self) -> bool {
        !self.list.is_empty()
    }

    pub fn has_served_report(&self) -> bool {
        self.served.is_some()
    }

    /// The changes to headers since the last call.
    pub fn take_changes(&mut self) -> CommonResponse {
        let changes = mem::take(&mut self.changes);
        CommonResponse {
            header_mutation: (changes != HeaderMutation::default()).then_some(changes),
            clear_route_cache: mem::take(&mut self.changes_route),
            ..CommonResponse::default()
        }
    }

    /// Whether the gateway seems to have made the response itself, for want of a pod that answers.
    pub fn is_gateways_own_error(&self) -> bool {
        let is_unavailable =
            matches!(self.response_header(":status").as_deref(), Some(b"502" | b"503" | b"504"));
        is_unavailable
            && self.response_header("content-type").is_none_or(|kind| !kind.starts_with(b"application/"))
    }
}

impl Body for Http {
    fn window(&self, start: usize) -> Cow<'_, [u8]> {
        Cow::Borrowed(self.body.get(start..).unwrap_or_default())
    }
}

impl Stream for Http {
    fn request_headers(&self, visit: &mut dyn FnMut(&str, &[u8])) {
        for (name, value) in messages::headers(&self.request_headers) {
            visit(name, value);
        }
    }

    fn set_request_header(&mut self, name: &str, value: Option<&str>) {
        let is_for_routes = name == POOL_HEADER || name == UNBUFFERED_HEADER;
        // Other gateways would pass the first kind on to the pod, and may not take the second from a picker.
        if value.is_none() || self.is_from_our_envoy() || !(is_for_routes || name.starts_with("x-envoy-")) {
            self.changes_route |= is_for_routes && self.is_from_our_envoy();
            change_header(&mut self.changes, name, value);
        }
    }

    fn splice_request_body(&mut self, _: usize, part: Range<usize>, with: &[u8]) {
        if self.body.get(part.clone()).is_some() {
            self.body.splice(part, with.iter().copied());
            self.is_body_changed = true;
        }
    }

    /// Our own copy has been handed back by now, and the gateway's is out of reach.
    fn drop_request_body(&mut self) {}

    fn set_destination(&mut self, list: &str) {
        // Our own clusters read the header.
        if !self.is_from_our_envoy() {
            messages::set_metadata(&mut self.metadata, LOAD_BALANCER, DESTINATION_HEADER, list);
        }
        list.clone_into(&mut self.list);
    }

    fn annotate(&mut self, key: &str, value: &str) {
        let (namespace, key) = key.split_once('.').unwrap_or_default();
        messages::set_metadata(&mut self.metadata, namespace, key, value);
    }

    fn subset_hint(&self) -> Option<Vec<String>> {
        self.subset.clone()
    }

    fn response_header(&self, name: &str) -> Option<Vec<u8>> {
        messages::header(&self.response_headers, name)
    }

    fn response_trailer(&self, name: &str) -> Option<Vec<u8>> {
        messages::header(&self.response_trailers, name)
    }

    fn set_response_header(&mut self, name: &str, value: Option<&str>) {
        change_header(&mut self.changes, name, value);
    }

    fn connection(&self) -> ConnectionId {
        self.connection
    }

    /// Another gateway calls only for requests that go to a pool.
    fn cluster(&self) -> Option<String> {
        Some(self.cluster.as_deref().unwrap_or(ANY_POOL_CLUSTER).to_owned())
    }

    /// Until the gateway says otherwise, that is the first choice.
    fn upstream_address(&self) -> Option<String> {
        if self.served.is_some() || self.details.is_some() {
            return self.served.clone();
        }
        self.list.split(',').next().map(str::to_owned)
    }

    /// A gateway that does not count them is taken to have tried each pod ahead of the one that served.
    fn attempts(&self) -> u32 {
        let place = || self.list.split(',').position(|entry| Some(entry) == self.served.as_deref());
        self.attempts.unwrap_or_else(|| place().unwrap_or(0) as u32 + 1)
    }

    /// Envoy's words, or those that it would most likely have used.
    fn response_details(&self) -> Option<String> {
        let guess = if self.is_gateways_own_error() {
            "upstream_reset_before_response_started"
        } else {
            "via_upstream"
        };
        Some(self.details.as_deref().unwrap_or(guess).to_owned())
    }

    fn reply(&mut self, reply: Reply) {
        self.reply = Some(reply);
    }
}
