//! podpick's controller. It follows pools, scrapes their pods, and keeps gateways current. It is off the request path.
//!
//! Each part is a task that gets the channels it uses. [`Controller::start`] wires them together:
//!
//! ```text
//! source --specs--> publish --states--> sync, xds --> gateways
//!                    ^   |               ^   |
//!        model lists |   v states  loads |   v reports
//!                    scrape -------------+  status --> admin
//! ```

pub mod access;
pub mod admin;
pub mod diagnostics;
pub mod document;
mod grpc;
mod leader;
pub mod lock;
pub mod model;
pub mod net;
mod owners;
mod publish;
mod quota;
pub mod scrape;
pub mod source;
mod start;
pub mod status;
mod sync;
pub mod text;
pub mod xds;

pub use self::start::{Controller, Options};
