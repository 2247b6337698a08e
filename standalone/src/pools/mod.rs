//! Pools that are listed in a file or in flags.

pub mod file;
pub mod listed;
