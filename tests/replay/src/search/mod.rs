//! Draws scenarios, and replays each with podpick, with round robin and with least request. docs/performance.md has the
//! method.

mod play;
mod scenario;
mod shrink;
#[cfg(test)]
mod tests;
mod traffic;
mod verdict;

pub use self::scenario::Scenario;
pub use self::shrink::shrink;
pub use self::verdict::{ALLOWED_RATIO, Verdict, WORST_RATIO};
