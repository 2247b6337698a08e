//! The controller's status: one snapshot, and the views of it.

pub mod advice;
mod cache;
mod collect;
mod document;
pub(crate) mod history;
pub(crate) mod metrics;
pub(crate) mod readiness;
mod saturation;

pub use self::cache::StatusCache;
pub(crate) use self::collect::{Inputs, gateway as gateway_status};
pub use self::document::*;
