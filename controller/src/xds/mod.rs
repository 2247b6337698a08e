//! Gives Envoys the endpoints of each pool, and follows what they have acknowledged.

mod acks;
mod eds;

pub use self::acks::{Acks, LINGER, LONGEST_WAIT};
pub(crate) use self::eds::Eds;
