//! The Envoy dynamic-module adapter, for Envoy 1.40 and later.
//!
//! Workers share one [`gateway::Gateway`], and pick under its lock. The newest [`config::Config`] keeps the stream
//! to the controller, on Envoy's main thread. `envoy` and `hooks` are the C interface, and have all the `unsafe`.
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod config;
mod context;
#[expect(unsafe_code, reason = "Envoy's interface is C")]
mod envoy;
#[cfg(feature = "faults")]
mod faults;
mod gate;
mod gate_config;
mod gateway;
#[expect(unsafe_code, reason = "Envoy's interface is C")]
mod hooks;
mod inbox;
mod lock;
mod request;
mod stats;
mod ticker;
