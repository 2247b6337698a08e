//! The state stream: what gateways are sent, and what they report back.

mod gateways;
mod relay;
mod stream;
mod totals;

pub use self::gateways::{Command, Gateway, Gateways, SharedGateways, Traffic};
pub use self::stream::SyncService;
