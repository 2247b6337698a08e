//! Serves Envoys over xDS, with one record of what they have acknowledged.
//!
//! Endpoints go over gRPC, as stored bootstraps ask for them. The rest goes over REST, which takes the JSON that
//! `podpick render` has anyway.

mod acks;
mod endpoints;
pub mod rest;

pub use self::acks::{Acks, LINGER};
pub use self::endpoints::Endpoints;
