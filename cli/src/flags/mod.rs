//! Flags that several commands share, and how their values are read.

mod controller;
mod values;

pub use self::controller::{ControllerFlags, EndpointTls, Source};
pub use self::values::duration;
pub use podpick_common::net::listen_address;

pub const DEFAULT_LISTEN: &str = "127.0.0.1:8080";
pub const DEFAULT_ADMIN: &str = "127.0.0.1:9090";
pub const DEFAULT_PICKER: &str = "127.0.0.1:9004";
pub const DEFAULT_GRPC: &str = "127.0.0.1:9002";
