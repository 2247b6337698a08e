//! What the controller and the filter say to each other, and the plugin_config types.
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

pub mod config;
pub mod counters;
pub mod lenient;
pub mod names;
pub mod paths;
/// The types that build.rs generates from `proto/`.
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/podpick.v1.rs"));
}
pub mod recent;
pub mod report;
pub mod routing;
pub mod state;
pub mod stream;
