//! Reads, hashes and rewrites a request.

pub mod body;
pub(crate) mod json;
pub mod parser;
pub(crate) mod paths;
pub mod prompt;
pub(crate) mod rewrite;
pub mod url;
