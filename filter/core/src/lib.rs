//! Every decision that podpick makes. There is no I/O, clock or randomness here: callers pass them in.
//!
//! An [`exchange::Exchange`] follows one request on the worker that carries it. It asks the one
//! [`coordinator::Coordinator`] of its gateway for a list of pods, and tells it how the request went.
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod admission;
pub mod budget;
mod cache;
pub mod catalog;
pub mod claims;
pub mod client;
pub mod coordinator;
pub mod directory;
pub mod eligibility;
pub mod event;
pub mod exchange;
#[cfg(feature = "faults")]
pub mod faults;
pub mod host;
mod keys;
mod learned;
mod ledger;
pub mod local;
pub mod memory_stream;
mod pod;
mod policy;
mod pool;
pub mod refusal;
pub mod request;
pub mod response;
pub mod router;
/// The types that build.rs generates from `shared.proto` and `request.proto`.
pub mod shared {
    include!(concat!(env!("OUT_DIR"), "/podpick.shared.rs"));
}

/// A point in time or a span of it, in microseconds.
pub type Micros = u64;

pub const MILLISECOND: Micros = 1_000;
pub const SECOND: Micros = 1_000_000;
/// The least time between batches of events while there are other gateways.
pub const RELAY: Micros = 10 * MILLISECOND;

pub fn seconds(span: Micros) -> f64 {
    span as f64 / SECOND as f64
}

// The same tests run natively and, under wasm-bindgen-test, on wasm32.
#[cfg(all(test, not(target_arch = "wasm32")))]
use std::prelude::v1::test as portable_test;

#[cfg(all(test, target_arch = "wasm32"))]
use wasm_bindgen_test::wasm_bindgen_test as portable_test;
