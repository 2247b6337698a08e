//! The ext_proc host. It speaks the endpoint-picker protocol to gateways, and is one more gateway to the controller.
//!
//! `server` takes connections. Each gRPC stream is one request, and a `Session` passes its messages to an
//! exchange of the core. All sessions share one [`Picker`], whose coordinator `link` keeps current.
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

pub mod authority;
mod caller;
mod health;
mod holdback;
mod hpack;
mod http;
mod link;
mod messages;
mod past;
mod pathless;
mod picker;
mod pools;
mod server;
mod session;
mod unheard;

pub use self::link::Controller;
pub use self::picker::{Picker, Stage};
pub use self::server::{serve, serve_health};
