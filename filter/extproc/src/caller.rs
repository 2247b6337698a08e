//! What is known of the gateway at the other end of one connection.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tonic::metadata::MetadataMap;

/// Envoy's gRPC client puts this on its calls.
const ENVOY_HEADER: &str = "x-envoy-internal";

pub struct Caller {
    pub ip: IpAddr,
    is_envoy: AtomicBool,
    reports_served: AtomicBool,
}

impl Caller {
    pub fn new(ip: IpAddr) -> Self {
        Self { ip, is_envoy: AtomicBool::new(false), reports_served: AtomicBool::new(false) }
    }

    /// Some gateways dial whatever is in the header, and fail on a list. An Envoy that reports which pod served has
    /// the load balancer that walks lists. The report alone is no proof: agentgateway makes it, and takes no list.
    pub fn takes_lists(&self) -> bool {
        self.is_envoy.load(Relaxed) && self.reports_served.load(Relaxed)
    }

    /// NGINX Gateway Fabric closes its side of a call once it has sent the request. Other gateways do when the client leaves.
    pub fn may_ask_only(&self) -> bool {
        !self.is_envoy.load(Relaxed) && !self.reports_served.load(Relaxed)
    }

    pub fn handle_call(&self, headers: &MetadataMap) {
        self.is_envoy.store(headers.contains_key(ENVOY_HEADER), Relaxed);
    }

    pub fn handle_served_report(&self) {
        self.reports_served.store(true, Relaxed);
    }
}
