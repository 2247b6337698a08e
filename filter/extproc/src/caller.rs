//! What is known of the gateway at the other end of one connection.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub struct Caller {
    pub ip: IpAddr,
    takes_lists: AtomicBool,
}

impl Caller {
    pub fn new(ip: IpAddr) -> Self {
        Self { ip, takes_lists: AtomicBool::new(false) }
    }

    /// Some gateways dial whatever is in the header, and fail on a list. One that reports which pod served has a load
    /// balancer that walks lists.
    pub fn takes_lists(&self) -> bool {
        self.takes_lists.load(Relaxed)
    }

    pub fn handle_served_report(&self) {
        self.takes_lists.store(true, Relaxed);
    }
}
