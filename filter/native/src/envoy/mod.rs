//! Envoy's C interface, and safe types over it.

mod abi;
mod config;
mod hooks;
mod stream;
mod upgrade;

pub use self::abi::ConfigHandle;
pub use self::config::{Metric, Waker};
pub use self::stream::Current;
