//! A simulated model server, shared by the tests, the demo and the benchmarks.
//!
//! It speaks the APIs that vLLM does and has a real prefix cache, but it runs no model: its timings are
//! estimates for an 8B model on one H100, and it counts four bytes as a token.

mod api;
mod cache;
mod driver;
pub mod engine;
mod fault;
pub mod lru;
mod metrics;
mod pages;
mod pod;
mod responses;
mod routes;
mod sidecar;
pub mod timing;

pub use api::grpc;
pub use fault::{FAULTS_HEADER, Fault, POISON};
pub use pod::{Flavor, Options, Pod, Seen, Site};
