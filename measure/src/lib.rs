//! What `podpick compare` and the benchmarks share: workloads, statistics and plots.

pub mod generated;
pub mod plot;
pub mod stats;
pub mod trace;
