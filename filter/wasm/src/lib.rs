//! The proxy-wasm adapter.
//!
//! Envoy runs the module once per thread, and the copies share no memory. Each is a [`vm::Vm`]. They find
//! each other in a roster in shared data, elect one of them to own the
//! coordinator, and talk to it over shared queues. All of that goes through [`host::Host`], so it is tested
//! without Envoy; `envoy` holds the real host and the SDK's callbacks.
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod budget;
mod clock;
#[cfg(target_arch = "wasm32")]
mod envoy;
#[cfg(feature = "faults")]
mod faults;
pub mod host;
mod mail;
mod owner;
/// The types that build.rs generates from `vms.proto`.
mod proto {
    include!(concat!(env!("OUT_DIR"), "/podpick.vms.rs"));
}
mod roster;
mod shared;
#[cfg(test)]
mod tests;
pub mod vm;
mod worker;
