//! The real routing code and simulated engines, in virtual time. The routing benchmarks and the search run on it.

pub mod call;
mod gateways;
mod parallel;
pub mod replay;
pub mod rules;
pub mod search;
pub mod setup;
pub mod summary;
pub mod trace;

pub use self::parallel::{in_parallel, progress};
