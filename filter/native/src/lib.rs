//! The Envoy dynamic-module adapter, for Envoy 1.40 and later.
//!
//! Workers share one [`gateway::Gateway`], and pick under its lock. The newest [`config::Config`] keeps the stream
//! to the controller, on Envoy's main thread. `envoy` holds the C interface, and all the `unsafe`.
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod config;
#[expect(unsafe_code, reason = "Envoy's interface is C")]
mod envoy;
#[cfg(feature = "faults")]
mod faults;
mod gateway;
mod inbox;
mod request;
mod stats;
mod ticker;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic fails its own request. The others go on with whatever it left.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
