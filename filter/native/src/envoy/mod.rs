//! Envoy's C interface, and safe types over it.

pub mod abi;
mod config;
mod stream;
mod upgrade;

pub use self::abi::ConfigHandle;
pub use self::config::{Log, Metric, Waker};
pub use self::stream::HttpStream;
pub use self::upgrade::MakeWay;
