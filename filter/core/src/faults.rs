//! The faults that a request can ask for in builds for tests. No release has them.

use crate::host::Stream;
use crate::{Micros, SECOND};

/// Longer than the lease.
pub const STALL: Micros = 3 * SECOND;

#[derive(Clone, Copy)]
pub enum Fault {
    TrapWorker,
    TrapOwner,
    StallOwner,
}

impl Fault {
    pub fn asked_of(stream: &dyn Stream) -> Option<Self> {
        let mut fault = None;
        stream.request_headers(&mut |name, value| match (name, value) {
            ("x-podpick-fault", b"trap-worker") => fault = Some(Self::TrapWorker),
            ("x-podpick-fault", b"trap-owner") => fault = Some(Self::TrapOwner),
            ("x-podpick-fault", b"stall-owner") => fault = Some(Self::StallOwner),
            _ => {}
        });
        fault
    }
}
