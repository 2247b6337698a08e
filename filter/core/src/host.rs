//! What the core needs from the proxy that it runs in.

use std::ops::Range;

use fastrand::Rng;
use podpick_wire::config::PluginConfig;

use crate::budget::{Budget, ConnectionId};
use crate::directory::Directory;
use crate::refusal::Reply;
use crate::request::body::Body;

/// One HTTP request and its response. As a [`Body`], it is the request body held so far.
pub trait Stream: Body {
    /// Calls `visit` with the lower-case name and the value of each header.
    fn request_headers(&self, visit: &mut dyn FnMut(&str, &[u8]));
    /// Replaces every value of the header, or removes it.
    fn set_request_header(&mut self, name: &str, value: Option<&str>);
    /// Replaces a part of the body, which is `size` bytes long and has all arrived.
    fn splice_request_body(&mut self, size: usize, part: Range<usize>, with: &[u8]);
    /// Frees the body that Envoy has kept for retries, and would keep until the response ends.
    fn drop_request_body(&mut self);
    /// Tells the load balancer the list, where a header alone does not.
    fn set_destination(&mut self, _list: &str) {}
    /// Keeps a value for the access log.
    fn annotate(&mut self, key: &str, value: &str);
    /// The entries of the subset hint, if the request has one.
    fn subset_hint(&self) -> Option<Vec<String>>;
    fn response_header(&self, name: &str) -> Option<Vec<u8>>;
    fn response_trailer(&self, name: &str) -> Option<Vec<u8>>;
    fn set_response_header(&mut self, name: &str, value: Option<&str>);

    fn connection(&self) -> ConnectionId;
    /// The cluster that the route leads to.
    fn cluster(&self) -> Option<String>;
    /// The host of the latest attempt, whether it answered or not.
    fn upstream_address(&self) -> Option<String>;
    fn attempts(&self) -> u32;
    /// Whether the latest attempt has got a connection. Only the gate asks.
    fn has_connected(&self) -> bool {
        false
    }
    /// Envoy's response code details, which tell a pod's response from one that Envoy made.
    fn response_details(&self) -> Option<String>;

    /// Answers the request without forwarding it.
    fn reply(&mut self, reply: Reply);
}

/// Whether a host has a gate, and how that gives up an attempt whose pod has sent nothing.
#[derive(Clone, Copy, PartialEq)]
pub enum GateSupport {
    /// The host can have none.
    Impossible,
    /// Envoy's configuration has none.
    Missing,
    /// It cannot end such an attempt. So it has Envoy open a second one beside it, and holds back that one's body.
    ByHedge,
    /// It answers in the pod's place.
    ByAnswer,
}

/// What a worker knows apart from the request at hand.
pub struct WorkerContext<'a> {
    pub config: &'a PluginConfig,
    /// `None` until the controller's first state arrives.
    pub directory: Option<&'a Directory>,
    pub budget: &'a mut dyn Budget,
    pub rng: &'a mut Rng,
    pub gate: GateSupport,
}
