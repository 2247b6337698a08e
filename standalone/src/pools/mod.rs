//! Pools that are listed in a file or in flags.

pub mod edit;
pub mod entry;
pub mod file;
pub mod keys;
pub mod listed;
pub mod loaded;
mod spec;
