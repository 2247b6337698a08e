//! The controller's status: one document, and the views of it.

pub mod advice;
mod cache;
mod chooser;
mod collect;
mod document;
pub(crate) mod history;
pub(crate) mod readiness;
mod saturation;
pub(crate) mod warnings;

pub(crate) use self::cache::StatusCache;
pub(crate) use self::collect::{collect, gateway as gateway_status};
pub use self::document::*;
