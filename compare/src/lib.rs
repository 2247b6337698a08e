//! `podpick compare`: sends one seeded workload through several routers in front of the same servers.
//!
//! A *trial* is one contender's turn at one workload. A *round* has a trial for each of them.

mod client;
mod comparison;
mod contenders;
mod options;
mod plan;
mod prompts;
pub mod report;
mod servers;
mod trial;
mod workloads;

pub use self::comparison::compare;
pub use self::options::Options;
