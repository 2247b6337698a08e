//! Reads a response as it passes, for its first token, its outcome, its token counts and its id.
//!
//! Every reader here is a state machine that takes bytes as they come. Nothing is held back, and where the
//! chunks are cut makes no difference.

pub mod attribution;
mod findings;
mod grpc;
mod json;
mod keys;
pub mod outcome;
mod pattern;
mod reader;
mod sse;
#[cfg(test)]
mod tests;

pub use self::findings::{Number, id_hash};
pub use self::grpc::ProtoTable;
pub use self::reader::{Format, Reader};
