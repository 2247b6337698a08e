//! Faults on demand, in builds for tests.

use podpick_core::faults::{Fault, STALL};
use podpick_core::host::Stream;

use crate::gateway::Gateway;

/// There is no owner here. Its nearest kin is whoever holds the Router's lock.
#[expect(clippy::panic)]
pub fn obey(gateway: &Gateway, stream: &dyn Stream) {
    match Fault::asked_of(stream) {
        Some(Fault::TrapWorker) => panic!("asked to"),
        Some(Fault::TrapOwner) => gateway.with(|_, _| panic!("asked to")),
        Some(Fault::StallOwner) => {
            gateway.with(|_, _| std::thread::sleep(std::time::Duration::from_micros(STALL)))
        }
        None => {}
    }
}
