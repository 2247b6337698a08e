//! Faults on demand, in builds for tests.

use podpick_core::faults::{Fault, STALL};
use podpick_core::host::Stream;

use crate::host::Host;

/// A request that reaches the wrong kind of VM goes on as usual.
#[expect(clippy::panic)]
pub fn obey(host: &dyn Host, is_owner: bool, stream: &dyn Stream) {
    match (Fault::asked_of(stream), is_owner) {
        (Some(Fault::TrapWorker), false) | (Some(Fault::TrapOwner), true) => panic!("asked to"),
        (Some(Fault::StallOwner), true) => {
            let end = host.wall_time() + STALL;
            while host.wall_time() < end {}
        }
        _ => {}
    }
}
